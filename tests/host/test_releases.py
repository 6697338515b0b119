"""The gate, canaries, promotion, rollback and changes of base, with no network."""

import gzip
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tiny
from dermedge.errors import MessageError
from dermedge.files import write_atomically
from dermedge.fleet.comparison import Entrant
from dermedge.fleet.messages import Hello, Report, Status, Tally
from dermedge.fleet.signing import Signer, new_key, sign
from dermedge.learning.head import Calibration
from dermedge_host.cli import main
from dermedge_host.config import HostConfig, ReleaseConfig
from dermedge_host.errors import FleetError
from dermedge_host.fleet import audit, decisions, gate, intake, membership, publishing, recovery, staging
from dermedge_host.fleet.registry import NameTakenError
from dermedge_host.fleet.rounds import close_round, rollback
from dermedge_host.fleet.state import HostState

CONFIG = HostConfig()


@pytest.fixture
def state(tmp_path):
    with closing(HostState(tmp_path)) as state:
        assert state.key
        state.set_base(tiny.bundle(), tiny.cases(0))
        close_round(state)
        yield state


def key(store):
    return f"{store:064x}"


def send(state, store, *args, name=None, signer=None, **more):
    update = tiny.update(store, *args, **more)
    intake.receive(state, name or f"d{store}", update, update.encode(), signer or Signer(key(store)))


def offer(state, bundle, trunk, force=False):
    publishing.offer(state, bundle, tiny.cases(trunk), tiny.cases(0).features, force)
    return close_round(state)


def served(state):
    return state.db.bundle(state.release.manifest)


def counts(state):
    head = served(state).head
    return {name: round(count) for name, count in zip(head.classes, head.counts.tolist(), strict=True)}


def learn_rare(state):
    send(state, 1, ["NV", "rare"])
    decisions.approve(state, "rare")
    close_round(state)


def online(state, *stores, judges=()):
    for store in stores:
        greet(state, store)
        intake.note_status(state, f"d{store}", Status(True, state.release.number, judges=list(judges)))


def greet(state, store, instance="a", count=1, withdrawals=0, **more):
    hello = Hello(f"{store:016x}", withdrawals, instance, count, **more)
    return recovery.greet(state, f"d{store}", key(store), hello, state.public_key)


def report(state, store, *tallies, failure=None):
    staging.take_report(state, f"d{store}", key(store), Report(staging.trial(state)[0], list(tallies), failure))
    return staging.conclude(state, CONFIG.releases)


def test_the_gate_sees_one_class_fall_and_referral_fall_but_not_noise():
    base, cases = tiny.bundle(), tiny.cases(0, noise=2)
    reference = Entrant(base.space, replace(base.head, ensemble=Calibration(1, 0.05)), cases)
    assert (
        gate.objection(
            Entrant((other := tiny.bundle(seed=2)).space, replace(other.head, ensemble=Calibration(1, 0.05)), cases),
            reference,
        )
        is None
    )
    shy = reference.head.weights.copy()
    shy[2, -1] -= 2
    assert "recall of BKL" in gate.objection(replace(reference, head=replace(reference.head, weights=shy)), reference)
    hard = replace(reference, cases=tiny.cases(0, noise=4))
    lax = replace(hard, head=replace(hard.head, ensemble=Calibration(1, 0.9)))
    assert "referral sensitivity" in gate.objection(lax, hard)


def test_the_gate_lets_a_new_class_take_cases_from_an_old_one():
    base, cases = tiny.bundle(), tiny.cases(0)
    rows = [0, 1, 2, 2]
    weights = base.head.weights[rows]
    weights[3, -1] += 0.1
    split = replace(
        base.head, classes=tiny.ALL, counts=base.head.counts[rows], means=base.head.means[rows], weights=weights
    )
    assert gate.objection(Entrant(base.space, split, cases), Entrant(base.space, base.head, cases)) is None


def test_small_steps_down_are_held_against_the_best_release(state, monkeypatch):
    send(state, 1)
    close_round(state)
    state.db.query("UPDATE releases SET balanced_accuracy = 2 WHERE number = 1")
    compared = []
    monkeypatch.setattr(
        gate,
        "objection",
        lambda _, old: compared.append(round(old.head.counts.sum())) or ("worse" if len(compared) == 2 else None),
    )
    send(state, 2)
    assert close_round(state) is None
    assert (compared, state.candidate()["reason"]) == ([150, 120], "against release 1, worse")
    with pytest.raises(FleetError, match="--force"):
        staging.promote(state)
    assert staging.promote(state, force=True).number == 3


