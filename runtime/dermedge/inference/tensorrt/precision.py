"""FP16 written into a member's graph, since TensorRT 11 has no builder flag for it.

Only the trunk is halved, where ReLU6 bounds the activations. Normalising, pooling and the square root, which would
magnify the rounding of small means, stay in FP32, and the input and output keep their types.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TRUNK_OPERATORS = ("Conv", "Clip", "Add")


def to_fp16(graph: bytes) -> bytes:
    model = onnx.load_model_from_string(graph)
    body, trunk = model.graph, _trunk(model.graph)
    constants = {tensor.name: tensor for tensor in body.initializer}
    nodes, converted = [], set()
    for node in body.node:
        half = node.output[0] in trunk
        for position, name in enumerate(node.input):
            if not name or (name in trunk) == half:
                continue
            node.input[position] = other = f"{name}.{'fp16' if half else 'fp32'}"
            if other in converted:
                continue
            converted.add(other)
            if name in constants:
                values = numpy_helper.to_array(constants[name]).astype(np.float16)
                constants[other] = numpy_helper.from_array(values, other)
            else:
                nodes.append(
                    helper.make_node("Cast", [name], [other], to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)
                )
        nodes.append(node)
    used = {name for node in nodes for name in node.input}
    kept = [tensor for name, tensor in constants.items() if name in used]
    body.CopyFrom(helper.make_graph(nodes, body.name, body.input, body.output, kept))
    return model.SerializeToString()


def _trunk(body: onnx.GraphProto) -> set[str]:
    """The outputs of the ReLU6s, and of the convolutions and sums that lead to one."""
    trunk: set[str] = set()
    read: set[str] = set()
    for node in reversed(body.node):
        if node.op_type == "Clip" or (node.op_type in TRUNK_OPERATORS and node.output[0] in read):
            trunk.add(node.output[0])
            read.update(node.input)
    return trunk
