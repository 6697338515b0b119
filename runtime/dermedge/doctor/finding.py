"""What a check is told, and what it says."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

AS_SERVICE = "if that is the service's, check as its user: sudo -u dermedge dermedge doctor"

Status = dict[str, Any] | None  # of the daemon, if one runs


class Situation(msgspec.Struct):
    config: str | None  # the settings file, if there is a valid one
    daemon: Status = None


class Finding(msgspec.Struct):
    """`advice` is for what is not set up, or could be better; only `failed` makes the exit status non-zero."""

    check: str
    state: Literal["ok", "advice", "failed"]
    detail: str
    fix: str | None = None


Findings = Iterator[Finding]


def problems_of(status: dict[str, Any], *starts: str) -> list[str]:
    return [problem for problem in status["problems"] if problem.startswith(starts)]
