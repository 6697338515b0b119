"""NVIDIA's real parser and builder on every graph that the host exports. TensorRT-RTX runs them without a GPU."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from dermedge.errors import InferenceError
from dermedge.inference.embedder import self_test
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.tensorrt.engine import build_plan
from dermedge.inference.tensorrt.precision import to_fp16
from dermedge_host.trunks import DEFAULT, TRUNKS, load_pretrained, make_member
from support_nvidia import nvidia_module


@pytest.fixture
def tensorrt_rtx(tmp_path, monkeypatch):
    """Under the name that the build process imports."""
    nvidia_module("tensorrt_rtx_bindings")
    (tmp_path / "tensorrt.py").write_text("from tensorrt_rtx_bindings import *")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(scope="module")
def pretrained():
    return load_pretrained()


DEPTHS = TRUNKS[DEFAULT].depths


@pytest.fixture(scope="module", params=DEPTHS)
def member(request, pretrained):
    return make_member(pretrained, request.param, 160)


def test_every_depth_builds_in_both_precisions(tensorrt_rtx, member):
    half, full = (len(build_plan(member.graph, precision)) for precision in ("fp16", "fp32"))
    assert half > 0.4 * len(member.graph) and full > 0.8 * len(member.graph)  # each holds the weights


def test_a_member_with_a_second_view_builds(tensorrt_rtx, pretrained):
    graph = make_member(pretrained, "early", 160, flips=(0, 1)).graph
    assert len(build_plan(graph, "fp16")) > 0.4 * len(graph)


def test_every_member_of_a_trained_bundle_builds(tensorrt_rtx, bundle):
    for member in bundle.members:
        assert len(build_plan(member.graph, "fp16")) > 0.4 * len(member.graph)


def test_a_graph_that_tensorrt_cannot_parse_gets_the_parsers_reason(tensorrt_rtx, bundle):
    model = onnx.load_model_from_string(bundle.members[0].graph)
    model.graph.node[-1].op_type = "Unheard"
    with pytest.raises(InferenceError, match=r"could not parse a graph: .*[Pp]lugin"):
        build_plan(model.SerializeToString(), "fp16")


def test_the_trunk_is_fp16_and_the_ends_are_not(member):
    model = onnx.load_model_from_string(to_fp16(member.graph))
    onnx.checker.check_model(model, full_check=True)
    body = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*body.input, *body.value_info, *body.output)}
    full = [node.op_type for node in body.node if types[node.output[0]] != TensorProto.FLOAT16]
    pooling = ["Cast", "Conv", "Conv"] * len(DEPTHS[member.depth])
    assert full == ["Cast", "Transpose", "Sub", *pooling, "Concat", "Flatten", "Sqrt"]
    assert (types["frame"], types["features"]) == (TensorProto.UINT8, TensorProto.FLOAT)


def test_fp16_weights_pass_the_self_test(member):
    engine = OnnxEngine([to_fp16(member.graph)])
    self_test([member], engine)
    assert not np.allclose(engine.run([member.test_input])[0], member.test_output, rtol=1e-4)
