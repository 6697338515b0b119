"""New classes arrive: the second paper's three cases, and what proposals can find."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score, roc_auc_score
from sklearn.svm import SVC

from common import stock_features
from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.learning import discovery
from dermedge.learning.head import Voter
from dermedge.learning.lesson import remember
from dermedge.store.cases import SURE_FROM
from dermedge_host import data
from dermedge_host.evaluation import evaluate
from dermedge_host.simulation.simulate import by_column, simulate
from dermedge_host.training import train
from learning.shared import Part, Results, embed, having, load, on_a_device, trained_on_all, without_modality

FIRST_LESIONS, FIRST_OBJECTS = ("BKL", "DF", "VASC", "SCC"), ("dog", "frog", "horse", "ship", "truck")
BEFORE, UNADAPTED, AFTER = "1: old classes", "2: all, unadapted", "3: all, adapted"


def scored(classifier: Classifier, samples: Sequence[data.Sample]) -> dict[str, float]:
    scores = evaluate(classifier, samples)
    return {"accuracy": scores.accuracy, "balanced accuracy": scores.balanced_accuracy, "macro AUC": scores.macro_auc}


def discover(bundle: Bundle, stream: Sequence[data.Sample]) -> dict[str, float]:
    """Old and new classes come mixed. Pools of 100 doubtful cases are clustered, as on a device."""
    examples, voter = embed(bundle, stream), Voter(bundle.space, bundle.head)
    labels, votes = np.array(examples.labels), [voter.vote(row, majority=False) for row in examples.features]
    doubtful = np.flatnonzero([agreement < 1 or own.max() < SURE_FROM for own, _, agreement in votes])
    agreements, actions, cases = [], 0, 0
    for pool in np.split(doubtful, range(100, len(doubtful), 100))[:-1] or [doubtful]:
        clusters = discovery.cluster(bundle.space, bundle.head, examples.features[pool], [None] * len(pool))
        truths = [labels[pool[cluster.rows]] for cluster in clusters]
        agreements.append(
            adjusted_rand_score(np.concatenate(truths), np.repeat(range(len(truths)), [*map(len, truths)]))
        )
        # One action names a proposal; each case that does not belong still needs its own label.
        actions += sum(min(len(own), 1 + len(own) - max(Counter(own).values())) for own in truths)
        cases += sum(map(len, truths))
    novel = ~np.isin(labels, bundle.head.classes)
    detection = roc_auc_score(novel, [-own.max() for own, _, _ in votes])
    return {
        "detection AUC": detection,
        "cluster ARI": np.mean(agreements),
        "share of labels saved": 1 - actions / cases,
    }


@cache
def _stock(path: Path) -> dict[Path, np.ndarray]:
    samples = data.load(path)
    return dict(zip((sample.image for sample in samples), stock_features(samples), strict=True))


def stock(path: Path, samples: Sequence[data.Sample]) -> tuple[np.ndarray, list[str]]:
    return np.array([_stock(path)[sample.image] for sample in samples]), [sample.label for sample in samples]


def lesions(folder: Path, seed: int) -> Results:
    paths = [folder / "ham10000" / name for name in ("train.csv", "test.csv")]
    samples, test = (load(path, seed) for path in paths)
    old, new = having(samples, FIRST_LESIONS), having(samples, FIRST_LESIONS, False)
    first, validation = train(old)
    federated = simulate(first, validation, by_column(new, "site"), rounds=3)[0]
    memory = [old[position] for position in remember([*enumerate(sample.label for sample in old)], 500)]
    peer = LogisticRegression(C=0.01, max_iter=1000).fit(*stock(paths[0], memory + new))
    features, truth = stock(paths[1], test)
    guesses = peer.predict(features)
    rows = {
        BEFORE: scored(Classifier.load(first), having(test, FIRST_LESIONS)),
        UNADAPTED: scored(Classifier.load(first), test),
        f"{AFTER} on one device": scored(on_a_device(first, new), test),
        f"{AFTER} through simulate": scored(Classifier.load(federated), test),
        "all trained at once": scored(Classifier.load(without_modality(trained_on_all(folder, seed))), test),
        "replay of 500, last layer": {
            "accuracy": np.mean(guesses == truth),
            "balanced accuracy": balanced_accuracy_score(truth, guesses),
        },
    }
    return {"New lesion classes": rows, "Discovery, HAM10000": {"proposals": discover(first, test)}}


def lesion_targets(means: dict) -> list:
    def balanced(row: str) -> float:
        return means["New lesion classes", row, "balanced accuracy"]

    targets = [("lesions: accuracy before", means["New lesion classes", BEFORE, "accuracy"], ">=", 0.82)]
    for way in ("on one device", "through simulate"):
        after = balanced(f"{AFTER} {way}")
        targets.append((f"lesions {way}: below all at once", balanced("all trained at once") - after, "<=", 0.01))
        targets.append((f"lesions {way}: above replay", after - balanced("replay of 500, last layer"), ">=", 0.12))
    return targets


def cifar(folder: Path, seed: int) -> Results:
    paths = [folder / "cifar10" / name for name in ("train", "test")]
    samples, test = (load(path, seed) for path in paths)
    old, old_test = having(samples, FIRST_OBJECTS), having(test, FIRST_OBJECTS)
    first = train(old, skin=False)[0]
    before, after = Classifier.load(first), on_a_device(first, having(samples, FIRST_OBJECTS, False))
    cases = {BEFORE: (before, old_test), UNADAPTED: (before, test), AFTER: (after, test)}
    rows = {"dermedge": {case: evaluate(*own).accuracy for case, own in cases.items()}}
    peers = {
        "ensemble SVM, last layer": BaggingClassifier(SVC(), 3, random_state=seed),
        "random forest, last layer": RandomForestClassifier(random_state=seed),
    }
    for name, peer in peers.items():  # as in the paper, these cannot adapt
        peer.fit(*stock(paths[0], old))
        rows[name] = {BEFORE: peer.score(*stock(paths[1], old_test)), UNADAPTED: peer.score(*stock(paths[1], test))}
    return {"CIFAR-10, accuracy": rows, "Discovery, CIFAR-10": {"proposals": discover(first, test)}}


def cifar_targets(means: dict) -> list:
    return [
        ("CIFAR-10: before", means["CIFAR-10, accuracy", "dermedge", BEFORE], ">=", 0.94),
        ("CIFAR-10: after", means["CIFAR-10, accuracy", "dermedge", AFTER], ">=", 0.82),
    ]


LESIONS = Part(
    lesions, lesion_targets, "Paper: accuracy 0.79, 0.59, 0.70, on 25,331 ISIC images with no split by lesion stated."
)
CIFAR = Part(
    cifar, cifar_targets, "Paper: 0.956, 0.635, 0.89, with ten times the images; SVM 0.967, 0.507; forest 0.968, 0.431."
)
