"""Choosing the serving head. A tuned head serves only if it is no worse on held-back cases and on the old classes."""

import numpy as np

from dermedge.learning.calibration import recalibrated
from dermedge.learning.descent import Descent
from dermedge.learning.examples import Examples, balanced_accuracy, lost_recall
from dermedge.learning.head import Head
from dermedge.learning.lesson import Lesson, Strategy
from dermedge.learning.replay import replay_with_statistics

# Anchors come from another clinic's statistics, so any real adaptation moves their recall a little.
MEAN_RECALL_SLACK = 0.02
CLASS_RECALL_SLACK = 0.10


def strategy(name: str) -> Strategy:
    return replay_with_statistics if name == "default" else Descent(name)


def improve(method: Strategy, lesson: Lesson, serving: Head, held_back: Examples) -> Head | None:
    """The boldest of the strategy's heads that is no worse than the serving one, if any is, recalibrated."""
    space = lesson.space
    bar = balanced_accuracy(space, serving, held_back) if held_back.labels else None
    for head in method(lesson, serving):
        if not np.isfinite(head.weights).all() or (bar and balanced_accuracy(space, head, held_back) < bar - 1e-9):
            continue
        lost = lost_recall(space, head, lesson.released)
        if lost.mean() <= MEAN_RECALL_SLACK and lost.max() <= CLASS_RECALL_SLACK:
            return recalibrated(space, head, held_back)
    return None
