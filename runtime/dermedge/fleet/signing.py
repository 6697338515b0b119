"""Ed25519 signatures on what the host says. The kind of message is signed too, so one cannot pass for another."""

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dermedge.errors import MessageError
from dermedge.fleet.messages import Message, decode


class _Envelope(msgspec.Struct):
    signature: str = ""
    body: msgspec.Raw = msgspec.Raw()


def _signed_bytes(kind: type, body: bytes) -> bytes:
    return f"dermedge/v1/{kind.__name__.lower()}\n".encode() + body


def sign(message: msgspec.Struct, key: Ed25519PrivateKey) -> bytes:
    body = msgspec.json.encode(message)
    return msgspec.json.encode(_Envelope(key.sign(_signed_bytes(type(message), body)).hex(), msgspec.Raw(body)))


def verify(payload: bytes, kind: type[Message], host_key: str) -> Message:
    envelope = decode(payload, _Envelope)
    body = bytes(envelope.body)
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(host_key))
        key.verify(bytes.fromhex(envelope.signature), _signed_bytes(kind, body))
    except (InvalidSignature, ValueError):
        what = "is altered, or not signed with fleet.host_key" if envelope.signature else "is not signed"
        raise MessageError(f"the {kind.__name__.lower()} {what}") from None
    return decode(body, kind)
