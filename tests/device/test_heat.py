from dataclasses import replace

import numpy as np
import pytest

from dermedge import Classifier
from dermedge.inference import heat
from support import frame


@pytest.fixture(scope="module")
def classifier(bundle):
    return Classifier.load(bundle)


def test_the_terms_add_up_to_the_members_own_logit(classifier):
    rgb = frame("streaked", 900)
    _, centre, matrix, bias = classifier.voter.members[-1]
    logit = classifier.voter.member_logits(classifier.embedder.embed(rgb))[-1][1]
    terms = heat.evidence(classifier.embedder.maps(rgb), centre, matrix[:, 1])
    assert sum(own.sum() for own in terms) + bias[1] == pytest.approx(logit, abs=1e-3)


def test_the_heat_lies_on_the_lesion_that_has_the_class_and_not_on_black_bars(classifier):
    rgb = np.hstack([np.zeros((224, 448, 3), np.uint8), frame("dotted", 900), frame("streaked", 900)])
    rgb[:, -20:] = 0
    dotted, streaked = (classifier.heat_map(rgb, name) for name in ("Dotted", "streaked"))
    assert (dotted.min(), dotted.max(), dotted[:, :31].max()) == (0, 1, 0)
    assert dotted[:, 32:48].sum() > 2 * dotted[:, 48:].sum()
    assert streaked[:, 48:].sum() > 2 * streaked[:, 32:48].sum()


def test_there_is_no_map_without_the_class_the_last_member_or_its_outputs(classifier, bundle):
    plain = replace(bundle, members=tuple(replace(member, maps=b"") for member in bundle.members))
    assert plain.trunks == bundle.trunks
    assert classifier.heat_map(frame(), "unknown") is None
    assert Classifier.load(plain).heat_map(frame(), "even") is None
    assert Classifier(classifier.embedder, bundle, fast=True).heat_map(frame(), "even") is None
