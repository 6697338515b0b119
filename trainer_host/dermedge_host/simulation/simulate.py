"""`dermedge-host simulate`: what a fleet would learn from a data set, split into devices by a column."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dermedge.bundle import Bundle
from dermedge_host import data
from dermedge_host.errors import DataError
from dermedge_host.simulation.fleet import MAX_DEVICES, LocalFleet

log = logging.getLogger(__name__)


def by_column(samples: Sequence[data.Sample], column: str) -> dict[str, list[data.Sample]]:
    key = data.column_name(column)
    sites = defaultdict(list)
    for sample in samples:
        if key not in sample.columns and key != "label":
            others = ", ".join(sample.columns) or "none"
            raise DataError(f"--by {column}: {sample.image} has no such value (its columns: {others})")
        sites[sample.columns.get(key, sample.label).casefold()].append(sample)
    if len(sites) > MAX_DEVICES:
        raise DataError(f"--by {column} gives {len(sites)} devices, and at most {MAX_DEVICES} run on one machine")
    return dict(sorted(sites.items()))


def simulate(
    base: Bundle, validation: Sequence[data.Sample], sites: dict[str, list[data.Sample]], rounds: int
) -> tuple[Bundle, list[dict[str, object]]]:
    """The last release, and a summary of each round. Rounds stop early once nothing changes."""
    history: list[dict[str, object]] = []
    with tempfile.TemporaryDirectory(prefix="dermedge-") as folder, LocalFleet(Path(folder)) as fleet:
        fleet.start(base, validation, list(sites))
        fleet.teach(sites)
        for number in range(rounds + 1):
            sizes = [size for (size,) in fleet.state.db.query("SELECT length(data) FROM payloads") if number]
            if number and not fleet.round():
                break
            release = fleet.state.releases(1)[0]
            history.append(
                {
                    "round": number,
                    "release": release["number"],
                    "classes": len(release["classes"]),
                    "updates": len(release["updates"]),
                    "largest update, bytes": max(sizes, default=None),
                    "balanced accuracy on validation": release["balanced_accuracy"],
                }
            )
        return fleet.bundle, history
