"""Train on HAM10000 with frozen trunks and score on its test split, beside the stock recipe.

Usage: python benchmarks/accuracy.py FOLDER    (with train.csv and test.csv)
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from common import conclude, evaluate, host, peer_scores, show, stock_features
from dermedge_host import data

folder = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as scratch:
    bundle = Path(scratch, "trained.bundle")
    seconds = host("train", folder / "train.csv", "--out", bundle)[1]
    ensemble, fast = evaluate(bundle, folder / "test.csv"), evaluate(bundle, folder / "test.csv", "--fast")

train, test = data.load(folder / "train.csv"), data.load(folder / "test.csv")
head = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000)
head.fit(stock_features(train), [sample.label for sample in train])
labels = np.searchsorted(head.classes_, [sample.label for sample in test])
stock = peer_scores(labels, head.predict_proba(stock_features(test)))

keys = "accuracy", "balanced_accuracy", "macro_auc", "calibration_error", "refer_sensitivity", "refer_specificity"
show({"ensemble": ensemble, "fast member": fast, "stock, logistic head": stock}, *keys)
conclude(
    ("seconds to train", seconds, "<=", 300),
    ("ensemble, macro AUC", ensemble["macro_auc"], ">=", 0.92),
    ("ensemble, balanced accuracy", ensemble["balanced_accuracy"], ">=", 0.60),
    ("fast member, macro AUC", fast["macro_auc"], ">=", 0.91),
    ("share of test images turned away", ensemble["declined"] / ensemble["images"], "<=", 0.01),
)
