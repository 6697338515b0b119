"""Who has logged in or unlocked, and who must wait before guessing again. No I/O; times are monotonic seconds."""

import secrets
from dataclasses import dataclass

SESSION_SECONDS = 12 * 3600
MAX_ENTRIES = 1000
FREE_GUESSES = 5
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 30, 900


@dataclass
class Session:
    password: str | None  # the hash that it logged in under; None on loopback
    ends_at: float
    locks_at: float


class Sessions:
    def __init__(self) -> None:
        self._open: dict[str, Session] = {}

    def open(self, password: str | None, now: float, idle: float) -> str:
        if len(self._open) >= MAX_ENTRIES:
            del self._open[next(iter(self._open))]
        self._open[token := secrets.token_urlsafe()] = Session(password, now + SESSION_SECONDS, now + idle)
        return token

    def find(self, token: str, password: str | None, now: float) -> Session | None:
        session = self._open.get(token)
        return session if session and session.password == password and now < session.ends_at else None


class Guesses:
    """After a few wrong ones, each further guess waits twice as long."""

    def __init__(self) -> None:
        self._wrong: dict[str, tuple[int, float]] = {}

    def wait(self, guesser: str, now: float) -> float:
        count, last = self._wrong.get(self._entry(guesser), (0, now))
        if count < FREE_GUESSES:
            return 0
        return max(0, last + min(FIRST_WAIT_SECONDS * 2 ** (count - FREE_GUESSES), LONGEST_WAIT_SECONDS) - now)

    def note(self, guesser: str, right: bool, now: float) -> None:
        count, _ = self._wrong.pop(entry := self._entry(guesser), (0, now))
        if not right:
            self._wrong[entry] = count + 1, now

    def _entry(self, guesser: str) -> str:
        """Once the table is full, newcomers share one entry, so that ever new addresses gain nothing."""
        return guesser if guesser in self._wrong or len(self._wrong) < MAX_ENTRIES else ""
