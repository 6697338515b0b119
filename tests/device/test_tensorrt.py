"""The real accelerator, cache and child processes, on the stand-ins for NVIDIA's libraries in fake_gpu."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dermedge import Classifier, accelerator
from dermedge.accelerator import Accelerator, best_engine
from dermedge.config import Config
from dermedge.device import Device
from dermedge.errors import InferenceError
from dermedge.inference.tensorrt import engine as engines
from dermedge.inference.tensorrt.cache import SPARE_PLANS, PlanCache
from dermedge.inference.tensorrt.engine import open_engine, probe
from dermedge.problems import Problems
from dermedge.serving import Model
from dermedge.store.cases import open_database
from support import eventually, frame

pytest.importorskip("onnx", reason="writing FP16 into a graph needs onnx")

FAKES = Path(__file__).with_name("fake_gpu")


class Gpu:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "events").touch()

    def set(self, fault, value=""):
        (self.folder / fault).write_text(value)

    def mend(self, fault):
        (self.folder / fault).unlink()

    def events(self, kind):
        lines = (line.split(" ") for line in (self.folder / "events").read_text().splitlines())
        return [detail for event, detail in lines if event == kind]


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setenv("FAKE_GPU", str(tmp_path / "gpu"))
    return Gpu(tmp_path / "gpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory, bundle):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FAKES)
        patch.setenv("FAKE_GPU", str(Gpu(folder / "gpu").folder))
        with open_engine(bundle.members, folder / "state"):
            return folder / "state"


@pytest.fixture
def state(built, tmp_path):
    """With every member's plan in its cache."""
    return shutil.copytree(built, tmp_path / "state")


@pytest.fixture
def fast(bundle):
    return bundle.members[:1]


class Running:
    def __init__(self, config):
        self.problems, self.stop = Problems(), threading.Event()
        self.device = Device(config, open_database(config.state), self.problems)
        self.thread = threading.Thread(target=Accelerator(self.device, self.problems).run, args=[self.stop])
        self.thread.start()

    @property
    def embedder(self):
        return self.device.model.classifier.embedder

    def accelerated(self):
        return self.embedder.engine.name == "tensorrt-fp16"

    def problem(self):
        return self.problems.current.get("back_end")

    def close(self):
        self.stop.set()
        self.thread.join(30)
        assert not self.thread.is_alive()


@pytest.fixture
def start(bundle_file, tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(accelerator, "FIRST_RETRY_SECONDS", 0.3)
    started = []

    def start(**settings):
        started.append(Running(Config(model=bundle_file, state=tmp_path / "state", **settings)))
        return started[-1]

    yield start
    for running in started:
        running.close()
        running.device.db.close()


def is_close(features, reference):
    return np.linalg.norm(features - reference) < 0.01 * np.linalg.norm(reference)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_each_frame_gets_its_own_features_from_any_thread(gpu, state, bundle, cuda_graph):
    reference = Classifier.load(bundle).embedder.engine
    frames = [[frame("ringed", seed, m.size) for m in bundle.members[: seed % 3 + 1]] for seed in range(9)]
    with open_engine(bundle.members, state, cuda_graph=cuda_graph) as engine, ThreadPoolExecutor(4) as pool:
        launches, enqueued = len(gpu.events("launch")), len(gpu.events("enqueue"))
        for inputs, outputs in zip(frames, pool.map(engine.run, frames), strict=True):
            assert all(is_close(*pair) for pair in zip(outputs, reference.run(inputs), strict=True))
    calls = len(gpu.events("launch")) - launches, len(gpu.events("enqueue")) - enqueued
    assert calls == ((9, 0) if cuda_graph else (0, 18))
    assert gpu.events("branches") == (["1", "2", "3"] if cuda_graph else [])
    assert not gpu.events("build")
    assert not is_alive(gpu.events("load")[0])
    assert not {"tensorrt", "cuda.cudart"} & set(sys.modules)


def test_tensorrt_11_and_the_older_cuda_bindings_work(gpu, tmp_path, fast):
    gpu.set("version", "11.4.1")
    gpu.set("old-bindings")
    with best_engine(fast, tmp_path) as engine:
        assert engine.name == "tensorrt-fp16"


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [
        ("crash-on-import", "", r"crashed \(Aborted\)"),
        ("version", "8.6.2", "8.6.2 is too old"),
        ("no-gpu", "", "cudaErrorNoDevice"),
    ],
)
def test_the_probe_names_what_is_wrong(gpu, fault, value, cause):
    gpu.set(fault, value)
    with pytest.raises(InferenceError, match=cause):
        probe()


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [
        ("refuse-plans", "", "could not load an engine: The engine plan file is not compatible"),
        ("execute-false", "", "could not run an engine: enqueueV3"),
        ("no-memory", "", "cudaErrorMemoryAllocation"),
        ("gain", "1.02", "member 1 gives other features on tensorrt-fp32"),
    ],
)
def test_an_engine_that_does_not_work_never_serves(gpu, state, fast, caplog, fault, value, cause):
    gpu.set(fault, value)
    with best_engine(fast, state) as engine:
        assert engine.name == "onnxruntime"
    assert cause in caplog.messages[-1]


def test_fp32_serves_where_fp16_misses_the_self_test_and_neither_is_built_twice(gpu, state, fast):
    gpu.set("fp16-gain", "1.02")
    for _ in range(2):
        with open_engine(fast, state) as engine:
            assert engine.name == "tensorrt-fp32"
    assert len(gpu.events("build")) == 1


