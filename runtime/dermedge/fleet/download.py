"""Fetching the parts of one release that this device lacks. Finished parts are stored, so a restart resumes."""

from dermedge.bundle import Manifest, digest
from dermedge.errors import BundleError
from dermedge.fleet.messages import MAX_FETCH_CHUNKS, Chunk, Fetch, Release
from dermedge.store.database import Database


class Download:
    def __init__(self, release: Release, db: Database) -> None:
        self.release, self._db = release, db
        self._missing = {release.manifest: release.manifest_bytes}
        self._buffer = bytearray()
        self._chunks_due = 0
        if self._holds(release.manifest):
            self._finish_part(release.manifest)

    @property
    def done(self) -> bool:
        return not self._missing

    def request(self) -> Fetch:
        self._chunks_due = MAX_FETCH_CHUNKS
        return Fetch(next(iter(self._missing)), len(self._buffer), MAX_FETCH_CHUNKS)

    @property
    def answered(self) -> bool:
        """Whether all that the last request asked for has come."""
        return self._chunks_due <= 0

    def receive(self, chunk: Chunk) -> bool:
        """Whether this was the next chunk. Others are repeats or follow a gap, and the next request covers them."""
        if (chunk.part, chunk.offset) != (next(iter(self._missing), None), len(self._buffer)):
            return False
        self._buffer += chunk.data
        self._chunks_due -= 1
        if len(self._buffer) >= self._missing[chunk.part]:
            data, self._buffer = bytes(self._buffer), bytearray()
            if digest(data) != chunk.part:
                raise BundleError(f"part {chunk.part[:12]} arrived altered")
            self._db.put_parts({chunk.part: data})
            self._finish_part(chunk.part)
        return True

    def _holds(self, part: str) -> bool:
        return digest(self._db.part(part) or b"") == part

    def _finish_part(self, part: str) -> None:
        del self._missing[part]
        self._chunks_due = 0
        if part == self.release.manifest:
            parts = Manifest.parse(self._db.part(part) or b"").parts
            self._missing = {name: size for name, size in parts.items() if not self._holds(name)}
