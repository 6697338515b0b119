"""What each option of federation costs in accuracy and saves in bytes, and how aggregation grows with the fleet.

Usage: python benchmarks/federation_options.py DATA WORK
"""

import time
import tracemalloc
from collections.abc import Iterator, Mapping

import numpy as np

from clinics import Cases, Study, averaged, federate, update_from
from common import conclude, show
from dermedge.fleet.config import PrivacyConfig
from dermedge.fleet.update import Update
from dermedge.learning import noise
from dermedge_host.fleet.aggregation import AggregationConfig, Aggregator

SEEDS = 3


def with_options(bits: int = 8, share: float = 1, **settings: object) -> dict[str, float]:
    sizes = []

    def send(_: str, update: Update) -> bytes:
        sizes.append(len(payload := update.encode(bits, share)))
        return payload

    heads = (federate(base, sites, AggregationConfig(**settings), send, seed)[0] for seed in range(SEEDS))
    return averaged([*map(study.scores, heads)]) | {"largest update": max(sizes)}


def private_update(cases: Cases, scale: float) -> Update:
    labels = np.searchsorted(base.head.classes, cases.labels)
    patients = (noise.Patient(cases.features[rows], labels[rows], len(rows)) for rows in cases.by_lesion())
    sums = noise.noisy_sums(base.space, base.head, noise.table(base.space, base.head, patients), scale)
    return Update.decode(Update("0" * 16, 1, 0, base.trunks, 1, sums, {}).encode())


def with_privacy(epsilon: float, draws: int) -> dict[str, float]:
    scale, rows = noise.next_scale([], draws, epsilon, PrivacyConfig().delta), []
    for _ in range(SEEDS):
        updates, aggregator = {name: private_update(cases, scale) for name, cases in sites.items()}, Aggregator(base)
        outliers = aggregator.outliers(updates, [])
        head = aggregator.aggregate({name: own for name, own in updates.items() if name not in outliers}, [], 0)
        rows.append(study.scores(head) | {"set aside": len(outliers)})
    return averaged(rows)


class Copies(Mapping):
    """Decoded at every look, as from the host's store."""

    def __init__(self, payload: bytes, count: int) -> None:
        self._payload, self._count = payload, count

    def __getitem__(self, device: str) -> Update:
        return Update.decode(self._payload)

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self._count))

    def __len__(self) -> int:
        return self._count


def cost(devices: int) -> dict[str, float]:
    updates = Copies(update_from(list(study.fleet.groups()), base, 0, 1).encode(), devices)

    def close_round() -> None:
        aggregator = Aggregator(base)
        aggregator.outliers(updates, [])
        aggregator.aggregate(updates, [], 0)

    start = time.process_time()
    close_round()
    seconds = time.process_time() - start
    tracemalloc.start()
    close_round()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"CPU seconds": seconds, "MB": peak / 2**20}


study = Study()
base, sites = study.base, study.fleet.by_site()
results = {
    "base alone": study.scores(base.head),
    "default": with_options(),
    "rule = fedavg": with_options(rule="fedavg"),
    "fraction = 0.5": with_options(fraction=0.5),
    "weight_bits = 4": with_options(bits=4),
    "weight_share = 0.25": with_options(share=0.25),
    "both": with_options(bits=4, share=0.25),
    **{f"epsilon = {e}, private_updates = {n}": with_privacy(e, n) for e, n in ((2, 1), (8, 3), (8, 1), (20, 1))},
}
show(results, "balanced_accuracy", "macro_auc", "largest update", "set aside")
costs = {f"{devices} devices": cost(devices) for devices in (100, 1000)}
show(costs, "CPU seconds", "MB")
few, many = costs.values()
conclude(
    ("seconds for 1,000 updates", many["CPU seconds"], "<=", 5),
    ("time, 1,000 over 100", many["CPU seconds"] / few["CPU seconds"], "<=", 10),
    ("memory, 1,000 over 100", many["MB"] / few["MB"], "<=", 1.5),
)