def test_canaries_judge_a_class_that_the_host_has_no_images_of(state):
    learn_rare(state)
    online(state, 2, 3, 4, judges=["NV"])
    online(state, 5, judges=["rare"])
    online(state, 6, judges=["NV"])
    send(state, 2)
    assert close_round(state) is None
    assert list(state.candidate()["canaries"]) == ["d2", "d3", "d4", "d5"]
    for store in (2, 3, 4):
        assert report(state, store, Tally("NV", 100, 2, 3, 0, 0)) is None
    assert report(state, 5, Tally("rare", 20, 9, 0, 0, 0)) is None
    assert "the recall of rare falls" in state.candidate()["reason"]
    assert state.release.number == 2


@pytest.mark.parametrize("how", ["reports", "goes offline", "is silent"])
def test_no_canary_holds_up_a_release(state, how):
    online(state, 1)
    send(state, 2)
    assert (close_round(state), staging.conclude(state, CONFIG.releases)) == (None, None)
    with pytest.raises(MessageError, match="another key"):
        staging.take_report(state, "d1", key(9), Report(staging.trial(state)[0], [], "forged"))
    if how == "reports":
        report(state, 1)
    elif how == "goes offline":
        intake.note_status(state, "d1", Status(False))
    staging.conclude(state, CONFIG.releases, time_is_up=how == "is silent")
    assert state.releases(1)[0]["updates"] == {"d2": 1}


def test_a_withdrawal_overtakes_a_trial_and_lets_in_nothing_untried(state):
    send(state, 1)
    close_round(state)
    online(state, 1)
    send(state, 2)
    close_round(state)
    send(state, 1, ["NV"], sequence=2, withdrawals=1)
    with pytest.raises(FleetError, match="withdrawn"):
        staging.promote(state, force=True)
    assert close_round(state).clean_from == 3
    assert (counts(state), state.candidate()["stage"]) == ({"MEL": 40, "NV": 50, "BKL": 40}, "trial")


def test_without_automatic_releases_each_waits_for_the_operator(state):
    send(state, 1)
    assert close_round(state, HostConfig(releases=ReleaseConfig(automatic=False))) is None
    assert staging.promote(state).number == 2
    with pytest.raises(FleetError, match="no candidate"):
        staging.promote(state)


def test_a_rollback_is_a_newer_release_and_stays_until_promote(state):
    for store in (1, 2):
        send(state, store)
        close_round(state)
    release = rollback(state, CONFIG)
    assert (release.number, release.manifest, release.clean_from) == (4, state.releases(1, 2)[0]["manifest"], 4)
    assert close_round(state) is None
    send(state, 1, ["NV"], sequence=2, withdrawals=1)
    close_round(state)
    assert state.releases(1)[0]["updates"] == {"d1": 2}
    assert rollback(state, CONFIG).manifest == state.releases(1, 1)[0]["manifest"], "a second goes further back"
    close_round(state)
    staging.promote(state)
    assert state.releases(1)[0]["updates"] == {"d1": 2, "d2": 1}
    for number in (0, 99, -1, 10**30, state.release.number):
        with pytest.raises(FleetError, match="no earlier release"):
            rollback(state, CONFIG, number)


@pytest.mark.parametrize("round_closed", [False, True])
def test_no_rollback_brings_back_what_was_withdrawn(state, round_closed):
    send(state, 1), send(state, 2)
    close_round(state)
    send(state, 3)
    close_round(state)
    membership.revoke(state, "d1")
    if round_closed:
        close_round(state)
    rollback(state, CONFIG, 2)
    assert (state.releases(1)[0]["updates"], counts(state)["MEL"]) == ({"d2": 1}, 50)


def test_new_trunks_wait_for_every_class_while_the_old_learn_and_forget(state):
    learn_rare(state)
    decisions.mark(state, "RARE", benign=True)
    close_round(state)
    number = state.release.number
    assert offer(state, new := tiny.bundle(1), 1) is None
    assert (state.upcoming()["missing"], state.release.number, state.release.revision) == (["rare"], number, 1)
    send(state, 2), send(state, 2, trunk=1, sequence=2)
    assert close_round(state).upcoming
    assert (served(state).trunks, counts(state)["MEL"]) == (tiny.bundle().trunks, 50)
    send(state, 2, ["NV"], sequence=3, withdrawals=1)
    send(state, 2, trunk=1, sequence=2)  # a late copy
    close_round(state)
    assert (counts(state)["MEL"], state.upcoming()["ready"]) == (40, [])
    send(state, 1, ["NV", "rare"], trunk=1, sequence=2)
    assert close_round(state).upcoming is None
    assert (served(state).trunks, counts(state)) == (new.trunks, {"MEL": 40, "NV": 50, "BKL": 40, "rare": 10})
    assert served(state).head.referred.tolist() == [True, False, False, False]
    assert "other trunks" in state.devices()[1]["problem"]
    assert state.releases(1)[0]["reason"] == "passed the gate; new trunks"


