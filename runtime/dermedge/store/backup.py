"""Backups of a state folder: a ZIP file that holds a consistent copy of the database, and the keys beside it.

A restore checks everything before it changes anything, and keeps what it replaces.
"""

import re
import shutil
import sqlite3
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from dermedge.errors import BackupError, DamagedError
from dermedge.files import hand_over, locked, sync
from dermedge.store.database import Database, damaged, explained

STEP_PAGES = 32_768  # 128 MB: writers wait while a step is copied, and a write between steps starts the copy again
MAX_RESTARTS = 20
NUMBER_GAP = 100_000


class Layout(NamedTuple):
    whose: str
    database: str
    others: str  # a pattern for the paths of all other files

    def holds(self, name: str) -> bool:
        return name == self.database or bool(re.fullmatch(self.others, name, re.ASCII))


ACCESS_FILES = r"access/\w[\w.-]{0,99}"
DEVICE = Layout("device", "device.sqlite", ACCESS_FILES)


def back_up(state: Path, layout: Layout, out: Path) -> None:
    if not (state / layout.database).exists():
        raise BackupError(f"{state} holds no {layout.whose}; give its --state or --config")
    if out.exists():
        raise BackupError(f"{out} exists; name a new file")
    if not out.parent.is_dir():
        raise BackupError(f"there is no folder {out.parent}")
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=out.parent) as scratch:
        copy, draft = Path(scratch, layout.database), Path(scratch, "draft")
        _copy(state / layout.database, copy)
        _check(copy, known_as=state / layout.database)
        draft.touch(mode=0o600)
        with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
            archive.write(copy, layout.database)
            for file in sorted([*state.glob("*"), *state.glob("*/*")]):
                name = file.relative_to(state).as_posix()
                if name != layout.database and layout.holds(name) and file.is_file():
                    archive.write(file, name)
        sync(draft)
        draft.rename(out)
    sync(out.parent)


def restore(backup: Path, state: Path, layout: Layout, prepare: Callable[[Path], None]) -> Path | None:
    """`prepare` gets the unpacked state before it is put in place. Returns the folder with what was there, if any."""
    with locked(state / "lock", f"the {layout.whose} is running on {state}; stop it first"):
        try:
            with tempfile.TemporaryDirectory(prefix=".restore-", dir=state) as scratch:
                _unpack(backup, layout, staged := Path(scratch))
                prepare(staged)
                return _swap(staged, state, layout)
        finally:
            hand_over(state, state)


def skip_numbers(db: Database, replaced: Path) -> None:
    """Number a restored device's cases and examinations past those made since, which may be on a pathology request."""
    sql = "SELECT seq FROM sqlite_sequence WHERE name = 'cases'"
    highest = [db.one(sql) or 0, db.get("examination", 0)]
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{replaced.resolve().as_uri()}?mode=ro", uri=True)) as old:
        highest += old.execute(sql).fetchone() or ()
    start = (round(max(highest) / NUMBER_GAP) + 1) * NUMBER_GAP
    with db.transaction():
        db.query("DELETE FROM sqlite_sequence WHERE name = 'cases'")
        db.insert("sqlite_sequence", name="cases", seq=start)
        db.set(examination=start, captured_at=0)


def _copy(database: Path, copy: Path) -> None:
    least, restarts = float("inf"), 0

    def progress(status: int, remaining: int, _: int) -> None:
        nonlocal least, restarts
        if not status:  # else the database was busy, or the copy is done
            least, restarts = remaining, restarts + (remaining >= least)
        if restarts > MAX_RESTARTS:
            raise BackupError(f"{database} changes faster than it can be copied; try again when it is quiet")

    with (
        explained(database),
        closing(sqlite3.connect(database, timeout=30)) as source,
        closing(sqlite3.connect(copy)) as target,
    ):
        try:
            source.backup(target, pages=STEP_PAGES, progress=progress)
        except sqlite3.OperationalError as error:
            raise BackupError(f"cannot copy {database} to {copy.parents[1]}: {error}") from error


def _check(database: Path, known_as: Path) -> None:
    with explained(known_as), closing(sqlite3.connect(database)) as connection:
        (outcome,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        if outcome != "ok" or connection.execute("PRAGMA user_version").fetchone() == (0,):
            raise damaged(known_as, "it is empty" if outcome == "ok" else outcome)


def _unpack(backup: Path, layout: Layout, folder: Path) -> None:
    refusal = f"{backup} is not a whole backup of a {layout.whose}"
    try:
        with zipfile.ZipFile(backup) as archive:
            if layout.database not in archive.namelist():
                raise BackupError(f"{refusal}: it has no {layout.database}")
            for entry in archive.infolist():
                if not layout.holds(entry.filename):
                    raise BackupError(f"{refusal}: {entry.filename[:100]!r} does not belong in one")
            if sum(entry.file_size for entry in archive.infolist()) > shutil.disk_usage(folder).free:
                raise BackupError(f"there is no room for {backup} beside what {folder.parent} holds")
            for entry in archive.infolist():
                (path := folder / entry.filename).parent.mkdir(mode=0o700, exist_ok=True)
                path.touch(mode=0o600)
                with archive.open(entry) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
        _check(folder / layout.database, known_as=backup)
    except DamagedError as error:
        raise BackupError(f"{refusal}: its database is damaged") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise BackupError(f"{refusal}: {error}") from error


def _swap(staged: Path, state: Path, layout: Layout) -> Path | None:
    for path in staged.rglob("*"):
        sync(path)
    # The journal leaves with its database: played into another one, it would ruin it.
    names = sorted({path.name for path in staged.iterdir()} | {f"{layout.database}-journal"})
    old, kept = [name for name in names if (state / name).exists()], None
    if old:
        kept = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y-%m-%d-"), dir=state))
        for name in old:
            (state / name).rename(kept / name)
        sync(kept)
    for path in list(staged.iterdir()):
        path.rename(state / path.name)
    sync(state)
    return kept
