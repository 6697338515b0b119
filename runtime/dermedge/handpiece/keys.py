"""A foot pedal or a snapshot button, through evdev. No input device is ever opened but the one that is named."""

import select
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from dermedge.handpiece.inputs import POLL_SECONDS, Connection, Debouncer, HandpieceError, explain

_DOWN = 1  # 0 is up, 2 a repeat


def read_keys(path: Path | None, press: Callable[[str], None]) -> Connection:
    """Any key is the trigger: pedals differ in what they type. No path is a camera without a button."""
    if not path:
        return
    try:
        import evdev
    except ImportError as error:
        raise HandpieceError(f"cannot import evdev (apt install python3-evdev): {error}") from error
    debouncer = Debouncer()
    try:
        with closing(evdev.InputDevice(str(path))) as device:
            device.grab()  # else a pedal also types into the console
            while True:
                yield True
                if select.select([device], [], [], POLL_SECONDS)[0]:
                    for event in device.read():
                        # Releases and repeats are movements too: a contact also bounces when it opens.
                        moved = event.type == evdev.ecodes.EV_KEY and debouncer.settled(event.timestamp())
                        if moved and event.value == _DOWN:
                            press("TRIGGER")
    except OSError as error:
        raise explain(error, path, "input") from error
