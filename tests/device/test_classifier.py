import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dermedge import Classifier
from dermedge.errors import BundleError, ImageError, InferenceError
from support import BENIGN, CLASSES, frame, jpeg, run


@pytest.fixture(scope="module", params=[True, False], ids=["fast", "ensemble"])
def classifier(bundle_file, request):
    return Classifier.load(bundle_file, threads=1, fast=request.param)


def probabilities(classifier, rgb):
    return np.array(list(classifier.classify(rgb).probabilities.values()))


def test_unseen_images_get_their_class(classifier):
    pairs = [(name, classifier.classify(frame(name, seed))) for name in CLASSES for seed in range(1000, 1010)]
    assert sum(verdict.label == name for name, verdict in pairs) >= 36
    for _, verdict in pairs:
        assert verdict.status == "ok"
        assert sum(verdict.probabilities.values()) == pytest.approx(1)
        assert verdict.label == max(verdict.probabilities, key=verdict.probabilities.get)
        assert verdict.refer or verdict.label in BENIGN
    assert not all(verdict.refer for _, verdict in pairs)


def test_stripes_at_the_pixel_pitch_do_not_alias_into_the_verdict(classifier):
    full = np.asarray(Image.fromarray(frame("streaked", 7, 448)).resize((1920, 1080), Image.LANCZOS)).astype(int)
    full += np.where(np.arange(1080)[:, None, None] % 2, 14, -14) + np.where(np.arange(1920)[:, None] % 2, 14, -14)
    full = full.clip(0, 255).astype(np.uint8)
    reduced = np.asarray(Image.fromarray(full).resize((480, 270), Image.LANCZOS))
    assert probabilities(classifier, full) == pytest.approx(probabilities(classifier, reduced), abs=0.03)


@pytest.mark.parametrize(
    "wrong", [None, [[1]], frame()[..., 0], frame() / 255, np.zeros((9, 9, 4), np.uint8), np.zeros((0, 9, 3), np.uint8)]
)
def test_anything_but_an_rgb_array_is_an_error(classifier, wrong):
    with pytest.raises(ImageError, match="HxWx3 uint8"):
        classifier.classify(wrong)


@pytest.mark.parametrize("spoil", [lambda x: x * np.nan, lambda x: x * 0, lambda x: x[:-1]])
def test_a_failed_inference_is_an_error_not_a_score(classifier, spoil, monkeypatch):
    real = classifier.embedder.engine.run
    monkeypatch.setattr(classifier.embedder.engine, "run", lambda inputs: [spoil(out) for out in real(inputs)])
    with pytest.raises(InferenceError):
        classifier.classify(frame())


def test_an_engine_that_misses_the_self_test_vector_does_not_serve(bundle):
    *others, last = bundle.members
    with pytest.raises(BundleError, match="self-test failed: member 3"):
        Classifier.load(replace(bundle, members=(*others, replace(last, test_output=last.test_output * 1.05))))


def test_classify_prints_a_line_for_every_file_in_order(bundle_file, tmp_path):
    (tmp_path / "more").mkdir()
    for name, data in {"b.JPG": jpeg("ringed", 500), "a é.jpg": jpeg()[:900], "._b.jpg": b"", "Thumbs.db": b""}.items():
        (tmp_path / "more" / name).write_bytes(data)
    (tmp_path / "z.jpg").write_bytes(jpeg("dotted", 500))
    result = run("dermedge", "classify", "--model", bundle_file, "--json", "z.jpg", "gone.png", "more", cwd=tmp_path)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["image"], line["label"]) for line in lines] == [
        ("z.jpg", "dotted"),
        ("gone.png", None),
        ("more/a é.jpg", None),
        ("more/b.JPG", "ringed"),
    ]
    assert lines[1] == {
        "image": "gone.png",
        "status": "unreadable",
        "label": None,
        "probabilities": None,
        "refer": None,
    }
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 2


def test_a_damaged_bundle_gets_one_line(bundle_file, tmp_path):
    (tmp_path / "cut.bundle").write_bytes(bundle_file.read_bytes()[:100_000])
    result = run("dermedge", "classify", "--model", tmp_path / "cut.bundle", "x.jpg")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "damaged" in result.stderr


@pytest.mark.parametrize("entry", ["dermedge.daemon", "dermedge.inference.classifier"])
def test_telemetry_is_off_before_onnxruntime_loads_and_the_device_loads_no_host(entry):
    script = f"""
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "0"
seen = set()
def hook(event, args):
    if event == "import" and args[0] == "onnxruntime":
        seen.add(os.environ["ORT_DISABLE_TELEMETRY"])
sys.addaudithook(hook)
import {entry}
print(seen, sorted({{"torch", "dermedge_host", "sklearn", "scipy"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{'1'} []"
