"""What the page and the metrics say about a fleet, worked out from the host's rows. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

Row = dict[str, Any]

PAGE_ROWS = 50
CHART_WIDTH, CHART_HEIGHT = 480, 150


@dataclass
class Overview:
    devices: list[Row]
    releases: list[Row]  # newest first
    release: int | None  # the one that is handed to all
    candidate: Row | None
    paused: bool
    upcoming: bool  # a published bundle waits
    proposed: list[str]
    objection: str | None
    link: str | None  # what is wrong with the connection to the broker
    problems: list[str]

    def views(self) -> dict[str, list[Row]]:
        """The devices, by what an operator looks for."""
        tests: dict[str, Callable[[Row], object]] = {
            "all": lambda _: True,
            "offline": lambda device: not device["online"],
            "behind": lambda device: (device["release"] or 0) < (self.release or 0),
            "drifting": lambda device: device["drift"],
            "troubled": lambda device: device["problem"],
        }
        members = [device for device in self.devices if device["identity"] != "revoked"]
        revoked = [device for device in self.devices if device["identity"] == "revoked"]
        return {**{view: list(filter(test, members)) for view, test in tests.items()}, "revoked": revoked}

    @property
    def accuracy(self) -> float | None:
        return next((row["balanced_accuracy"] for row in self.releases if row["number"] == self.release), None)


class Page(NamedTuple):
    rows: list[Row]
    number: int
    last: int


def paged(devices: list[Row], search: str, number: int) -> Page:
    found = [device for device in devices if search.strip().lower() in device["device"].lower()]
    last = max(1, math.ceil(len(found) / PAGE_ROWS))
    number = min(max(number, 1), last)
    return Page(found[(number - 1) * PAGE_ROWS : number * PAGE_ROWS], number, last)


class Point(NamedTuple):
    x: float
    y: float
    release: int
    accuracy: float


class Chart(NamedTuple):
    points: list[Point]
    levels: dict[float, float]  # the height of each line of the grid, by its accuracy


def chart(releases: list[Row]) -> Chart:
    """Accuracy by release. The axis spans at least 0.1, so that noise does not look like a trend."""
    known = sorted(
        (row["number"], row["balanced_accuracy"]) for row in releases if row["balanced_accuracy"] is not None
    )
    if not known:
        return Chart([], {})
    numbers, accuracies = zip(*known, strict=True)
    low = min(math.floor(10 * min(accuracies)), 9) / 10
    high = max(math.ceil(10 * max(accuracies)) / 10, low + 0.1)

    def across(number: int) -> float:
        return CHART_WIDTH * ((number - numbers[0]) / (numbers[-1] - numbers[0]) if len(numbers) > 1 else 0.5)

    def height(accuracy: float) -> float:
        return round(CHART_HEIGHT * (high - accuracy) / (high - low), 1)

    points = [Point(round(across(number), 1), height(accuracy), number, accuracy) for number, accuracy in known]
    return Chart(points, {level: height(level) for level in (low, (low + high) / 2, high)})
