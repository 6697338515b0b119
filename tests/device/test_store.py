import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

from dermedge.device import Who
from dermedge.errors import StoreError, UnknownCaseError
from dermedge.inference.images import encode
from dermedge.store.cases import open_database
from dermedge.store.reserve import RESERVE_BYTES
from support import frame, jpeg


def test_an_erased_case_leaves_no_trace_in_the_state_folder(make_daemon):
    daemon, image = make_daemon(), jpeg(seed=5)
    device, bundle = daemon.device, daemon.device.model.bundle
    number = device.label(device.capture(image, Who("Erika Mustermann"), "arm-0412.jpg").number, "even").number
    features = device.cases.features([number], bundle).astype("<f2").tobytes()
    daemon.learner.learn()

    def traces():
        stored = b"".join(path.read_bytes() for path in daemon.config.state.iterdir() if path.is_file())
        return [secret in stored for secret in (image[1000:1064], features[200:264], b"Mustermann", b"arm-0412")]

    assert all(traces())
    device.erase(number)
    assert not any(traces())
    with pytest.raises(UnknownCaseError):
        device.cases.get(number)
    assert device.capture(image, Who()).number == number + 1


def test_a_declined_frame_is_stored_and_labelled_but_not_learned_from(make_daemon):
    daemon = make_daemon()
    case = daemon.device.label(daemon.device.capture(encode(frame() // 10), Who("p-0")).number, "even")
    daemon.learner.learn()
    assert (case.verdict["status"], case.label) == ("dark", "even")
    assert not daemon.device.model.tuned


def test_the_store_is_private(tmp_path):
    with closing(open_database(tmp_path / "state")) as db:
        assert (db.path.stat().st_mode & 0o777, db.path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_newer_schema_and_a_damaged_file_are_refused_and_left_alone(tmp_path):
    path = tmp_path / "device.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    for content, cause in ((path.read_bytes(), "schema 99"), (np.random.default_rng(0).bytes(9000), "not a database")):
        path.write_bytes(content)
        with pytest.raises(StoreError, match=cause):
            open_database(tmp_path)
        assert path.read_bytes() == content


def test_a_full_disk_refuses_the_capture_and_loses_nothing(make_daemon):
    device = make_daemon().device
    kept = device.label(device.capture(jpeg(), Who()).number, "even")
    device.db.query(f"PRAGMA max_page_count = {device.db.one('PRAGMA page_count')}")
    with pytest.raises(StoreError, match="full"):
        device.capture(jpeg(seed=1), Who())
    assert device.cases.newest(9) == [kept]


def test_an_examination_lapses_when_the_clock_steps_back(make_daemon, monkeypatch):
    device, earlier = make_daemon().device, time.time() - 3600
    device.name_subject(Who("first"))
    assert device.capture(jpeg(), Who()).patient == "first"
    monkeypatch.setattr(time, "time", lambda: earlier)
    assert device.capture(jpeg(), Who()).patient is None


def test_a_reserve_that_a_kill_left_lent_is_taken_back(make_daemon):
    daemon = make_daemon()
    number, reserve = daemon.device.capture(jpeg(), Who()).number, daemon.config.state / "device.reserve"
    reserve.write_bytes(b"")
    daemon.device.label(number, "even")
    assert reserve.stat().st_size == RESERVE_BYTES
