"""The handpiece's line protocol, as docs/handpiece.md describes it. No I/O.

A press counts once: it names a session, which is handed out once and dies with the connection, and a number that
rises within it.
"""

import binascii
import re
import secrets
from typing import Literal

VERSION = "1"
MAX_LINE = 80
MAX_SESSIONS = 16
MAX_ID = 8  # no session had a longer one, and its echo might not fit a line

# None of these says that a lesion is safe: the model misses some cancers.
Signal = Literal["IDLE", "BUSY", "STORED", "REFER", "RETAKE", "LABELLED", "NEXT", "ERROR"]

_LINE = re.compile(rb"\$([ -#%-)+-~]+)\*([0-9A-Fa-f]{4})\r?\Z")
_BUTTON = re.compile("TRIGGER|NEXT|LIGHT|[1-9][0-9]?")


def encode(text: str) -> bytes:
    return b"$%s*%04X\n" % (text.encode(), _checksum(text.encode()))


def _checksum(body: bytes) -> int:
    return binascii.crc_hqx(body, 0xFFFF)


class Conversation:
    """One connection, from the daemon's side."""

    def __init__(self) -> None:
        self.version: str | None = None  # as the handpiece last gave it
        self._rest = b""
        self._sessions: dict[str, int] = {}  # the highest press of each

    def lines(self, data: bytes) -> list[str]:
        """The intact lines that `data` completes. Noise before a `$` does no harm."""
        *whole, rest = (self._rest + data).split(b"\n")
        self._rest = rest[-MAX_LINE:]
        found = filter(None, (_LINE.search(line[-MAX_LINE:]) for line in whole))
        return [match[1].decode() for match in found if _checksum(match[1]) == int(match[2], 16)]

    def answer(self, line: str, show: str) -> tuple[str | None, str | None]:
        """The reply, and the button if this is a new press. `show` is the current SHOW line."""
        match line.split(" "):
            case ["HELLO", version]:
                self.version = version
                return (f"SESSION {self._new_session()}" if version == VERSION else None), None
            case ["PING" | "PRESS", session, *_] if session not in self._sessions:
                return (f"RESET {session}" if 0 < len(session) <= MAX_ID else None), None
            case ["PING", _]:
                return show, None
            case ["PRESS", session, number, button] if number.isdigit() and _BUTTON.fullmatch(button):
                new = int(number) > self._sessions[session]
                self._sessions[session] = max(int(number), self._sessions[session])
                return f"ACK {session} {number}", button if new else None
        return None, None

    def _new_session(self) -> str:
        session = secrets.token_hex(4)
        self._sessions = dict([*self._sessions.items(), (session, 0)][-MAX_SESSIONS:])
        return session
