"""The installer, with real virtual environments and pip, under a temporary root. pip needs an index for hatchling."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from dermedge.boards import BOARDS, detect
from dermedge.config import Config
from dermedge.console.client import Client
from dermedge.settings import load
from dermedge.web.credentials import Credentials
from support import free_port, jpeg

REPOSITORY = Path(__file__).parents[2]
JETPACK_6 = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the installer is for systemd")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def replace(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


class Machine:
    """A root, a checkout, and a system Python whose site-packages hold what the tests' own environment holds."""

    def __init__(self, folder):
        self.root, self.checkout, self.port = folder / "root", folder / "check out", free_port()
        self.client, self.config = Client(self.port), self.root / "etc/dermedge/device.toml"
        for name in ("runtime", "trainer_host", "systemd", "device_config"):
            shutil.copytree(REPOSITORY / name, self.checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(REPOSITORY / name, self.checkout)
        project = self.checkout / "pyproject.toml"  # these extras would be gigabytes of downloads
        project.write_text(re.sub(r"(?ms)^(host|jetson) = \[.*?\]( +#[^\n]*)?$", r"\1 = []", project.read_text()))
        for profile in (self.checkout / "device_config").glob("*.toml"):
            text = profile.read_text().replace('"/var/lib', f'"{self.root}/var/lib').replace("\nsource", "\n# source")
            text = text.replace("8751", str(free_port()))
            profile.write_text(text.replace("8750", str(self.port)).replace(":1883", f":{free_port()}"))
        self._make_python(folder / "usr")
        for command in ("apt-get", "useradd", "chown", "systemctl"):
            words = shlex.join([sys.executable, str(REPOSITORY / "tests/fake_system.py"), str(self.root), command])
            write(self.python.with_name(command), f'#!/bin/sh\nexec {words} "$@"\n')
            self.python.with_name(command).chmod(0o755)
        self.root.mkdir()
        self.env = {**os.environ, "PATH": f"{self.python.parent}:{os.environ['PATH']}"}

    def _make_python(self, prefix):
        standard = Path(sysconfig.get_path("stdlib"))
        self.python, library = prefix / "bin/python3", prefix / "lib" / standard.name
        self.python.parent.mkdir(parents=True)
        shutil.copy(Path(sys.executable).resolve(), self.python)
        library.mkdir(parents=True)
        for entry in standard.iterdir():
            if entry.name != "site-packages":
                (library / entry.name).symlink_to(entry)
        packages = Path(self.ask(self.python, "import site; print(site.getsitepackages()[0])"))
        packages.mkdir(parents=True)
        for entry in Path(np.__file__).parents[1].iterdir():
            if not any(word in entry.name for word in ("dermedge", "cv2", "opencv", "tensorrt", "cuda", "nvidia")):
                (packages / entry.name).symlink_to(entry)

    def ask(self, python, code):
        return subprocess.run([python, "-Ic", code], capture_output=True, text=True, check=True).stdout.strip()

    def install(self, *args, typed=""):
        command = [self.python, "-I", self.checkout / "systemd/install.py", "--root", self.root, *args]
        return subprocess.run(
            command, input=typed, capture_output=True, text=True, env=self.env, umask=0o077, timeout=600
        )

    def version(self):
        command = [self.root / "usr/local/bin/dermedge", "--version"]
        return subprocess.run(command, capture_output=True, text=True).stdout.split()[-1]

    def set_version(self, version):
        project = self.checkout / "pyproject.toml"
        replace(project, next(line for line in project.read_text().splitlines() if line.startswith("version")), version)

    @property
    def calls(self):
        return (self.root / "calls.log").read_text()

    @property
    def runtimes(self):
        return list(self.root.glob("opt/*/runtime-*"))


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path)
    yield made
    subprocess.run([made.python.with_name("systemctl"), "stop"], check=True)


