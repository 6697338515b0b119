#!/usr/bin/python3 -I
"""Install or upgrade dermedge as a systemd service, from this checkout.

Every run builds a new virtual environment beside the one in use, and switches to it only when it is whole. If the
service then does not come up, everything is put back. Settings and state are kept.
"""

import argparse
import fcntl
import importlib.metadata
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

if sys.version_info < (3, 10) or sys.maxsize < 2**32:
    sys.exit("install.py: error: dermedge needs a 64-bit system with Python 3.10 or later")

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT / "runtime"))
sys.dont_write_bytecode = True  # root leaves nothing in the user's checkout

from dermedge.boards import BOARDS, Board, detect  # noqa: E402
from dermedge.files import write_atomically  # noqa: E402

OPENCV_WHEELS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")
GROUPS = "video,render,dialout,input"
SETTLE_SECONDS = 3  # how long a service must stay up to count as started
KIOSK = "dermedge-kiosk"
# By the command that each brings. cage does not start without Xwayland, yet does not depend on it.
KIOSK_PACKAGES = {"cage": "cage", "Xwayland": "xwayland", "chromium": "chromium", "chvt": "kbd"}
MODEL_LINE = 'model = "model.bundle"'
# Run by the new runtime: fails on settings that it would refuse, and prints the port and whether it has work.
CHECK_DEVICE = """
import pathlib, sys
from dermedge import Classifier, DermedgeError, config, daemon
from dermedge.settings import load
try:
    settings = load(config.Config, pathlib.Path(sys.argv[1]), {})
    if settings.model:
        Classifier.load(settings.model)
except DermedgeError as error:
    sys.exit(str(error))
print(settings.port, bool(settings.model or settings.fleet))
"""


class InstallError(Exception):
    pass


def constraints(board: Board, system_numpy: str | None) -> list[str]:
    """What pip is held to. The system's picamera2, OpenCV and TensorRT are compiled against the system's NumPy."""
    lines = [f"{wheel}<0" for wheel in OPENCV_WHEELS]  # no such version: a wheel would shadow the system's OpenCV
    if system_numpy:
        too_old = tuple(map(int, system_numpy.split(".")[:2])) < (1, 24)
        # JetPack 6 has 1.21. It stays, and the environment gets a later 1.x, which loads modules built for it.
        lines.append("numpy<2" if too_old else f"numpy=={system_numpy}")
    if board.cuda:
        # Its wheel holds a CUDA runtime, which should be no newer than the board's driver.
        lines += [f"cuda-python=={board.cuda}.*", f"cuda-bindings=={board.cuda.partition('.')[0]}.*"]
    return lines


def run(*command: object, **options: object) -> str:
    """What the command printed; its errors go to the terminal."""
    words = list(map(str, command))
    try:
        return subprocess.run(words, check=True, text=True, stdout=subprocess.PIPE, **options).stdout
    except subprocess.CalledProcessError as error:
        raise InstallError(f"`{' '.join(words[:2])}` failed with status {error.returncode}") from None


def say(text: str) -> None:
    print(text, flush=True)


