"""Ed25519 signatures.

The host signs the kind of a message too, so that one cannot pass for another. A device signs the whole topic, so that
what it says cannot be repeated under another name. A host key hands over to the next by signing it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta

from dermedge.errors import MessageError
from dermedge.fleet.messages import Ledger, Message, PublicKey, Succession, decode

MAX_SUCCESSIONS = 100


class _Envelope(msgspec.Struct, omit_defaults=True):
    signature: str = ""
    body: msgspec.Raw = msgspec.Raw()
    key: PublicKey | None = None  # a device's
    successions: Annotated[list[msgspec.Raw], Meta(max_length=MAX_SUCCESSIONS)] = []  # the host's, oldest first


class _Seal(msgspec.Struct):
    signature: bytes = b""
    key: PublicKey | None = None
    ledger: Ledger = b""


class Signer(NamedTuple):
    key: str | None = None  # None if the update is not signed
    ledger: bytes = b""


def new_key() -> bytes:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return Ed25519PrivateKey.generate().private_bytes(*form)


def load_key(pem: bytes) -> Ed25519PrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, None), Ed25519PrivateKey):
            return key
    raise ValueError("not an unencrypted Ed25519 key in PEM form")


def public_hex(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw).hex()


def sign(message: msgspec.Struct, key: Ed25519PrivateKey, successions: Sequence[bytes] = ()) -> bytes:
    """As the host."""
    envelope = _enclose(message, key, _subject(type(message)))
    envelope.successions = list(map(msgspec.Raw, successions))
    return msgspec.json.encode(envelope)


def verify(payload: bytes, kind: type[Message], host_key: str) -> Message:
    """A message from the holder of `host_key`, or of a key that it has handed over to."""
    key = latest_key(payload, host_key)
    return _open(
        decode(payload, _Envelope), kind, key, _subject(kind), "fleet.host_key or, after a `rotate`, the newest key"
    )


def latest_key(payload: bytes, host_key: str) -> str:
    for link in decode(payload, _Envelope).successions:
        with suppress(MessageError):  # those from before `host_key`
            host_key = _open(decode(bytes(link), _Envelope), Succession, host_key, _subject(Succession), "").key
    return host_key


def sign_as_device(message: msgspec.Struct, key: Ed25519PrivateKey, topic: str) -> bytes:
    envelope = _enclose(message, key, topic)
    envelope.key = public_hex(key)
    return msgspec.json.encode(envelope)


def verify_device(payload: bytes, kind: type[Message], topic: str) -> tuple[Message, str]:
    """The message, and the key that signed it. Whether that is the device's key is for the caller to say."""
    envelope = decode(payload, _Envelope)
    return _open(envelope, kind, envelope.key or "", topic, "its device's key"), envelope.key or ""


def sign_update(payload: bytes, ledger: bytes, key: Ed25519PrivateKey, topic: str) -> bytes:
    """The same MessagePack map, with `key`, `ledger` and `signature` added."""
    fields = {**decode(payload, dict[str, msgspec.Raw], packed=True), "key": public_hex(key), "ledger": ledger}
    signature = key.sign(_signed_bytes(topic, msgspec.msgpack.encode(fields)))
    return msgspec.msgpack.encode({**fields, "signature": signature})


def signer_of(payload: bytes, topic: str) -> Signer:
    seal = decode(payload, _Seal, packed=True)
    if not seal.key:
        return Signer()
    fields = decode(payload, dict[str, msgspec.Raw], packed=True)
    fields.pop("signature", None)
    if not _holds(seal.key, seal.signature.hex(), topic, msgspec.msgpack.encode(fields)):
        raise MessageError("the update is altered, or was signed under another name")
    return Signer(seal.key, seal.ledger)


def _subject(kind: type) -> str:
    return f"dermedge/v1/{kind.__name__.lower()}"


def _signed_bytes(subject: str, body: bytes) -> bytes:
    return f"{subject}\n".encode() + body


def _enclose(message: msgspec.Struct, key: Ed25519PrivateKey, subject: str) -> _Envelope:
    body = msgspec.json.encode(message)
    return _Envelope(key.sign(_signed_bytes(subject, body)).hex(), msgspec.Raw(body))


def _open(envelope: _Envelope, kind: type[Message], key: str, subject: str, whose: str) -> Message:
    if not _holds(key, envelope.signature, subject, body := bytes(envelope.body)):
        what = f"is altered, or not signed with {whose}" if envelope.signature else "is not signed"
        raise MessageError(f"the {kind.__name__.lower()} {what}")
    return decode(body, kind)


def _holds(key: str, signature: str, subject: str, body: bytes) -> bool:
    try:
        public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
        public.verify(bytes.fromhex(signature), _signed_bytes(subject, body))
    except (InvalidSignature, ValueError):
        return False
    return True
