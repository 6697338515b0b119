"""Daemons as processes, and what they hold. Linux only. A MB is 2^20 bytes."""

import compileall
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import cv2
import numpy as np
import psutil

import dermedge
from dermedge.console.client import Client, DaemonError
from dermedge.store.cases import open_database
from dermedge_host.simulation.fleet import NEVER, LocalFleet
from dermedge_host.simulation.processes import Process, free_port

SETTINGS = f"[learning]\ndelay_seconds = {NEVER}\n"  # so that it learns when it is told to
PAGE = os.sysconf("SC_PAGE_SIZE")
_PRESENT_FILE_PAGE = 2**63 + 2**61  # in /proc/PID/pagemap


class Running(NamedTuple):
    client: Client
    process: psutil.Process
    state: Path
    ready_seconds: float

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def get(self, path: str) -> None:
        with urlopen(f"http://127.0.0.1:{self.client.port}/v1/{path}") as answer:
            answer.read()

    def private_mb(self) -> float:
        """What the kernel cannot drop and read again: all but the pages of programs and libraries."""
        return sum(_rollup(own.pid, "Pss_Anon", "Pss_Shmem") for own in self.processes)

    def pss_mb(self) -> float:
        """PSS on a machine that runs nothing else: a library's page counts once, whoever else has it mapped."""
        return self.private_mb() + len({page for own in self.processes for page in _file_pages(own.pid)}) * PAGE / 2**20

    def cpu_seconds(self) -> float:
        threads = (path for own in self.processes for path in Path(f"/proc/{own.pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def compile_as_pip_does() -> None:
    """Else a checkout that keeps no bytecode would be compiled at every start."""
    compileall.compile_dir(Path(dermedge.__file__).parent, quiet=1)


def fleet_settings(fleet: LocalFleet, name: str) -> str:
    return f'[fleet]\nbroker = "{fleet.config.fleet.broker}"\nhost_key = "{fleet.state.public_key}"\ndevice = "{name}"'


@contextmanager
def running(folder: Path, name: str, settings: str) -> Iterator[Running]:
    """`dermedge run`, from when it can classify. The same name gets the same state again."""
    client, config = Client(free_port()), folder / f"{name}.toml"
    config.write_text(f'state = "{name}"\nport = {client.port}\n{settings}')
    began = time.perf_counter()
    with Process.python(folder / f"{name}.log", "dermedge", "run", "--config", config) as daemon:
        while not _is_ready(client):
            daemon.check()
            time.sleep(0.02)
        yield Running(client, psutil.Process(daemon.child.pid), folder / name, time.perf_counter() - began)


def film(path: Path, image: Path, size: tuple[int, int], rate: int) -> None:
    """Motion JPEG, as a USB dermoscope sends it. A hand makes the sharpness waver."""
    lesion, rng = cv2.resize(cv2.imread(str(image)), size), np.random.default_rng(0)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), rate, size)
    for step in range(60):
        video.write(cv2.blur(np.roll(lesion, step, axis=1), (int(rng.integers(1, 2 + size[0] // 300)), 1)))
    video.release()


def multiply(state: Path, count: int) -> None:
    """Copy a stopped daemon's cases, under other patients, until there are so many."""
    own = {"number": "n", "examination": "n", "patient": "'patient-' || n", "label_order": "n", "sealed_group": "NULL"}
    own["fingerprint"] = "hex(randomblob(8))"
    with closing(open_database(state)) as db, db.transaction():
        real = db.one("SELECT count(*) FROM cases")
        copies = f"WITH RECURSIVE copies(n) AS (SELECT {real + 1} UNION ALL SELECT n + 1 FROM copies WHERE n < {count})"
        for name in ("cases", "images", "thumbnails", "features"):
            columns = ", ".join(own.get(row[1], row[1]) for row in db.query(f"PRAGMA table_info({name})"))
            db.query(f"{copies} INSERT INTO {name} SELECT {columns} FROM copies JOIN {name} ON number = n % {real} + 1")
        db.set(labels=count, examination=count)


def _is_ready(client: Client) -> bool:
    with suppress(DaemonError):
        return client.status()["ready"]
    return False


def _rollup(pid: int, *fields: str) -> float:
    with suppress(OSError):  # it has ended
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return sum(map(int, re.findall(rf"(?:{'|'.join(fields)}): +(\d+)", text))) / 1024
    return 0


def _file_pages(pid: int) -> Iterator[tuple[str, int]]:
    with suppress(OSError), Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, _, inode, *name = line.split(maxsplit=5)
            if inode != "0" and not name[0].startswith("/memfd:"):
                start, end = (int(address, 16) // PAGE for address in span.split("-"))
                entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * (end - start), 8 * start), np.uint64)
                present = np.flatnonzero(~entries & np.uint64(_PRESENT_FILE_PAGE) == 0) + int(offset, 16) // PAGE
                yield from ((name[0], page) for page in present.tolist())
