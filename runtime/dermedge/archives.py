"""Reading zip files that may be damaged, in bounded memory."""

import zipfile
import zlib

DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, OverflowError, RuntimeError, ValueError


def read(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """At most `limit` bytes. Python unpacks bzip2 and LZMA with no limit, so a few bytes of those can fill memory."""
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{name} is compressed, and not with deflate")
    with archive.open(name) as file:
        return file.read(limit)
