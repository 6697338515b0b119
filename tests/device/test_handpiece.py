"""The handpiece over real ptys, and keys through the real python-evdev reading kernel events from a FIFO."""

import errno
import os
import random
import select
import struct
import threading
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from dermedge.capture import nodes
from dermedge.capture.simulated import SimulatedDermoscope
from dermedge.config import Config, HandpieceConfig
from dermedge.device import Who
from dermedge.handpiece import controls, inputs, port
from dermedge.handpiece.keys import read_keys
from dermedge.handpiece.protocol import Conversation, encode
from dermedge.handpiece.wiring import probe_handpiece
from support import eventually, frame, jpeg


class Handpiece:
    """The firmware's end of a pty, behind a link like those in /dev/serial/by-id."""

    def __init__(self, link):
        self.link, self._reader = link, Conversation()
        self.plug()

    def plug(self):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.link.symlink_to(os.ttyname(self._slave))

    def unplug(self):
        self.link.unlink()
        os.close(self._master)
        os.close(self._slave)

    def write(self, data):
        os.write(self._master, data)

    def ask(self, line, expected):
        """Resend until a line that starts with `expected` comes."""

        def attempt():
            self.write(encode(line))
            data = os.read(self._master, 4096) if select.select([self._master], [], [], 0.1)[0] else b""
            return next((own for own in self._reader.lines(data) if own.startswith(expected)), None)

        return eventually(attempt, 20)

    def boot(self):
        while select.select([self._master], [], [], 0.2)[0]:
            os.read(self._master, 4096)
        self.session, self.number = self.ask("HELLO 1", "SESSION").split()[1], 0

    def press(self, button):
        self.number += 1
        self.ask(f"PRESS {self.session} {self.number} {button}", f"ACK {self.session} {self.number}")

    def shows(self, text):
        return self.ask(f"PING {self.session}", f"SHOW {text}")

    def finish(self):
        """Presses take effect in order, so all earlier ones are over when this one shows."""
        self.press("LIGHT")
        self.shows("0")
        self.press("LIGHT")
        self.shows("100")


