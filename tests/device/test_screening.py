"""Modalities, images far from the training set, admitting either, and `dermedge sort`."""

import json

import pytest

from dermedge import Classifier, Verdict
from dermedge.errors import ConfigError
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.update import Update
from support import frame, jpeg, run, teach

FLEET = FleetConfig(host_key="ab" * 32)


def sent(daemon):
    daemon.learner.learn()
    payload = daemon.device.outbox.payload
    return payload and {label: count for label, (count, _) in Update.decode(payload).sums.items()}


@pytest.mark.parametrize("fast", [True, False])
def test_another_modality_gets_its_name_and_no_diagnosis(modality_bundle_file, fast):
    classify = Classifier.load(modality_bundle_file, fast=fast).classify
    assert classify(frame("report", 900)) == Verdict("wrong modality", modality="report")
    verdict = classify(frame("ringed", 900))
    assert (verdict.label, verdict.modality) == ("ringed", "dermoscopic")


@pytest.mark.parametrize("fast", [True, False])
def test_with_no_modality_head_far_images_are_declined_and_other_clinics_are_not(bundle, fast):
    classify = Classifier.load(bundle, fast=fast).classify
    assert {classify(frame(kind, seed)) for kind in ("report", "tiles") for seed in range(5)} == {Verdict("unfamiliar")}
    assert {classify(frame("veiled", seed, clinic=seed)).status for seed in range(12)} == {"ok"}


def test_a_modalitys_cases_stay_out_of_updates_until_it_is_admitted(make_daemon, modality_bundle_file):
    daemon = make_daemon(model=modality_bundle_file, fleet=FLEET)
    teach(daemon.device, "tiles", 6, label="even")
    assert (sent(daemon), daemon.device.model.tuned) == (None, False)
    assert sent(make_daemon(model=modality_bundle_file, fleet=FLEET, admit_modalities=["Tiles"])) == {"even": 6}
    with pytest.raises(ConfigError, match="admit_modalities"):
        make_daemon(model=modality_bundle_file, admit_modalities=["tiels"])


def test_an_admitted_camera_is_answered_once_it_has_labels(make_daemon):
    daemon = make_daemon(fleet=FLEET)
    teach(daemon.device, "tiles", 8, label="even")
    assert sent(daemon) is None
    assert daemon.device.model.classifier.classify(frame("tiles", 900)).status == "unfamiliar"
    daemon = make_daemon(fleet=FLEET, admit_camera=True)
    assert sent(daemon) == {"even": 8}
    assert daemon.device.model.classifier.classify(frame("tiles", 900)).status == "ok"


def test_a_new_class_is_learned_however_far_it_lies(make_daemon):
    daemon = make_daemon(fleet=FLEET)
    teach(daemon.device, "tiles", 12)
    assert sent(daemon) == {"tiles": 12}
    assert daemon.device.model.classifier.classify(frame("tiles", 900)).label == "tiles"


def test_votes_and_agreement(bundle):
    soft, majority = (Classifier.load(bundle, voting=voting) for voting in ("soft", "majority"))
    split = 0
    for seed in range(60):
        verdict, features = majority.examine(rgb := frame("veiled", seed, clinic=seed))
        choices = [majority.classes[logits.argmax()] for logits in majority.voter.member_logits(features)]
        assert verdict.agreement == choices.count(verdict.label) / 3 == max(map(choices.count, choices)) / 3
        assert verdict.probabilities == soft.classify(rgb).probabilities
        split += verdict.agreement < 1
    assert split


def test_sort_files_every_image_once_and_overwrites_nothing(modality_bundle_file, bundle_file, tmp_path):
    archive, out = tmp_path / "archive", tmp_path / "archive" / "sorted"
    files = {".a/1": jpeg("report", 900), "b/1.jpg": jpeg("even", 900), "2.jpg": jpeg("tiles", 900), "3.jpg": b"cut"}
    for name, data in {**files, "sorted/tiles/2.jpg": b"someone's own", "notes.txt": b"text"}.items():
        (archive / name).parent.mkdir(parents=True, exist_ok=True)
        (archive / name).write_bytes(data)
    for _ in range(2):
        result = run("dermedge", "sort", "--model", modality_bundle_file, "--out", out, "--json", archive)
        assert (result.returncode, len([*map(json.loads, result.stdout.splitlines())])) == (1, 4)
        assert {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()} == {
            "report/.a/1": files[".a/1"],
            "dermoscopic/b/1.jpg": files["b/1.jpg"],
            "tiles/2.jpg": b"someone's own",
            "tiles/2-2.jpg": files["2.jpg"],
            "unsorted/3.jpg": b"cut",
        }
    assert all((archive / name).read_bytes() == data for name, data in files.items())
    assert "--modality" in run("dermedge", "sort", "--model", bundle_file, "--out", out, archive).stderr
