"""Aggregation on a small made-up feature space, with classes that overlap or stand far apart."""

import tracemalloc
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dermedge.bundle.tensors import pack_head, unpack_head
from dermedge.contribution import summarise
from dermedge.fleet.update import MAX_COUNT, Update
from dermedge.learning.examples import Examples, balanced_accuracy
from dermedge.learning.fitting import Points
from dermedge_host.fleet.aggregation import AggregationConfig, Aggregator
from dermedge_host.heads import fit_head

CLASSES, WIDTH = ("a", "b", "c", "rare"), 48
USUAL = {"a": 40, "b": 30, "c": 20}
FEDAVG = AggregationConfig(rule="fedavg")


class World:
    def __init__(self, bundle, apart):
        self.means = dict(zip([*CLASSES, "new"], np.random.default_rng(0).normal(0, apart, (5, WIDTH)), strict=True))
        own = self.examples({"a": 120, "b": 80, "c": 60, "rare": 10}, seed=999)
        points = Points.cases(*own.of(CLASSES), np.ones(len(own.labels)))
        space, head = fit_head(points, [WIDTH // 2] * 2, CLASSES)
        self.base = replace(bundle, space=space, head=head)
        self.honest = {f"d{seed}": self.update(USUAL, seed) for seed in range(8)}

    def examples(self, counts, seed):
        labels = [name for name, count in counts.items() for _ in range(count)]
        scatter = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
        return Examples((np.array([self.means[name] for name in labels]) + scatter).astype(np.float32), labels)

    def update(self, counts, seed=50, called=None, camera=0):
        own = self.examples(counts, seed)
        groups = [
            ((called or {}).get(name, name), 5, own.features[5 * number :][:5].mean(axis=0) + camera)
            for number, name in enumerate(own.labels[::5])
        ]
        return Update(f"{seed:016x}", 1, 0, self.base.trunks, 1, *summarise(groups, self.base, tune=True))

    def score(self, head):
        return balanced_accuracy(self.base.space, head, self.examples(dict.fromkeys(CLASSES, 500), seed=998))


@pytest.fixture(scope="module", params=[0.35, 2], ids=["overlapping", "apart"])
def world(request, bundle):
    return World(bundle, request.param)


def inflated(update, times):
    return replace(update, sums={name: (min(n * times, MAX_COUNT), mean) for name, (n, mean) in update.sums.items()})


def scaled(update, times):
    return replace(update, weights={name: row * times for name, row in update.weights.items()})


mixes = st.dictionaries(st.sampled_from(CLASSES), st.sampled_from([5, 10, 60]), min_size=1)


@settings(max_examples=15)
@given(st.lists(mixes, max_size=5), st.randoms())
def test_sums_add_in_any_order_and_under_fedavg_exactly(world, parties, random):
    updates = [(f"d{seed}", world.update(counts, seed)) for seed, counts in enumerate(parties)]
    aggregator, base = Aggregator(world.base), world.base.head
    result, other = (aggregator.exact(dict(own), [], 0) for own in (updates, random.sample(updates, len(updates))))
    assert result.weights == pytest.approx(other.weights, abs=1e-3)
    result = Aggregator(world.base, FEDAVG).exact(dict(updates), [], 0)
    for row, name in enumerate(CLASSES):
        sums = [(base.counts[row], base.means[row]), *(own.sums[name] for _, own in updates if name in own.sums)]
        counts, means = zip(*sums, strict=True)
        assert result.counts[row] == pytest.approx(sum(counts))
        assert result.means[row] == pytest.approx(np.average(means, axis=0, weights=counts), abs=1e-5)


def test_stale_weights_expire_and_sums_do_not(world):
    aggregator, update = Aggregator(world.base), world.honest["d0"]
    expired = aggregator.exact({"d": update}, [], weights_from=2)
    assert (expired.weights == aggregator.exact({"d": replace(update, weights={})}, [], 0).weights).all()
    assert (expired.weights != aggregator.exact({"d": update}, [], weights_from=1).weights).any()
    assert expired.counts.sum() == pytest.approx(world.base.head.counts.sum() + 90)


def added(aggregator, updates, weights_from=0):
    """What the devices' weights add to the head."""
    bare = {device: replace(update, weights={}) for device, update in updates.items()}
    return aggregator.exact(updates, [], weights_from).weights - aggregator.exact(bare, [], 0).weights


def test_fedavg_weighs_by_the_counts_claimed(world):
    first, second = world.honest["d0"], inflated(world.honest["d1"], 100)
    rows = [np.array([*update.weights.values()]) for update in (first, second)]
    expected = (90 * rows[0] + 9000 * rows[1]) / (270 + 9090)
    assert added(Aggregator(world.base, FEDAVG), {"1": first, "2": second}) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_release_is_rounded_scores_alike_and_is_stored_as_it_is(world, bits):
    aggregator = Aggregator(world.base, AggregationConfig(head_bits=bits))
    head, exact = aggregator.aggregate(world.honest, [], 0), aggregator.exact(world.honest, [], 0)
    assert world.score(head) == pytest.approx(world.score(exact), abs=0.005)
    entry = pack_head(head, (parts := []).append)
    stored = unpack_head(entry, *parts, world.base.space)
    assert np.array_equal(stored.means, head.means)
    assert np.array_equal(stored.weights, head.weights)
    assert len(parts[0]) < 0.75 * len(pack_head(exact, bytes).tensors)
    assert aggregator.aggregate({}, [], 0) is world.base.head


@pytest.mark.parametrize(("fraction", "drawn"), [(0.01, 1), (0.25, 2), (1, 8)])
def test_a_fraction_of_the_devices_give_the_weights_and_all_give_sums(world, fraction, drawn):
    marks = 0.01 * np.eye(WIDTH + 2)  # device n's weights are in column n alone
    updates = {
        device: replace(update, started_from=9, weights=dict.fromkeys(CLASSES, mark))
        for (device, update), mark in zip(world.honest.items(), marks, strict=False)
    }
    aggregator, draws = Aggregator(world.base, AggregationConfig(fraction=fraction)), set()
    assert aggregator.aggregate(updates, [], 0).counts.sum() == pytest.approx(270 + 720)
    for call in range(5):
        row = added(aggregator, updates, call)[0]
        draws.add(columns := tuple(np.flatnonzero(row > 1e-5)))
        assert (len(columns), row.sum()) == (drawn, pytest.approx(0.01 * 720 / 990, abs=1e-5))
    assert (len(draws) > 1) == (fraction < 1)


@settings(max_examples=15)
@given(mixes, st.integers(1, MAX_COUNT), st.floats(-1e4, 1e4), st.floats(-900, 900), st.booleans())
def test_whatever_one_device_claims_its_influence_is_bounded(world, counts, times, gain, shift, alone):
    liar = scaled(inflated(world.update(counts | {"new": 5}, camera=shift), times), gain)
    aggregator, others = Aggregator(world.base), {} if alone else world.honest
    before, after = (aggregator.aggregate(own, ["new"], 0) for own in (others, {**others, "liar": liar}))
    gained = after.counts - np.pad(before.counts, (0, 1))
    assert gained.sum() <= 270.001
    assert gained.max() <= 120.001
    assert np.abs(after.means).max() < 4 * np.abs(world.base.head.means).max() + 4
    assert np.linalg.norm(after.weights) < 3 * np.linalg.norm(world.base.head.weights)


ATTACKS = {
    "swapped": (lambda world, seed: world.update(USUAL, seed, {"a": "b", "b": "a"}), "a and b cases"),
    "rotated": (lambda world, seed: world.update(USUAL, seed, {"a": "b", "b": "c", "c": "a"}), "mixed up"),
    "weights": (lambda world, seed: scaled(world.update(USUAL, seed), -1e4), "its weights"),
    "means": (lambda world, seed: world.update(USUAL, seed, camera=200 * world.means["a"]), "a class mean"),
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_two_liars_in_ten_are_named_where_they_would_ruin_fedavg(world, attack):
    make, reason = ATTACKS[attack]
    updates = world.honest | {f"liar{seed}": inflated(make(world, seed), 1000) for seed in (20, 21)}
    aggregator, plain = Aggregator(world.base), Aggregator(world.base, FEDAVG)
    outliers = aggregator.outliers(updates, [])
    assert list(outliers) == ["liar20", "liar21"]
    assert reason in outliers["liar20"]
    assert plain.outliers(updates, []) == {}
    assert world.score(plain.aggregate(updates, [], 0)) < world.score(aggregator.aggregate(world.honest, [], 0)) - 0.05


@settings(max_examples=30)
@given(mixes, st.integers(100, 900), st.floats(0, 3))
def test_no_mix_of_classes_and_no_camera_makes_an_honest_clinic_an_outlier(world, counts, seed, shift):
    update = world.update(counts, seed, camera=shift * np.random.default_rng(seed).normal(size=WIDTH))
    for sent in (update, Update.decode(update.encode(2, 0.05))):
        assert Aggregator(world.base).outliers(world.honest | {"clinic": sent}, []) == {}


def test_the_clinic_with_most_of_a_rare_class_is_capped_and_not_set_aside(world):
    updates = world.honest | {"clinic": world.update(USUAL | {"rare": 90, "new": 60})}
    aggregator = Aggregator(world.base)
    assert aggregator.outliers(updates, ["new"]) == {}
    assert aggregator.aggregate(updates, ["new"], 0).counts[-2:] == pytest.approx([10 + 25, 60])


def test_no_update_is_kept(world):
    class Fresh(Mapping):
        def __getitem__(self, device):
            return Update.decode(payload)

        def __iter__(self):
            return map(str, range(len(self)))

        def __len__(self):
            return 300

    # Classes that nobody has approved make each update large.
    update = world.honest["d0"]
    payload = replace(update, sums=update.sums | {"other": (5, np.ones(25_000))}).encode()
    tracemalloc.start()
    try:
        head = Aggregator(world.base).aggregate(Fresh(), [], 0)
        assert tracemalloc.get_traced_memory()[1] < 40 * len(payload)
    finally:
        tracemalloc.stop()
    assert head.counts.sum() == pytest.approx(270 + 300 * 90)
