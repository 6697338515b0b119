"""Two of ten devices lie. The default rule beside plain FedAvg, on the same updates.

Usage: python benchmarks/poisoning.py DATA WORK
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from clinics import Cases, Study, averaged, federate
from common import conclude, show
from dermedge.fleet.update import Update
from dermedge_host.fleet.aggregation import AggregationConfig

DEVICES_A_SITE = {"rosendahl": 3, "vidir_modern": 3, "vidir_molemax": 3, "vienna_dias": 1}
CLASSES = ("AK", "BCC", "BKL", "DF", "MEL", "NV", "SCC", "VASC")
FLIPPED = dict(zip(CLASSES, CLASSES[::-1], strict=True))
SEEDS = 5


@dataclass(frozen=True)
class Attack:
    labels: dict[str, str] = field(default_factory=dict)
    weights: float = 1
    counts: int = 1

    def relabel(self, cases: Cases) -> Cases:
        return replace(cases, labels=np.array([self.labels.get(label, label) for label in cases.labels]))

    def forge(self, update: Update) -> Update:
        sums = {name: (count * self.counts, mean) for name, (count, mean) in update.sums.items()}
        return replace(update, sums=sums, weights={name: row * self.weights for name, row in update.weights.items()})


ATTACKS = {
    "none": Attack(),
    "all labels flipped": Attack(FLIPPED),
    "MEL and NV swapped": Attack({"MEL": "NV", "NV": "MEL"}),
    "every label NV": Attack(dict.fromkeys(CLASSES, "NV")),
    "weights x 100": Attack(weights=100),
    "weights x -100": Attack(weights=-100),
    "weights x -3": Attack(weights=-3),
    "counts x 1000": Attack(counts=1000),
    "flipped, counts x 1000": Attack(FLIPPED, counts=1000),
    "weights x -3, counts x 1000": Attack(weights=-3, counts=1000),
}


def split(fleet: Cases, rng: np.random.Generator) -> dict[str, Cases]:
    devices = {}
    for site, cases in fleet.by_site().items():
        for number, own in enumerate(np.array_split(rng.permutation(np.unique(cases.lesions)), DEVICES_A_SITE[site])):
            devices[f"{site}-{number}"] = cases[np.isin(cases.lesions, own)]
    return devices


def trial(devices: dict[str, Cases], liars: set[str], attack: Attack, seed: int) -> dict[str, float]:
    def send(name: str, update: Update) -> bytes:
        return (attack.forge(update) if name in liars else update).encode()

    devices = {name: attack.relabel(cases) if name in liars else cases for name, cases in devices.items()}
    head, outliers = federate(study.base, devices, None, send, seed)
    plain = federate(study.base, devices, AggregationConfig(rule="fedavg"), send, seed)[0]
    return {
        "default": study.scores(head)["balanced_accuracy"],
        "plain FedAvg": study.scores(plain)["balanced_accuracy"],
        "liars set aside": len(liars & set(outliers)),
        "honest set aside": len(set(outliers) - liars),
    }


study, trials = Study(), defaultdict(list)
pairs = np.random.default_rng(0).permutation(10).reshape(SEEDS, 2)  # each device lies once
for seed, pair in enumerate(pairs):
    devices = split(study.fleet, np.random.default_rng(seed))
    for name, attack in ATTACKS.items():
        trials[name].append(trial(devices, {list(devices)[at] for at in pair if name != "none"}, attack, seed))
results = {name: averaged(rows) for name, rows in trials.items()}
for name, rows in trials.items():
    falls = [clean["default"] - row["default"] for clean, row in zip(trials["none"], rows, strict=True)]
    results[name] |= {"fall": np.mean(falls), "worst fall": max(falls)}
show(results, *results["none"])

others = {"phone": study.cases("pad/train").not_held_back()}
conclude(
    *((f"{name}: fall in balanced accuracy", row["fall"], "<=", 0.02) for name, row in list(results.items())[1:]),
    ("honest devices set aside", sum(row["honest set aside"] for row in results.values()), "<=", 0),
    ("whole clinics, or a phone, set aside", len(federate(study.base, study.fleet.by_site() | others)[1]), "<=", 0),
)
