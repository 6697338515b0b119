"""A connection to the broker that keeps retrying, and hands what it hears to its owner's thread.

Sessions are clean, and only retained messages use QoS 1. Neither a PUBACK nor a broker's queue proves delivery, so
updates and chunks are repeated end to end; and paho's queue must not hold on to an update that has been withdrawn.
"""

import ipaddress
import logging
import queue
import re
import secrets
import ssl
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from paho.mqtt.client import MQTT_LOG_ERR, Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from dermedge.errors import ConfigError
from dermedge.fleet.config import TOPIC_LEVEL, BrokerConfig
from dermedge.fleet.messages import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)


class Event(NamedTuple):
    topic: str
    payload: bytes = b""


CONNECTED = Event("#connected")  # no message can have a wildcard in its topic
_WAKE = Event("#wake")

# By what OpenSSL says. It judges the broker's certificate by this machine's clock, and the broker ours by its own.
_TLS_CAUSES = {
    "is not yet valid": "this machine's clock is wrong: {today} is before the broker's certificate was made",
    "has expired": "this machine's clock is wrong if today is not {today}; else the broker's certificate has expired",
    "alert certificate expired": "this machine's certificate has expired, or the broker's clock is wrong",
    "alert certificate revoked": "this machine's certificate has been revoked",
    "alert bad certificate": "the broker refuses this machine's certificate, as it does when its own clock is wrong",
    "alert unknown ca": "this machine's certificate is not from the broker's authority",
    "alert certificate required": "the broker asks for a certificate",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _explain(error: object) -> str:
    cause = next((cause for symptom, cause in _TLS_CAUSES.items() if symptom in str(error)), None)
    return cause.format(today=time.strftime("%Y-%m-%d")) if cause else str(error)


def certified_name(config: BrokerConfig) -> str | None:
    """The common name in the client certificate, which is what a broker's access rules go by."""
    if not config.cert_file:
        return None
    from cryptography import x509

    try:
        subject = x509.load_pem_x509_certificate(config.cert_file.read_bytes()).subject
    except (OSError, ValueError) as error:
        raise ConfigError(f"fleet.cert_file: {error}") from error
    common = (str(part.value) for part in subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))
    return next((name for name in common if re.fullmatch(TOPIC_LEVEL, name)), None)


class Link:
    def __init__(self, config: BrokerConfig, subscriptions: Sequence[str], will: Event | None = None) -> None:
        self.problem: str | None = "not connected yet"
        self._broker, self._subscriptions = config.broker, subscriptions
        self._inbox: queue.Queue[Event] = queue.Queue(64)
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"dermedge{secrets.token_hex(7)}")
        _configure(client, config)
        if will:
            client.will_set(will.topic, will.payload, qos=1, retain=True)
        client.reconnect_delay_set(1, 15)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        # paho passes no cause, but calls this while it handles the exception.
        client.on_connect_fail = lambda *_: self._report(f"cannot connect: {_explain(sys.exc_info()[1])}")
        client.on_log = self._on_log
        client.on_disconnect = lambda *_: self._report(self.problem or "the connection was lost")

    def __enter__(self) -> "Link":
        self._client.loop_start()
        return self

    def __exit__(self, *_: object) -> None:
        self.problem = "closed"
        self._client.disconnect()
        self._client.loop_stop()

    @property
    def connected(self) -> bool:
        return self.problem is None

    @property
    def congested(self) -> bool:
        """Whether what was sent still waits for the socket."""
        return self._client.want_write()

    def send(self, topic: str, payload: bytes, retain: bool = False) -> None:
        if self.connected:
            self._client.publish(topic, payload, qos=int(retain), retain=retain)

    def receive(self, timeout: float) -> Event | None:
        with suppress(queue.Empty):
            if (event := self._inbox.get(timeout=timeout)) is not _WAKE:
                return event
        return None

    def wake(self) -> None:
        """Make `receive` return."""
        with suppress(queue.Full):
            self._inbox.put_nowait(_WAKE)

    def _on_connect(self, client: Client, _: Any, __: Any, reason: Any, ___: Any) -> None:
        if reason.is_failure:
            self._report(f"refused: {reason}")
        else:
            client.subscribe([(topic, 0) for topic in self._subscriptions])

    def _on_subscribe(self, _: Client, __: Any, ___: Any, reasons: Any, ____: Any) -> None:
        if any(reason.is_failure for reason in reasons):
            self._report("refused a subscription; check its access rules")
        else:
            self._report(None)
            self._deliver(CONNECTED)

    def _on_message(self, _: Client, __: Any, message: MQTTMessage) -> None:
        with suppress(UnicodeDecodeError):  # an exception here would end paho's thread
            self._deliver(Event(message.topic, bytes(message.payload[: MAX_MESSAGE_BYTES + 1])))  # enough to refuse

    def _on_log(self, _: Client, __: Any, level: int, text: str) -> None:
        # In TLS 1.3 a broker refuses a certificate after the handshake, and paho tells nobody else why.
        if level == MQTT_LOG_ERR and " alert " in text:
            self._report(f"cannot connect: {_explain(text)}")

    def _deliver(self, event: Event) -> None:
        with suppress(queue.Full):  # waiting slows the broker down; what is dropped after that gets repeated
            self._inbox.put(event, timeout=5)

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            log.log(logging.WARNING if problem else logging.INFO, "broker %s: %s", self._broker, problem or "connected")
        self.problem = problem


def _configure(client: Client, config: BrokerConfig) -> None:
    try:
        url = urlsplit(config.broker)
        host, port, secure = url.hostname, url.port, url.scheme == "mqtts"
        if not host or port == 0 or url.scheme not in ("mqtt", "mqtts") or "@" in url.netloc or url.path.strip("/"):
            raise ValueError
        host.encode("idna")  # as the socket will
    except ValueError:
        raise ConfigError("fleet.broker: expected mqtts://HOST[:PORT] or mqtt://127.0.0.1[:PORT]") from None
    if not secure and not is_loopback(host):
        raise ConfigError("fleet.broker: plain mqtt:// is accepted only on loopback; use mqtts://")
    key = "ca_file"
    try:
        if secure:
            context = ssl.create_default_context(cafile=config.ca_file)
            if config.cert_file:
                key = "cert_file or fleet.key_file"
                context.load_cert_chain(config.cert_file, config.key_file, password="")  # never prompt
            client.tls_set_context(context)
        key = "password_file"
        password = config.password_file and config.password_file.read_bytes().rstrip(b"\r\n")
    except OSError as error:
        raise ConfigError(f"fleet.{key}: {error}") from error
    if config.username:
        client.username_pw_set(config.username, password)  # type: ignore[arg-type]  # paho takes bytes too
    client.connect_async(host, port or (8883 if secure else 1883), keepalive=30)
