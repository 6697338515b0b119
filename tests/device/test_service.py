import os
import socket
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from dermedge import service
from dermedge.problems import Problems
from manager import PERIOD, Manager
from support import eventually, free_port, jpeg


@pytest.fixture
def manager(monkeypatch):
    """Hears this process, with a short watchdog period."""
    with Manager() as listening:
        monkeypatch.setenv("NOTIFY_SOCKET", listening.variables["NOTIFY_SOCKET"])
        monkeypatch.setenv("WATCHDOG_USEC", "400000")
        yield listening


def test_daemon_is_ready_only_once_it_answers_then_feeds_and_stops_cleanly(start_daemon, bundle_file, tmp_path):
    with Manager(tmp_path / "notify") as manager:
        daemon = start_daemon("--model", bundle_file, env=manager.env)
        assert manager.hear() == "READY=1"
        assert daemon.client.status()["ready"]
        assert [manager.hear(), manager.hear()] == ["WATCHDOG=1"] * 2
        daemon.process.terminate()
        assert manager.hears("STOPPING=1")
        assert daemon.process.wait(30) == 0


def test_daemon_waiting_for_its_first_release_is_ready_and_fed(start_daemon):
    with Manager() as manager:
        fleet = f'[fleet]\nbroker = "mqtt://127.0.0.1:{free_port()}"\nhost_key = "{"ab" * 32}"'
        daemon = start_daemon(settings=fleet, env=manager.env)
        assert [manager.hear(), manager.hear()] == ["READY=1", "WATCHDOG=1"]
        assert not daemon.client.status()["ready"]


def test_daemon_that_cannot_start_never_says_ready(start_daemon, tmp_path):
    with Manager() as manager:
        with pytest.raises(AssertionError, match="cannot read the bundle"):
            start_daemon("--model", tmp_path / "missing.bundle", env=manager.env)
        assert manager.hear(0.1) is None


def test_daemon_with_a_stuck_loop_starves_the_watchdog_until_it_moves(start_daemon, bundle_file, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    with Manager() as manager:
        daemon = start_daemon("--model", bundle_file, "--source", inbox, env=manager.env)
        assert manager.hears("WATCHDOG=1")
        with closing(sqlite3.connect(daemon.state / "device.sqlite", isolation_level=None)) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            (inbox / "one.jpg").write_bytes(jpeg())
            assert manager.starves()
            eventually(lambda: f"has made no progress for {PERIOD} s" in daemon.log)
        assert manager.hears("WATCHDOG=1")


def test_daemon_is_fed_through_a_handpiece_s_endless_turn(start_daemon, bundle_file):
    far, near = os.openpty()
    with Manager() as manager, os.fdopen(far), os.fdopen(near):
        settings = f'[handpiece]\nport = "{os.ttyname(near)}"'
        daemon = start_daemon("--model", bundle_file, settings=settings, env=manager.env)
        assert [manager.hear() for _ in range(9)] == ["READY=1", *["WATCHDOG=1"] * 8]
        assert "not fed" not in daemon.log


def test_long_turn_that_makes_progress_is_fed(manager):
    problems = Problems()
    with service.supervised(problems), problems.watch("learning"):
        for _ in range(30):
            problems.heartbeats.beat()
            time.sleep(0.04)
        assert problems.heartbeats.silent_for(1) == []
        assert [manager.hear() for _ in range(7)] == ["READY=1", *["WATCHDOG=1"] * 6]
        assert "learning has made no progress" in eventually(lambda: problems.current.get("watchdog"))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_crashed_loop_starves_the_watchdog_and_a_finished_one_does_not(manager):
    problems, end = Problems(), threading.Event()
    loops = [service.Loop(target=lambda: None), service.Loop(target=lambda: end.wait() / 0, daemon=True)]
    for loop in loops:
        loop.start()
    with service.supervised(problems, loops):
        assert manager.hears("WATCHDOG=1")
        end.set()
        assert manager.starves()
        assert problems.current["watchdog"] == "the watchdog is not fed: a loop has crashed"


def test_http_server_that_listens_and_never_answers_starves_the_watchdog(manager):
    problems = Problems()
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        with service.supervised(problems, port=deaf.getsockname()[1]):
            assert "the HTTP server does not answer" in eventually(lambda: problems.current.get("watchdog"))
        assert [manager.hear(), manager.hear()] == ["READY=1", "STOPPING=1"]


def test_another_process_s_watchdog_is_not_fed(manager, monkeypatch):
    monkeypatch.setenv("WATCHDOG_PID", str(os.getppid()))
    with service.supervised(Problems()):
        assert [manager.hear(), manager.hear(0.5)] == ["READY=1", None]


def test_missing_socket_is_logged_and_stops_nothing(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    service.notify("READY=1")
    assert "cannot tell systemd READY=1" in caplog.text
