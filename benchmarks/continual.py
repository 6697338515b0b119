"""Continual learning, beside the papers that dermedge builds on: tables, plots, time and peak memory.

Usage: python benchmarks/continual.py FOLDER [--seeds 5] [--plots DIR] [--only PART ...]

FOLDER has ham10000, pad, modality and cifar10. A seed changes which lesions are held back, and all sampling.
"""

import argparse
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from common import conclude
from dermedge.tables import table
from learning import new_classes, peer, tasks
from learning.shared import SCRATCH, Part, Results

PARTS = {
    "lesions": new_classes.LESIONS,
    "cifar": new_classes.CIFAR,
    "tasks": tasks.PART,
    "avalanche": peer.PART,
}


def measured(name: str, folder: Path, seeds: int) -> tuple[list[Results], float]:
    runs = []
    for seed in range(seeds):
        runs.append(PARTS[name].run(folder, seed))
        print(f"seed {seed}: {runs[-1]}", file=sys.stderr)
    return runs, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report(part: Part, runs: list[Results], plots: Path | None) -> dict[tuple[str, str, str], float]:
    means = {}
    for title, rows in runs[0].items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        values = np.array(
            [[[run[title].get(r, {}).get(c, np.nan) for c in columns] for r in rows] for run in runs], float
        )
        mean, spread = (own(np.ma.masked_invalid(values), axis=0).filled(np.nan) for own in (np.ma.mean, np.ma.std))
        cells = [
            [None if np.isnan(m) else f"{m:.3g} ±{s:.2g}" for m, s in zip(*own, strict=True)]
            for own in zip(mean, spread, strict=True)
        ]
        print(table([(title, *columns), *((name, *own) for name, own in zip(rows, cells, strict=True))]), end="\n\n")
        means |= {(title, r, c): float(mean[i, j]) for i, r in enumerate(rows) for j, c in enumerate(columns)}
        if plots:
            plot(plots, title, list(rows), columns, mean, spread)
    print(part.papers, end="\n\n")
    return means


def plot(folder: Path, title: str, rows: list[str], columns: list[str], mean: np.ndarray, spread: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3 + 1.8 * len(columns), 1.4 + 0.35 * len(rows)), layout="constrained")
    for number, axes in enumerate(figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]):
        axes.barh(rows, mean[:, number], xerr=spread[:, number])
        axes.set_title(columns[number], fontsize=9)
        axes.set_ylim(len(rows) - 0.5, -0.5)
    figure.suptitle(title)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{title.lower().replace(' ', '-').replace(',', '')}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plots", type=Path, default=Path("build/plots"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args, targets = parser.parse_args(), []
    scratch = TemporaryDirectory()
    os.environ[SCRATCH] = scratch.name
    for name in args.only:
        start = time.perf_counter()
        with ProcessPoolExecutor(1, get_context("spawn")) as child:  # so that each part's peak memory is its own
            runs, peak = child.submit(measured, name, args.folder, args.seeds).result()
        targets += PARTS[name].targets(report(PARTS[name], runs, args.plots))
        print(f"{name}: {time.perf_counter() - start:.0f} s and {peak:.0f} MB, host training included\n", flush=True)
    conclude(*targets)
