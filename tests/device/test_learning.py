from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from dermedge import learner
from dermedge.config import LearningConfig
from dermedge.device import Who
from dermedge.errors import InferenceError, LabelError
from dermedge.learning import fitting
from dermedge.learning.fitting import Points
from dermedge.learning.lesson import remember
from support import CLASSES, NEW_CLASS, frame, jpeg, teach


def hits(device, pattern, label=None):
    classify = device.model.classifier.classify
    return sum(classify(frame(pattern, seed, clinic=1)).label == (label or pattern) for seed in range(900, 910))


def test_the_gradient_of_the_fit_is_right_for_cases_and_clouds(bundle):
    rng, whitening = np.random.default_rng(0), bundle.space[0]
    features = whitening.centre + whitening.scatter(9, rng).astype(np.float64)
    points = Points(features, np.arange(9) % 3, rng.uniform(1, 9, 9), rng.integers(0, 3, 9) / 2)
    objective = fitting._objective(
        whitening, whitening.apply(features), points, np.bincount(points.labels, points.counts), 0.5
    )
    weights, step = rng.normal(0, 0.03, (2, 3, features.shape[1] + 1))
    slope = (objective(weights + 1e-4 * step)[0] - objective(weights - 1e-4 * step)[0]) / 2e-4
    assert slope == pytest.approx(np.vdot(objective(weights)[1], step), rel=1e-4)


def test_memory_is_bounded_balanced_and_recent():
    cases = [(number, "common") for number in range(3, 1000)] + [(1, "rare"), (2, "rare")]
    kept = remember(cases, 10)
    assert kept == [1, 2, *range(992, 1000)]
    assert Counter(n % 3 for n in remember([(n, str(n % 3)) for n in range(99)], 30)) == {0: 10, 1: 10, 2: 10}


def test_a_new_class_is_learned_without_forgetting_and_survives_a_restart(make_daemon):
    daemon = make_daemon()
    before = sum(hits(daemon.device, name) for name in CLASSES)
    for name in (NEW_CLASS, "even"):
        teach(daemon.device, name, 12)
    daemon.learner.learn()
    device = make_daemon().device
    assert hits(device, NEW_CLASS) >= 8
    assert sum(hits(device, name) for name in CLASSES) >= before - 3
    assert device.model.classifier.classify(frame(NEW_CLASS, 900, clinic=1)).refer


def test_wrong_labels_do_not_replace_the_serving_head(make_daemon):
    daemon = make_daemon()
    teach(daemon.device, "dotted", 40, label="ringed")
    teach(daemon.device, "ringed", 40, label="dotted")
    for name in ("dotted", "ringed"):
        teach(daemon.device, name, 5, held_back=True)
    before = hits(daemon.device, "dotted") + hits(daemon.device, "ringed")
    daemon.learner.learn()
    assert hits(daemon.device, "dotted") + hits(daemon.device, "ringed") >= before - 1 >= 15


def test_a_head_that_forgets_an_old_class_is_refused_even_with_no_held_back_cases(make_daemon, monkeypatch):
    daemon = make_daemon()
    teach(daemon.device, "even", 3)
    head = daemon.device.model.head
    monkeypatch.setattr(learner, "strategy", lambda name: lambda *_: [replace(head, weights=head.weights[::-1])])
    daemon.learner.learn()
    assert not daemon.device.model.tuned
    assert "kept the serving head" in daemon.status()["learning"]["outcome"]


def test_an_erased_case_leaves_the_head_at_once_and_for_good(make_daemon):
    daemon = make_daemon()
    (number,) = teach(daemon.device, NEW_CLASS, 1)
    daemon.learner.learn()
    assert NEW_CLASS in daemon.device.model.head.classes
    daemon.device.erase(number)
    assert NEW_CLASS not in daemon.device.model.head.classes
    assert NEW_CLASS not in make_daemon().device.model.head.classes


