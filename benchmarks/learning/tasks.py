"""Two tasks in a row under each strategy, and the modality gate."""

from pathlib import Path

import numpy as np

from dermedge import Classifier
from dermedge.learning.descent import Descent
from dermedge.learning.examples import Examples, balanced_accuracy
from dermedge.learning.fitting import Points, Space
from dermedge.learning.head import Head
from dermedge.learning.lesson import Lesson
from dermedge.learning.tuning import strategy
from dermedge_host import data, heads
from dermedge_host.evaluation import evaluate
from learning.shared import Part, Results, costed, embed, load, on_a_device, trained_on_all, without_modality

STRATEGIES = ("naive", "ewc", "agem", "replay", "cumulative", "default")
SECOND_SOURCE = "frllondon"  # of the anatomic class: faces, after hands
CAMERA, MODALITY, IN_PRODUCT = "New camera, balanced accuracy", "Modality in two tasks", "default, on a device"


def transfer(first: tuple[float, float], second: tuple[float, float], chance: float) -> dict[str, float]:
    matrix = {"A after A": first[0], "B after A": first[1], "A after B": second[0], "B after B": second[1]}
    return {**matrix, "BWT": second[0] - first[0], "FWT": first[1] - chance}


def compare(
    space: Space, head: Head, second: Examples, tests: list[Examples], seed: int
) -> dict[str, dict[str, float]]:
    """Each strategy's boldest head, without the checks that would keep a forgetful one from serving."""
    lesson, rows = Lesson(space, head, second, Examples(second.features[:0], [])), {}
    for name in STRATEGIES:
        method = strategy(name) if name == "default" else Descent(name, seed)
        tuned, cost = costed(lambda method=method: next(method(lesson, head)))
        scores = ([balanced_accuracy(space, own, test) for test in tests] for own in (head, tuned))
        rows[name] = transfer(*scores, chance=1 / len(head.classes)) | cost
    return rows


def run(folder: Path, seed: int) -> Results:
    modalities, modality_test = (data.load(folder / "modality" / name) for name in ("train.csv", "test.csv"))
    bundle = trained_on_all(folder, seed)
    pad, tests = load(folder / "pad/train.csv", seed), [data.load(folder / n / "test.csv") for n in ("ham10000", "pad")]
    camera = compare(bundle.space, bundle.head, embed(bundle, pad), [embed(bundle, own) for own in tests], seed)
    admitted = {"admit_modalities": ["macroscopic"], "admit_camera": True}
    served = on_a_device(bundle, [], **admitted), on_a_device(bundle, pad, **admitted)
    scores = ([evaluate(classifier, test).balanced_accuracy for test in tests] for classifier in served)
    camera[IN_PRODUCT] = transfer(*scores, chance=1 / len(bundle.head.classes))

    def by_task(samples: list[data.Sample]) -> list[Examples]:
        return [
            embed(bundle, [s for s in samples if (s.columns["source"] == SECOND_SOURCE) == own])
            for own in (False, True)
        ]

    first, second = by_task(modalities)
    classes = sorted(set(first.labels))
    points = Points.cases(*first.of(classes), np.ones(len(first.labels)))
    space, head = heads.fit_head(points, [len(member.test_output) for member in bundle.members], classes)

    gate = {}
    plain = without_modality(bundle)
    for name, (own, fast) in {
        "ensemble": (bundle, False),
        "fast": (bundle, True),
        "no modality head": (plain, False),
    }.items():
        classify = Classifier.load(own, fast=fast).classify
        verdicts, lesions = (
            [*data.each_frame(s, lambda _, rgb, f=classify: f(rgb), "Gate")] for s in (modality_test, tests[0])
        )
        pairs = list(zip(verdicts, modality_test, strict=True))
        lesions += [verdict for verdict, sample in pairs if sample.label == "dermoscopic"]
        gate[name] = {
            "others declined": np.mean([v.status != "ok" for v, sample in pairs if sample.label != "dermoscopic"]),
            "dermoscopic declined": np.mean([verdict.status != "ok" for verdict in lesions]),
            **(
                {"accuracy": np.mean([v.modality == sample.label for v, sample in pairs])} if own.scope.modality else {}
            ),
        }
    return {CAMERA: camera, MODALITY: compare(space, head, second, by_task(modality_test), seed), "Modality gate": gate}


def targets(means: dict) -> list:
    found = []
    for title, row in ((CAMERA, "default"), (CAMERA, IN_PRODUCT), (MODALITY, "default")):
        gain = means[title, row, "B after B"] - means[title, row, "B after A"]
        found += [
            (f"{title}, {row}: forgets", -means[title, row, "BWT"], "<=", 0.01),
            (f"{title}, {row}: gains", gain, ">=", 0.001),
        ]
    for column, sign, bound in (
        ("accuracy", ">=", 0.97),
        ("others declined", ">=", 0.98),
        ("dermoscopic declined", "<=", 0.01),
    ):
        found.append((f"modality gate: {column}", means["Modality gate", "ensemble", column], sign, bound))
    return found


PART = Part(
    run,
    targets,
    "Paper: MobileNetV2 trained whole on clinical archives; its best BWT is -0.034. FWT here is against chance.",
)
