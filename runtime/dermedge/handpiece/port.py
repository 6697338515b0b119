"""The handpiece's serial port."""

import termios
import time
from collections.abc import Callable

from dermedge.config import HandpieceConfig
from dermedge.handpiece.inputs import POLL_SECONDS, Connection, HandpieceError, explain
from dermedge.handpiece.protocol import VERSION, Conversation, encode

SILENCE_SECONDS = 5  # opening the port resets many boards, and a boot loader takes two seconds


def converse(settings: HandpieceConfig, show: Callable[[], str], press: Callable[[str], None]) -> Connection:
    """Talk until the port fails or the handpiece falls silent."""
    from serial import Serial

    path, conversation = settings.port, Conversation()
    try:
        with Serial(str(path), settings.baud, timeout=POLL_SECONDS, write_timeout=1, exclusive=True) as port:
            heard, heard_at, shown = False, time.monotonic(), None
            while time.monotonic() - heard_at < SILENCE_SECONDS:
                for line in conversation.lines(port.read(port.in_waiting or 1)):
                    reply, button = conversation.answer(line, show())
                    if button:
                        press(button)
                    if reply:
                        port.write(encode(reply))
                        heard, heard_at = True, time.monotonic()
                if conversation.version not in (None, VERSION):
                    raise HandpieceError(f"it speaks protocol {conversation.version}, not {VERSION}")
                if heard and shown != (now := show()):
                    port.write(encode(shown := now))
                yield heard
    except (OSError, ValueError, termios.error) as error:  # ValueError: a baud rate that the port does not have
        raise explain(error, path, "dialout") from error
    raise HandpieceError(f"no valid line from {path} in {SILENCE_SECONDS} s; check its firmware and handpiece.baud")
