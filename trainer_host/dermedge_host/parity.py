"""The gate that an INT8 graph must pass to go into a bundle."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.errors import BundleError
from dermedge.inference.embedder import INT8_TOLERANCE, self_test
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.learning.fitting import members
from dermedge.learning.head import Voter

log = logging.getLogger(__name__)

PARITY = 0.97
MIN_IMAGES = 50  # fewer could hardly show it


def with_int8(bundle: Bundle, graphs: Sequence[bytes], inputs: Sequence[Sequence[Array]]) -> Bundle:
    """Add each member's graph if, with it, the fast member and the ensemble keep their labels under the same head.

    `inputs` has, for each validation image, every member's input.
    """
    engines = OnnxEngine([member.graph for member in bundle.members]), OnnxEngine(graphs)
    exact, rough = (np.array([np.concatenate(engine.run(own)) for own in inputs]) for engine in engines)
    voters = [Voter(bundle.space, bundle.head, fast) for fast in (True, False)]
    kept, mixed = list(bundle.members), exact
    for number, (_, columns, _) in enumerate(members(bundle.space)):
        trial = mixed.copy()
        trial[:, columns] = rough[:, columns]
        parity = min((own.logits(trial).argmax(axis=1) == own.logits(exact).argmax(axis=1)).mean() for own in voters)
        try:
            self_test(kept[number : number + 1], OnnxEngine([graphs[number]]), INT8_TOLERANCE)
        except BundleError:
            log.info("member %d stays in FP32: in INT8 it fails its self-test", number + 1)
            continue
        verdict = "ships in INT8 too" if parity >= PARITY else "stays in FP32"
        log.info("member %d %s: the same label for %.1f%% of %d images", number + 1, verdict, 100 * parity, len(inputs))
        if parity >= PARITY:
            kept[number], mixed = replace(kept[number], int8=graphs[number]), trial
    return replace(bundle, members=tuple(kept))
