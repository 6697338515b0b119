"""Backups, damage and a full disk, on a device."""

import shutil
import subprocess
import sys
import threading
import zipfile
from argparse import Namespace
from contextlib import closing

import pytest

from dermedge.cli import setup
from dermedge.device import Who
from dermedge.errors import BackupError, DamagedError, StoreError
from dermedge.files import locked
from dermedge.problems import Problems
from dermedge.store import backup, database
from dermedge.store.cases import open_database
from dermedge.web.credentials import Credentials
from support import eventually, jpeg, run


def command(work, file, state):
    (config := state.with_name("empty.toml")).touch()
    work(Namespace(file=file, state=state, config=config))


@pytest.fixture
def state(tmp_path):
    with closing(open_database(tmp_path / "state")) as db:
        db.put_parts({"part": b"marker" * 20_000})
    return tmp_path / "state"


@pytest.fixture
def archive(state):
    command(setup.backup, file := state.with_name("state.backup"), state)
    return file


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def damage(path):
    data = bytearray(path.read_bytes())
    page = data.index(b"marker", len(data) - 40_000) // 4096 * 4096
    data[page : page + 4096] = b"\xff" * 4096
    path.write_bytes(data)


def test_restore_brings_back_cases_and_the_pin_and_keeps_what_it_replaces(make_daemon, tmp_path):
    device, state, file = make_daemon().device, tmp_path / "device", tmp_path / "monday.backup"
    Credentials(state).set("pin", "2468")
    case = device.label(device.capture(jpeg(), Who("p-1")).number, "even")
    assert run("dermedge", "backup", file, "--state", state, cwd=tmp_path).returncode == 0
    assert file.stat().st_mode & 0o777 == 0o600
    later = device.capture(jpeg(seed=1), Who())
    device.db.close()
    for name in ("device", "new card"):
        command(setup.restore, file, tmp_path / name)
        restored = make_daemon(name).device
        assert [found.number for found in restored.cases.newest(9)] == [case.number]
        assert (restored.cases.get(case.number).label, restored.cases.image(case.number)) == ("even", jpeg())
        assert restored.db.get("restored") and Credentials(tmp_path / name).accepts("pin", "2468")
    (kept,) = state.glob("replaced-*")
    with closing(open_database(kept)) as db:
        assert db.one("SELECT max(number) FROM cases") == later.number


def test_backup_during_writes_holds_whole_transactions(state, tmp_path):
    stop = threading.Event()

    def write():
        while not stop.wait(0.002):
            with db.transaction():
                db.insert("parts", digest=f"n{db.increment('count')}", data=bytes(5000))

    with closing(open_database(state)) as db:
        (writer := threading.Thread(target=write)).start()
        try:
            for number in range(1, 4):
                eventually(lambda least=3 * number: db.get("count", 0) > least)
                command(setup.backup, tmp_path / f"{number}.backup", state)
        finally:
            stop.set()
            writer.join()
    for number in range(1, 4):
        command(setup.restore, tmp_path / f"{number}.backup", tmp_path / str(number))
        with closing(open_database(tmp_path / str(number))) as db:
            assert db.get("count") == db.one("SELECT count(*) FROM parts") - 1 > 3 * number


def test_backup_in_many_steps_is_whole(state, monkeypatch, tmp_path):
    monkeypatch.setattr(backup, "STEP_PAGES", 1)
    command(setup.backup, tmp_path / "stepped", state)
    command(setup.restore, tmp_path / "stepped", tmp_path / "other")
    with closing(open_database(tmp_path / "other")) as db:
        assert db.part("part") == b"marker" * 20_000


def test_backup_replaces_no_file_and_needs_a_device(state, archive, tmp_path):
    with pytest.raises(BackupError, match="exists"):
        command(setup.backup, archive, state)
    with pytest.raises(BackupError, match="holds no device"):
        command(setup.backup, tmp_path / "new", tmp_path / "nothing")


def test_restore_waits_for_the_daemon_to_stop(state, archive):
    with locked(state / "lock"), pytest.raises(StoreError, match="stop it first"):
        command(setup.restore, archive, state)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "access/../../outside", "access/", "lock", "a\\b"])
def test_archive_with_an_odd_path_is_refused(state, archive, tmp_path, name):
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr(name.format(tmp_path), "text")
    before = contents(tmp_path)
    with pytest.raises(BackupError, match="does not belong"):
        command(setup.restore, archive, state)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("fault", ["cut", "altered", "of a host", "empty database"])
