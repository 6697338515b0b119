"""Real capture processes and real OpenCV; only the cameras are faked, by tests/fake_cameras."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pytest

from dermedge.capture import camera as supervision
from dermedge.capture import nodes, process
from dermedge.capture.camera import Camera
from dermedge.capture.probe import probe_source
from dermedge.capture.uri import parse
from dermedge.config import CameraConfig
from dermedge.errors import ConfigError, SourceError
from dermedge.problems import Problems
from support import eventually, frame


class Rig:
    def __init__(self, folder):
        self.folder, self.problems = folder, Problems()
        self.node = folder / "dev/v4l/by-id/usb-Dermoscope-video-index0"
        self.node.parent.mkdir(parents=True)
        self.node.touch()
        (folder / "notes").touch()
        self.show(frame())

    def show(self, *frames):
        np.save(self.folder / "draft.npy", np.stack(frames))
        (self.folder / "draft.npy").replace(self.folder / "scene.npy")

    def noted(self, key):
        notes = map(json.loads, (self.folder / "notes").read_text().splitlines())
        return [note[str(key)] for note in notes if str(key) in note]

    @property
    def problem(self):
        return self.problems.current.get("source", "")


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMERA_RIG", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "fake_cameras"), prepend=os.pathsep)
    monkeypatch.setattr(nodes, "ROOT", tmp_path)
    monkeypatch.setattr(supervision, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(process, "CLOSE_SECONDS", 0.3)
    return Rig(tmp_path)


@pytest.fixture
def start(rig):
    with ExitStack() as stack:

        def start(uri="usb:", **settings):
            camera = Camera(parse(str(uri)), CameraConfig(**{"timeout_seconds": 30, **settings}), rig.problems)
            stop = threading.Event()
            (thread := threading.Thread(target=camera.run, args=[stop])).start()
            stack.callback(thread.join)
            stack.callback(stop.set)
            return camera

        yield start


def gives_frames(camera):
    try:
        return camera.grab().shape
    except SourceError:
        return None


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("uri", ["usb:", "picamera2:"])
def test_a_capture_is_the_sharpest_rgb_frame_from_after_the_trigger(rig, start, uri):
    rig.show(np.random.default_rng(0).integers(0, 255, (224, 224, 3), np.uint8))  # would win any burst
    camera = start(uri)
    camera.grab()
    sharp = frame("dotted")
    rig.show(*(cv2.blur(sharp, (size, size)) for size in (9, 3, 1, 5, 7)))
    assert np.array_equal(camera.grab(), sharp)


def test_the_camera_is_decoded_only_while_watched_and_no_old_preview_frame_is_captured(rig, start):
    camera = start()
    assert np.array_equal(camera.grab(preview=True), frame())
    eventually(lambda: len(rig.noted("decoded")) > 3)

    def rests():
        decoded = len(rig.noted("decoded"))
        time.sleep(1)
        return len(rig.noted("decoded")) == decoded

    eventually(rests)
    rig.show(later := frame("ringed"))
    assert np.array_equal(camera.grab(), later)
    assert np.array_equal(camera.grab(preview=True), later)
    assert np.array_equal(camera.grab(), later)


def test_unplugging_is_reported_and_only_the_same_camera_ends_it(rig, start):
    rig.node.unlink()
    camera = start()
    eventually(lambda: "no camera at" in rig.problem)
    rig.node.touch()
    eventually(lambda: not rig.problem)
    assert not rig.noted("decoded")
    rig.node.with_name("usb-A-Webcam-video-index0").touch()
    rig.node.unlink()
    eventually(lambda: f"no camera at {rig.node}" in rig.problem)
    with pytest.raises(SourceError, match="plug it in"):
        camera.grab()
    rig.node.touch()
    eventually(lambda: not rig.problem)
    (rig.folder / "damaged").touch()
    assert np.array_equal(camera.grab(), frame())


def test_a_hung_or_crashed_camera_is_restarted(rig, start):
    camera = start(timeout_seconds=1)
    eventually(lambda: gives_frames(camera))
    (rig.folder / "hang").touch()
    with pytest.raises(SourceError, match="hangs"):
        camera.grab()
    hung = rig.noted("pid")[-1]
    eventually(lambda: "hangs" in rig.problem and not running(hung))
    (rig.folder / "hang").unlink()
    eventually(lambda: gives_frames(camera))
    os.kill(rig.noted("pid")[-1], signal.SIGSEGV)
    eventually(lambda: "crashed" in rig.problem)
    eventually(lambda: gives_frames(camera) and not rig.problem)


def test_processes_that_cannot_be_killed_block_nothing_and_do_not_pile_up(rig, start, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "kill", lambda self: None)
    monkeypatch.setattr(supervision, "MAX_STUCK", 1)
    camera = start(timeout_seconds=1)
    eventually(lambda: gives_frames(camera))
    (rig.folder / "hang").touch()
    eventually(lambda: "stuck in the kernel" in rig.problem)
    (rig.folder / "hang").unlink()
    eventually(lambda: gives_frames(camera))


def test_the_capture_process_closes_on_a_stop_and_dies_with_a_killed_daemon(rig, start_daemon, bundle_file):
    daemon = start_daemon("--model", bundle_file, "--source", f"usb:{rig.node}")
    assert eventually(daemon.client.capture)["verdict"]["status"] == "ok"
    assert daemon.stop() == 0
    assert rig.noted("closed")
    daemon.start()
    eventually(daemon.client.capture)
    child = rig.noted("pid")[-1]
    maps = Path(f"/proc/{child}/maps").read_text()
    assert "memfd:dermedge-frames" in maps
    assert "onnxruntime" not in maps
    os.kill(child, signal.SIGSTOP)  # so that it cannot notice anything by itself
    daemon.kill()
    eventually(lambda: not running(child), 10)


def test_locks_hold_what_the_camera_had_reached_at_the_first_capture(rig, start):
    for uri in ("usb:", "picamera2:"):
        camera = start(uri, exposure="lock", white_balance="lock")
        camera.grab()
        camera.grab()
    assert rig.noted(cv2.CAP_PROP_AUTO_EXPOSURE) == [3, 1]
    assert rig.noted(cv2.CAP_PROP_AUTO_WB) == [1, 0]
    assert [rig.noted(name) for name in ("ExposureTime", "AnalogueGain", "ColourGains")] == [
        [7000],
        [1.5],
        [[1.8, 1.4]],
    ]


def test_fixed_values_are_given_in_each_library_s_units(rig):
    assert probe_source("usb:", CameraConfig(exposure=8)) == "usb: gives frames of 224x224"
    probe_source("picamera2:0", CameraConfig(exposure=8, white_balance=5000))
    assert rig.noted(cv2.CAP_PROP_EXPOSURE) == [80]
    assert (rig.noted("ExposureTime"), rig.noted("ColourTemperature")) == ([8000], [5000])


@pytest.mark.parametrize(
    ("uri", "settings", "cause"),
    [
        ("usb:", {"exposure": 90}, "does not take this camera.exposure"),
        ("usb:", {"white_balance": 5000}, "does not take this camera.white_balance"),
        ("picamera2:1", {}, "No camera number 1"),
        (__file__, {}, "not a video"),
    ],
)
def test_the_probe_names_the_cause(rig, uri, settings, cause):
    with pytest.raises(SourceError, match=cause):
        probe_source(uri, CameraConfig(**settings))


@pytest.mark.skipif(bool(re.search(r"GStreamer:\s+YES", cv2.getBuildInformation())), reason="needs an OpenCV wheel")
def test_an_opencv_wheel_is_named_as_what_breaks_csi():
    with pytest.raises(SourceError, match="uninstall opencv-python"):
        probe_source("csi:", CameraConfig())


def test_a_video_file_plays_in_rgb_and_repeats(rig, start):
    path, sharp = rig.folder / "a clip: 1.avi", frame("dotted")
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (224, 224))
    for size in (9, 1, 7):
        writer.write(cv2.blur(sharp, (size, size))[..., ::-1].copy())
    writer.release()
    camera = start(path)
    for _ in range(3):
        taken = camera.grab().astype(int)
        assert np.abs(taken - sharp).mean() < min(4, np.abs(taken - cv2.blur(sharp, (7, 7))).mean())


@pytest.mark.parametrize("uri", ["usb:video0", "csi:0 ! fakesink", "picamera2:-1", "sim:1", "usb", "/no/such/folder"])
def test_a_bad_source_is_refused(uri):
    with pytest.raises(ConfigError, match=r"^source: "):
        parse(uri)


def test_camera_numbers():
    assert [*map(parse, ["usb:2", "csi:", "picamera2://1"])] == [
        ("usb", "/dev/video2"),
        ("csi", "0"),
        ("picamera2", "1"),
    ]
