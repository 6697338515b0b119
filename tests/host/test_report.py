import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from sklearn import metrics as reference

from dermedge import Classifier
from dermedge_host import report
from dermedge_host.data import Sample
from dermedge_host.evaluation import Predictions, evaluate
from dermedge_host.report.intervals import estimates
from support import jpeg

MARKUP = '<img src=x onerror="document.title=1">'


def predictions(count, folder=Path()):
    rng = np.random.default_rng(0)
    labels, classes = np.arange(count) % 3, ("MEL", "NV", MARKUP)
    probabilities = (rng.dirichlet([1, 1, 1], count) * 0.7 + np.eye(3)[labels] * 0.3).round(1)  # with ties
    samples = [
        Sample(folder / f"{n} {MARKUP}.jpg", classes[label], {"lesion_id": str(n), "site": ("north", MARKUP)[n % 2]})
        for n, label in enumerate(labels)
    ]
    referred = np.array([True, False, False])
    refer = probabilities[:, 0] > 0.5
    return Predictions(classes, referred, ~referred, samples, labels, probabilities, refer, ["ok"] * count)


def test_scores_are_scikit_learns():
    p = predictions(200)
    scores, guesses = p.scores(), p.probabilities.argmax(axis=1)
    areas = [reference.roc_auc_score(p.labels == n, p.probabilities[:, n]) for n in range(3)]
    assert scores.macro_auc == pytest.approx(np.mean(areas))
    assert scores.confusion_matrix == reference.confusion_matrix(p.labels, guesses).tolist()
    table = [(own.precision, own.recall, own.f1, own.images) for own in scores.per_class.values()]
    assert np.allclose(table, np.transpose(reference.precision_recall_fscore_support(p.labels, guesses)))


def test_more_images_of_the_same_lesions_do_not_narrow_an_interval():
    p, rows = predictions(90), np.arange(90)
    once, often = (estimates(p, np.repeat(rows, times), rows)["accuracy"] for times in (1, 9))
    assert once == pytest.approx(often)
    assert once.high - once.low == pytest.approx(2 * 1.96 * np.sqrt(once.value * (1 - once.value) / 90), rel=0.15)
    assert estimates(p, rows[:9], rows)["refer_sensitivity"].low is None


@pytest.mark.parametrize("answered", [True, False])
def test_one_image_makes_a_page(tmp_path, answered):
    p = predictions(1, tmp_path)
    p.samples[0].image.write_bytes(jpeg())
    p = p if answered else replace(p, probabilities=p.probabilities * 0, statuses=["dark"])
    report.write(page := tmp_path / "report.html", p, Path("a.bundle"), tmp_path, False, None)
    assert ("dark: 1" in page.read_text()) != answered
    assert "was not checked" in page.read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    p = predictions(60, tmp_path)
    for sample in p.samples:
        sample.image.write_bytes(jpeg(size=32))
    report.write(path := tmp_path / "report.html", p, Path(MARKUP), Path("test.csv"), True, 2)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and not complaints
        assert page.title() == f"{MARKUP} on test.csv"
        for part in (".confusion", ".sites", ".curves", ".gallery"):
            assert MARKUP in page.locator(part).first.inner_text()
        assert page.locator(".right").all_inner_texts() == list(map(str, np.diag(p.scores().confusion_matrix)))
        assert set(page.evaluate("[...document.images].map(image => image.naturalWidth)")) == {32}
        assert page.locator("svg").count() == 5
        assert "2 of the images" in page.locator(".warning").inner_text()
        worst = np.where(p.labels == 0, p.probabilities[:, 0], 1).argmin()
        assert p.samples[worst].image.name in page.locator(".gallery figure").first.inner_text()


def test_full_names_count_as_their_codes_and_unknown_classes_stay_out_of_referral(bundle, tmp_path):
    coded = tuple({"ringed": "MEL"}.get(name, name) for name in bundle.head.classes)
    classifier = Classifier.load(replace(bundle, head=replace(bundle.head, classes=coded)))
    for name in ("ringed", "even"):
        (tmp_path / f"{name}.jpg").write_bytes(jpeg(name, 700))
    samples = [Sample(tmp_path / "ringed.jpg", "melanoma", {}), Sample(tmp_path / "even.jpg", "freckle", {})]
    scores = evaluate(classifier, samples)
    assert (scores.accuracy, scores.refer_sensitivity, scores.refer_specificity) == (0.5, 1, None)
