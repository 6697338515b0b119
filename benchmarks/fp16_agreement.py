"""How far FP16 moves a bundle's features and labels on real images. It needs no GPU.

On a CPU, onnxruntime computes an FP16 graph in FP32 and skips the rounding between layers. Here every FP16 tensor is
rounded, as on a GPU. Sums inside a convolution stay in FP32, which a GPU's kernel may not do.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from dermedge import Classifier
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.inference.embedder import Embedder
from dermedge.inference.images import read_image
from dermedge.inference.tensorrt.precision import to_fp16
from dermedge_host import data


class RoundingEngine:
    name = "rounded FP16"

    def __init__(self, graphs: Sequence[bytes]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._sessions = [onnxruntime.InferenceSession(with_rounding(to_fp16(graph)), options) for graph in graphs]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        pairs = zip(self._sessions, inputs, strict=True)
        return [session.run(None, {"frame": pixels[None]})[0][0] for session, pixels in pairs]


def with_rounding(graph: bytes) -> bytes:
    """In FP32 throughout, with a cast down and back after each node that gave FP16."""
    model = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(graph))
    body, nodes = model.graph, []
    half = {value.name for value in body.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for node in body.node:
        nodes.append(node)
        if (name := node.output[0]) in half:
            node.output[0] = f"{name}.exact"
            nodes.append(helper.make_node("Cast", node.output, [f"{name}.rounded"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}.rounded"], [name], to=TensorProto.FLOAT))
    constants = [numpy_helper.from_array(numpy_helper.to_array(c).astype(np.float32), c.name) for c in body.initializer]
    body.CopyFrom(helper.make_graph(nodes, body.name, body.input, body.output, constants))
    return model.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    bundle = Bundle.read(args.bundle)
    full = Classifier.load(bundle)
    half = Embedder(bundle.members, RoundingEngine([member.graph for member in bundle.members]))
    frames = (read_image(sample.image) for sample in data.load(args.data))
    exact, rounded = np.array([(full.embedder.embed(frame), half.embed(frame)) for frame in frames]).swapaxes(0, 1)
    errors = np.linalg.norm(rounded - exact, axis=1) / np.linalg.norm(exact, axis=1)
    before, after = full.voter.probabilities(exact), full.voter.probabilities(rounded)
    print(f"feature error: mean {errors.mean():.2%}, worst {errors.max():.2%}")
    print(f"largest change in a probability: {np.abs(after - before).max():.3f}")
    print(f"same label: {(before.argmax(axis=1) == after.argmax(axis=1)).sum()} of {len(exact)}")
    print(f"same referral: {(full.voter.refer(before) == full.voter.refer(after)).sum()} of {len(exact)}")


if __name__ == "__main__":
    main()
