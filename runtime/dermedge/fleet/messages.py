"""Topics and payloads, version 1. Decoding checks size, types and ranges, and raises only MessageError."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from dermedge import names
from dermedge.bundle.manifest import MAX_BUNDLE_BYTES, MAX_MANIFEST_BYTES, Digest
from dermedge.errors import MessageError
from dermedge.refusals import brief

MAX_MESSAGE_BYTES = 1_900_000  # of an update; larger ones than MAX_PAYLOAD_BYTES travel in pieces
MAX_PAYLOAD_BYTES = 120_000  # with its topic, under the 128 KB that the strictest brokers allow
MAX_LEDGER_BYTES = 81_000
CHUNK_BYTES = 96 * 1024
MAX_FETCH_CHUNKS = 16

Number = Annotated[int, Meta(ge=0, le=2**53)]
Offset = Annotated[int, Meta(ge=0, le=MAX_BUNDLE_BYTES)]
StoreId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
Reason = Annotated[str, Meta(max_length=500)]
Drift = Literal["inputs", "errors"]
PublicKey = Digest  # Ed25519 has as many hexadecimal digits
ManifestBytes = Annotated[int, Meta(ge=1, le=MAX_MANIFEST_BYTES)]
ChunkData = Annotated[bytes, Meta(min_length=1, max_length=CHUNK_BYTES)]
Ledger = Annotated[bytes, Meta(max_length=MAX_LEDGER_BYTES)]
Token = Annotated[str, Meta(pattern=r"^[0-9a-f]{0,16}\Z")]
ClassName = Annotated[str, Meta(max_length=names.MAX_NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]


class Topics:
    def __init__(self, fleet: str) -> None:
        self._root = f"dermedge/v1/{fleet}"
        self.release = f"{self._root}/release"

    def up(self, device: str, kind: str) -> str:
        """From a device: `hello`, `update`, `piece`, `fetch`, `report`, `status` or `verdict`."""
        return f"{self._root}/up/{device}/{kind}"

    def down(self, device: str, kind: str) -> str:
        """To a device: `call`, `standing`, `receipt`, `chunk` or `trial`."""
        return f"{self._root}/down/{device}/{kind}"


class Parts(msgspec.Struct, frozen=True):
    """A bundle that can be fetched. The manifest's hash covers every part."""

    manifest: Digest
    manifest_bytes: ManifestBytes


class Release(msgspec.Struct, frozen=True):
    """JSON, signed and retained."""

    number: Annotated[int, Meta(ge=1, le=2**53)]
    manifest: Digest
    manifest_bytes: ManifestBytes
    tune_from: Number  # a device whose shared weights started from an earlier release tunes them again
    clean_from: Number = 0  # earlier releases hold something that was taken back, so no device may return to one
    revision: Number = 0  # rises when the same release is announced with other news
    upcoming: Parts | None = None  # a bundle with other trunks, for which the host wants updates before it serves

    @property
    def parts(self) -> Parts:
        return Parts(self.manifest, self.manifest_bytes)


class Succession(msgspec.Struct):
    """JSON, signed by the key that it replaces."""

    key: PublicKey


class Call(msgspec.Struct):
    """JSON, signed. A restored host asks for a hello that cannot be a replay."""

    token: Token


class Hello(msgspec.Struct):
    """JSON, signed by the device."""

    store: StoreId
    withdrawals: Number
    instance: Token  # random, for as long as the daemon runs
    count: Number  # of this instance's hellos
    call: Token = ""
    release: Annotated[str, Meta(max_length=50_000)] = ""  # the newest signed release that it has seen
    beside: Token = ""  # the latest other instance that it has heard the host answer under its name


class Standing(msgspec.Struct):
    """JSON, signed. What the host holds of the store that said hello."""

    instance: Token
    sequence: Number = 0
    withdrawals: Number = 0
    ledger: Ledger = b""
    refusal: Reason | None = None


class Trial(msgspec.Struct, frozen=True):
    """JSON, signed. Asks a canary to compare a candidate with the release that it serves."""

    candidate: Parts
    against: Number


class Tally(msgspec.Struct):
    """How a candidate differs from a reference on the cases of one class."""

    label: ClassName
    cases: Count
    lost: Count  # only the reference gives the right label
    gained: Count  # only the candidate does
    missed: Count  # of a class that should be referred: only the reference refers
    caught: Count  # only the candidate does


class Report(msgspec.Struct):
    """JSON, signed by the canary."""

    trial: Trial
    tallies: Annotated[list[Tally], Meta(max_length=names.MAX_CLASSES)] = []
    failure: Reason | None = None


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
    # The classes of which it has enough held-back patients to judge a candidate; None if it tries no candidates.
    judges: Annotated[list[ClassName], Meta(max_length=names.MAX_CLASSES)] | None = None


class Fetch(msgspec.Struct):
    """JSON."""

    part: Digest
    offset: Offset
    chunks: Annotated[int, Meta(ge=1, le=MAX_FETCH_CHUNKS)]


class Chunk(msgspec.Struct):
    """MessagePack."""

    part: Digest
    offset: Offset
    data: ChunkData


class Piece(msgspec.Struct):
    """MessagePack. Part of an update that is too large for one packet."""

    whole: Digest
    size: Annotated[int, Meta(ge=1, le=MAX_MESSAGE_BYTES)]
    offset: Offset
    data: ChunkData


Message = TypeVar("Message")


def decode(payload: bytes, kind: type[Message], packed: bool = False) -> Message:
    what = kind.__name__.strip("_").lower()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageError(f"the {what} is larger than {MAX_MESSAGE_BYTES:,} bytes")
    try:
        return msgspec.msgpack.decode(payload, type=kind) if packed else msgspec.json.decode(payload, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MessageError(f"malformed {what}: {brief(error)}") from error
