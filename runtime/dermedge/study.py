"""How often the verdicts have agreed with people's labels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import Any

from dermedge.store.search import Tally


def agreement(tallies: Sequence[Tally]) -> dict[str, list[dict[str, Any]]]:
    """By the week of capture, by the release that served, and by the basis of the label."""

    def by(name: str, key: Callable[[Tally], object]) -> list[dict[str, Any]]:
        parts = defaultdict(list)
        for tally in tallies:
            parts[key(tally)].append(tally)
        counts = ("cases", "agreed", "blind")
        return [
            {name: value, **{count: sum(getattr(tally, count) for tally in own) for count in counts}}
            for value, own in parts.items()
        ]

    return {
        "weeks": by("week", lambda tally: _monday(tally.day)),
        "releases": by("release", lambda tally: tally.release),
        "bases": by("basis", lambda tally: tally.basis),
    }


def _monday(day: str) -> str:
    parsed = date.fromisoformat(day)
    return str(parsed - timedelta(parsed.weekday()))
