import json
import re

from dermedge import Classifier
from support import CLASSES, NEW_CLASS, frame, jpeg, run, write_classes


def test_the_demo_shows_a_gain_and_a_class_that_spreads():
    result = run("dermedge_host", "demo", "--exit")
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stdout
    before, after = (float(re.search(rf"^{row} +\S+ +(\S+)", result.stdout, re.M)[1]) for row in ("before", "after"))
    assert after > before + 0.05
    first, alone, released = map(int, re.search(r"^device-3 +(\d+) +(\d+) +(\d+)", result.stdout, re.M).groups())
    assert (first, alone, released >= 12) == (0, 0, True)


def test_simulate_writes_a_bundle_with_what_only_a_device_saw(tmp_path):
    rows = ["image;label;Site"]
    for site, patterns in {"North": CLASSES, "South/#": ["even", NEW_CLASS]}.items():
        for pattern in patterns:
            for seed in range(100 * len(site), 100 * len(site) + 12):
                (tmp_path / f"{pattern}{seed}.jpg").write_bytes(jpeg(pattern, seed))
                rows.append(f"{pattern}{seed}.jpg;{pattern};{site}")
    (tmp_path / "fleet.csv").write_text("\n".join(rows))
    command = ["simulate", "--base", write_classes(tmp_path / "base", 8), "--fleet", "fleet.csv", "--out", "out.bundle"]
    assert "its columns: site" in run("dermedge_host", *command, "--by", "clinic", cwd=tmp_path).stderr
    result = run("dermedge_host", *command, "--by", "site", "--rounds", 1, "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [(row["round"], row["classes"], row["updates"]) for row in json.loads(result.stdout)] == [
        (0, 4, 0),
        (1, 5, 2),
    ]
    classify = Classifier.load(tmp_path / "out.bundle").classify
    assert sum(classify(frame(NEW_CLASS, seed)).label == NEW_CLASS for seed in range(10)) >= 7
