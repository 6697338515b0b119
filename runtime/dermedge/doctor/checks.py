"""The checks, each of which imports its own libraries. They change nothing.

While a daemon runs, its status speaks for the camera, the buttons, the GPU and the broker: opening them here would
take them from it.
"""

import ctypes
import getpass
import os
import platform
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from dermedge import boards, names, thermal
from dermedge.clock import wrong_clock
from dermedge.config import Config
from dermedge.doctor.finding import Finding, Situation
from dermedge.errors import DermedgeError
from dermedge.fleet.config import FleetConfig
from dermedge.settings import load

Status = dict[str, Any] | None
Findings = Iterator[Finding]

BROKER_SECONDS = 10
LOW_DISK_BYTES, FULL_DISK_BYTES = 2 * 10**9, 2 * 10**8
GPU_NODES = ("nvmap", "dri/renderD*")
_TIME_ERROR = 5  # adjtimex(2): the clock is not synchronised
_BUTTONS = ("handpiece", "pedal", "snapshot button")
_AS_SERVICE = "if that is the service's, check as its user: sudo -u dermedge dermedge doctor"
_BROKER_FIXES = {
    "revoked": "on the host: dermedge-host enrol NAME; then here: dermedge join FILE",
    "expired": "check both machines' clocks; if they are right, see docs/privacy.md on renewing certificates",
    "clock is wrong": "set the clock: sudo timedatectl set-ntp true",
    "KEY_VALUES": "set fleet.key_file to the key that belongs to fleet.cert_file",
    "mismatch": "write fleet.broker with the name that is in the broker's certificate",
    "verify failed": "set fleet.ca_file to the authority that signed the broker's certificate",
    "refused: Not": "check fleet.username and fleet.password_file, or the certificate's common name",
    "": "check that the broker runs, and [fleet]: its address, and the certificate that it asks for",
}


def _problems(status: dict[str, Any], *starts: str) -> list[str]:
    return [problem for problem in status["problems"] if problem.startswith(starts)]


