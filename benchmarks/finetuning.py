"""The fine-tuning recipe on HAM10000: trained on all, and trained on the base and then federated.

Usage: python benchmarks/finetuning.py FOLDER WORK    (WORK keeps the checkpoints, so a second run only refits heads)
"""

import sys
from pathlib import Path

from common import conclude, evaluate, host, show

RECIPE = "--epochs", 30, "--teacher", "convnext", "--teacher", "dinov2"

folder, work = map(Path, sys.argv[1:])
test, whole, base = folder / "test.csv", work / "whole.bundle", work / "base.bundle"
seconds = host("train", folder / "train.csv", "--out", whole, *RECIPE)[1]
ensemble, fast = evaluate(whole, test), evaluate(whole, test, "--fast")
host("train", folder / "base.csv", "--out", base, *RECIPE)
results = {"ensemble": ensemble, "fast member": fast, "tuned on the base": evaluate(base, test)}
sources = "--base", folder / "base.csv", "--fleet", folder / "fleet.csv", "--by", "site"
for name, options in {"that, federated": RECIPE, "frozen, federated": ()}.items():
    host("simulate", *sources, "--out", base, *options)
    results[name] = evaluate(base, test)

show(results, "balanced_accuracy", "macro_auc", "calibration_error", "refer_sensitivity", "refer_specificity")
conclude(
    ("seconds to train, less what checkpoints spared", seconds, "<=", 7200),
    ("ensemble, balanced accuracy", ensemble["balanced_accuracy"], ">=", 0.74),
    ("ensemble, macro AUC", ensemble["macro_auc"], ">=", 0.955),
    ("fast member, balanced accuracy", fast["balanced_accuracy"], ">=", 0.68),
    ("fast member, macro AUC", fast["macro_auc"], ">=", 0.94),
    ("refer: sensitivity", ensemble["refer_sensitivity"], ">=", 0.93),
    ("refer: sensitivity", ensemble["refer_sensitivity"], "<=", 0.97),
    ("refer: specificity", ensemble["refer_specificity"], ">=", 0.70),
    ("calibration error", ensemble["calibration_error"], "<=", 0.04),
    *(
        (f"federated over {other}: {key}", results["that, federated"][key] - results[other][key], ">=", 0)
        for other in ("tuned on the base", "frozen, federated")
        for key in ("balanced_accuracy", "macro_auc")
    ),
)
