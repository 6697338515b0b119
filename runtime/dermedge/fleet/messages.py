"""Topics and payloads, version 1. Decoding checks size, types and ranges, and raises only MessageError."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from dermedge.bundle import MAX_BUNDLE_BYTES, MAX_MANIFEST_BYTES, Digest
from dermedge.errors import MessageError

MAX_MESSAGE_BYTES = 1_900_000  # under Mosquitto 2.1's default limit
CHUNK_BYTES = 96 * 1024
MAX_FETCH_CHUNKS = 16

Number = Annotated[int, Meta(ge=0, le=2**53)]
Offset = Annotated[int, Meta(ge=0, le=MAX_BUNDLE_BYTES)]
StoreId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
Reason = Annotated[str, Meta(max_length=500)]
Drift = Literal["inputs", "errors"]


class Topics:
    def __init__(self, fleet: str) -> None:
        self._root = f"dermedge/v1/{fleet}"
        self.release = f"{self._root}/release"

    def up(self, device: str, kind: str) -> str:
        """From a device: `update`, `fetch` or `status`."""
        return f"{self._root}/up/{device}/{kind}"

    def down(self, device: str, kind: str) -> str:
        """To a device: `receipt` or `chunk`."""
        return f"{self._root}/down/{device}/{kind}"


class Release(msgspec.Struct, frozen=True):
    """JSON, signed and retained. The manifest's hash covers every part."""

    number: Annotated[int, Meta(ge=1, le=2**53)]
    manifest: Digest
    manifest_bytes: Annotated[int, Meta(ge=1, le=MAX_MANIFEST_BYTES)]
    tune_from: Number  # a device whose shared weights started from an earlier release tunes them again


class Receipt(msgspec.Struct):
    """JSON, signed."""

    store: StoreId
    sequence: Number
    refusal: Reason | None = None


class Status(msgspec.Struct):
    """JSON, retained; also the last will."""

    online: bool
    release: Number | None = None
    problem: Reason | None = None
    drift: Annotated[list[Drift], Meta(max_length=2)] = []


class Fetch(msgspec.Struct):
    """JSON."""

    part: Digest
    offset: Offset
    chunks: Annotated[int, Meta(ge=1, le=MAX_FETCH_CHUNKS)]


class Chunk(msgspec.Struct):
    """MessagePack."""

    part: Digest
    offset: Offset
    data: Annotated[bytes, Meta(min_length=1, max_length=CHUNK_BYTES)]


Message = TypeVar("Message")


def decode(payload: bytes, kind: type[Message], packed: bool = False) -> Message:
    what = kind.__name__.strip("_").lower()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageError(f"the {what} is larger than {MAX_MESSAGE_BYTES:,} bytes")
    try:
        return msgspec.msgpack.decode(payload, type=kind) if packed else msgspec.json.decode(payload, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MessageError(f"malformed {what}: {str(error)[:200]}") from error
