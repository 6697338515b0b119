"""Aggregation, the gate and the host's state, with real features and no network."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from dermedge import Classifier
from dermedge.contribution import summarise
from dermedge.errors import MessageError
from dermedge.fleet.update import Update
from dermedge.learning.examples import Examples, balanced_accuracy
from dermedge_host.errors import FleetError
from dermedge_host.fleet import decisions, intake, membership
from dermedge_host.fleet.aggregation import Aggregator
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.state import HostState
from support import CLASSES, NEW_CLASS, frame


@pytest.fixture(scope="module")
def features(bundle):
    """By class and clinic: 20 rows, of which the last 10 are never learned from."""
    embed = Classifier.load(bundle).embedder.embed
    return {
        (name, clinic): np.array([embed(frame(name, 100 * clinic + seed + 100, clinic=clinic)) for seed in range(20)])
        for name in [*CLASSES, NEW_CLASS]
        for clinic in (1, 2, 3)
    }


@pytest.fixture(scope="module")
def make_update(bundle, features):
    def make(clinic, classes=CLASSES, labels=None, **changes):
        groups = [
            (label, 5, features[name, clinic][start : start + 5].mean(axis=0))
            for name, label in zip(classes, labels or classes, strict=True)
            for start in (0, 5)
        ]
        return replace(
            Update(f"{clinic:016x}", 1, 0, bundle.trunks, 1, *summarise(groups, bundle, tune=True)), **changes
        )

    return make


@pytest.fixture(scope="module")
def unseen(features):
    keys = [key for key in features if key[0] in CLASSES]
    return Examples(np.vstack([features[key][10:] for key in keys]), [name for name, _ in keys for _ in range(10)])


@pytest.fixture
def state(tmp_path, bundle, unseen):
    with closing(HostState(tmp_path)) as state:
        state.set_base(bundle, unseen)
        close_round(state)
        yield state


def send(state, update, device=None):
    intake.receive(state, device or f"d{int(update.store, 16)}", Update.decode(payload := update.encode()), payload)


def head(state):
    return state.db.bundle(state.release.manifest).head


def test_a_round_improves_on_the_base_and_repeats_change_nothing(state, bundle, make_update, unseen):
    for clinic in (1, 2, 3):
        send(state, make_update(clinic, sequence=2))
    assert close_round(state).number == 2
    assert balanced_accuracy(bundle.space, head(state), unseen) > balanced_accuracy(bundle.space, bundle.head, unseen)
    send(state, make_update(1, sequence=2))
    send(state, make_update(2, ["even"], sequence=1))
    assert close_round(state) is None


def test_fresh_weights_alone_do_not_ask_for_more(state, make_update):
    send(state, make_update(1))
    assert close_round(state).tune_from == 2
    send(state, make_update(1, sequence=2, started_from=2))
    close_round(state)
    assert state.release.tune_from == 2


def test_a_new_class_spreads_only_once_approved_under_one_name(state, make_update):
    send(state, make_update(1, [NEW_CLASS], ["Veiled"]))
    send(state, make_update(2, [NEW_CLASS], ["VEILED"]))
    assert (close_round(state), state.proposed()) == (None, ["Veiled"])
    with pytest.raises(FleetError, match="waiting: Veiled"):
        decisions.approve(state, "other")
    decisions.approve(state, "veiled")
    close_round(state)
    assert (head(state).classes[-1], head(state).counts[-1], state.proposed()) == ("Veiled", 20, [])


@pytest.mark.parametrize("validated", [True, False])
def test_a_harmful_update_is_set_aside_and_the_others_go_on(state, bundle, make_update, unseen, validated):
    if not validated:
        state.set_base(bundle, Examples(unseen.features[:0], []))
    flipped = make_update(2, labels=CLASSES[::-1])
    send(state, replace(flipped, sums={name: (900, mean) for name, (_, mean) in flipped.sums.items()}))
    send(state, make_update(1))
    close_round(state)
    assert state.releases(1)[0]["updates"] == {"d1": 1}
    assert [bool(device["problem"]) for device in state.devices()] == [False, True]


@pytest.mark.parametrize("how", ["withdrawn", "forgotten"])
def test_nothing_lingers_of_what_is_taken_back(state, bundle, make_update, how):
    gone, stays = make_update(2), make_update(1)
    for update in (gone, stays):
        send(state, update)
    close_round(state)
    before = head(state)
    membership.forget(state, "d2") if how == "forgotten" else send(state, make_update(2, [], sequence=2, withdrawals=1))
    send(state, gone)  # a late copy
    release = close_round(state)
    alone = Aggregator(bundle).aggregate({"d1": replace(Update.decode(stays.encode()), weights={})}, [], 0)
    assert (head(state).weights == alone.weights).all()
    assert release.tune_from == release.number
    stored = b"".join(path.read_bytes() for path in state.folder.iterdir())
    assert gone.sums["even"][1].astype("<f2").tobytes()[400:440] not in stored
    assert before.means.tobytes()[400:440] not in stored


def test_one_name_one_store(state, make_update):
    send(state, make_update(1))
    with pytest.raises(MessageError, match="forget d1"):
        send(state, make_update(2), "d1")
    send(state, make_update(1, sequence=2), "renamed")
    close_round(state)
    assert state.releases(1)[0]["updates"] == {"renamed": 2}


def test_wrong_shapes_are_refused_and_other_trunks_never_mix(state, make_update):
    narrow = {"even": (5, np.ones(7))}
    with pytest.raises(MessageError, match="features"):
        send(state, make_update(1, sums=narrow))
    send(state, make_update(1, sums=narrow, trunks="0" * 64))
    assert close_round(state) is None
    assert "other trunks" in state.devices()[0]["problem"]


def test_a_renamed_class_keeps_its_weights_and_its_old_name_still_counts(state, bundle, make_update):
    decisions.rename(state, "Even", "plain")
    decisions.rename(state, "plain", "flat")
    close_round(state)
    assert (head(state).weights == bundle.head.weights).all()
    assert (head(state).resolve("EVEN"), head(state).benign) == ("flat", ("dotted", "flat"))
    send(state, make_update(1))
    close_round(state)
    row = head(state).classes.index("flat")
    assert (head(state).counts[row], state.proposed()) == (pytest.approx(bundle.head.counts[row] + 10), [])
    decisions.rename(state, "flat", "even")
    close_round(state)
    assert head(state).classes == bundle.head.classes


def test_a_merged_class_has_both_counts_and_is_benign_only_if_both_were(state, bundle, unseen):
    with pytest.raises(FleetError, match="--merge"):
        decisions.rename(state, "ringed", "EVEN")
    decisions.rename(state, "ringed", "EVEN", merge=True)
    close_round(state)
    merged, counts = head(state), dict(zip(bundle.head.classes, bundle.head.counts, strict=True))
    assert (merged.classes, merged.benign) == (("dotted", "even", "streaked"), ("dotted",))
    assert merged.counts[1] == pytest.approx(counts["even"] + counts["ringed"])
    assert (
        balanced_accuracy(bundle.space, merged, Examples(unseen.features, [*map(merged.resolve, unseen.labels)])) > 0.7
    )
    decisions.rename(state, "dotted", "even", merge=True)
    for old, new, cause in (("streaked", "even", "into one"), ("x", "y", "neither")):
        with pytest.raises(FleetError, match=cause):
            decisions.rename(state, old, new, merge=True)
    assert "streaked" in state.base().head.classes
    close_round(state)
    decisions.rename(state, "ringed", "ringed")
    close_round(state)
    assert head(state).classes == ("even", "ringed", "streaked")


def test_a_proposed_name_can_be_merged_into_a_class(state, make_update):
    send(state, make_update(1, labels=["evn", *CLASSES[1:]]))
    decisions.rename(state, "evn", "even")
    close_round(state)
    assert (state.proposed(), len(head(state).classes), state.releases(1)[0]["updates"]) == ([], 4, {"d1": 1})
