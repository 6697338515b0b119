"""Checks of the camera, the buttons, the GPU and the board's heat."""

import platform
from pathlib import Path

from dermedge import boards, names, thermal
from dermedge.config import Config
from dermedge.doctor.finding import Finding, Findings, Status, problems_of
from dermedge.errors import DermedgeError

BUTTONS = ("handpiece", "pedal", "snapshot button")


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
    elif problems := problems_of(status, "camera", "source"):
        yield Finding("camera", "failed", problems[0].partition(": ")[2], fix)
    else:
        yield Finding("camera", "ok", f"the daemon has {source}, and reports no problem")


def handpiece(config: Config, status: Status) -> Findings:
    from dermedge.handpiece.wiring import probe_handpiece

    if status:
        named = {"handpiece": config.handpiece.port, "pedal": config.handpiece.pedal}
        causes: dict[str, str | None] = {part: None for part, path in named.items() if path}
        causes.update(problem.partition(": ")[::2] for problem in problems_of(status, *BUTTONS))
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
    if status and (problems := problems_of(status, "onnxruntime serves")):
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


def temperature(config: Config, status: Status) -> Findings:
    if (celsius := thermal.celsius()) is None:
        yield Finding("temperature", "ok", "no board sensor, so learning never pauses for heat")
    elif celsius > config.learning.pause_above_celsius:
        yield Finding("temperature", "advice", f"{celsius:.0f} °C: learning is paused", "fit a heat sink or a fan")
    else:
        yield Finding("temperature", "ok", f"{celsius:.0f} °C")
