"""The board's temperature, and whether it is too hot for background work."""

from contextlib import suppress
from pathlib import Path

ZONES = Path("/sys/class/thermal")
COOL_BY_CELSIUS = 5  # so that work does not start and stop at every reading


def celsius() -> float | None:
    """The hottest of the chip's sensors, or None if it has none.

    A Pi and a Jetson name theirs cpu-thermal, gpu-thermal and so on. A PC's are left out: it runs hotter by design.
    """
    readings = []
    for zone in ZONES.glob("thermal_zone*"):
        # The sensor of a unit that is powered down fails with EAGAIN, for which Python reads None.
        with suppress(OSError, ValueError, TypeError):
            if (zone / "type").read_text().strip().endswith("-thermal"):
                readings.append(int((zone / "temp").read_bytes()) / 1000)
    return max(readings, default=None)


class Thermostat:
    def __init__(self, limit: float) -> None:
        self.limit, self._hot = limit, False

    def is_hot(self) -> bool:
        reading = celsius()
        self._hot = reading is not None and reading > self.limit - COOL_BY_CELSIUS * self._hot
        return self._hot
