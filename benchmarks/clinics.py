"""HAM10000 as features, and federation in one process with the product's own steps."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common import host, peer_scores
from dermedge import Classifier
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.contribution import summarise
from dermedge.fleet.update import Update
from dermedge.learning.fitting import Points
from dermedge.learning.groups import Kin, is_held_back, seal
from dermedge.learning.head import Head, Voter
from dermedge_host import data
from dermedge_host.fleet.aggregation import AggregationConfig, Aggregator
from dermedge_host.heads import fit_head

ROUNDS = 2  # sums, and then weights tuned against the release that the sums gave


@dataclass(frozen=True)
class Cases:
    features: Array
    labels: Array  # names
    lesions: Array
    sites: Array

    def __getitem__(self, rows: Array) -> "Cases":
        return Cases(*(values[rows] for values in vars(self).values()))

    def __add__(self, other: "Cases") -> "Cases":
        return Cases(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def by_site(self) -> dict[str, "Cases"]:
        return {str(site): self[self.sites == site] for site in np.unique(self.sites)}

    def by_lesion(self) -> list[Array]:
        return [np.flatnonzero(self.lesions == lesion) for lesion in np.unique(self.lesions)]

    def not_held_back(self) -> "Cases":
        return self[~np.array([is_held_back(lesion) for lesion in self.lesions])]

    def groups(self, seed: int = 0) -> Iterator[tuple[str, int, Array]]:
        """As a device seals them, had the cases come in a seeded order."""
        order = np.random.default_rng(seed).permutation(len(self.labels))
        kin = [Kin(row, None, str(self.lesions[row]), row, str(row), str(self.labels[row]), False) for row in order]
        for label, patients in seal(kin, 5):
            yield label, len(patients), np.mean([self.features[rows].mean(axis=0) for rows in patients], axis=0)


class Study:
    """From the command line: DATA, and WORK, which keeps the base and features. Empty it when training changes."""

    def __init__(self) -> None:
        self._data, self.work = map(Path, sys.argv[1:3])
        self.work.mkdir(parents=True, exist_ok=True)
        if not (path := self.work / "base.bundle").exists():
            host("train", self._data / "ham10000/base.csv", "--out", path)
        self.base = Bundle.read(path)
        self.fleet, self.test = self.cases("ham10000/fleet").not_held_back(), self.cases("ham10000/test")

    def cases(self, name: str) -> Cases:
        samples = data.load(self._data / f"{name}.csv")
        if not (path := self.work / f"{name.replace('/', '-')}.npy").exists():
            embedder = Classifier.load(self.base).embedder
            np.save(path, list(data.each_frame(samples, lambda _, frame: embedder.embed(frame), name)))
        columns = [s.label for s in samples], data.kin(samples), [s.columns.get("site", "") for s in samples]
        return Cases(np.load(path), *map(np.array, columns))

    def fitted(self, cases: Cases) -> Bundle:
        """As `train` fits these cases in one place, but on the base's trunks and on one view of each image."""
        classes, labels = np.unique(cases.labels, return_inverse=True)
        _, lesions, images = np.unique(cases.lesions, return_inverse=True, return_counts=True)
        widths = [len(whitening.centre) for whitening in self.base.space]
        space, head = fit_head(Points.cases(cases.features, labels, 1 / images[lesions]), widths, classes.tolist())
        return replace(self.base, space=space, head=head)

    def scores(self, head: Head, bundle: Bundle | None = None) -> dict[str, float]:
        probabilities = Voter((bundle or self.base).space, head).probabilities(self.test.features)
        return peer_scores(np.searchsorted(head.classes, self.test.labels), probabilities)


def update_from(groups: list[tuple[str, int, Array]], release: Bundle, device: int, number: int) -> Update:
    return Update(f"{device:016x}", number, 0, release.trunks, number, *summarise(groups, release, tune=True))


def federate(
    base: Bundle,
    devices: Mapping[str, Cases],
    settings: AggregationConfig | None = None,
    send: Callable[[str, Update], bytes] = lambda _, update: update.encode(),
    seed: int = 0,
    rounds: int = ROUNDS,
) -> tuple[Head, dict[str, str]]:
    """The last head, and who was set aside. There is no gate, so nothing but aggregation protects the head."""
    aggregator, release = Aggregator(base, settings), base
    groups = {name: list(cases.groups(seed)) for name, cases in devices.items()}
    for number in range(rounds * seed + 1, rounds * (seed + 1) + 1):
        updates = {
            name: Update.decode(send(name, update_from(own, release, device, number)))
            for device, (name, own) in enumerate(groups.items())
        }
        outliers = aggregator.outliers(updates, [])
        accepted = {name: update for name, update in updates.items() if name not in outliers}
        release = replace(base, head=aggregator.aggregate(accepted, [], number))
    return release.head, outliers


def averaged(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}
