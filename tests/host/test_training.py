import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from sklearn import metrics as reference

from dermedge.inference.embedder import Embedder
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.quality import Quality
from dermedge.learning.fitting import softmax
from dermedge_host import data, heads, metrics, scope, trunks
from dermedge_host.errors import DataError, WeightsError
from dermedge_host.training import train
from support import CLASSES, frame, run, write_classes

DEPTHS = trunks.TRUNKS[trunks.DEFAULT].depths


@pytest.fixture(scope="module")
def vgg():
    return trunks.load_pretrained(trunk="vgg16")


@pytest.mark.parametrize("depth", DEPTHS)
def test_every_exported_depth_matches_timm_and_fits_an_update(depth):
    model, pixels = trunks.load_pretrained(), frame("streaked", 3, 160)
    (features,) = OnnxEngine([trunks.export(model, DEPTHS[depth], 160)]).run([pixels])
    expected = np.concatenate(list(trunks.reference_features(model, DEPTHS[depth], pixels).values()))
    assert features == pytest.approx(expected, abs=2e-3)
    assert len(features) <= 1600


def test_local_weights_give_the_hubs_graph_and_wrong_ones_are_named(bundle, tmp_path):
    model, member = (
        trunks.load_pretrained(
            hf_hub_download(f"timm/{trunks.TRUNKS[trunks.DEFAULT].pretrained}", "model.safetensors")
        ),
        bundle.members[0],
    )
    assert trunks.export(model, DEPTHS[member.depth], member.size) == member.graph
    (tmp_path / "w.safetensors").write_bytes(b"junk")
    with pytest.raises(WeightsError, match=r"w\.safetensors"):
        trunks.load_pretrained(tmp_path / "w.safetensors")


def test_held_back_images_take_no_part_and_no_embedding_is_in_the_bundle(bundle, bundle_file):
    held = data.load(bundle_file.with_name(f"{bundle_file.name}.validation.csv"))
    assert len(held) + bundle.head.counts.sum() == pytest.approx(30 * len(CLASSES))
    assert all(len(whitening.axes) <= bundle.head.counts.sum() / 3 for whitening in bundle.space)


def test_evaluate_agrees_with_classify(bundle_file, tmp_path):
    images = write_classes(tmp_path, each=6, first_seed=500, patterns=[*CLASSES, "veiled"])
    scores = json.loads(run("dermedge_host", "evaluate", bundle_file, images, "--fast", "--json").stdout)
    lines = run("dermedge", "classify", "--model", bundle_file, "--fast", "--json", images).stdout.splitlines()
    truth, guesses = zip(
        *((line["image"].split("/")[-2], line["label"]) for line in map(json.loads, lines)), strict=True
    )
    assert scores["confusion_matrix"] == reference.confusion_matrix(truth, guesses, labels=scores["classes"]).tolist()
    assert scores["balanced_accuracy"] == pytest.approx(reference.balanced_accuracy_score(truth, guesses))
    assert scores["per_class"]["veiled"] == {"precision": 0, "recall": 0, "f1": 0, "images": 6}
    assert "balanced accuracy" in run("dermedge_host", "evaluate", bundle_file, images).stdout


def test_two_images_a_class_are_enough_and_unreadable_ones_are_named(tmp_path):
    write_classes(tmp_path, each=2, patterns=CLASSES[:2])
    assert train(data.load(tmp_path))[0].head.classes == ("dotted", "even")
    (tmp_path / "even" / "bad.jpg").write_bytes(b"junk")
    with pytest.raises(DataError, match=r"bad\.jpg: not a JPEG"):
        train(data.load(tmp_path))
    write_classes(tmp_path, each=1, patterns=["ringed"])
    with pytest.raises(DataError, match="'ringed' has only one"):
        train(data.load(tmp_path))


def test_folds_keep_families_whole_and_classes_even():
    families = np.repeat(np.arange(80), 3)
    folds = np.array(list(heads.folds(families % 4, families)))
    assert (folds.sum(axis=0) == 1).all()
    assert all((np.bincount(families[fold] % 4) == 15).all() and len(set(families[fold])) == 20 for fold in folds)


@pytest.mark.parametrize("depth", trunks.TRUNKS["vgg16"].depths)
def test_a_vgg_member_passes_its_self_test(vgg, depth):
    member = trunks.make_member(vgg, depth, 48, heat=True)
    embedder = Embedder.load([member])
    assert len(embedder.embed(frame())) == sum(map(len, embedder.maps(frame())[::2])) <= 1600


def test_scores_match_scikit_learn_and_an_unanswered_image_counts_as_wrong():
    rng, referred = np.random.default_rng(0), np.array([True, False, False])
    labels, refer = rng.integers(0, 3, 200), np.ones(200, bool)
    probabilities = softmax(rng.normal(size=(200, 3)) + np.eye(3)[labels])
    scores = metrics.score("abc", labels, probabilities, refer, referred, ~referred)
    assert scores.macro_auc == pytest.approx(reference.roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert (scores.refer_sensitivity, scores.refer_specificity) == (1, 0)
    nothing = metrics.score("abc", labels, probabilities * 0, ~refer, referred, ~referred)
    assert (nothing.declined, nothing.accuracy, nothing.refer_specificity) == (200, 0, 0)


def test_a_quality_limit_gives_way_to_the_training_data_but_not_to_strays():
    measured = np.tile([200, 1, 20, 0.07, 0.4], (1000, 1))
    measured[:3, 0], measured[:200, 3] = 0, 0.01
    assert scope.least_quality(measured) == Quality(detail=pytest.approx(0.008))