def test_a_class_that_only_the_old_base_had_must_be_retired_by_name(state):
    assert offer(state, tiny.bundle(0, ["MEL", "NV"]), 0) is None
    with pytest.raises(FleetError, match="missing: BKL"):
        decisions.retire(state, "MEL")
    decisions.retire(state, "bkl")
    close_round(state)
    assert served(state).head.classes == ("MEL", "NV")


def test_a_class_of_the_old_base_lives_on_in_the_devices_and_stays_benign(state):
    send(state, 1, trunk=1)
    smaller = tiny.bundle(1, ["MEL", "NV"])
    offer(state, replace(smaller, head=replace(smaller.head, benign=("NV",))), 1)
    send(state, 2, trunk=1)
    close_round(state)
    assert (counts(state)["BKL"], served(state).head.referred.tolist(), state.proposed()) == (
        20,
        [True, False, False],
        [],
    )


def test_a_worse_bundle_serves_only_by_force_and_can_be_rolled_back(state):
    first, muddled = state.release.manifest, tiny.bundle(1, named=["NV", "MEL", "BKL"])
    assert offer(state, muddled, 1) is None
    assert "against release 1, the recall of MEL falls" in state.upcoming()["objection"]
    assert (offer(state, tiny.bundle(), 0), state.upcoming(), state.release.upcoming) == (None, None, None)
    assert offer(state, muddled, 1, force=True).number == 2
    assert rollback(state, CONFIG).manifest == first
    assert state.base().trunks == tiny.bundle().trunks


def test_a_bundle_without_validation_images_is_judged_on_those_of_the_same_trunks(state):
    nothing = tiny.cases(0, each=0)
    publishing.offer(state, tiny.bundle(named=["NV", "MEL", "BKL"]), nothing, nothing.features)
    assert close_round(state) is None
    assert "the recall of MEL falls" in state.upcoming()["objection"]


def test_new_trunks_wait_for_a_class_whose_device_is_unheard_since_a_restore(state):
    learn_rare(state)
    offer(state, tiny.bundle(1), 1)
    state.db.set(restored=True)
    recovery.begin(state)
    state.db.set(restored=None)
    close_round(state)
    assert ("rare" in counts(state), state.upcoming()["missing"]) == (False, ["rare"])


def test_a_mark_follows_a_renaming_and_a_merged_class_is_benign_only_if_both_were(state):
    def benign():
        close_round(state)
        head = served(state).head
        return [name for name, referred in zip(head.classes, head.referred, strict=True) if not referred]

    learn_rare(state)
    assert benign() == ["NV", "BKL"]
    decisions.mark(state, "rare", True), decisions.mark(state, "BKL", False), decisions.rename(state, "rare", "DF")
    assert benign() == ["NV", "DF"]
    decisions.rename(state, "DF", "MEL", merge=True)
    assert benign() == ["NV"]


def test_only_a_devices_own_key_speaks_for_it(state):
    send(state, 1)
    for signer, cause in ((Signer(), "must be signed"), (Signer(key(2)), "another key")):
        with pytest.raises(MessageError, match=cause):
            send(state, 1, sequence=9, withdrawals=9, signer=signer)
    with pytest.raises(MessageError, match="known as d1"):
        send(state, 1, sequence=9, name="thief", signer=Signer(key(2)))
    assert [(own["device"], own["update"]) for own in state.devices()] == [("d1", 1)]


def test_enrolment_admits_and_revocation_takes_out_for_good(state):
    membership.enrol(state, "d1", key(1))
    with pytest.raises(MessageError, match="not enrolled"):
        send(state, 2)
    send(state, 1)
    close_round(state)
    with pytest.raises(NameTakenError, match="forget d1"):
        send(state, 2, name="d1", signer=Signer(key(1)))
    membership.revoke(state, "d1"), membership.revoke(state, "d1")
    close_round(state)
    assert (counts(state)["MEL"], membership.is_enrolled(state, "d1")) == (40, False)
    membership.forget(state, "d1")
    with pytest.raises(MessageError, match="revoked"):
        send(state, 1, sequence=2)


