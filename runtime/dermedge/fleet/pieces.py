"""Updates that are too large for one packet: cutting them up, and putting them together in bounded memory."""

import random
import time

import msgspec

from dermedge.bundle.manifest import digest
from dermedge.errors import MessageError
from dermedge.fleet.messages import CHUNK_BYTES, Piece

MAX_HELD_BYTES = 128 * 2**20
PATIENCE_SECONDS = 600


def cut(payload: bytes) -> list[bytes]:
    """In a new order each time, since a broker with a short queue drops the last ones."""
    whole, offsets = digest(payload), range(0, len(payload), CHUNK_BYTES)
    return [
        msgspec.msgpack.encode(Piece(whole, len(payload), offset, payload[offset : offset + CHUNK_BYTES]))
        for offset in random.sample(offsets, len(offsets))
    ]


class Assembler:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str, int], tuple[float, dict[int, bytes]]] = {}  # oldest first
        self._held = 0  # every piece counts as a full one, so that tiny ones cannot pile up

    def add(self, sender: str, piece: Piece) -> bytes | None:
        """The whole, once this completes it."""
        if piece.offset % CHUNK_BYTES or len(piece.data) != min(CHUNK_BYTES, piece.size - piece.offset):
            raise MessageError("the piece does not fit its update")
        key = sender, piece.whole, piece.size
        _, pieces = self._open.setdefault(key, (time.monotonic(), {}))
        self._held += CHUNK_BYTES * (piece.offset not in pieces)
        pieces[piece.offset] = piece.data
        if len(pieces) * CHUNK_BYTES < piece.size:
            self.expire()
            return None
        self._drop(key)
        if digest(whole := b"".join(pieces[offset] for offset in sorted(pieces))) != piece.whole:
            raise MessageError("the update's pieces arrived altered")
        return whole

    def expire(self) -> None:
        while self._open:
            key, (since, _) = next(iter(self._open.items()))
            if self._held <= MAX_HELD_BYTES and time.monotonic() < since + PATIENCE_SECONDS:
                return
            self._drop(key)

    def _drop(self, key: tuple[str, str, int]) -> None:
        self._held -= CHUNK_BYTES * len(self._open.pop(key)[1])
