"""The checks, each of which imports its own libraries. They change nothing.

While a daemon runs, its status speaks for the camera, the buttons, the GPU and the broker: opening them here would
take them from it.
"""

import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from dermedge.config import Config
from dermedge.doctor.finding import Finding, Findings, Situation, Status, problems_of
from dermedge.doctor.hardware import BUTTONS, back_end, camera, handpiece, temperature
from dermedge.doctor.network import broker, certificates, clock
from dermedge.doctor.storage import disk, permissions
from dermedge.errors import DermedgeError
from dermedge.settings import load


def daemon(config: Config, status: Status) -> Findings:
    import dermedge.daemon  # noqa: F401 - with every library that it needs

    if not status:
        yield Finding(
            "daemon", "advice", "its libraries load; none was found running", "sudo systemctl enable --now dermedge"
        )
        return
    yield Finding("daemon", "ok", f"running on port {config.port}")
    elsewhere = problems_of(status, "camera", "source", *BUTTONS, "onnxruntime serves", "refused a release")
    for problem in (problem for problem in status["problems"] if problem not in elsewhere):
        yield Finding(
            "daemon", "failed" if " is damaged" in problem else "advice", problem, "see `journalctl -u dermedge`"
        )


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