def test_late_hellos_from_before_a_restart_are_no_twin_but_daemons_that_name_each_other_are(state):
    for instance, count, beside in (("b", 1, ""), ("a", 1, ""), ("b", 2, "a"), ("a", 2, ""), ("b", 3, "a")):
        greet(state, 1, instance, count, beside=beside)
    assert state.devices()[0]["problem"] is None
    greet(state, 1, "a", 3, beside="b")
    assert "two running devices" in state.devices()[0]["problem"]


def test_a_restored_host_counts_an_absent_device_only_after_a_fresh_answer(state):
    send(state, 1), send(state, 2)
    old = close_round(state)
    state.db.set(restored=True)
    recovery.begin(state)
    greet(state, 1, call=state.db.get("call"))
    greet(state, 2)  # a replay
    assert (close_round(state), recovery.unheard(state)) == (None, ["d2"])
    state.db.set(restored=None)
    close_round(state)
    assert state.releases(1)[0]["updates"] == {"d1": 1}
    later = sign(type(old)(9, "0" * 64, 1, 0), state.key).decode()
    greet(state, 2, count=2, withdrawals=1, call=state.db.get("call"), release=later)
    close_round(state)
    assert (state.release.number, state.releases(1)[0]["updates"]) == (10, {"d1": 1})


def test_the_commands_tie_a_release_to_its_updates(state, capsys, monkeypatch):
    def cli(*args):
        with pytest.raises(SystemExit) as end:
            main([*map(str, args), "--state", str(state.folder)])
        return end.value.code or capsys.readouterr().out

    monkeypatch.setattr("signal.signal", lambda *_: None)
    learn_rare(state)
    source = json.loads(cli("releases", 2, "--json"))["sources"]["d1"]
    assert source == {"sha256": state.db.one("SELECT sha256 FROM updates"), "patients": 20}
    assert source["sha256"] in cli("releases", 2)
    assert "no release 7" in cli("releases", 7)
    assert "release 3" in cli("rollback")
    assert "paused" in cli("status")
    assert "rollback to 1" in cli("releases")
    assert [own["event"] for own in json.loads(cli("audit", "--json"))] == [
        "release",
        "approve",
        "release",
        "rollback",
        "release",
    ]
    assert "marked benign" in cli("mark", "rare", "Benign")


def test_a_host_of_schema_1_opens_whole_and_goes_on(tmp_path):
    """The first release of dermedge wrote the fixture, from `tiny`'s bundle and updates."""
    packed = Path(__file__).with_name("fixtures") / "schema-1.sqlite.gz"
    (tmp_path / "host.sqlite").write_bytes(gzip.decompress(packed.read_bytes()))
    write_atomically(tmp_path / "signing-key.pem", new_key())
    with closing(HostState(tmp_path)) as state:
        assert [(own["number"], own["updates"]) for own in state.releases(9)] == [
            (3, {"north": 3, "south": 1}),
            (2, {"gone": 1, "north": 3, "south": 1}),
            (1, {}),
        ]
        assert counts(state) == {"MEL": 60, "NV": 60, "keratosis": 60, "rare": 10}
        problems = {own["device"]: own["problem"] for own in state.devices()}
        assert ("other trunks" in problems.pop("ahead"), problems) == (
            True,
            {"idle": "refused a release: why", "north": None, "south": None},
        )
        validation = state.bases.validation(state.db.get("base"), tiny.WIDTH)
        assert np.array_equal(validation.features, tiny.cases(0, each=12).features)
        assert (close_round(state), audit.entries(state.db, 9)) == (None, [])

        def again(name, store, sequence, **more):
            update = replace(tiny.update(store, sequence=sequence, **more), trunks=served(state).trunks)
            intake.receive(state, name, update, update.encode(), Signer(key(store)))

        again("gone", 3, 1)  # forgotten
        again("north", 1, 2, withdrawals=1)  # out of date
        again("south", 2, 2, each=15)
        assert close_round(state).number == 4
        assert counts(state) == {"MEL": 65, "NV": 65, "keratosis": 65, "rare": 10}
        assert rollback(state, CONFIG).manifest == state.releases(1, 3)[0]["manifest"]
