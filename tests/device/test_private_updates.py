"""Differential privacy: the sensitivity, the accounting, and the budget on a real device."""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dermedge import private_sums
from dermedge.contribution import refresh_outbox
from dermedge.fleet.config import FleetConfig, PrivacyConfig
from dermedge.fleet.update import Update
from dermedge.learning import noise
from support import teach

FLEET = FleetConfig(host_key="ab" * 32)


def exact_delta(epsilon, scales):
    """Of Gaussian noise, in closed form (Balle and Wang, 2018): independent of OpenDP."""
    shift = math.sqrt(sum(scale**-2 for scale in scales))
    below, above = (math.erfc((epsilon / shift + half) / math.sqrt(2)) / 2 for half in (-shift / 2, shift / 2))
    return below - math.exp(epsilon) * above


@pytest.mark.parametrize(("spent", "left", "epsilon"), [([], 1, 1), ([], 3, 8), ([1.5], 2, 8), ([0.5, 2.0], 1, 20)])
def test_the_noise_is_enough_for_the_budget_and_not_much_more(spent, left, epsilon):
    scales = [*spent, *[noise.next_scale(spent, left, epsilon, 1e-6)] * left]
    assert exact_delta(epsilon, scales) <= 1e-6 < exact_delta(epsilon, [0.85 * scale for scale in scales])


def test_more_updates_do_not_stretch_a_spent_budget():
    assert noise.next_scale([noise.next_scale([], 1, 8, 1e-6)], 1, 8, 1e-6) is None


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 0.01, 1, 6e4])), min_size=1, max_size=5), st.data())
def test_no_patient_moves_the_table_by_more_than_a_unit(bundle, cases, data):
    labels, sizes = map(np.array, zip(*cases, strict=True))
    features = bundle.head.means[labels] + sizes[:, None] * np.random.default_rng(0).normal(size=bundle.width)
    kept = data.draw(st.integers(0, len(cases) - 1))
    whole, part = (
        noise.table(bundle.space, bundle.head, [noise.Patient(features[:stop], labels[:stop], len(cases))])
        for stop in (None, kept)
    )
    assert 0 < int(((whole - part) ** 2).sum()) <= noise.UNIT**2


def test_the_noise_has_its_scale_and_a_count_says_how_sure_a_mean_is(bundle):
    head, scale = bundle.head, np.concatenate([whitening.scale for whitening in bundle.space])
    mean = head.means[0] + 0.2 * scale
    exact = 1000 * noise.table(bundle.space, head, [noise.Patient(mean[None], np.array([0]), 1)])
    ((name, (count, got)),) = noise.noisy_sums(bundle.space, head, exact, 1.0).items()
    errors = (got - mean) / scale
    assert (name, errors.mean()) == (head.classes[0], pytest.approx(0, abs=0.02))
    assert errors.std() == pytest.approx(math.sqrt(bundle.width) / 1000, rel=0.15)
    assert count == pytest.approx(1 / (1 / 1000 + errors.var()), rel=0.2)


@pytest.fixture
def start(make_daemon):
    def start(**changes):
        privacy = PrivacyConfig(**{"epsilon": 20, "delta": 1e-3, "private_updates": 2, "private_cases": 45, **changes})
        return make_daemon(fleet=FLEET, privacy=privacy)

    return start


def sent(daemon):
    daemon.learner.learn()
    return (payload := daemon.device.outbox.payload) and Update.decode(payload)


def test_the_budget_is_spent_once_and_outlives_restarts_and_erasures(start):
    daemon = start()
    teach(daemon.device, "even", 44)
    assert sent(daemon) is None
    teach(daemon.device, "veiled", 6)
    first = sent(daemon)
    assert (list(first.sums), first.weights, private_sums.updates_left(daemon.device)) == (["even"], {}, 1)
    exact = daemon.device.cases.features(range(1, 45), daemon.device.model.bundle).mean(axis=0)
    assert np.abs(first.sums["even"][1] - exact).mean() > 0.2 * daemon.device.model.bundle.space[0].scale.mean()

    daemon = start()
    daemon.device.erase(teach(daemon.device, "even", 6, prefix="later")[0])
    daemon.device.outbox.clear()
    assert (sent(daemon).sums["even"][1] == first.sums["even"][1]).all()

    daemon.device.erase(1)
    withdrawn = sent(daemon)
    assert (withdrawn.sums, withdrawn.withdrawals > first.withdrawals) == ({}, True)
    assert private_sums.updates_left(daemon.device) == 1

    # Other trunks need a draw of their own, and after that nothing is left for a third set.
    device, left = daemon.device, []
    for trunks in ("a" * 64, "b" * 64):
        vars(bundle := replace(device.model.bundle))["trunks"] = trunks
        for case in device.cases.labelled(device.model.bundle.trunks):
            device.cases.put_features(case.number, trunks, exact)
        refresh_outbox(device, replace(device.model, bundle=bundle))
        left.append((list(Update.decode(device.outbox.payload).sums), private_sums.updates_left(device)))
    assert left == [(["even"], 0), ([], 0)]


def test_a_restored_store_draws_no_more(start):
    daemon = start()
    private_sums.forfeit(daemon.device.db, daemon.config.privacy)
    assert private_sums.updates_left(daemon.device) == 0
    assert noise.next_scale(private_sums.spent(daemon.device), 1, 20, 1e-3) is None


def test_turning_it_on_replaces_exact_sums(make_daemon, start):
    teach((daemon := make_daemon(fleet=FLEET)).device, "even", 5)
    assert list(sent(daemon).sums) == ["even"]
    assert sent(start()).sums == {}


def test_without_its_library_the_setting_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "opendp", None)
    with pytest.raises(ValueError, match=r"\.\[privacy\]"):
        PrivacyConfig(epsilon=8)
