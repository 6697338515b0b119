"""Runs each check in a process of its own, so that a library which crashes or hangs costs only that check."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dermedge import config
from dermedge.console.client import Client, DaemonError
from dermedge.doctor.checks import CHECKS
from dermedge.doctor.finding import Finding, Situation
from dermedge.errors import ConfigError
from dermedge.settings import SYSTEM_CONFIG, load

CHECK_SECONDS = 150
REINSTALL = "run systemd/install.py again, or reinstall the library named here"


def examine(path: Path | None) -> Iterator[Finding]:
    path, situation = path or (SYSTEM_CONFIG if SYSTEM_CONFIG.exists() else None), Situation(None)
    if not path:
        yield Finding("settings", "advice", f"there is no {SYSTEM_CONFIG}", "run systemd/install.py, or give --config")
    else:
        try:
            port = load(config.Config, path, {}).port
        except ConfigError as error:
            yield Finding("settings", "failed", str(error), "correct the file; the checks below go without it")
        else:
            yield Finding("settings", "ok", str(path))
            situation.config = str(path.absolute())
            try:
                situation.daemon = Client(port).status()
            except DaemonError as error:
                if not isinstance(error.__cause__, ConnectionRefusedError):
                    # It may hold the camera and the broker's connection, so nothing that is set up is tried.
                    yield Finding("daemon", "failed", str(error), "see `journalctl -u dermedge`, or set another `port`")
                    situation.config = None
    for name in CHECKS:
        yield from _run(name, situation)


def _run(name: str, situation: Situation) -> list[Finding]:
    command = [sys.executable, "-X", "faulthandler", "-m", "dermedge.doctor.checks", name]
    try:
        child = subprocess.run(
            command, input=msgspec.json.encode(situation), capture_output=True, cwd="/", timeout=CHECK_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [Finding(name, "failed", f"the check hangs: no answer in {CHECK_SECONDS} s", "reboot, and try again")]
    if not child.returncode:
        return msgspec.json.decode(child.stdout, type=list[Finding])
    errors = child.stderr.decode(errors="replace").strip()
    if child.returncode > 0:
        return [Finding(name, "failed", errors.rpartition("\n")[2] or "the check ended without a word", REINSTALL)]
    place = re.search(r'File "(/[^"]+)"', errors.partition("Current thread")[2])  # the innermost frame comes first
    detail = f"a library crashed ({signal.strsignal(-child.returncode)})" + (f" in {place[1]}" if place else "")
    return [Finding(name, "failed", detail, REINSTALL)]