def test_a_case_erased_during_tuning_does_not_reach_the_head(make_daemon, monkeypatch):
    daemon = make_daemon()
    doomed, improve = teach(daemon.device, NEW_CLASS, 1), learner.improve
    teach(daemon.device, "even", 2)

    def interrupted(*args):
        while doomed:
            daemon.device.erase(doomed.pop())
        return improve(*args)

    monkeypatch.setattr(learner, "improve", interrupted)
    daemon.learner.learn()
    assert daemon.device.model.tuned
    assert NEW_CLASS not in daemon.device.model.head.classes


def test_a_corrected_label_is_unlearned(make_daemon):
    daemon = make_daemon()
    numbers = teach(daemon.device, NEW_CLASS, 8, label="typo")
    daemon.learner.learn()
    for number in numbers:
        daemon.device.label(number, "Veiled ", new_class=True)
    daemon.learner.learn()
    assert set(daemon.device.model.head.classes) == {*CLASSES, "Veiled"}


def test_a_label_is_matched_to_a_class_and_a_new_name_needs_confirming(make_daemon):
    device = make_daemon().device
    number = device.capture(jpeg(), Who()).number
    assert device.label(number, " DOTTED").label == "dotted"
    with pytest.raises(LabelError, match="--new-class"):
        device.label(number, "doted")
    assert device.cases.get(number).label == "dotted"


def test_a_capture_during_an_engine_failure_is_kept_with_no_score_and_learned_from_later(make_daemon, monkeypatch):
    def fail(inputs):
        raise InferenceError("out of memory")

    daemon = make_daemon()
    with monkeypatch.context() as patch:
        patch.setattr(daemon.device.model.classifier.embedder.engine, "run", fail)
        (number,) = teach(daemon.device, NEW_CLASS, 1)
    verdict = daemon.device.cases.get(number).verdict
    assert (verdict.pop("status"), set(verdict.values())) == ("error: out of memory", {None})
    daemon.learner.learn()
    assert NEW_CLASS in daemon.device.model.head.classes


@pytest.mark.parametrize("name", ["naive", "ewc", "agem", "replay", "cumulative", "default"])
def test_each_strategy_learns_and_a_restart_changes_nothing(make_daemon, name):
    """Two devices get the same two batches of labels; one is restarted between them."""
    settings, heads = LearningConfig(strategy=name), []
    for folder in ("steady", "restarted"):
        daemon = make_daemon(folder, learning=settings)
        for batch, patterns in enumerate([CLASSES, [*CLASSES, NEW_CLASS]]):
            for pattern in patterns:
                teach(daemon.device, pattern, 12 if pattern == NEW_CLASS else 3, prefix=f"{pattern}{batch}")
            daemon.learner.learn()
            assert daemon.device.model.tuned
            if folder == "restarted":
                daemon = make_daemon(folder, learning=settings)
                daemon.learner.learn()
        heads.append(daemon.device.model.head)
    assert heads[0].weights == pytest.approx(heads[1].weights, abs=1e-4)
    assert (heads[1].importance is not None) == (name == "ewc")
    assert hits(daemon.device, NEW_CLASS) >= 6


def test_cases_beyond_the_memory_still_count_by_their_mean(make_daemon):
    daemon = make_daemon(learning=LearningConfig(memory=10))
    teach(daemon.device, NEW_CLASS, 25)
    daemon.learner.learn()
    assert daemon.device.model.head.counts[-1] == 25


def test_a_configured_alias_is_its_class(make_daemon):
    device = make_daemon(aliases={"Spotted": "dotted", "even": "dotted", "flat": "evn"}).device
    assert device.label(device.capture(jpeg(), Who()).number, "even").label == "even"
    with pytest.raises(LabelError, match="aliases"):
        device.label(1, "flat", new_class=True)
    assert device.label(device.capture(jpeg(), Who()).number, "spotted ").label == "dotted"
