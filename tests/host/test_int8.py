from dataclasses import replace

import numpy as np
import onnx
import pytest

from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.inference import embedder, images
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.learning.head import Calibration
from dermedge_host import parity, quantising, trunks
from support import CLASSES, frame, teach


def inputs(bundle, seeds):
    sizes = [member.size for member in bundle.members]
    return [embedder.prepare(frame(name, seed), sizes) for name in CLASSES for seed in seeds]


@pytest.fixture(scope="module")
def graphs(bundle):
    model, squares = trunks.load_pretrained(), zip(*inputs(bundle, range(4)), strict=True)
    return [
        quantising.quantise(trunks.layers(model, model.trunk.depths[member.depth]), np.array(own))
        for member, own in zip(bundle.members, squares, strict=True)
    ]


@pytest.fixture(scope="module")
def gated(bundle, graphs):
    return parity.with_int8(bundle, graphs, inputs(bundle, range(600, 615)))


def test_int8_features_stay_close_and_leave_the_feature_space_alone(bundle, graphs, gated, tmp_path):
    (own, *_) = inputs(bundle, [800])
    exact = OnnxEngine([member.graph for member in bundle.members]).run(own)
    for found, expected in zip(OnnxEngine(graphs).run(own), exact, strict=True):
        assert np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)
    gated.write(tmp_path / "b")
    assert [member.int8 for member in Bundle.read(tmp_path / "b").members] == graphs
    assert gated.trunks == bundle.trunks


def test_a_graph_that_changes_labels_does_not_ship(bundle, graphs):
    """A head of noise has narrow margins, so the same rounding changes its labels."""
    weights = np.random.default_rng(0).normal(size=bundle.head.weights.shape).astype(np.float32)
    fickle = replace(bundle, head=replace(bundle.head, weights=weights))
    assert not parity.with_int8(fickle, graphs, inputs(bundle, range(600, 615))).members[0].int8


@pytest.mark.parametrize(
    ("share", "allowed", "serves"), [(np.inf, True, True), (0, True, False), (np.inf, False, False)]
)
def test_int8_serves_only_if_it_is_allowed_and_faster(gated, monkeypatch, share, allowed, serves):
    monkeypatch.setattr(embedder, "WORTH_INT8", share)
    classifier = Classifier.load(gated, int8=allowed)
    assert classifier.embedder.engine.name == ("onnxruntime int8" if serves else "onnxruntime")
    assert classifier.classify(frame("dotted", 900)).label == "dotted"
    assert classifier.heat_map(frame("dotted", 900), "dotted").max() == 1


def test_a_device_answers_in_int8_and_learns_from_fp32_alone(gated, make_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder, "WORTH_INT8", np.inf)
    gated.write(path := tmp_path / "int8.bundle")
    device = make_daemon(model=path).device
    numbers = teach(device, "ringed", 2)
    frames = [images.decode(device.cases.image(number)) for number in numbers]
    exact = np.array([embedder.Embedder.load(gated.members).embed(own) for own in frames], np.float16)
    assert np.abs(device.cases.features(numbers, gated) - exact).max() > 0.005
    assert device.labelled(device.model) == []
    restarted = make_daemon(model=path)
    restarted.learner.learn()
    assert [case.number for case in restarted.device.labelled(restarted.device.model)] == numbers
    assert (restarted.device.cases.features(numbers, gated) == exact).all()


@pytest.mark.parametrize("close_in", ["label", "refer", None])
def test_the_ensemble_decides_close_calls_in_fp32(gated, monkeypatch, close_in):
    monkeypatch.setattr(embedder, "WORTH_INT8", np.inf)
    picture, head = frame("even", 900), gated.head
    if close_in == "label":
        head = replace(head, ensemble=Calibration(sharpness=0.001))
    elif close_in == "refer":
        found = Classifier.load(gated).classify(picture).probabilities
        risk = sum(found[name] for name, referred in zip(head.classes, head.referred, strict=True) if referred)
        head = replace(head, unproven=(), ensemble=Calibration(head.ensemble.sharpness, risk))
    rough, exact = (Classifier.load(replace(gated, head=head), int8=own).classify(picture) for own in (True, False))
    assert (rough == exact) == bool(close_in)


def test_no_pair_of_products_overflows_16_bits(graphs):
    graph = onnx.load_from_string(graphs[0]).graph
    constants = {own.name: onnx.numpy_helper.to_array(own) for own in graph.initializer}
    kernels = [constants[node.input[3]].astype(int) for node in graph.node if node.op_type == "QLinearConv"]
    pointwise = [own for own in kernels if own.shape[-1] == 1]
    assert 2 * 255 * np.abs(kernels[0]).max() < 2**15
    assert 255 * max(np.abs(own[:, ::2] + own[:, 1::2]).max() for own in pointwise) < 2**15
    assert min(np.abs(own).max() for own in pointwise) > 100


def test_fp32_serves_where_int8_is_wrong(bundle, graphs, monkeypatch, caplog):
    monkeypatch.setattr(embedder, "WORTH_INT8", np.inf)
    model, first = trunks.load_pretrained(), bundle.members[0]
    other = trunks.export(model, model.trunk.depths[first.depth][::-1], first.size)
    for wrong in (other, b"junk"):
        classifier = Classifier.load(replace(bundle, members=(replace(first, int8=wrong),)), fast=True)
        assert classifier.embedder.engine.name == "onnxruntime"
    assert caplog.text.count("FP32 serves in place of INT8") == 2


@pytest.mark.parametrize("flips", [(1,), (0, 1)])
def test_a_member_with_a_second_view_gives_the_same_for_the_flipped_frame(flips):
    model, squares = trunks.load_pretrained(), np.array([frame(name, 1, 64) for name in CLASSES * 4])
    member = trunks.make_member(model, "early", 64, heat=True, flips=flips)
    rough = OnnxEngine([quantising.quantise(trunks.layers(model, model.trunk.depths["early"]), squares, flips)])
    loaded = embedder.Embedder.load([member])
    (exact,), flipped = loaded.engine.run(squares[:1]), [np.flip(squares[0], flips).copy()]
    assert loaded.engine.run(flipped)[0] == pytest.approx(exact, abs=1e-4)
    assert np.linalg.norm(rough.run(flipped)[0] - exact) < 0.04 * np.linalg.norm(exact)
    assert sum(map(len, loaded.maps(squares[0])[::2])) == len(exact)
