import numpy as np
import pytest

from dermedge.learning import fitting
from dermedge.learning.examples import anchors
from dermedge.learning.fitting import Points, fit


@pytest.mark.parametrize("warm", [False, True])
def test_a_fit_in_the_span_is_the_whole_fit_though_points_repeat(bundle, monkeypatch, warm):
    space, head = bundle.space, bundle.head
    features, labels = anchors(space, head, 20, np.random.default_rng(0)).of(head.classes)
    cases = Points.cases(features, labels, np.ones(20))
    points, start = head.clouds + cases + cases[:3] + cases.merged(), head.weights if warm else None
    monkeypatch.setattr(fitting, "TOLERANCE", 1e-5)
    short = fit(space, points, start)
    monkeypatch.setattr(fitting, "FEW_POINTS", 0)
    whole = fit(space, points, start)
    assert np.linalg.norm(short - whole) < 0.01 * np.linalg.norm(whole)
