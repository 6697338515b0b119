from dataclasses import replace

import numpy as np
import pytest

from dermedge import Classifier
from dermedge.learning.calibration import calibrated
from dermedge.learning.fitting import Points, softmax
from dermedge.learning.head import Calibration, Head, Voter
from support import BENIGN, frame

HEAD = Head(("bad", "fine", "rare"), np.ones(3), np.ones((3, 1)), np.ones((3, 2)), ("fine",), *[Calibration()] * 2)
PLENTY = np.full(3, 100)


def draw(count, seed=0):
    """Logits whose true sharpness is 2, and their labels."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(count, 3)) + np.array([0, 1, 0])
    return logits, (softmax(logits * 2).cumsum(axis=1) < rng.random((count, 1))).sum(axis=1)


def calibrate(head, count, lesions, afresh=True):
    logits, labels = draw(count)
    return calibrated(head, [logits] * 2, labels, np.array(lesions), afresh)


def sensitivity(head, label=None):
    logits, labels = draw(6000, seed=1)
    voter, rows = Voter((), head), softmax(logits * head.ensemble.sharpness)
    return np.mean([voter.refer(row, row.argmax()) for row in rows[labels != 1 if label is None else labels == label]])


def test_it_finds_the_true_sharpness_and_a_threshold_for_95_percent():
    head = calibrate(HEAD, 4000, PLENTY)
    assert head.ensemble.sharpness == pytest.approx(2, rel=0.1)
    assert sensitivity(head) == pytest.approx(0.95, abs=0.015)
    assert head.unproven == ()


def test_a_class_with_few_lesions_is_referred_more_readily_until_there_are_enough():
    head = calibrate(HEAD, 4000, [100, 100, 18])
    assert head.unproven == ("rare",)
    assert sensitivity(head, label=2) > sensitivity(calibrate(HEAD, 4000, PLENTY), label=2)
    assert sensitivity(head, label=0) >= sensitivity(calibrate(HEAD, 4000, PLENTY), label=0)
    assert calibrate(head, 100, [0, 0, 0], afresh=False).unproven == ("rare",)
    assert calibrate(head, 100, [0, 0, 19], afresh=False).unproven == ()


@pytest.mark.parametrize("count", [0, 20])
def test_with_few_images_the_threshold_is_cautious(count):
    assert calibrate(HEAD, count, [5, 5, 5]).ensemble.refer_from <= 0.05


def test_a_threshold_falls_on_evidence_and_rises_only_on_enough_lesions():
    strict, lax = (replace(HEAD, ensemble=Calibration(2, threshold)) for threshold in (0.49, 0.001))
    assert sensitivity(calibrate(strict, 600, [0, 0, 0], afresh=False)) == pytest.approx(0.95, abs=0.03)
    assert calibrate(lax, 600, [5, 5, 5], afresh=False).ensemble.refer_from == 0.001
    assert sensitivity(calibrate(lax, 600, PLENTY, afresh=False)) == pytest.approx(0.95, abs=0.03)


def test_a_new_class_counts_toward_referral_and_the_verdict_says_that_it_is_unproven(bundle):
    head = replace(bundle.head, unproven=BENIGN)
    assert Classifier.load(replace(bundle, head=head)).classify(frame()).caution is None
    points = head.clouds + Points.clouds(head.means[:1], np.array([len(head.classes)]), np.ones(1))
    grown = head.refitted((*head.classes, "lentigo"), points, np.vstack([head.weights, head.weights[1]]))
    verdict = Classifier.load(replace(bundle, head=grown)).classify(frame(head.classes[1], 900))
    assert head.classes[1] in BENIGN
    assert verdict.refer
    assert "of lentigo have" in verdict.caution