@pytest.fixture
def handpiece(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(inputs, "BOUNCE_SECONDS", 0)
    monkeypatch.setattr(controls, "LATE_SECONDS", 60)
    handpiece = Handpiece(tmp_path / "serial")
    yield handpiece
    handpiece.unplug()


@pytest.fixture
def scene(monkeypatch):
    frames = [frame()]
    monkeypatch.setattr(SimulatedDermoscope, "grab", lambda self: frames[-1])
    return frames


@pytest.fixture
def start(make_daemon, handpiece, scene):
    with ExitStack() as stack:

        def start(**settings):
            own = HandpieceConfig(port=handpiece.link, labels={"1": "ringed", "2": "dotted", "3": "typo"}, **settings)
            daemon, stop = make_daemon(source="sim:", handpiece=own), threading.Event()
            for loop in daemon.loops[1:]:  # all but learning
                (thread := threading.Thread(target=loop, args=[stop])).start()
                stack.callback(thread.join)
            stack.callback(stop.set)
            handpiece.boot()
            return daemon

        yield start


def cases(daemon):
    return daemon.device.cases.newest(100)[::-1]


def test_the_documented_checksum():
    assert encode("123456789") == b"$123456789*29B1\n"


def test_no_flipped_bit_makes_another_line():
    line = encode("PRESS 0a1b2c3d 7 TRIGGER")
    for bit in range(8 * len(line)):
        damaged = (int.from_bytes(line, "big") ^ 1 << bit).to_bytes(len(line), "big")
        assert Conversation().lines(damaged) in ([], ["PRESS 0a1b2c3d 7 TRIGGER"])


def test_one_capture_a_press_through_noise_and_resends(start, handpiece):
    daemon, rng = start(), random.Random(0)
    for number in range(1, 6):
        line = encode(f"PRESS {handpiece.session} {number} TRIGGER")
        handpiece.write(rng.randbytes(500) + line[:9] + line + line.replace(b"TRIGGER", b"1") + line[:20])
        handpiece.press("TRIGGER")
        handpiece.write(encode(f"PRESS {handpiece.session} 1 TRIGGER") + encode(f"PRESS {handpiece.session} x 1"))
    handpiece.finish()
    assert [case.label for case in cases(daemon)] == [None] * 5


def test_a_reset_loses_no_press_and_a_replug_repeats_none(start, handpiece):
    daemon = start()
    handpiece.press("TRIGGER")
    handpiece.boot()
    handpiece.press("TRIGGER")
    handpiece.unplug()
    eventually(lambda: "plug it in" in str(daemon.status()["problems"]))
    handpiece.plug()
    handpiece.ask(f"PRESS {handpiece.session} 1 TRIGGER", f"RESET {handpiece.session}")
    handpiece.boot()
    handpiece.press("TRIGGER")
    handpiece.finish()
    assert (len(cases(daemon)), daemon.status()["problems"]) == (3, [])


def test_a_bouncing_trigger_captures_once(start, handpiece, monkeypatch):
    daemon = start()
    monkeypatch.setattr(inputs, "BOUNCE_SECONDS", 60)
    for button in ("TRIGGER", "TRIGGER", "TRIGGER", "NEXT"):
        handpiece.press(button)
    handpiece.shows("100 NEXT")
    assert len(cases(daemon)) == 1


def test_buttons_label_the_latest_capture_of_this_patient_only(start, handpiece, scene):
    daemon = start()
    for button in ("1", "TRIGGER", "TRIGGER", "1", "2"):
        handpiece.press(button)
    handpiece.shows("100 LABELLED")
    for button in ("9", "NEXT", "1"):
        handpiece.press(button)
    handpiece.finish()
    daemon.capture(Who())
    scene.append(np.zeros_like(frame()))
    handpiece.press("TRIGGER")
    handpiece.shows("100 RETAKE")
    handpiece.press("1")
    handpiece.shows("100 ERROR")
    assert [(case.examination, case.label) for case in cases(daemon)] == [
        (1, None),
        (1, "dotted"),
        (2, None),
        (2, None),
    ]


def test_a_button_does_not_label_the_previous_patient_after_an_upload_for_the_next(start, handpiece):
    daemon = start()
    daemon.capture(Who())
    daemon.device.capture(jpeg(), Who(next_patient=True))
    handpiece.press("1")
    handpiece.shows("100 ERROR")
    assert [case.label for case in cases(daemon)] == [None, None]


@pytest.mark.parametrize(("settings", "button"), [({"label_seconds": 1e-6}, "1"), ({}, "3")])
def test_an_old_case_or_an_unknown_class_gets_no_label(start, handpiece, settings, button):
    daemon = start(**settings)
    daemon.capture(Who())
    handpiece.press(button)
    handpiece.shows("100 ERROR")
    assert cases(daemon)[0].label is None


def test_the_indicator_follows_the_verdict_and_then_goes_dark(start, handpiece, scene, monkeypatch):
    daemon = start(light_percent=40)
    for pattern, signal in (("even", "STORED"), ("streaked", "REFER")):
        scene.append(frame(pattern))
        assert daemon.capture(Who()).verdict["refer"] == (signal == "REFER")
        handpiece.shows(f"40 {signal}")
    monkeypatch.setattr(controls, "SIGNAL_SECONDS", 0)
    handpiece.shows("40 IDLE")


def test_the_probe_tells_a_handpiece_from_silence_and_from_other_firmware(handpiece, monkeypatch):
    config = Config(handpiece=HandpieceConfig(port=handpiece.link))

    def probe(line):
        with ThreadPoolExecutor() as pool:
            result = pool.submit(probe_handpiece, config)
            eventually(lambda: handpiece.write(line) or result.done())
        return result.result()["handpiece"]

    assert probe(encode("HELLO 1")) is None
    assert "protocol 2" in probe(encode("HELLO 2"))
    monkeypatch.setattr(port, "SILENCE_SECONDS", 0.3)
    assert "no valid line" in probe(b"\xf8\x80 wrong baud\n")


@pytest.fixture
def key(tmp_path, monkeypatch):
    """An input node. Only its ioctls are faked, and the ENODEV that follows unplugging."""
    calls = pytest.importorskip("evdev._input")
    node, read = tmp_path / "dev/input/event7", calls.device_read_many
    node.parent.mkdir(parents=True)
    os.mkfifo(node)

    def read_while_plugged(fd):
        if not node.exists():
            raise OSError(errno.ENODEV, "No such device")
        return read(fd)

    monkeypatch.setattr(calls, "device_read_many", read_while_plugged)
    monkeypatch.setattr(calls, "ioctl_devinfo", lambda fd: (3, 1, 1, 1, "pedal", "", ""))
    for name in ("capabilities", "EVIOCGVERSION", "EVIOCGEFFECTS", "EVIOCGRAB"):
        monkeypatch.setattr(calls, f"ioctl_{name}", lambda *_: {})
    return node


def test_a_pedal_triggers_once_a_press_despite_bounce_and_repeat(key):
    bounce = [(0, 1), (3, 0), (6, 1)]
    held = [(ms, 2) for ms in range(500, 900, 33)]
    release = [(1500, 0), (1504, 1), (1508, 0)]
    events = [*bounce, *held, *release, (2000, 1), (2100, 0)]
    presses = []
    with closing(read_keys(key, presses.append)) as connection:
        next(connection)
        scan = struct.pack("llHHi", 50, 0, 4, 4, 1)
        key.write_bytes(
            scan + b"".join(struct.pack("llHHi", 99 + ms // 1000, ms % 1000 * 1000, 1, 48, v) for ms, v in events)
        )
        next(connection)
        assert presses == ["TRIGGER"] * 2
        key.write_bytes(scan)
        key.unlink()
        with pytest.raises(inputs.HandpieceError, match="plug it in"):
            next(connection)


def test_only_the_source_camera_s_snapshot_button_is_opened(key, tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "ROOT", tmp_path)
    for name in ("video0/device/input/input3/event3", "video2/device/input/input9/event7"):
        (tmp_path / "sys/class/video4linux" / name).mkdir(parents=True)
    (tmp_path / "dev/video2").touch()
    (link := tmp_path / "by-id").symlink_to(tmp_path / "dev/video2")
    assert probe_handpiece(Config(source=f"usb:{link}")) == {"snapshot button": None}
    assert probe_handpiece(Config(source=f"usb:{link}", handpiece=HandpieceConfig(snapshot_button=False))) == {}