def _existing(path: Path) -> Path:
    """The path, or the nearest folder above it that can be seen."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))  # noqa: PTH110


def daemon(config: Config, status: Status) -> Findings:
    import dermedge.daemon  # noqa: F401 - with every library that it needs

    if not status:
        yield Finding(
            "daemon", "advice", "its libraries load; none was found running", "sudo systemctl enable --now dermedge"
        )
        return
    yield Finding("daemon", "ok", f"running on port {config.port}")
    elsewhere = _problems(status, "camera", "source", *_BUTTONS, "onnxruntime serves", "refused a release")
    for problem in (problem for problem in status["problems"] if problem not in elsewhere):
        yield Finding(
            "daemon", "failed" if " is damaged" in problem else "advice", problem, "see `journalctl -u dermedge`"
        )


def camera(config: Config, status: Status) -> Findings:
    from dermedge.capture.probe import probe_source

    fix = "check the cable and `source`; docs/cameras.md lists what each kind needs"
    source = status["source"] if status else config.source
    if config.source and source != config.source:
        yield Finding("camera", "advice", "the daemon has another source than the settings", "restart it")
    if not source:
        yield Finding("camera", "advice", "none is set", 'set `source` to "usb:", "picamera2:", "csi:" or a folder')
    elif not status:
        try:
            yield Finding("camera", "ok", probe_source(source, config.camera))
        except DermedgeError as error:
            yield Finding("camera", "failed", str(error), fix)
    elif problems := _problems(status, "camera", "source"):
        yield Finding("camera", "failed", problems[0].partition(": ")[2], fix)
    else:
        yield Finding("camera", "ok", f"the daemon has {source}, and reports no problem")


def handpiece(config: Config, status: Status) -> Findings:
    from dermedge.handpiece.wiring import probe_handpiece

    if status:
        named = {"handpiece": config.handpiece.port, "pedal": config.handpiece.pedal}
        causes: dict[str, str | None] = {part: None for part, path in named.items() if path}
        causes.update(problem.partition(": ")[::2] for problem in _problems(status, *_BUTTONS))
    else:
        causes = probe_handpiece(config)
    classes = status["classes"] if status else []
    aliases = names.by_identity(config.aliases)
    for label in config.handpiece.labels.values() if classes else ():
        if not names.among(label, classes) and not names.among(names.resolve(label, aliases), classes):
            yield Finding("handpiece", "advice", f"{label!r} is no class", f"use one of {', '.join(classes)}")
    for part, cause in causes.items():
        fix = "check the cable and [handpiece]; see docs/handpiece.md"
        good = "the daemon reports no problem" if status else "it works"
        yield Finding(part, "failed", cause, fix) if cause else Finding(part, "ok", good)
    if not causes:
        ports = ", ".join(map(str, Path("/dev/serial/by-id").glob("*"))) or "a path in /dev/serial/by-id"
        yield Finding("handpiece", "advice", "no serial port is set", f"if you have one, set handpiece.port to {ports}")


def back_end(config: Config, status: Status) -> Findings:
    import onnxruntime

    from dermedge.inference.tensorrt.engine import is_installed, probe

    fix = "see docs/jetson.md; until then the CPU serves"
    if status and (problems := _problems(status, "onnxruntime serves")):
        yield Finding("back end", "failed", problems[0], fix)
    elif status and status["back_end"]:
        yield Finding("back end", "ok", f"the daemon serves on {status['back_end']}")
    elif status or config.back_end != "auto" or not (is_installed() or boards.detect().cuda):
        yield Finding("back end", "ok", f"onnxruntime {onnxruntime.__version__} on {platform.machine()}")
    elif not is_installed():
        yield Finding("back end", "failed", "this Jetson's TensorRT is not in view", "run systemd/install.py")
    else:
        try:
            yield Finding("back end", "ok", probe())
        except DermedgeError as error:
            yield Finding("back end", "failed", str(error), fix)


def model(config: Config, status: Status) -> Findings:
    if status and status["ready"]:
        yield Finding("model", "ok", f"the daemon serves {len(status['classes'])} classes")
    elif config.model:
        from dermedge import Classifier

        try:
            Classifier.load(config.model)
            yield Finding("model", "ok", f"{config.model} passes its self-test")
        except DermedgeError as error:
            yield Finding("model", "failed", str(error), "copy the bundle again, or correct `model`")
    elif status:
        yield Finding("model", "advice", "the daemon waits for a release", "on the host: dermedge-host publish BUNDLE")
    elif config.fleet:
        yield Finding("model", "ok", "it comes from the host")
    else:
        yield Finding("model", "advice", "none is set, and the daemon needs one", "set `model`, or join a fleet")


def broker(config: Config, status: Status) -> Findings:
    from dermedge.fleet.link import certified_name

    if not config.fleet:
        yield Finding(
            "broker", "advice", "none is set, so this device learns alone", "to join a fleet: dermedge join FILE"
        )
        return
    if status and status["fleet"]:
        outcome, release = status["fleet"]["link"], None
    else:
        outcome, release = _visit_broker(config.fleet)
    for problem in _problems(status, "refused a release") if status else ():
        release = Finding("broker", "failed", problem, "compare fleet.host_key with `dermedge-host key`, or upgrade")
    if (
        outcome == "connected"
        and config.fleet.device
        and (name := certified_name(config.fleet)) not in (None, config.fleet.device)
    ):
        detail = f"fleet.device is {config.fleet.device}, but the certificate is for {name}"
        release = Finding("broker", "failed", detail, "remove fleet.device, or use this device's own certificate")
    if outcome != "connected":
        fix = next(fix for symptom, fix in _BROKER_FIXES.items() if symptom in outcome)
        yield Finding("broker", "failed", f"{config.fleet.broker}: {outcome}", fix)
    else:
        yield release or Finding("broker", "ok", f"the daemon is connected to {config.fleet.broker}")


def _visit_broker(fleet: FleetConfig) -> tuple[str, Finding | None]:
    """How connecting went, and what the retained release shows. Nothing is published."""
    from dermedge.fleet.link import CONNECTED, Link
    from dermedge.fleet.messages import Release, Topics
    from dermedge.fleet.signing import verify

    try:
        link = Link(fleet, [Topics(fleet.name).release])
    except DermedgeError as error:
        return str(error), None
    untried, deadline = link.problem, time.monotonic() + BROKER_SECONDS
    with link:
        while link.problem == untried and time.monotonic() < deadline:
            time.sleep(0.05)
        if link.problem:
            return f"no answer in {BROKER_SECONDS} s" if link.problem == untried else link.problem, None
        event = next((event for event in iter(lambda: link.receive(2), None) if event is not CONNECTED), None)
    if not event:
        fix = "on the host: dermedge-host publish BUNDLE; or check fleet.name and the broker's access rules"
        return "connected", Finding("broker", "advice", f"{fleet.broker} answers, and has no release", fix)
    try:
        number = verify(event.payload, Release, fleet.host_key).number
    except DermedgeError as error:
        fix = "set fleet.host_key to what `dermedge-host key` prints"
        return "connected", Finding("broker", "failed", str(error), fix)
    return "connected", Finding("broker", "ok", f"{fleet.broker} has release {number}, signed by the host")


def certificates(config: Config, status: Status) -> Findings:
    from dermedge.certificates import RENEW_WITHIN, now, read, untimely
    from dermedge.web.credentials import Credentials

    page = config.web.listen and (config.web.cert_file or Credentials(config.state).certificate)
    renewals = {
        config.fleet and config.fleet.cert_file: "on the host: dermedge-host renew NAME; then here: dermedge join FILE",
        page: "replace web.cert_file" if config.web.cert_file else f"sudo dermedge listen {config.web.listen}",
    }
    used = {path: fix for path, fix in renewals.items() if isinstance(path, Path)}
    for path, fix in used.items():
        try:
            certificate = read(path)
        except DermedgeError as error:
            denied = isinstance(error.__cause__, PermissionError)
            yield Finding("certificates", "advice" if denied else "failed", str(error), _AS_SERVICE if denied else fix)
            continue
        end = certificate.not_valid_after_utc
        if why := untimely(certificate, str(path)):
            yield Finding("certificates", "failed", why, f"set the clock; if it is right, {fix}")
        elif end - now() < RENEW_WITHIN:
            yield Finding("certificates", "advice", f"{path} expires on {end:%Y-%m-%d}", fix)
        else:
            yield Finding("certificates", "ok", f"{path} is valid until {end:%Y-%m-%d}")
    if not used:
        yield Finding("certificates", "ok", "none is in use")


def clock(config: Config, status: Status) -> Findings:
    now, fix = time.strftime("%Y-%m-%d %H:%M %Z"), "sudo timedatectl set-ntp true, or fit the clock's battery"
    if why := wrong_clock():
        yield Finding("clock", "failed", why, fix)
    # With no mode set in it, the structure is only filled in.
    elif sys.platform == "linux" and ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512)) in (-1, _TIME_ERROR):
        yield Finding("clock", "advice", f"{now}, not known to be synchronised", fix)
    else:
        yield Finding("clock", "ok", now)


def disk(config: Config, status: Status) -> Findings:
    free = shutil.disk_usage(_existing(config.state)).free
    detail = f"{free / 10**9:.1f} GB free for {config.state}"
    if free < LOW_DISK_BYTES:
        fix = "free some space: every case keeps its image"
        yield Finding("disk", "failed" if free < FULL_DISK_BYTES else "advice", detail, fix)
    else:
        yield Finding("disk", "ok", detail)


def permissions(config: Config, status: Status) -> Findings:
    found = list(_denied(config))
    yield from found or [Finding("permissions", "ok", f"{getpass.getuser()} can use all that is set")]


def _denied(config: Config) -> Findings:
    user, folder, fleet = getpass.getuser(), _existing(config.state), config.fleet
    if not folder.is_dir():
        yield Finding("permissions", "failed", f"{folder} is not a folder", "correct `state`")
    elif not os.access(folder, os.W_OK | os.X_OK):
        own = folder.stat().st_uid == os.getuid()
        fix = f"chmod u+rwx {folder}; or is the disk read-only?" if own else _AS_SERVICE
        yield Finding("permissions", "failed" if own else "advice", f"{user} cannot write to {config.state}", fix)
    for secret in filter(None, (fleet.key_file, fleet.password_file, fleet.signing_key_file) if fleet else ()):
        if not os.access(secret, os.R_OK):
            yield Finding("permissions", "advice", f"{user} cannot read {secret}", _AS_SERVICE)
        elif secret.stat().st_mode & 0o004:
            fix = f"sudo chgrp dermedge {secret} && sudo chmod 640 {secret}"
            yield Finding("permissions", "advice", f"every user can read {secret}", fix)
    for node in (node for pattern in GPU_NODES for node in Path("/dev").glob(pattern) if boards.detect().cuda):
        if not os.access(node, os.R_OK):
            fix = f"sudo usermod --append --groups {node.group()} {user}, and log in again"
            yield Finding("permissions", "failed", f"{user} cannot use {node}, which CUDA needs", fix)


def temperature(config: Config, status: Status) -> Findings:
    if (celsius := thermal.celsius()) is None:
        yield Finding("temperature", "ok", "no board sensor, so learning never pauses for heat")
    elif celsius > config.learning.pause_above_celsius:
        yield Finding("temperature", "advice", f"{celsius:.0f} °C: learning is paused", "fit a heat sink or a fan")
    else:
        yield Finding("temperature", "ok", f"{celsius:.0f} °C")


CHECKS: dict[str, Callable[[Config, Status], Findings]] = {
    check.__name__.replace("_", " "): check
    for check in (
        daemon,
        camera,
        handpiece,
        back_end,
        model,
        broker,
        certificates,
        clock,
        disk,
        permissions,
        temperature,
    )
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not mix with the answer
    situation = msgspec.json.decode(sys.stdin.buffer.read(), type=Situation)
    settings = load(Config, Path(situation.config) if situation.config else None, {})
    with answer:
        answer.write(msgspec.json.encode(list(CHECKS[sys.argv[1]](settings, situation.daemon))))
