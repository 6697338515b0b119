"""Helpers that tests share. Nothing here needs the host, so that the device's tests run without it."""

import socket
import subprocess
import sys
import time
import zlib
from contextlib import suppress

import numpy as np
from PIL import Image

from dermedge.capture.synthetic import PATTERNS, draw_lesion
from dermedge.console.client import Client, DaemonError
from dermedge.device import Who
from dermedge.inference.images import encode
from dermedge.learning.groups import is_held_back

*CLASSES, NEW_CLASS = PATTERNS
BENIGN = ("even", "dotted")


def frame(pattern="even", seed=0, size=224, clinic=0):
    """A drawn lesion; or, for "report" and "tiles", something that is not skin."""
    rng = np.random.default_rng([seed, zlib.crc32(pattern.encode())])
    if pattern == "tiles":
        return np.asarray(
            Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize((size, size), Image.NEAREST)
        )
    if pattern == "report":
        ink = (rng.random((56, 28)) < 0.6) & (np.arange(56)[:, None] % 3 == 0)
        page = Image.fromarray(np.where(ink, 30, 235).astype(np.uint8)).resize((size, size), Image.NEAREST)
        return np.asarray(page.convert("RGB"))
    return draw_lesion(pattern, rng, size, clinic)


def jpeg(*args, **kwargs):
    return encode(frame(*args, **kwargs))


def write_classes(folder, each, first_seed=0, patterns=CLASSES):
    for pattern in patterns:
        (folder / pattern).mkdir(parents=True)
        for seed in range(first_seed, first_seed + each):
            (folder / pattern / f"{seed}.jpg").write_bytes(jpeg(pattern, seed))
    return folder


def patients(prefix, count, held_back=False):
    """Patient references that all fall on one side of the hold-back."""
    references = (f"{prefix}-{number}" for number in range(50 * count + 50))
    return [name for name in references if is_held_back(f"patient_id={name}") == held_back][:count]


def teach(device, pattern, count, label=None, prefix=None, held_back=False, clinic=1):
    """Capture and label `count` patients on an in-process Device. Returns the case numbers."""
    numbers = []
    for patient in patients(prefix or pattern, count, held_back):
        case = device.capture(jpeg(pattern, zlib.crc32(patient.encode()), clinic=clinic), Who(patient))
        numbers.append(device.label(case.number, label or pattern, new_class=True).number)
    return numbers


def run(module, *args, **options):
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(DaemonError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


class Service:
    """A child process that a test can stop, kill and start again."""

    def __init__(self, log, *command, env=None):
        self._log, self._command, self._env = log, list(map(str, command)), env
        self.start()

    def start(self):
        with self._log.open("ab") as output:
            self.process = subprocess.Popen(self._command, stdout=output, stderr=output, env=self._env)

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()


class RunningDaemon(Service):
    def __init__(self, folder, *args, settings="", env=None):
        folder.mkdir(exist_ok=True)
        self.port, self.config, self.state = free_port(), folder / "device.toml", folder / "state"
        self.config.write_text(f'state = "state"\nport = {self.port}\n{settings}')
        self.client = Client(self.port)
        command = [sys.executable, "-m", "dermedge", "run", "--config", self.config, *args]
        super().__init__(folder / "daemon.log", *command, env=env)

    def start(self):
        super().start()
        eventually(lambda: self.process.poll() is not None or self.client.status())
        assert self.process.poll() is None, self.log

    def cli(self, *args):
        return run("dermedge", *args, "--port", self.port)