class Installer:
    def __init__(self, root: Path, board: Board | None, kiosk: bool) -> None:
        """With no `board`, for the host."""
        self.root, self.board = root, board
        self.name = "dermedge" if board else "dermedge-host"
        self.home, self.state = root / "opt" / self.name, root / "var/lib" / self.name
        self.current = self.home / "current"
        self.config = root / "etc/dermedge" / ("device.toml" if board else "host.toml")
        self.units = root / "etc/systemd/system"
        self.kiosk = bool(board) and (kiosk or (self.units / f"{KIOSK}.service").exists())
        self.port = ""
        self.undo = ExitStack()

    def install(self, model: Path | None) -> None:
        self.home.mkdir(parents=True, exist_ok=True)
        with (self.home / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InstallError("another installation is under way") from None
            self.add_system_packages()
            self.add_user(self.name, f"/var/lib/{self.name}", *(["--groups", GROUPS] if self.board else []))
            # Before the first start, since `join` and `init` give what they write to this folder's owner.
            self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            run("chown", f"{self.name}:", self.state)
            try:
                with self.undo:
                    venv = self.build()
                    serves = self.configure(venv, model) or self.is_ready()  # on a release that it kept
                    if self.kiosk:
                        self.add_kiosk(venv)
                    self.switch(venv, serves)
                    if self.kiosk:
                        run("systemctl", "enable", f"{KIOSK}.service")
                    self.undo.pop_all()
            except InstallError as error:
                kept = "the runtime that was there stays" if self.current.exists() else "no runtime was installed"
                raise InstallError(f"{error}; {kept}") from None
            finally:
                for leftover in self.home.glob("runtime-*"):
                    if leftover.name != self.current.resolve().name:
                        shutil.rmtree(leftover)
        if serves:
            say(f"{self.name} is running. Its settings are in {self.config}.")
        else:
            say("Installed, and not started: it has no model. Go on with `sudo dermedge join FILE`,")
            say("or run this again with --model BUNDLE.")
        if self.kiosk:
            say("From the next boot, the console takes the screen.")

    def add_system_packages(self) -> None:
        wanted = {"ensurepip": "python3-venv", **(self.board.packages if self.board else {})}
        missing = [package for module, package in wanted.items() if not importlib.util.find_spec(module)]
        missing += [package for command, package in KIOSK_PACKAGES.items() if self.kiosk and not shutil.which(command)]
        if missing:
            say(f"Installing {', '.join(missing)} with apt")
            quiet = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
            run("apt-get", "update", env=quiet)
            run("apt-get", "install", "--yes", "--no-upgrade", "--no-install-recommends", *missing, env=quiet)
            importlib.invalidate_caches()

    def add_user(self, name: str, home: str, *options: str) -> None:
        command = ["useradd", "--system", "--user-group", "--shell", "/usr/sbin/nologin", "--no-create-home"]
        command += ["--home-dir", home, *options, name]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode not in (0, 9):  # 9: the user exists
            raise InstallError(result.stderr.strip())

    def add_kiosk(self, venv: Path) -> None:
        self.add_user(KIOSK, f"/run/{KIOSK}", "--groups", "video,render")
        unit = self.units / f"{KIOSK}.service"
        if not unit.exists() and not (self.state / "access/pin.hash").exists():
            say("The console needs a PIN of 4 to 12 digits, to lock when it is idle")
            run(venv / "bin/dermedge", "pin", "--config", self.config)
        self.put(unit, (CHECKOUT / "systemd" / unit.name).read_text().replace(":8750/", f":{self.port}/").encode())

    def build(self) -> Path:
        venv = Path(tempfile.mkdtemp(prefix="runtime-", dir=self.home))
        venv.chmod(0o755)
        say(f"Building {venv}")
        run(sys.executable, "-Im", "venv", *(["--system-site-packages"] if self.board else []), venv)
        numpy = next((found.version for found in importlib.metadata.distributions(name="numpy")), None)
        limits = venv / "constraints.txt"
        limits.write_text("\n".join(constraints(self.board, numpy) if self.board else []))
        extra = "[host]" if not self.board else "[jetson]" if self.board.cuda else ""
        # -I: what lies in root's own site-packages would satisfy pip, and be out of the service's sight.
        pip = [venv / "bin/python", "-Im", "pip", "install", "--only-binary=:all:", "--constraint", limits]
        result = subprocess.run([*pip, f".{extra}"], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
        if result.returncode:
            print(*result.stdout.splitlines()[-15:], sep="\n", file=sys.stderr)  # where pip explains a conflict
            raise InstallError("pip could not install the runtime, for the reason above")
        return venv

    def configure(self, venv: Path, model: Path | None) -> bool:
        """Whether the settings give the service something to do."""
        if not self.config.exists():
            profile = CHECKOUT / "device_config" / f"{self.board.name if self.board else 'host'}.toml"
            write_atomically(self.config, profile.read_bytes())
        if not self.board:
            return True
        if model:
            lines = self.config.read_bytes().splitlines(keepends=True)
            bare = [line.strip() for line in lines]
            if MODEL_LINE.encode() not in bare:
                if f"# {MODEL_LINE}".encode() not in bare:
                    raise InstallError(f"--model needs the line `{MODEL_LINE}` at the top of {self.config}")
                lines[bare.index(f"# {MODEL_LINE}".encode())] = f"{MODEL_LINE}\n".encode()
                self.undo.callback(self.config.write_bytes, self.config.read_bytes())
                self.config.write_bytes(b"".join(lines))  # in place, to keep its owner and mode
            self.put(self.config.with_name("model.bundle"), model.read_bytes())
        try:
            *_, self.port, serves = run(venv / "bin/python", "-Ic", CHECK_DEVICE, self.config).split()
            return serves == "True"
        except InstallError:
            raise InstallError(f"the new runtime cannot run with {self.config}, for the reason above") from None

    def switch(self, venv: Path, start: bool) -> None:
        was_ready = self.is_ready()
        if self.current.exists():
            if self.show("ActiveState") in ("active", "activating"):
                self.restart_on_undo()
            self.systemctl("stop")
            self.keep_database(venv)
        self.undo.callback(run, "systemctl", "daemon-reload")
        self.put(self.units / f"{self.name}.service", (CHECKOUT / f"systemd/{self.name}.service").read_bytes())
        if self.board and self.board.cuda:
            self.put(self.units / "dermedge.service.d/jetson.conf", (CHECKOUT / "systemd/jetson.conf").read_bytes())
        self.link(self.root / "usr/local/bin" / self.name, self.current / "bin" / self.name)
        os.sync()  # a power cut must not find the link on the disk, and the environment not
        self.link(self.current, venv)
        run("systemctl", "daemon-reload")
        if start:
            self.undo.callback(self.systemctl, "stop")
            if not self.starts() or (was_ready and not self.is_ready()):
                raise InstallError(f"the new runtime did not start (see `journalctl -u {self.name}`)")
            self.systemctl("enable")

    def restart_on_undo(self) -> None:
        """Last of all, when the model and the settings are back too."""
        earlier = self.undo.pop_all()
        self.undo.callback(self.systemctl, "start")
        self.undo.push(earlier)

    def keep_database(self, venv: Path) -> None:
        """A runtime refuses a database that a later one has migrated, so going back needs a copy."""

        def schemas(runtime: Path) -> int:
            return len(list(runtime.glob(f"lib/*/site-packages/{self.name.replace('-', '_')}/*/schemas/*.sql")))

        def restore() -> None:
            for file in self.state.glob("*.sqlite-journal"):
                file.unlink()
            run("cp", "--archive", "--remove-destination", "--", *copies.iterdir(), self.state)

        if schemas(venv) > schemas(self.current) and (files := list(self.state.glob("*.sqlite*"))):
            # Named like a runtime, so that it goes with the leftovers: a copy must not outlive an erasure.
            copies = Path(tempfile.mkdtemp(prefix="runtime-state-", dir=self.home))
            run("cp", "--archive", "--", *files, copies)
            self.undo.callback(restore)

    def starts(self) -> bool:
        say(f"Starting {self.name}")
        try:
            self.systemctl("start")  # returns once the service has said that it is ready
        except InstallError:
            return False
        process = self.show("MainPID")
        time.sleep(SETTLE_SECONDS)
        return self.show("ActiveState") == "active" and self.show("MainPID") == process

    def is_ready(self) -> bool:
        """Whether a device can classify. One that cannot load its release starts all the same, to fetch it again."""
        if not self.board or not self.current.exists():
            return False
        command = [self.current / "bin/dermedge", "status", "--json", "--config", self.config]
        try:
            return json.loads(run(*command, stderr=subprocess.DEVNULL))["ready"]
        except (InstallError, OSError):
            return False

    def systemctl(self, verb: str, *options: str) -> str:
        return run("systemctl", verb, *options, f"{self.name}.service")

    def show(self, name: str) -> str:
        return self.systemctl("show", "--value", f"--property={name}").strip()

    def put(self, path: Path, data: bytes) -> None:
        if path.exists():
            self.undo.callback(write_atomically, path, path.read_bytes())
        else:
            self.undo.callback(path.unlink, missing_ok=True)
        write_atomically(path, data)

    def link(self, path: Path, target: Path) -> None:
        def point(to: Path) -> None:
            draft = path.with_name(f".{path.name}.new")
            draft.unlink(missing_ok=True)
            draft.symlink_to(to)
            draft.replace(path)

        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            self.undo.callback(point, path.readlink())
        else:
            self.undo.callback(path.unlink, missing_ok=True)
        point(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, metavar="BUNDLE", help="a bundle to serve, until a host sends another")
    parser.add_argument("--board", choices=BOARDS, help="instead of the one detected")
    parser.add_argument("--host", action="store_true", help="install the fleet's host instead of a device")
    parser.add_argument("--kiosk", action="store_true", help="show the console on this machine's screen, with a PIN")
    about_root = "for tests: put the files under DIR; apt-get, useradd, chown and systemctl still come from PATH"
    parser.add_argument("--root", type=Path, default=Path("/"), metavar="DIR", help=about_root)
    args = parser.parse_args()
    if args.host and (args.model or args.board or args.kiosk):
        parser.error("--model, --board and --kiosk are for a device")
    if args.model and not args.model.is_file():
        parser.error(f"--model: {args.model} is not a file")
    if args.root == Path("/") and os.geteuid():
        parser.error("run this with sudo")
    if not shutil.which("systemctl"):
        parser.error("this machine has no systemd; use `pip install .` and `dermedge run`")
    if sys.prefix != sys.base_prefix:
        parser.error("run this with the system's Python, not that of a virtual environment")
    os.umask(0o022)  # the service's user must be able to read what root installs
    for number in (signal.SIGTERM, signal.SIGHUP):  # a dropped SSH connection also puts everything back
        signal.signal(number, signal.default_int_handler)
    root = args.root.resolve()
    board = None if args.host else BOARDS[args.board] if args.board else detect(root)
    if args.kiosk and board.cuda:
        parser.error("--kiosk needs Debian's chromium, which JetPack lacks; see docs/jetson.md")
    say(f"Installing the device for {board.name}" if board else "Installing the host")
    try:
        Installer(root, board, args.kiosk).install(args.model)
    except (InstallError, OSError) as error:
        sys.exit(f"install.py: error: {error}")
    except KeyboardInterrupt:
        sys.exit("install.py: interrupted; the runtime that was there, if any, stays")


if __name__ == "__main__":
    main()
