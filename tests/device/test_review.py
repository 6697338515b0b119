"""Proposals, drift, and the lists of cases that deserve attention."""

import json

import pytest

from dermedge.config import DiscoveryConfig
from dermedge.device import Who
from dermedge.errors import LabelError
from dermedge.fleet.config import FleetConfig
from support import CLASSES, NEW_CLASS, eventually, frame, jpeg, patients, teach


def capture(device, pattern, count, clinic=0):
    people = patients(pattern, count)
    return [
        device.capture(jpeg(pattern, seed + 300, clinic=clinic), Who(who)).number for seed, who in enumerate(people)
    ]


@pytest.fixture
def pooled(make_daemon):
    """A device that has seen two kinds of image that it has no class for."""

    def make(**settings):
        daemon = make_daemon(fleet=FleetConfig(host_key="ab" * 32), discovery=DiscoveryConfig(pool_size=20, **settings))
        return daemon, capture(daemon.device, "tiles", 10), capture(daemon.device, "report", 10)

    return make


def test_only_a_persons_answer_makes_a_class(pooled):
    daemon, tiles, reports = pooled()
    device, reviewer = daemon.device, daemon.reviewer
    reviewer.review()
    first, second = sorted(reviewer.proposals.open(), key=lambda proposal: min(proposal.cases))
    assert (sorted(first.cases), sorted(second.cases), first.kind) == (tiles, reports, "likely new class")
    daemon.learner.learn()
    assert not device.model.tuned
    with pytest.raises(LabelError, match="--new-class"):
        reviewer.accept([first.number], "mosaic", False, [])
    device.label(tiles[0], "even")
    assert sorted(reviewer.accept([first.number], "mosaic", True, [tiles[1]])) == tiles[2:]
    assert [device.cases.get(number).label for number in tiles[:3]] == ["even", None, "mosaic"]
    reviewer.dismiss(second.number)
    daemon.learner.learn()
    assert device.model.classifier.classify(frame("tiles", 900)).label == "mosaic"
    assert reviewer.propose() == []
    with pytest.raises(LabelError, match="no open proposal"):
        reviewer.dismiss(first.number)


def test_unattended_names_serve_here_but_never_leave_the_device(pooled):
    daemon, tiles, _ = pooled(unattended=True)
    daemon.reviewer.review()
    daemon.learner.learn()
    name = daemon.device.model.classifier.classify(frame("tiles", 900)).label
    assert name.startswith("new-")
    assert daemon.device.outbox.payload is None
    with pytest.raises(LabelError, match="--new-class"):
        daemon.device.label(tiles[0], name)
    proposals = {proposal.provisional_label: proposal.number for proposal in daemon.reviewer.proposals.open()}
    daemon.reviewer.accept([proposals.pop(name)], "mosaic", True, [])
    daemon.reviewer.dismiss(*proposals.values())
    daemon.learner.learn()
    assert set(daemon.device.model.head.classes) == {*CLASSES, "mosaic"}
    assert b"mosaic" in daemon.device.outbox.payload


def test_corrected_cases_of_a_known_class_are_a_changed_look(make_daemon):
    daemon = make_daemon()
    teach(daemon.device, "ringed", 6, label="dotted")
    assert [(own.kind, own.known_as) for own in daemon.reviewer.propose()] == [("known class, changed look", "dotted")]


def test_drift_is_noticed_in_inputs_and_in_errors_and_not_in_a_new_case_mix(make_daemon):
    daemon = make_daemon(discovery=DiscoveryConfig(pool_size=1000))
    device = daemon.device
    for pattern, count in [("even", 25), ("ringed", 25), ("streaked", 40)]:
        for number in capture(device, pattern, count):
            device.label(number, pattern)
    daemon.reviewer.review()
    assert daemon.status()["drift"] == []
    for number in capture(device, "dotted", 30):
        device.label(number, "even")
    daemon.reviewer.review()
    assert daemon.status()["drift"] == ["errors"]
    capture(device, "even", 40, clinic=3)
    daemon.reviewer.review()
    assert "inputs" in daemon.status()["drift"]


def test_the_commands_rank_cases_find_wrong_labels_and_name_proposals(start_daemon, bundle_file):
    daemon = start_daemon(
        "--model", bundle_file, settings="[learning]\ndelay_seconds = 0.2\n[discovery]\npool_size = 8"
    )
    client = daemon.client

    def listed(*args):
        return [json.loads(line)["number"] for line in daemon.cli(*args, "--json").stdout.splitlines()]

    easy = [client.capture(jpeg("ringed", seed))["number"] for seed in range(300, 306)]
    novel = [client.capture(jpeg(NEW_CLASS, seed))["number"] for seed in range(300, 303)]
    assert len(set(listed("cases", "--worth-labelling", "--limit", 4)) & set(novel)) >= 2
    surest = max(client.cases(), key=lambda case: case["verdict"]["probabilities"]["ringed"])["number"]
    for number in easy:
        client.label(number, "dotted" if number == surest else "ringed")
    assert listed("cases", "--suspect") == [surest]
    for seed in range(8):
        client.capture(jpeg("tiles", seed))
    eventually(lambda: "wait in" in daemon.cli("status").stdout)
    assert "likely new class" in daemon.cli("proposals", "--refresh").stdout
    assert daemon.cli("name", *listed("proposals"), "mosaic", "--new-class").stdout.startswith("labelled")
    eventually(lambda: "mosaic" in client.status()["classes"])
    assert "no open proposal" in daemon.cli("dismiss", 99).stderr
