"""A head as a pure function of the base and each device's latest update.

Class sums add exactly, and give the statistics head. On top of it go what the base's weights know beyond their own
sums, and the count-weighted mean of what the devices' do. Updates are read one at a time, and none is kept.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.bundle.narrowing import HeadBits, rounded
from dermedge.fleet.update import Update
from dermedge.learning.fitting import PENALTY, Points, fit
from dermedge.learning.head import Head
from dermedge.learning.sharing import FLEET_PENALTY
from dermedge.settings import Section
from dermedge_host.fleet.influence import Claim, Limits

CLOUDS_A_CLASS = 16  # each device's mean is a cloud of its own, which shows how clinics differ; more devices share


class AggregationConfig(Section):
    rule: Literal["bounded", "fedavg"] = "bounded"
    fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0  # of the devices, whose weights count
    head_bits: HeadBits = 16  # for each mean and weight of a release


class Aggregator:
    def __init__(self, base: Bundle, settings: AggregationConfig | None = None) -> None:
        self.base, self._settings = base, settings or AggregationConfig()
        self._limits = Limits(base) if self._settings.rule == "bounded" else None

    @cached_property
    def _base_correction(self) -> Array:
        return self.base.head.correction(self.base.space)

    def outliers(self, updates: Mapping[str, Update], approved: Sequence[str]) -> dict[str, str]:
        """The devices to set aside, each with the reason."""
        if not (limits := self._limits):
            return {}
        claims = self._claims(updates, self._classes(approved), 0)
        return {device: reason for device, claim in claims if (reason := limits.objection(claim))}

    def aggregate(self, updates: Mapping[str, Update], approved: Sequence[str], weights_from: int) -> Head:
        """The exact head as it is released: rounded, so that the gate judges the very numbers that devices get."""
        if (head := self.exact(updates, approved, weights_from)) is self.base.head:
            return head
        bits = self._settings.head_bits
        return replace(head, means=rounded(head.means, bits), weights=rounded(head.weights, bits))

    def exact(self, updates: Mapping[str, Update], approved: Sequence[str], weights_from: int) -> Head:
        """Classes outside the base count only if `approved`, weights only if they started from `weights_from` on."""
        base, classes, limits = self.base.head, self._classes(approved), self._limits
        if limits:
            caps = limits.caps((claim for _, claim in self._claims(updates, classes, None)), len(classes))
        counts: Counter[tuple[int, int]] = Counter()  # by class and cloud
        sums: dict[tuple[int, int], Array] = {}
        tuned: dict[str, float] = {}  # the patients behind each device's weights
        correction, drawn = np.zeros((len(classes), base.weights.shape[1])), self._drawn(updates, weights_from)
        for number, (device, claim) in enumerate(self._claims(updates, classes, weights_from)):
            claim = limits.bounded(claim, *caps) if limits else claim
            for position, count, mean in zip(claim.sums.labels, claim.sums.counts, claim.sums.features, strict=True):
                key = position, number % CLOUDS_A_CLASS
                counts[key] += count
                sums[key] = sums.get(key, 0) + count * mean.astype(np.float64)
            if claim.weights is not None:
                tuned[device] = float(claim.sums.counts @ claim.weights[claim.sums.labels].any(axis=1))
                correction += tuned[device] * claim.weights if device in drawn else 0
        if not counts:
            return base
        means = np.array([sums[key] / count for key, count in counts.items()], np.float32)
        points = base.clouds + Points.clouds(means, np.array([key[0] for key in counts]), np.array([*counts.values()]))
        if sample := sum(count for device, count in tuned.items() if device in drawn):
            correction *= sum(tuned.values()) / sample / points.counts.sum()  # those drawn stand for all
        correction[: len(base.classes)] += self._base_correction
        present, labels = np.unique(points.labels, return_inverse=True)
        points = replace(points, labels=labels)
        # More cases need less restraint.
        penalty = max(FLEET_PENALTY, PENALTY * base.counts.sum() / points.counts.sum())
        weights = fit(self.base.space, points, penalty=penalty) + correction[present]
        return base.refitted(tuple(classes[position] for position in present), points, weights)

    def _classes(self, approved: Sequence[str]) -> tuple[str, ...]:
        base = self.base.head
        return names.distinct([*base.classes, *map(base.resolve, approved)])[: names.MAX_CLASSES]

    def _drawn(self, devices: Collection[str], call: int) -> set[str]:
        """max(C * K, 1) of the K devices, drawn anew with each call for fresh weights."""
        order = sorted(devices, key=lambda device: hashlib.sha256(f"{call} {device}".encode()).digest())
        return set(order[: max(1, round(self._settings.fraction * len(order)))])

    def _claims(
        self, updates: Mapping[str, Update], classes: Sequence[str], weights_from: int | None
    ) -> Iterator[tuple[str, Claim]]:
        """Those that have something to add. With no `weights_from`, they lack their weights."""
        base = self.base.head
        for device, update in updates.items():
            if update.trunks != self.base.trunks or not (known := _known(update.sums, classes, base)):
                continue
            counts, means = zip(*(update.sums[label] for _, label in known), strict=True)
            sums = Points.clouds(np.array(means), np.array([at for at, _ in known]), np.array(counts, float))
            weights = None
            if update.weights and weights_from is not None and update.started_from >= weights_from:
                weights = np.zeros((len(classes), base.weights.shape[1]))
                for position, label in _known(update.weights, classes, base):
                    weights[position] += update.weights[label]
            yield device, Claim(sums, weights)


def _known(labels: Collection[str], classes: Sequence[str], base: Head) -> list[tuple[int, str]]:
    return [
        pair for pair in zip(names.positions(map(base.resolve, labels), classes), labels, strict=True) if pair[0] >= 0
    ]