def test_install_upgrade_and_failed_upgrade_keep_settings_and_cases(machine, bundle_file):
    write(machine.root / "proc/device-tree/model", "Raspberry Pi 5 Model B Rev 1.0\0")
    result = machine.install("--model", bundle_file, "--kiosk", typed="2468\n")
    assert result.returncode == 0, result.stderr
    assert "Raspberry Pi 5" in machine.config.read_text()
    assert "python3-picamera2" in machine.calls and "systemctl enable dermedge.service" in machine.calls
    assert "systemctl enable dermedge-kiosk.service" in machine.calls and "chown dermedge:" in machine.calls
    assert f":{machine.port}/" in (machine.root / "etc/systemd/system/dermedge-kiosk.service").read_text()
    assert Credentials(machine.root / "var/lib/dermedge").accepts("pin", "2468")
    (runtime,) = machine.runtimes
    assert all(path.stat().st_mode & 0o004 for path in (runtime, runtime / "bin/dermedge", machine.config))
    assert "/usr/" in machine.ask(runtime / "bin/python", "import numpy; print(numpy.__file__)")
    case = machine.client.capture(jpeg())["number"]

    machine.config.write_text(settings := machine.config.read_text() + "\n# the clinic's own note\n")
    machine.set_version('version = "98"')
    result = machine.install()
    assert result.returncode == 0, result.stderr
    assert machine.version() == "98" and machine.runtimes != [runtime]
    (runtime,) = machine.runtimes

    # This one migrates the database, which version 98 would then refuse, and dies before it is ready.
    machine.set_version('version = "99"')
    schemas = machine.checkout / "runtime/dermedge/store/schemas"
    write(schemas / f"{len(list(schemas.iterdir())) + 1}.sql", "CREATE TABLE later (x)")
    replace(machine.checkout / "runtime/dermedge/service.py", 'notify("READY=1")', "os._exit(3)")
    replace(machine.checkout / "systemd/dermedge.service", "RestartSec=5", "RestartSec=99")
    result = machine.install()
    assert result.returncode == 1 and "did not start" in result.stderr and "Traceback" not in result.stderr
    assert machine.version() == "98" and machine.runtimes == [runtime]
    assert "RestartSec=5" in (machine.root / "etc/systemd/system/dermedge.service").read_text()
    assert machine.config.read_text() == settings
    assert [found["number"] for found in machine.client.cases()] == [case]


def test_host_is_installed_and_started(machine):
    result = machine.install("--host")
    assert result.returncode == 0, result.stderr
    assert "with host_key" in (machine.root / "journal").read_text()
    assert "systemctl enable dermedge-host.service" in machine.calls and "--groups" not in machine.calls


def test_jetson_with_no_model_is_installed_and_not_started(machine):
    write(machine.root / "etc/nv_tegra_release", JETPACK_6)
    result = machine.install()
    assert result.returncode == 0 and "not started" in result.stdout, result.stderr
    assert "libopencv-python" in machine.calls and "python3-libnvinfer" in machine.calls
    assert "systemctl start" not in machine.calls and "systemctl enable" not in machine.calls
    assert (machine.root / "etc/systemd/system/dermedge.service.d/jetson.conf").exists()


@pytest.mark.parametrize(
    ("needs", "held_to"),
    [(f"numpy!={np.__version__}", f"numpy=={np.__version__}"), ("opencv-python-headless", "opencv-python-headless<0")],
)
def test_runtime_that_would_shadow_the_system_s_numpy_or_opencv_is_refused(machine, needs, held_to):
    replace(machine.checkout / "pyproject.toml", "dependencies = [", f'dependencies = ["{needs}",')
    result = machine.install("--board", "jetpack6")
    assert result.returncode == 1 and held_to in result.stderr
    assert not machine.runtimes and not (machine.root / "etc").exists()


def test_damaged_model_is_refused_and_the_settings_stay(machine, tmp_path):
    write(machine.config, settings := '# model = "model.bundle"\n')
    write(tmp_path / "bad.bundle", "not a bundle")
    result = machine.install("--model", tmp_path / "bad.bundle")
    assert result.returncode == 1 and "not a dermedge bundle" in result.stderr
    assert list(machine.config.parent.iterdir()) == [machine.config] and machine.config.read_text() == settings
    assert not machine.runtimes


@pytest.mark.parametrize(
    ("file", "text", "board"),
    [
        ("proc/device-tree/model", "Raspberry Pi 4 Model B Rev 1.4\0", "pi4"),
        ("proc/device-tree/model", "Raspberry Pi Compute Module 5 Rev 1.0\0", "pi5"),
        ("proc/device-tree/model", "Raspberry Pi 3 Model B Rev 1.2\0", "generic"),
        ("etc/nv_tegra_release", JETPACK_6, "jetpack6"),
        ("etc/nv_tegra_release", "# R39 (release), REVISION: 2.0", "jetpack7"),
        ("etc/nv_tegra_release", "# R35 (release), REVISION: 4.1", "generic"),
    ],
)
def test_board_is_detected(tmp_path, file, text, board):
    write(tmp_path / file, text)
    assert detect(tmp_path) is BOARDS[board]


@pytest.mark.parametrize("board", BOARDS)
def test_profile_is_valid_as_it_is_and_with_every_example_enabled(tmp_path, board):
    profile = REPOSITORY / "device_config" / f"{board}.toml"
    assert load(Config, profile, {}).state == Path("/var/lib/dermedge")
    enabled = re.sub(r"(?m)^# (?=\w+ = |\[)", "", profile.read_text())
    write(tmp_path / "device.toml", enabled)
    settings = load(Config, tmp_path / "device.toml", {})
    assert settings.model and settings.handpiece.pedal and settings.camera.size
