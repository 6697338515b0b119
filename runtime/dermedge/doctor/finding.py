"""What a check is told, and what it says."""

from typing import Any, Literal

import msgspec


class Situation(msgspec.Struct):
    config: str | None  # the settings file, if there is a valid one
    daemon: dict[str, Any] | None = None  # the status of the daemon, if one runs


class Finding(msgspec.Struct):
    """`advice` is for what is not set up, or could be better; only `failed` makes the exit status non-zero."""

    check: str
    state: Literal["ok", "advice", "failed"]
    detail: str
    fix: str | None = None
