"""Images and bundles that cost nothing to make or run. A graph takes twelve chunks, more than the broker will queue."""

import io

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from dermedge.bundle import Bundle, Member
from dermedge.inference.quality import Quality
from dermedge.learning.fitting import Points
from dermedge.learning.screening import Scope
from dermedge_host.heads import fit_head

COLOURS = {"red": (150, 130, 130), "green": (130, 150, 130), "blue": (130, 130, 150), "yellow": (150, 150, 125)}
*BASE_CLASSES, NEW_CLASS = COLOURS
SIDE, WIDTH, GREY = 32, 96, np.float32(135)
BASE_CASES = 600  # of each class; so many that the bounds on a device's influence never alter its counts


def frames(label, count, rng):
    return (COLOURS[label] + rng.integers(-60, 61, (count, SIDE, SIDE, 3))).astype(np.uint8)


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def projection(trunks):
    """All that a toy trunk does. It is worked out here, so that the checks need none of the product's features."""
    rng = np.random.default_rng(trunks)
    matrix = rng.normal(size=(SIDE * SIDE, 3, WIDTH)) + rng.normal(0, 0.1, (3, WIDTH))
    return (matrix.reshape(-1, WIDTH) / 20_000).astype(np.float32)


def features(pixels, trunks):
    return (pixels.reshape(-1, SIDE * SIDE * 3) - GREY) @ projection(trunks)


def bundle(trunks):
    nodes = [
        helper.make_node("Cast", ["frame"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["pixels", "grey"], ["centred"]),
        helper.make_node("Flatten", ["centred"], ["row"]),
        helper.make_node("MatMul", ["row", "matrix"], ["features"]),
    ]
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, SIDE, SIDE, 3])],
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, WIDTH])],
        [numpy_helper.from_array(projection(trunks), "matrix"), numpy_helper.from_array(np.array(GREY), "grey")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    rng, each = np.random.default_rng(0), 100
    pixels = np.concatenate([frames(label, each, rng) for label in BASE_CLASSES])
    rows, labels = features(pixels, trunks), np.arange(len(pixels)) // each
    points = Points.cases(rows, labels, np.full(len(rows), BASE_CASES / each))
    space, head = fit_head(points, [WIDTH], BASE_CLASSES, BASE_CLASSES[1:])
    member = Member("mid", model.SerializeToString(), pixels[0], rows[0])
    return Bundle((member,), space, head, Scope(1e6), Quality(0, 0, 0, 0, 0))
