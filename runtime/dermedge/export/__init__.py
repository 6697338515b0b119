"""Cases as a stream of files: images with a CSV to train on, or DICOM.

- Only a person's label is exported as a label. No verdict is exported at all.
- Unless `identified` is asked for, references become pseudonyms, and times, names and notes stay behind.
- What an image file says besides its picture never leaves.
"""

import secrets
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from dermedge import extras, sheets
from dermedge.errors import DermedgeError, ImageError
from dermedge.export.pictures import bare
from dermedge.export.records import Record, record
from dermedge.learning.screening import WRONG_MODALITY
from dermedge.store.case import Case
from dermedge.store.database import Database

LIST = "cases.csv"


class ExportError(DermedgeError):
    """An export cannot be made or saved."""


def secret(db: Database) -> bytes:
    """The key of this device's pseudonyms. It is kept, so that a patient has the same one in every export."""
    with db.transaction():
        if not db.get("export_secret"):
            db.set(export_secret=secrets.token_bytes(32))
        return db.get("export_secret")


def archive(
    cases: Iterable[tuple[Case, bytes]], secret: bytes, dicom: bool = False, identified: bool = False
) -> Iterator[bytes]:
    """A tar file, in pieces. Unlike a zip file it has no directory, which would grow in memory with each case."""
    if dicom:
        extras.require("dicom")  # now, and not once the first piece is asked for
    return _pieces(cases, secret, dicom, identified)


def unpack(stream: IO[bytes], folder: Path) -> int:
    """Save an archive in a new or empty folder, and count its images. The list comes last, so it proves the rest."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(folder.iterdir()):  # an earlier export may hold cases that have been erased since
        raise ExportError(f"{folder} is not empty; name a new folder")
    (folder / "images").mkdir(mode=0o700)
    count, draft = 0, folder / f".{LIST}"
    try:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            while (member := tar.next()) and (source := tar.extractfile(member)):
                with (draft if member.name == LIST else folder / "images" / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(source, file)
                if member.name == LIST:
                    draft.replace(folder / LIST)
                    return count
                count += 1
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
    except tarfile.TarError:
        draft.unlink(missing_ok=True)
    raise ExportError(f"the export broke off after {count} images, so {folder} is incomplete; see the daemon's log")


def _pieces(cases: Iterable[tuple[Case, bytes]], secret: bytes, dicom: bool, identified: bool) -> Iterator[bytes]:
    with tempfile.TemporaryFile() as rows:
        rows.write(sheets.BOM + sheets.line(["image", *Record._fields]))
        for case, image in cases:
            about = record(case, secret, identified)
            # A face or a form is no dermoscopic photograph; and `train` takes no row without a label.
            if case.verdict["status"] == WRONG_MODALITY if dicom else not about.label:
                continue
            try:
                if dicom:
                    from dermedge.export.dicom import photograph

                    data, ending = photograph(about, image, secret), "dcm"
                else:
                    data, ending = bare(image)
            except ImageError as error:
                raise ExportError(f"case {case.number}: {error}") from error
            name = f"images/{case.number:06d}.{ending}"
            rows.write(sheets.line([name, *about]))
            yield b"".join(_member(name, len(data), [data]))
        size = rows.tell()
        rows.seek(0)
        yield from _member(LIST, size, iter(partial(rows.read, 2**16), b""))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(name: str, size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size, header.mode = size, 0o600
    yield header.tobuf()
    yield from pieces
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)
