import os
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from dermedge import learner, thermal
from dermedge.config import LearningConfig
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.update import Update
from dermedge.inference.embedder import Embedder
from support import eventually, free_port, teach


@pytest.fixture
def heat(tmp_path, monkeypatch):
    """Sets a sensor's reading, in a folder laid out like /sys/class/thermal."""
    monkeypatch.setattr(thermal, "ZONES", tmp_path / "thermal")
    monkeypatch.setattr(learner, "COOLING_SECONDS", 0.05)

    def write(celsius, kind="cpu-thermal"):
        (zone := thermal.ZONES / f"thermal_zone-{kind}").mkdir(parents=True, exist_ok=True)
        (zone / "type").write_text(f"{kind}\n")
        (zone / "draft").write_text("" if celsius is None else f"{round(celsius * 1000)}\n")
        (zone / "draft").replace(zone / "temp")

    return write


@pytest.fixture
def start(make_daemon):
    fleet = FleetConfig(host_key="ab" * 32, broker=f"mqtt://127.0.0.1:{free_port()}")
    return lambda: make_daemon(fleet=fleet, learning=LearningConfig(delay_seconds=0))


@contextmanager
def learning(daemon):
    stop = threading.Event()
    thread = threading.Thread(target=daemon.learner.run, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        daemon.learner.request()
        thread.join()


def test_hottest_readable_sensor_of_the_chip_counts(heat):
    assert thermal.celsius() is None
    for celsius, kind in [(51.5, "cpu-thermal"), (60.25, "gpu-thermal"), (None, "cv0-thermal"), (99, "x86_pkg_temp")]:
        heat(celsius, kind)
    assert thermal.celsius() == 60.25


def test_board_stays_hot_until_it_is_five_degrees_under_the_limit(heat):
    thermostat = thermal.Thermostat(75)
    assert [heat(celsius) or thermostat.is_hot() for celsius in (74, 76, 71, 70, 74)] == [0, 1, 1, 0, 0]


def test_new_labels_wait_for_the_board_to_cool(heat, start):
    heat(90)
    daemon = start()
    teach(daemon.device, "ringed", 5)
    with learning(daemon):
        assert "learning is paused" in eventually(lambda: daemon.problems.current.get("heat"))
        assert daemon.learner.outcome is None and not daemon.device.outbox.payload
        heat(60)
        eventually(lambda: daemon.device.outbox.payload)
    assert not daemon.problems.current


@pytest.mark.parametrize("how", ["erase", "correct", "erase and restart"])
def test_withdrawal_does_not_wait_for_the_board_to_cool(heat, start, monkeypatch, how):
    monkeypatch.setattr(learner, "COOLING_SECONDS", 3600)
    daemon = start()
    first, *_ = teach(daemon.device, "ringed", 5)
    daemon.learner.learn()
    heat(90)
    if how == "erase and restart":
        daemon.device.erase(first)
        daemon = start()
    daemon.learner.request()
    with learning(daemon):
        if how != "erase and restart":
            eventually(lambda: daemon.problems.current.get("heat"))
            daemon.device.erase(first) if how == "erase" else daemon.device.label(first, "even")
        update = Update.decode(eventually(lambda: daemon.device.outbox.payload))
    assert (update.withdrawals, update.sums) == (1, {})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a niceness for each thread")
def test_long_re_embedding_runs_at_low_priority_and_keeps_the_heartbeat_going(start, monkeypatch):
    daemon, own, seen = start(), os.nice(0), []
    teach(daemon.device, "ringed", 12)
    daemon.device.cases.keep_features("other trunks")
    real, began = Embedder.embed, time.monotonic()

    def embed(self, frame):
        nonlocal began
        seen.append((os.nice(0), daemon.problems.heartbeats.silent_for(time.monotonic() - began)))
        began = time.monotonic()
        return real(self, frame)

    monkeypatch.setattr(Embedder, "embed", embed)
    daemon.learner.learn()
    assert seen == [(min(19, own + learner.NICENESS), [])] * 12
    assert os.nice(0) == own


def test_re_embedding_on_a_hot_board_rests_between_cases_and_still_ends(heat, start, monkeypatch):
    daemon, rests = start(), []
    teach(daemon.device, "ringed", 3)
    daemon.device.cases.keep_features("other trunks")
    heat(90)
    monkeypatch.setattr(learner.time, "sleep", rests.append)
    daemon.learner.learn()
    assert rests == [learner.HOT_REST_SECONDS] * 3
    assert daemon.device.cases.lacking_features(daemon.device.model.bundle.trunks) == []
