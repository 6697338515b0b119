"""The privacy rule, on the real store. The fleet's tests check it again on recorded traffic."""

import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermedge import Verdict
from dermedge.device import Who
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.update import Update
from dermedge.learning.groups import Kin, seal
from dermedge.store.cases import CaseStore, open_database
from dermedge.store.groups import GroupStore
from support import jpeg, patients, teach


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(fleet=FleetConfig(host_key="ab" * 32))


def sent_counts(daemon):
    daemon.learner.learn()
    payload = daemon.device.outbox.payload
    return payload and {label: count for label, (count, _) in Update.decode(payload).sums.items()}


def test_nothing_leaves_before_five_patients_of_one_class(daemon):
    teach(daemon.device, "even", 4)
    teach(daemon.device, "veiled", 4)
    teach(daemon.device, "even", 3, held_back=True)
    assert sent_counts(daemon) is None
    assert daemon.status()["fleet"]["patients_needed"] == {"even": 1, "veiled": 1}
    teach(daemon.device, "even", 1, prefix="fifth")
    assert sent_counts(daemon) == {"even": 5}
    assert b"veiled" not in daemon.device.outbox.payload


def test_captures_in_a_row_are_one_patient_until_someone_says_otherwise(daemon):
    for seed in range(12):
        daemon.device.label(daemon.device.capture(jpeg(seed=seed), Who(lesion=f"L{seed}")).number, "even")
    assert sent_counts(daemon) is None
    for seed in range(20, 28):
        daemon.device.label(daemon.device.capture(jpeg(seed=seed), Who(next_patient=True)).number, "even")
    assert 5 <= sent_counts(daemon)["even"] <= 9


def test_a_patient_with_many_images_weighs_no_more_than_the_others(daemon):
    device = daemon.device
    numbers = teach(device, "even", 5)
    more = [
        device.label(device.capture(jpeg(seed=n), Who(device.cases.get(1).patient)).number, "even") for n in range(9)
    ]
    assert sent_counts(daemon) == {"even": 5}
    bundle = device.model.bundle
    rows = device.cases.features([*numbers, *(case.number for case in more)], bundle)
    expected = (rows[1:5].sum(axis=0) + rows[[0, *range(5, 14)]].mean(axis=0)) / 5
    assert Update.decode(device.outbox.payload).sums["even"][1] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "take_back",
    [
        lambda device: device.erase(1),
        lambda device: device.label(1, "dotted"),
        lambda device: device.label(1, None),
        lambda device: device.label(1, "even", patient=device.cases.get(2).patient),
    ],
    ids=["erased", "corrected", "cleared", "same patient"],
)
def test_taking_back_a_label_withdraws_the_group_and_the_rest_return_only_beside_five_new(daemon, take_back):
    teach(daemon.device, "even", 6)
    assert sent_counts(daemon) == {"even": 6}
    take_back(daemon.device)
    assert daemon.device.outbox.payload is None
    assert sent_counts(daemon) == {}
    teach(daemon.device, "even", 4, prefix="new")
    assert sent_counts(daemon) == {}
    teach(daemon.device, "even", 1, prefix="last")
    assert sent_counts(daemon) == {"even": 10}


def test_images_captured_again_after_an_erasure_are_not_new(daemon):
    for number in teach(daemon.device, "even", 5):
        sent_counts(daemon)
        daemon.device.erase(number)
    teach(daemon.device, "even", 6)
    assert sent_counts(daemon) == {}


def kin(number, patient=None, lesion=None, examination=None, image=None, label="a"):
    return Kin(
        number, patient, lesion, number if examination is None else examination, image or str(number), label, False
    )


@pytest.mark.parametrize(
    ("first", "second", "apart"),
    [
        ({"patient": "Ann"}, {"patient": "ann "}, False),
        ({"lesion": "L1"}, {"lesion": "l1"}, False),
        ({"examination": 0, "lesion": "L1"}, {"examination": 0, "lesion": "L2"}, False),
        ({"examination": 0, "patient": "A"}, {"examination": 0}, False),
        ({"image": "x", "patient": "A"}, {"image": "x", "patient": "B"}, False),
        (
            {"examination": 0, "patient": "A", "lesion": "arm"},
            {"examination": 0, "patient": "B", "lesion": "arm"},
            True,
        ),
        ({}, {}, True),
    ],
)
def test_who_counts_as_one_patient(first, second, apart):
    assert len(seal([kin(1, **first), kin(2, **second)], 2)) == apart


PEOPLE = patients("p", 40)
adding = st.tuples(st.just("add"), st.integers(0, 39), st.sampled_from("ab"))
changing = st.tuples(st.sampled_from(["erase", "relabel"]), st.integers(0, 99), st.sampled_from("ab"))


@given(st.lists(adding | adding | changing, min_size=30, max_size=70))
def test_any_two_sums_that_a_device_ever_sends_differ_by_three_patients_or_not_at_all(steps):
    """Each case's features are one-hot, so a sum shows exactly who is in it."""
    owners, history = [], {"a": [np.zeros(70)], "b": [np.zeros(70)]}
    with tempfile.TemporaryDirectory() as folder, closing(open_database(Path(folder))) as db:
        db.query("PRAGMA synchronous=OFF")
        cases, groups = CaseStore(db), GroupStore(db)
        for action, which, label in steps:
            present = cases.newest(100)
            if action == "add":
                more = {"verdict": Verdict("ok"), "release": None, "examination": len(owners)}
                case = cases.add(bytes([len(owners)]), patient=PEOPLE[which], **more)
                cases.put_features(case.number, "t", np.eye(70)[len(owners)])
                owners.append(which)
            elif not present:
                continue
            else:
                case = present[which % len(present)]
            cases.erase(case.number) if action == "erase" else cases.amend(case.number, label, case.patient, None)
            groups.seal({case.number: case.label for case in cases.newest(100)}, 3)
            for name, sums in history.items():
                sums.append(sum((n * mean for own, n, mean in groups.means("t") if own == name), np.zeros(70)))
    for sums in history.values():
        for before, after in combinations(np.unique(np.round(sums, 4), axis=0), 2):
            assert len({owners[case] for case in np.flatnonzero(np.abs(after - before) > 1e-3)}) >= 3


def test_a_class_that_the_host_has_renamed_is_still_one_class(make_daemon, daemon, bundle, tmp_path):
    teach(daemon.device, "even", 5)
    assert sent_counts(daemon) == {"even": 5}
    teach(daemon.device, "even", 3, prefix="before")
    classes = tuple("plain" if name == "even" else name for name in bundle.head.classes)
    replace(bundle, head=replace(bundle.head, classes=classes, aliases={"even": "plain"})).write(tmp_path / "renamed")
    daemon = make_daemon(model=tmp_path / "renamed", fleet=daemon.config.fleet)
    assert daemon.device.label(1, "even").sealed_group == daemon.device.label(2, "Plain").sealed_group == 1
    teach(daemon.device, "even", 2, label="plain", prefix="after")
    assert sent_counts(daemon) == {"plain": 10}