def test_archive_that_is_not_whole_changes_nothing(state, archive, fault):
    data, before = archive.read_bytes(), contents(state)
    archive.write_bytes(data[: len(data) // 2] if fault == "cut" else data.replace(b"marker", b"market", 1))
    if name := {"of a host": "host.sqlite", "empty database": "device.sqlite"}.get(fault):
        with zipfile.ZipFile(archive, "w") as opened:
            opened.writestr(name, "")
    with pytest.raises(BackupError, match="not a whole backup of a device"):
        command(setup.restore, archive, state)
    assert contents(state) == before


def test_damage_is_found_reported_never_backed_up_and_kept_by_a_restore(state, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "FIRST_CHECK_SECONDS", 0)
    with closing(open_database(state)) as db:
        assert list(db.check())
    damage(path := state / "device.sqlite")
    broken, problems, stop = path.read_bytes(), Problems(), threading.Event()
    with closing(open_database(state)) as db:
        (watcher := threading.Thread(target=db.watch, args=[problems, stop], daemon=True)).start()
        assert "is damaged" in eventually(lambda: problems.current.get("database"))
        stop.set()
        watcher.join()
    with pytest.raises(DamagedError, match=str(path)):
        command(setup.backup, tmp_path / "tuesday.backup", state)
    assert not list(tmp_path.glob("*tuesday*")) and not list(tmp_path.glob(".backup*"))
    command(setup.restore, archive, state)
    assert next(state.glob("replaced-*/device.sqlite")).read_bytes() == broken


@pytest.mark.parametrize("length", [0, 50_000])
def test_database_that_was_cut_short_is_not_taken_for_a_new_one(state, length):
    path = state / "device.sqlite"
    path.write_bytes(cut := path.read_bytes()[:length])
    with pytest.raises(DamagedError):
        open_database(state)
    assert path.read_bytes() == cut


ON_A_FULL_DISK = """
import os, pathlib, sys, pytest
from dermedge.config import Config
from dermedge.daemon import Daemon
from dermedge.device import Who
from dermedge.errors import DiskFullError
from dermedge.store.cases import open_database

disk, bundle, image = map(pathlib.Path, sys.argv[1:])
config, image = Config(model=bundle, state=disk / "state"), image.read_bytes()
device, numbers = Daemon(config, open_database(config.state)).device, []
with pytest.raises(DiskFullError, match="free some space"):
    while True:
        numbers.append(device.capture(image + os.urandom(1_000_000), Who()).number)
assert len(numbers) > 3

def fill():
    with pytest.raises(OSError, match="No space"), open(disk / "log", "ab", buffering=0) as log:
        while True:
            log.write(bytes(65_536))

for number in numbers:
    fill()
    device.label(number, "even")
fill()
device.erase(numbers.pop())
fill()
device.db.close()
device = Daemon(config, open_database(config.state)).device
assert [(case.number, case.label) for case in device.cases.newest(99)] == [(n, "even") for n in reversed(numbers)]
with pytest.raises(DiskFullError):
    device.capture(image, Who())
(disk / "log").unlink()
(disk / "spare").unlink()
device.capture(image, Who())
"""


def test_really_full_disk_refuses_captures_and_still_takes_labels_and_erasures(tmp_path, bundle_file):
    (disk := tmp_path / "disk").mkdir()
    (tmp_path / "image").write_bytes(jpeg())
    mount = 'mount -t tmpfs -o size=24m none "$0" && head -c 6M /dev/zero > "$0/spare" && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    script = [sys.executable, "-c", ON_A_FULL_DISK, disk, bundle_file, tmp_path / "image"]
    result = subprocess.run([*inside, *script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_a_restored_device_gives_no_number_out_again(make_daemon, tmp_path):
    device, file = make_daemon().device, tmp_path / "monday.backup"
    device.capture(jpeg(), Who())
    command(setup.backup, file, tmp_path / "device")
    made = [device.capture(jpeg(), Who(next_patient=True))]
    for name in ("device", "device", "new card"):
        device.db.close()
        command(setup.restore, file, tmp_path / name)
        made.append((device := make_daemon(name).device).capture(jpeg(), Who()))
    assert [case.number for case in made] == [case.examination for case in made] == [2, 100_001, 200_001, 100_001]
