"""What a device signs and sends about its case store: hellos, and updates until the host confirms them."""

import logging
import secrets

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dermedge.device import Device
from dermedge.errors import ConfigError
from dermedge.fleet import ledger, pieces, signing
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.link import Link
from dermedge.fleet.messages import MAX_PAYLOAD_BYTES, Hello, Receipt, Standing, Topics
from dermedge.fleet.retry import Retry
from dermedge.learner import Learner
from dermedge.problems import Problems
from dermedge.store.database import Database
from dermedge.store.outbox import Outbox

log = logging.getLogger(__name__)


def device_key(config: FleetConfig, db: Database) -> Ed25519PrivateKey:
    if config.signing_key_file:
        try:
            return signing.load_key(config.signing_key_file.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"fleet.signing_key_file: {error}") from error
    with db.transaction():
        if not db.get("device_key"):
            db.set(device_key=signing.new_key())
        return signing.load_key(db.get("device_key"))


class _Offer:
    def __init__(self, outbox: Outbox) -> None:
        self.outbox, self.retry = outbox, Retry()
        self.sequence, self.signed = 0, b""  # the same bytes each time, so that pieces of several tries add up


class Uplink:
    def __init__(self, name: str, link: Link, device: Device, learner: Learner, problems: Problems) -> None:
        assert device.config.fleet
        self._name, self._link, self._device, self._learner, self._problems = name, link, device, learner, problems
        self._topics, self._key = Topics(device.config.fleet.name), device_key(device.config.fleet, device.db)
        self._store, self._offers = device.outbox.store_id, [_Offer(device.outbox), _Offer(device.outbox.upcoming)]
        self._instance, self._count, self._call = secrets.token_hex(8), 0, ""
        self._hello: Retry | None = Retry()  # None once it is answered
        self._confirmed = 0  # the sequence that the host had confirmed when the hello left
        self._others = [""]  # the instances that the host was heard to answer under this name

    def say(self, message: msgspec.Struct) -> None:
        topic = self._topics.up(self._name, type(message).__name__.lower())
        self._link.send(topic, signing.sign_as_device(message, self._key, topic))

    def greet(self, call: str | None = None) -> None:
        self._hello, self._call = Retry(), call or self._call

    def hurry(self) -> None:
        for retry in (self._hello, *(offer.retry for offer in self._offers)):
            if retry:
                retry.reset()

    def send(self, announcement: bytes) -> None:
        device = self._device
        if self._hello and self._hello.due():
            self._count += 1
            outboxes = [offer.outbox for offer in self._offers]
            self._confirmed = max((own.own_sequence for own in outboxes if own.basis and not own.payload), default=0)
            seen, beside = announcement.decode(errors="replace"), self._others[-1]
            withdrawals = device.groups.withdrawals
            self.say(Hello(self._store, withdrawals, self._instance, self._count, self._call, seen, beside))
        if not device.db.get("restored"):
            for offer in self._offers:
                self._offer(offer)

    def take_standing(self, standing: Standing) -> None:
        device = self._device
        if standing.instance != self._instance:  # naming it lets the host see that there are two
            if standing.instance not in self._others:
                self._others.append(standing.instance)
                self.greet()
            return
        if standing.refusal:
            return self._problems.report("standing", f"the host refuses this device: {standing.refusal}")
        self._problems.clear("standing")
        if standing.sequence > device.outbox.sequence or standing.withdrawals > device.groups.withdrawals:
            ledger.reconcile(device, standing, self._key)
        elif device.db.get("restored"):
            device.db.set(restored=None)
        elif self._hello and standing.sequence < self._confirmed:  # the host has lost it
            device.outbox.clear()
        else:
            self._hello = None
            return
        self._hello = None
        self._learner.request()

    def take_receipt(self, receipt: Receipt) -> None:
        if receipt.store == self._store:
            for offer in self._offers:
                if receipt.refusal and receipt.sequence == offer.sequence and receipt.refusal != offer.outbox.refusal:
                    log.warning("the host refused update %d: %s", receipt.sequence, receipt.refusal)
                    self.greet()
                offer.outbox.answer(receipt.sequence, receipt.refusal)

    def _offer(self, offer: _Offer) -> None:
        db, topic = self._device.db, self._topics.up(self._name, "update")
        if (sequence := offer.outbox.own_sequence) != offer.sequence:
            offer.sequence, offer.signed = sequence, b""
            offer.retry.reset()
        if not offer.retry.due():
            return
        with db.transaction():  # no erasure may fall between the update and its ledger
            if not (payload := offer.outbox.payload) or offer.outbox.own_sequence != sequence:
                offer.signed = b""
                return
            offer.signed = offer.signed or signing.sign_update(payload, ledger.write(db, self._key), self._key, topic)
        if len(offer.signed) <= MAX_PAYLOAD_BYTES:
            return self._link.send(topic, offer.signed)
        for piece in pieces.cut(offer.signed):
            self._link.send(self._topics.up(self._name, "piece"), piece)
