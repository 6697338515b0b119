"""The operator's renamed and merged classes, applied to a head."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dermedge import names
from dermedge.learning.fitting import Space, fit
from dermedge.learning.head import Head


def renamed(space: Space, head: Head, aliases: Mapping[str, str]) -> Head:
    """Classes that end up with one name are merged. A merged class is benign only if all its parts were."""
    if not aliases:
        return head
    targets = [names.resolve(name, aliases) for name in head.classes]
    classes = names.distinct(targets)
    labels = np.array(names.positions(targets, classes))
    referred = {names.identity(name) for name, refer in zip(targets, head.referred, strict=True) if refer}
    unused = [name for name in head.benign if not names.among(name, [*head.classes, *classes])]
    benign = (*(name for name in classes if names.identity(name) not in referred), *unused)
    result = replace(head, classes=classes, benign=benign, aliases=dict(aliases))
    if len(classes) == len(head.classes):
        return result
    points = replace(head.clouds, labels=labels)
    shares = (labels == np.arange(len(classes))[:, None]) * head.counts
    correction = shares / shares.sum(axis=1, keepdims=True) @ head.correction(space)
    return result.refitted(classes, points, fit(space, points) + correction)
