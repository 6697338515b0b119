"""Changing trunks, canaries, rollback and releases as files, with real processes on a strict Mosquitto."""

import json
import zipfile
from dataclasses import replace

import msgspec
import numpy as np

from dermedge.fleet import pieces
from dermedge.fleet.messages import Topics
from dermedge.fleet.signing import load_key, new_key, sign_update
from dermedge.fleet.update import Update
from dermedge.learning.examples import Examples
from dermedge_host.fleet import decisions, publishing
from dermedge_host.fleet.publishing import publish
from fleets import label, one_member, serving, settled
from support import NEW_CLASS, eventually, free_port, jpeg

TOPICS = Topics("default")


def served(fleet):
    return fleet.ask(lambda state: state.db.bundle(state.release.manifest))


def counts(fleet):
    head = served(fleet).head
    return dict(zip(head.classes, head.counts.tolist(), strict=True))


def test_trunks_change_without_losing_a_class_or_a_withdrawal_while_devices_come_and_go(strict_fleet, bundle, tmp_path):
    fleet, old, new = strict_fleet, one_member(bundle, 0), one_member(bundle, 1)
    fleet.ask(lambda state: publish(state, old, []))
    teacher, other = fleet.device("teacher"), fleet.device("other")
    serving(teacher, 1), serving(other, 1)
    label(teacher, NEW_CLASS, 5, "new", 100)
    first, *_ = label(other, "even", 10, "old", 100)
    eventually(lambda: fleet.ask(lambda state: state.proposed()))
    fleet.ask(lambda state: decisions.approve(state, NEW_CLASS))
    eventually(lambda: NEW_CLASS in counts(fleet))
    settled(fleet, teacher, other)
    before = counts(fleet)

    teacher.kill()
    new.write(tmp_path / "new.bundle")
    assert f"once devices have sent {NEW_CLASS}" in fleet.operator("publish", tmp_path / "new.bundle")
    eventually(lambda: fleet.ask(lambda state: state.upcoming()["ready"]) == ["other"])
    other.client.erase(first)
    eventually(lambda: counts(fleet)["even"] == before["even"] - 5)
    assert (served(fleet).trunks, counts(fleet)[NEW_CLASS]) == (old.trunks, 5)
    eventually(lambda: fleet.ask(lambda state: state.upcoming()["ready"]) == ["other"])

    other.kill()
    fleet.ask(decisions.rotate)
    teacher.start()
    eventually(lambda: served(fleet).trunks == new.trunks)
    assert counts(fleet) == {**before, "even": before["even"] - 5}
    other.start()
    number = eventually(
        lambda: (own := fleet.ask(lambda state: state.release.number)) == other.client.status()["release"] and own
    )
    assert other.client.capture(jpeg(NEW_CLASS, 7, clinic=1))["release"] >= number
    settled(fleet, teacher, other)
    assert counts(fleet) == {**before, "even": before["even"] - 5}
    assert [own.client.status()["fleet"]["sealed_groups"] for own in (teacher, other)] == [1, 1]
    sent = {update.trunks: update.sums for update in map(Update.decode, fleet.heard("teacher/update"))}
    assert [(sums[NEW_CLASS][0], len(sums[NEW_CLASS][1])) for sums in sent.values()] == [(5, old.width), (5, new.width)]

    on_old = fleet.ask(lambda state: max(r["number"] for r in state.releases(99) if r["base"] != state.db.get("base")))
    back = json.loads(fleet.operator("rollback", on_old, "--json"))
    serving(teacher, back["release"]), serving(other, back["release"])
    assert (served(fleet).trunks, back["paused"]) == (old.trunks, True)
    assert counts(fleet) == {**before, "even": before["even"] - 5}


def test_a_canary_stops_a_bundle_that_fails_on_it_and_a_file_carries_a_release(
    strict_fleet, bundle, start_daemon, tmp_path
):
    fleet, good = strict_fleet, one_member(bundle, 0)
    fleet.ask(lambda state: publish(state, good, []))
    canary = fleet.device("canary", more="publish_verdicts = true\n")
    eventually(lambda: fleet.ask(lambda state: [own["release"] for own in state.devices()]) == [1])
    case = canary.client.capture(jpeg(), patient="Mustermann", file="Mustermann.jpg")
    verdict = json.loads(eventually(lambda: fleet.heard("canary/verdict"))[0])
    assert (verdict["case"], verdict["label"], "Mustermann" in str(verdict)) == (1, case["verdict"]["label"], False)

    other = one_member(bundle, 1)  # as if this board's runtime computed its graph otherwise than the host's does
    other = replace(other, members=(replace(other.members[0], test_output=other.members[0].test_output * 2),))
    nothing = Examples(np.empty((0, other.width)), [])
    fleet.ask(lambda state: publishing.offer(state, other, nothing, nothing.features))
    objection = eventually(lambda: fleet.ask(lambda state: state.upcoming()["objection"]))
    assert "fails on canary: the self-test failed" in objection
    assert canary.client.capture(jpeg())["release"] == 1

    fleet.operator("export", file := tmp_path / "release.zip")
    nowhere = f'[fleet]\nbroker = "mqtt://127.0.0.1:{free_port()}"\nhost_key = "{fleet.key}"\n'
    remote = start_daemon(name="remote", settings=nowhere)
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(tmp_path / "forged.zip", "w") as forged:
        for name in source.namelist():
            forged.writestr(name, source.read(name).replace(b'"number":1', b'"number":2'))
    assert "altered" in remote.cli("install", tmp_path / "forged.zip").stderr
    assert remote.cli("install", file).stdout == "serving release 1\n"
    assert remote.client.capture(jpeg())["verdict"]["label"] == case["verdict"]["label"]


def test_an_update_of_many_classes_gets_through_and_a_forged_one_does_not(strict_fleet, bundle):
    fleet, rng = strict_fleet, np.random.default_rng(0)
    fleet.ask(lambda state: publish(state, bundle, []))

    def offer(sequence, key):
        sums = {f"class {number}": (5, rng.random(bundle.width)) for number in range(60)}
        payload = Update("0" * 16, sequence, 0, bundle.trunks, 0, sums, {}).encode()
        payload = sign_update(payload, b"", key, TOPICS.up("big", "update"))
        assert len(payload) > 3 * 128_000

        def answer():
            for piece in pieces.cut(payload):
                fleet.tap.publish(TOPICS.up("big", "piece"), piece).wait_for_publish()
            receipts = (msgspec.json.decode(own)["body"] for own in fleet.heard("big/receipt"))
            return next((own for own in receipts if own["sequence"] == sequence), None)

        return eventually(answer)["refusal"]

    assert offer(1, load_key(new_key())) is None
    assert "another key" in offer(2, load_key(new_key()))
    (device,) = fleet.ask(lambda state: state.devices())
    assert (device["update"], len(device["patients"]), device["identity"]) == (1, 60, "pinned")
