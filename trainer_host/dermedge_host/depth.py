"""Choosing each member's depth for the data, by cross-validating a discriminant on every candidate."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from dermedge.arrays import Array
from dermedge.inference.embedder import prepare
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.learning.fitting import Points, softmax
from dermedge_host import data, heads, trunks
from dermedge_host.metrics import macro_auc

log = logging.getLogger(__name__)

SIZES = (112, 160, 224)  # the first member is the fast one
PROBE_IMAGES = 1600
WORTH_THE_TIME = 0.08  # the share of the remaining error, 1 - AUC, that each step deeper must save the fast member


def choose(model: Any, samples: Sequence[data.Sample], labels: Array, families: Array) -> list[tuple[str, int]]:
    """The depth and input size of each member."""
    order = np.random.default_rng(0).permutation(len(samples))
    quota = max(20, PROBE_IMAGES // (labels.max() + 1))
    chosen = np.sort(np.concatenate([order[labels[order] == label][:quota] for label in np.unique(labels)]))
    scores = _scores(model, [samples[position] for position in chosen], labels[chosen], families[chosen])
    log.info("macro AUC by depth: %s", ", ".join(f"{depth} {score:.3f}" for depth, score in scores.items()))

    def ranked(cost: float) -> list[str]:
        return sorted(scores, key=lambda depth: (1 + cost) ** list(scores).index(depth) * (1.002 - scores[depth]))

    # Members of different depths make different mistakes. The deeper of the two best gains more from a large input.
    fast, (best, *rest) = ranked(WORTH_THE_TIME)[0], ranked(WORTH_THE_TIME / 5)
    others = best, next(depth for depth in rest if depth != fast)
    return list(zip([fast, *sorted(others, key=list(scores).index)], SIZES, strict=True))


def _scores(model: Any, samples: Sequence[data.Sample], labels: Array, families: Array) -> dict[str, float]:
    size = SIZES[1]
    taps = sorted({tap for taps in model.trunk.depths.values() for tap in taps})
    blank = trunks.reference_features(model, taps, np.zeros((size, size, 3), np.uint8))
    column_taps = np.repeat(taps, [len(blank[tap]) for tap in taps])
    engine = OnnxEngine([trunks.export(model, taps, size)])
    rows = data.each_frame(samples, lambda _, frame: engine.run(prepare(frame, [size]))[0], "Choosing depths")
    features = np.array(list(rows))
    scores = {}
    for depth, own in model.trunk.depths.items():
        columns = features[:, np.isin(column_taps, own)]
        probabilities = np.zeros((len(labels), labels.max() + 1))
        for fold in heads.folds(labels, families):
            points = Points.cases(columns[~fold], labels[~fold], np.ones((~fold).sum()))
            whitening, merged = heads.estimate_whitening(points), points.merged()
            means = whitening.apply(merged.features)
            logits = whitening.apply(columns[fold]) @ means.T - (means**2).sum(axis=1) / 2
            probabilities[np.ix_(fold, merged.labels)] = softmax(logits / logits.std(axis=1).mean())
        scores[depth] = macro_auc(labels, probabilities) or 0.5
    return scores
