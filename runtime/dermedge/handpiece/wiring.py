"""The buttons that the settings name, as the daemon serves them and as `dermedge doctor` tries them."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from dermedge.capture import nodes, uri
from dermedge.config import Config
from dermedge.errors import DermedgeError
from dermedge.handpiece.inputs import Connection
from dermedge.handpiece.keys import read_keys
from dermedge.handpiece.port import converse


def connections(
    config: Config, show: Callable[[], str], press: Callable[[str], None], button: Callable[[], Path | None] | None
) -> dict[str, Callable[[], Connection]]:
    """By part. `button` finds a USB camera's snapshot button."""
    settings = config.handpiece
    found: dict[str, Callable[[], Connection]] = {}
    if settings.port:
        found["handpiece"] = lambda: converse(settings, show, press)
    if settings.pedal:
        found["pedal"] = lambda: read_keys(settings.pedal, press)
    if button and settings.snapshot_button:
        found["snapshot button"] = lambda: read_keys(button(), press)
    return found


def probe_handpiece(config: Config) -> dict[str, str | None]:
    """For each part that is set up or found: None if it works, else the cause and its cure. Nothing is captured.

    A part that a daemon holds cannot be opened.
    """
    node = None
    with suppress(DermedgeError):  # the source has its own probe
        if config.source and (source := uri.parse(config.source)).kind == "usb":
            node = nodes.button_node(Path(nodes.locate(source).address))
    causes: dict[str, str | None] = {}
    for part, connect in connections(
        config, lambda: "SHOW 0 IDLE", lambda _: None, (lambda: node) if node else None
    ).items():
        try:
            with closing(connect()) as connection:
                next(filter(None, connection))
            causes[part] = None
        except DermedgeError as error:
            causes[part] = str(error)
    return causes
