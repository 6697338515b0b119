"""Fetching the parts of one bundle that this device lacks. Chunks are stored as they come, so a restart resumes."""

from contextlib import suppress

from dermedge.bundle.manifest import Manifest, digest
from dermedge.errors import BundleError
from dermedge.fleet.messages import CHUNK_BYTES, MAX_FETCH_CHUNKS, Chunk, Fetch, Parts
from dermedge.store.database import Database


class AlteredError(BundleError):
    """Unlike a fault in the bundle itself, another try may mend it."""


class Download:
    def __init__(self, parts: Parts, db: Database) -> None:
        self.parts, self._db = parts, db
        self._missing = {parts.manifest: parts.manifest_bytes}
        self._asked: set[int] = set()
        self._window, self._came = MAX_FETCH_CHUNKS, 0
        if self._holds(parts.manifest):
            self._finish_part(parts.manifest)

    @property
    def done(self) -> bool:
        return not self._missing

    @property
    def answered(self) -> bool:
        """Whether all that the last request asked for has come."""
        return not self._asked

    def request(self) -> Fetch:
        """For the first gap. Where a broker has dropped some of an answer, it asks for no more than got through."""
        part = next(iter(self._missing))
        if self._came:
            self._window = self._came if self._asked else min(self._window + 1, MAX_FETCH_CHUNKS)
        gaps = self._gaps(part)[: self._window]
        run = [offset for step, offset in enumerate(gaps) if offset == gaps[0] + step * CHUNK_BYTES]
        self._asked, self._came = set(run), 0
        return Fetch(part, run[0], len(run))

    def receive(self, chunk: Chunk) -> bool:
        """Whether this chunk was wanted. They may come in any order."""
        db, part, gaps = self._db, chunk.part, self._gaps(chunk.part)
        if chunk.offset not in gaps or len(chunk.data) != min(CHUNK_BYTES, self._missing[part] - chunk.offset):
            return False
        if len(gaps) > 1:
            db.put_parts({_name(part, chunk.offset): chunk.data})
        else:
            with db.transaction():
                offsets = range(0, self._missing[part], CHUNK_BYTES)
                data = b"".join(db.part(_name(part, offset)) or chunk.data for offset in offsets)
                db.query("DELETE FROM parts WHERE digest GLOB ?", _name(part, "*"))
                if whole := digest(data) == part:
                    db.put_parts({part: data})
            if not whole:
                raise AlteredError(f"part {part[:12]} arrived altered")
            self._finish_part(part)
        self._asked.discard(chunk.offset)
        self._came += 1
        return True

    def _gaps(self, part: str) -> list[int]:
        held = {name for (name,) in self._db.query("SELECT digest FROM parts WHERE digest GLOB ?", _name(part, "*"))}
        return [
            offset for offset in range(0, self._missing.get(part, 0), CHUNK_BYTES) if _name(part, offset) not in held
        ]

    def _holds(self, part: str) -> bool:
        return digest(self._db.part(part) or b"") == part

    def _finish_part(self, part: str) -> None:
        del self._missing[part]
        self._asked.clear()
        if part == self.parts.manifest:
            parts = Manifest.parse(self._db.part(part) or b"").parts
            self._missing = {name: size for name, size in parts.items() if not self._holds(name)}


def prune(db: Database, *manifests: str) -> None:
    """Delete every part, and every chunk of one, that none of these bundles needs. They may be half fetched."""
    with db.transaction():
        needed = set(manifests)
        for name in manifests:
            if digest(data := db.part(name) or b"") == name:
                with suppress(BundleError):
                    needed.update(Manifest.parse(data).parts)
        for (name,) in db.query("SELECT digest FROM parts"):
            if name.partition("+")[0] not in needed:
                db.query("DELETE FROM parts WHERE digest = ?", name)


def _name(part: str, offset: int | str) -> str:
    return f"{part}+{offset}"
