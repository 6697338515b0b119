"""Federate HAM10000's four clinics over real daemons, beside pooled training and plain FedAvg.

Usage: python benchmarks/federation.py FOLDER    (with base.csv, fleet.csv, train.csv and test.csv)
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from common import conclude, evaluate, host, peer_scores, show, stock_features
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.learning.fitting import softmax
from dermedge_host import data


def sgd(weights: Array, rows: Array, labels: Array, epochs: int, rate: float) -> Array:
    rng, truth = np.random.default_rng(0), np.eye(weights.shape[1])[labels]
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(len(rows)), -(-len(rows) // 32)):
            weights = weights - rate * rows[batch].T @ (softmax(rows[batch] @ weights) - truth[batch]) / len(batch)
    return weights


def plain_fedavg(folder: Path) -> dict:
    """20 count-weighted rounds of a linear head on last-layer features. It gets the best of three learning rates."""
    sets = [data.load(folder / f"{name}.csv") for name in ("base", "fleet", "test")]
    classes = sorted({sample.label for sample in sets[0]})
    base, fleet, test = (np.pad(stock_features(own), ((0, 0), (0, 1)), constant_values=1) for own in sets)
    base_labels, labels, test_labels = (np.searchsorted(classes, [s.label for s in own]) for own in sets)
    column = np.array([sample.columns["site"] for sample in sets[1]])
    sites = [column == site for site in np.unique(column)]
    results = []
    for rate in (0.01, 0.03, 0.1):
        weights = sgd(np.zeros((base.shape[1], len(classes))), base, base_labels, 30, rate)
        for _ in range(20):
            weights = sum(site.mean() * sgd(weights, fleet[site], labels[site], 2, rate) for site in sites)
        results.append(peer_scores(test_labels, softmax(test @ weights)))
    return max(results, key=lambda scores: scores["balanced_accuracy"])


folder, results = Path(sys.argv[1]), {}
with tempfile.TemporaryDirectory() as scratch:
    bundle = Path(scratch, "result.bundle")
    for name, source in {"base alone": "base.csv", "pooled": "train.csv"}.items():
        host("train", folder / source, "--out", bundle)
        results[name] = evaluate(bundle, folder / "test.csv")
    sources = "--base", folder / "base.csv", "--fleet", folder / "fleet.csv"
    output, seconds = host("simulate", *sources, "--by", "site", "--out", bundle, "--json")
    results["federated"], rounds, last = (
        evaluate(bundle, folder / "test.csv"),
        json.loads(output)[1:],
        Bundle.read(bundle),
    )
results["plain FedAvg, last layer"] = plain_fedavg(folder)

show(results, "balanced_accuracy", "macro_auc", "calibration_error", "refer_sensitivity", "refer_specificity")
_, pooled, federated, fedavg = results.values()
largest = max(row["largest update, bytes"] for row in rounds)
conclude(
    ("rounds", len(rounds), "<=", 3),
    ("seconds to simulate", seconds, "<=", 300),
    ("balanced accuracy below pooled", pooled["balanced_accuracy"] - federated["balanced_accuracy"], "<=", 0.02),
    ("macro AUC below pooled", pooled["macro_auc"] - federated["macro_auc"], "<=", 0.012),
    ("balanced accuracy above FedAvg", federated["balanced_accuracy"] - fedavg["balanced_accuracy"], ">=", 0.10),
    ("update bytes a class and member", largest // (len(last.head.classes) * len(last.members)), "<=", 5000),
)
