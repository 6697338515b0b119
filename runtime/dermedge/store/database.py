"""A SQLite file with a schema version, as the device and the host both keep one."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dermedge.bundle import Bundle
from dermedge.bundle.manifest import Manifest, digest
from dermedge.errors import BundleError, DamagedError, DiskFullError, StoreError
from dermedge.problems import Problems
from dermedge.store.reserve import Reserve

FIRST_CHECK_SECONDS, CHECK_SECONDS = 60, 86_400
CHECK_ROWS, CHECK_PAUSE_SECONDS = 8, 0.2
# A list, given as JSON in the first value. In a statement's text, every list would be compiled, and stay in the cache.
LISTED = "(SELECT value FROM json_each(?1))"


def damaged(path: Path, cause: object) -> DamagedError:
    cause = " ".join(str(cause).split())[:200]
    return DamagedError(f"{path} is damaged ({cause}), and has been kept; `restore` puts a backup in its place")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into ours. Python 3.10 gives no error codes."""
    try:
        yield
    except sqlite3.Error as error:
        if type(error) is sqlite3.DatabaseError:
            raise damaged(path, error) from error
        raise (DiskFullError if "disk is full" in str(error) else StoreError)(f"{path}: {error}") from error


class Database:
    """`schemas` holds 1.sql, 2.sql, ...: each takes the file from the version before it to its own.

    Every schema has a `state` table of named values and a `parts` table of bundle parts.
    """

    def __init__(self, path: Path, schemas: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._reserve = Reserve(path.with_suffix(".reserve"))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            self._reserve.path.unlink(missing_ok=True)
            path.touch(mode=0o600)
        elif self._reserve.path.exists() and not path.stat().st_size:  # SQLite would take it for a new one
            raise damaged(path, "it has been in use, and is empty")
        with self._guard():
            self._connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            # Unlike a write-ahead log, an emptied journal keeps no copy of what was erased.
            for pragma in ("journal_mode=TRUNCATE", "synchronous=FULL", "secure_delete=ON", "foreign_keys=ON"):
                self._connection.execute(f"PRAGMA {pragma}")
        self._migrate(schemas)

    def _migrate(self, schemas: Path) -> None:
        latest = len(list(schemas.glob("*.sql")))
        with self.transaction():
            version = self.one("PRAGMA user_version")
            if version > latest:
                raise StoreError(
                    f"{self.path} has schema {version}, and this dermedge reads up to {latest}: upgrade it"
                )
            for number in range(version + 1, latest + 1):
                for statement in (schemas / f"{number}.sql").read_text(encoding="utf-8").split(";\n"):
                    self.query(statement)
                self.query(f"PRAGMA user_version = {number}")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._lock, explained(self.path):
            yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing, and on disk when it ends. An inner one is part of the outer."""
        with self._guard():
            if self._connection.in_transaction:
                yield
            else:
                self._connection.execute("BEGIN IMMEDIATE")
                with self._reserve.lent_if_needed(), self._connection:
                    yield

    def require_room(self, size: int) -> None:
        """Before storing something bulky: refuse it unless room for labels and erasures remains."""
        with self._lock:
            self._reserve.require_room(size)

    def watch(self, problems: Problems, stop: threading.Event) -> None:
        """Look for damage each day, so that it is found while a good backup still exists."""
        wait = FIRST_CHECK_SECONDS
        while not stop.wait(wait):
            wait = CHECK_SECONDS
            try:
                for _ in self.check():
                    if stop.wait(CHECK_PAUSE_SECONDS):
                        return
                problems.clear("database")
            except StoreError as error:
                problems.report("database", str(error))

    def check(self) -> Iterator[None]:
        """Read every table, in steps: one check of gigabytes of images would hold up captures for minutes."""
        for table, definition in self.query("SELECT name, sql FROM sqlite_master WHERE type = 'table'"):
            if " BLOB" in definition and "WITHOUT ROWID" not in definition:
                sql, last = f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {CHECK_ROWS}", -1
                while numbers := [row[0] for row in self.query(sql, last)]:
                    if numbers[-1] <= last:
                        raise damaged(self.path, f"{table} is out of order")
                    last = numbers[-1]
                    yield
            elif (outcome := self.one(f"PRAGMA integrity_check({table})")) != "ok":
                raise damaged(self.path, outcome)

    @property
    def changes(self) -> int:
        """Rises with every write through this connection."""
        return self._connection.total_changes

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._guard():
            return self._connection.execute(sql, values).fetchall()

    def one(self, sql: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        return next((row[0] for row in self.query(sql, *values)), None)

    def insert(self, table: str, **columns: object) -> int:
        with self._guard():
            marks = ", ".join("?" * len(columns))
            self.query(f"INSERT OR REPLACE INTO {table} ({', '.join(columns)}) VALUES ({marks})", *columns.values())
            return self.one("SELECT last_insert_rowid()")

    def get(self, name: str, default: Any = None) -> Any:
        value = self.one("SELECT value FROM state WHERE name = ?", name)
        return default if value is None else value

    def set(self, **values: object) -> None:
        with self.transaction():
            for name, value in values.items():
                self.insert("state", name=name, value=value)

    def increment(self, name: str) -> int:
        with self.transaction():
            self.set(**{name: (value := self.get(name, 0) + 1)})
            return value

    def part(self, name: str) -> bytes | None:
        return self.one("SELECT data FROM parts WHERE digest = ?", name)

    def put_parts(self, parts: Mapping[str, bytes]) -> None:
        with self.transaction():
            for name, data in parts.items():
                if self.part(name) != data:
                    self.require_room(len(data))
                    self.insert("parts", digest=name, data=data)

    def put_bundle(self, bundle: Bundle) -> str:
        """Store a bundle, and return its manifest's hash."""
        manifest, parts = bundle.pack()
        self.put_parts({**parts, (name := digest(manifest)): manifest})
        return name

    def bundle(self, manifest: str) -> Bundle:
        with self.transaction():
            data = self.part(manifest)
            if data is None or digest(data) != manifest:
                raise BundleError(f"the stored manifest {manifest[:12]} is missing or altered")
            return Bundle.unpack(data, self.part)

    def keep_bundles(self, *manifests: str) -> None:
        """Delete every part that these bundles do not need."""
        with self.transaction():
            needed = {part for name in manifests for part in (name, *Manifest.parse(self.part(name) or b"").parts)}
            for (name,) in self.query("SELECT digest FROM parts"):
                if name not in needed:
                    self.query("DELETE FROM parts WHERE digest = ?", name)

    def close(self) -> None:
        with self._guard():
            self._connection.close()
