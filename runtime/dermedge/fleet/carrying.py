"""A release as a file: a bundle, with the host's signed announcement as one more entry."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dermedge import archives
from dermedge.bundle.manifest import Manifest, digest
from dermedge.errors import BundleError
from dermedge.files import write_atomically
from dermedge.fleet.messages import MAX_PAYLOAD_BYTES, Release
from dermedge.refusals import brief
from dermedge.store.database import Database

ANNOUNCEMENT = "release.json"


def write(path: Path, announcement: bytes, manifest: str, db: Database) -> None:
    buffer, listing = io.BytesIO(), db.part(manifest) or b""
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(ANNOUNCEMENT), announcement)
        archive.writestr(zipfile.ZipInfo("manifest.json"), listing)
        for name in Manifest.parse(listing).parts:
            archive.writestr(zipfile.ZipInfo(f"parts/{name}"), db.part(name) or b"")
    write_atomically(path, buffer.getvalue())


def read(file: IO[bytes], check: Callable[[bytes], Release], db: Database) -> bytes:
    """Store the parts, if `check` accepts the announcement, and return that."""
    try:
        with zipfile.ZipFile(file) as archive:
            if ANNOUNCEMENT not in archive.namelist():
                raise BundleError("the file holds no signed release; make one with `dermedge-host export`")

            def take(entry: str, name: str, size: int) -> bytes:
                if digest(data := archives.read(archive, entry, size)) != name:
                    raise BundleError(f"part {name[:12]} of the file is altered")
                db.put_parts({name: data})
                return data

            release = check(announcement := archives.read(archive, ANNOUNCEMENT, MAX_PAYLOAD_BYTES))
            listing = take("manifest.json", release.manifest, release.manifest_bytes)
            for name, size in Manifest.parse(listing).parts.items():
                take(f"parts/{name}", name, size)
            return announcement
    except archives.DAMAGE as error:
        raise BundleError(f"the file is damaged, or not from `dermedge-host export` ({brief(error)})") from error
