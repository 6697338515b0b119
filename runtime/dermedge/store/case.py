"""A case, as the API and the command line show it."""

from typing import Any, Literal

import msgspec

HIDDEN = "hidden"  # the status of a verdict that blind mode keeps back

Basis = Literal["opinion", "histopathology"]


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
    head: str | None = None  # a hash of the head that gave the verdict
    basis: Basis | None = None
    labeller: str | None = None
    note: str | None = None
    hidden: bool = False  # by blind mode, until a person gives a label
    blind_label: str | None = None  # the opinion that was given before anyone could see the verdict


class FormerLabel(msgspec.Struct):
    label: str | None
    basis: Basis | None
    labeller: str | None
    labelled_at: str | None
