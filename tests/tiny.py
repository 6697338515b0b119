"""Bundles and updates of twelve features, for tests of what the host decides. The host never runs their graphs."""

import numpy as np

from dermedge.bundle import Bundle, Member
from dermedge.contribution import summarise
from dermedge.fleet.update import Update
from dermedge.inference.quality import Quality
from dermedge.learning.examples import Examples
from dermedge.learning.fitting import Points
from dermedge.learning.screening import Scope
from dermedge_host.heads import fit_head

WIDTH = 12
ALL = ("MEL", "NV", "BKL", "rare")
CLASSES = ALL[:3]


def cases(trunk, classes=CLASSES, each=40, seed=0, noise=1.0):
    """Each trunk puts the classes on other axes."""
    labels = [name for name in classes for _ in range(each)]
    centres = 4 * np.eye(WIDTH)[[4 * trunk + ALL.index(name) for name in labels]]
    features = 5 + centres + np.random.default_rng([trunk, seed]).normal(0, noise, centres.shape)
    return Examples(features.astype(np.float32), labels)


def bundle(trunk=0, classes=CLASSES, seed=1, named=None):
    features, labels = cases(trunk, classes, seed=seed).of(classes)
    space, head = fit_head(
        Points.cases(features, labels, np.ones(len(labels))), [WIDTH], named or classes, ["NV", "BKL"]
    )
    member = Member("mid", f"graph {trunk}".encode(), np.zeros((32, 32, 3), np.uint8), np.ones(WIDTH, np.float32))
    return Bundle((member,), space, head, Scope(100.0), Quality())


def update(store, classes=CLASSES, trunk=0, sequence=1, withdrawals=0, each=10):
    own, base = cases(trunk, classes, each, seed=100 + store), bundle(trunk)
    groups = [(own.labels[at], 5, own.features[at : at + 5].mean(axis=0)) for at in range(0, len(own.labels), 5)]
    return Update(f"{store:016x}", sequence, withdrawals, base.trunks, 0, summarise(groups, base, tune=False)[0], {})
