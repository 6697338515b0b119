"""A case, as the API and the command line show it."""

from typing import Any

import msgspec


class Case(msgspec.Struct):
    number: int
    captured_at: str
    file: str | None
    examination: int
    patient: str | None
    lesion: str | None
    verdict: dict[str, Any]
    release: int | None
    label: str | None
    labelled_at: str | None
    provisional: bool
    held_back: bool
    sealed_group: int | None