@pytest.mark.parametrize(("change", "loads"), [("version", 1), ("gpu", 1), ("plan-format", 2)])
def test_a_stale_plan_is_built_again(gpu, state, fast, change, loads):
    gpu.set(change, "10.16.0")
    with open_engine(fast, state) as engine:
        assert engine.name == "tensorrt-fp16"
    assert (len(gpu.events("build")), len(gpu.events("load"))) == (1, loads)


def test_a_truncated_plan_never_reaches_tensorrt(gpu, state, fast):
    for path in (state / "engines").iterdir():
        os.truncate(path, 100_000)
    with open_engine(fast, state):
        assert (len(gpu.events("build")), len(gpu.events("load"))) == (1, 1)


def test_the_cache_returns_only_what_this_device_kept_under_that_name(tmp_path):
    cache, folder = PlanCache(tmp_path / "own"), tmp_path / "own/engines"
    cache.put("a.plan", b"native code")
    sealed = (folder / "a.plan").read_bytes()
    assert cache.get("a.plan") == b"native code"
    assert (tmp_path / "own/engines.secret").stat().st_mode & 0o777 == 0o600
    shutil.copytree(folder, tmp_path / "other/engines")
    assert PlanCache(tmp_path / "other").get("a.plan") is None
    for name, data in [("b.plan", sealed), ("a.plan", sealed[:-1] + b"!"), ("a.plan", b"")]:
        (folder / name).write_bytes(data)
        assert cache.get(name) is None


def test_pruning_keeps_the_plans_in_use_and_the_latest_others(tmp_path):
    cache = PlanCache(tmp_path)
    for age in range(20):
        cache.put(f"{age}.plan", b"plan")
        os.utime(tmp_path / f"engines/{age}.plan", (1000 - age, 1000 - age))
    cache.prune(["19.plan", "unbuilt.plan"])
    assert {int(path.stem) for path in (tmp_path / "engines").iterdir()} == {19, *range(SPARE_PLANS)}


def test_an_engine_serves_though_it_cannot_be_kept(gpu, tmp_path, fast, caplog):
    (tmp_path / "engines").write_text("in the way")
    with open_engine(fast, tmp_path) as engine:
        assert engine.name == "tensorrt-fp16"
    assert "cannot keep an engine" in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("silent-kernel", "non-finite"),
        ("lost-launch", "non-finite"),
        ("illegal-address", "cudaErrorIllegalAddress"),
        ("crash", "crashed"),
        ("hang", "no answer"),
    ],
)
def test_a_failure_costs_no_frame_and_never_repeats_the_previous_result(gpu, state, bundle, fault, cause, monkeypatch):
    embedder = Classifier.load(bundle, fast=True).embedder
    expected = embedder.embed(frame("ringed"))
    with open_engine(embedder.members, state) as engine:
        embedder.accelerate(engine)
        assert not is_close(embedder.embed(frame("dotted")), expected)
        assert embedder.engine is engine
        gpu.set(fault)
        monkeypatch.setattr(engines, "RUN_SECONDS", 0.3 if fault == "hang" else 30)
        assert np.array_equal(embedder.embed(frame("ringed")), expected)
    assert embedder.engine.name == "onnxruntime"
    assert cause in embedder.failure


def test_the_device_serves_through_a_killed_build_and_a_failed_engine(gpu, start):
    gpu.set("slow-build")
    running = start()
    builder = int(eventually(lambda: gpu.events("build"))[0])
    assert os.getpriority(os.PRIO_PROCESS, builder) == 19
    assert gpu.events("workspace") == [str(256 * 2**20)]
    expected = running.embedder.embed(frame())
    os.kill(builder, signal.SIGKILL)
    assert "was killed" in eventually(running.problem)
    gpu.mend("slow-build")
    eventually(lambda: running.accelerated() and not running.problem())
    assert is_close(running.embedder.embed(frame()), expected)

    gpu.set("illegal-address")
    assert np.array_equal(running.embedder.embed(frame()), expected)
    gpu.mend("illegal-address")
    assert "cudaErrorIllegalAddress" in eventually(running.problem)
    eventually(lambda: running.accelerated() and not running.problem())
    assert len(gpu.events("build")) == 4


def test_a_release_gets_a_new_engine_only_if_its_graphs_are_new(gpu, state, start, bundle):
    running = start()
    eventually(running.accelerated)
    old, device = running.embedder, running.device
    device.model = device.model.with_head(replace(bundle.head))
    assert running.accelerated()
    device.model = Model(bundle, None, Classifier.load(bundle, fast=True))
    eventually(running.accelerated)
    first, *_, second = gpu.events("load")
    assert (is_alive(first), is_alive(second), len(gpu.events("load"))) == (False, True, 4)
    assert old.embed(frame()).any()
    assert not running.problem()


def test_a_stop_ends_a_build(gpu, start):
    gpu.set("slow-build")
    running = start()
    builder = eventually(lambda: gpu.events("build"))[0]
    running.close()
    assert not is_alive(builder)
    assert not running.problem()


def test_a_build_ends_with_a_killed_device(gpu):
    gpu.set("slow-build")
    script = "from dermedge.inference.tensorrt.engine import build_plan; build_plan(b'graph', 'fp32')"
    with subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(FAKES)}) as device:
        try:
            builder = eventually(lambda: gpu.events("build"))[0]
        finally:
            device.kill()
    eventually(lambda: not is_alive(builder))


def test_the_setting_keeps_tensorrt_out(gpu, start):
    running = start(back_end="onnxruntime")
    running.thread.join(30)
    assert not running.thread.is_alive()
    assert (running.embedder.engine.name, running.problem()) == ("onnxruntime", None)
