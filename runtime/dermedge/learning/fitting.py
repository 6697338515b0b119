"""The one fit behind every head: class-balanced logistic regression on whitened features.

A point is a real case, or the centre of a Gaussian cloud of cases. A cloud enters the loss through the closed-form
bound log E[exp(x)] = mean + variance / 2, so a class's count and mean can replay it with no case stored or sampled.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.span import Span
from dermedge.learning.whitening import Whitening

PENALTY = 0.6  # on the squared weights, against a mean loss
MAX_STEPS = 200
TOLERANCE = 1e-3  # of the first gradient's length
FEW_POINTS = 400  # up to so many, a fit is faster in their span

Space = Sequence[Whitening]  # one for each member; their features, and their weights, stand side by side in a row


@dataclass(frozen=True)
class Points:
    features: Array  # (points, features)
    labels: Array  # class positions
    counts: Array  # how many cases each point stands for
    spread: Array  # 0 for a real case, 1 for a cloud with the whole within-class covariance

    @classmethod
    def cases(cls, features: Array, labels: Array, counts: Array) -> "Points":
        return cls(features, labels, counts, np.zeros(len(labels)))

    @classmethod
    def clouds(cls, means: Array, labels: Array, counts: Array) -> "Points":
        return cls(means, labels, counts, np.ones(len(labels)))

    def __add__(self, other: "Points") -> "Points":
        return Points(*(np.concatenate(pair) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __getitem__(self, rows: Array) -> "Points":
        return Points(*(values[rows] for values in vars(self).values()))

    def merged(self) -> "Points":
        """One cloud for each class that has points, in class order."""
        labels = np.unique(self.labels)
        shares = (self.labels == labels[:, None]) * self.counts
        counts = shares.sum(axis=1)
        return Points.clouds((shares / counts[:, None]).astype(self.features.dtype) @ self.features, labels, counts)


def members(space: Space) -> Iterator[tuple[Whitening, slice, slice]]:
    """Each member's whitening, its columns among the features, and its columns among the weights."""
    start = 0
    for number, whitening in enumerate(space):
        stop = start + len(whitening.centre)
        yield whitening, slice(start, stop), slice(start + number, stop + number + 1)
        start = stop


def whiten(space: Space, features: Array) -> Array:
    return np.hstack([whitening.apply(features[:, columns]) for whitening, columns, _ in members(space)])


def fit(space: Space, points: Points, start: Array | None = None, penalty: float = PENALTY) -> Array:
    """Weights, a row for each class, whose logits treat all classes as equally common. Every class needs a point."""
    totals = np.bincount(points.labels, points.counts)
    blocks = []
    for whitening, columns, weights in members(space):
        features = points.features[:, columns]
        span = Span(whitening, features) if len(features) <= FEW_POINTS else None
        rows = span.rows if span else whitening.apply(features)
        first = np.zeros((len(totals), rows.shape[1]))
        if start is not None:
            first += span.project(start[:, weights]) if span else start[:, weights]
        best = _minimise(_objective(span or whitening, rows, points, totals, penalty), first)
        blocks.append(span.expand(best) if span else best)
        del rows  # before the next member's are made
    return np.hstack(blocks)


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


Objective = Callable[[Array], tuple[float, Array]]


def _objective(basis: Span | Whitening, rows: Array, points: Points, totals: Array, penalty: float) -> Objective:
    # Half of the imbalance is undone by weighting cases, and half by offsetting logits while fitting.
    shares = points.counts / np.sqrt(totals[points.labels])
    shares /= shares.sum()
    offsets = 0.5 * np.log(totals)
    truth = np.eye(len(totals))[points.labels]
    has_clouds = points.spread.any()

    def evaluate(weights: Array) -> tuple[float, Array]:
        narrow = weights.astype(rows.dtype)
        logits = rows @ narrow.T + offsets
        if has_clouds:
            spread_weights = basis.times_covariance(narrow)
            products = spread_weights @ weights.T
            squares = np.diag(products)
            margin_variances = squares + squares[:, None] - 2 * products
            logits += 0.5 * points.spread[:, None] * margin_variances[points.labels]
        logits -= logits.max(axis=1, keepdims=True)
        logs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        mass = np.exp(logs) * shares[:, None]
        loss = -shares @ (logs * truth).sum(axis=1) + penalty / 2 * np.vdot(weights, weights)
        gradient = (mass - truth * shares[:, None]).T.astype(rows.dtype) @ rows + penalty * weights
        if has_clouds:
            confusion = truth.T @ (mass * points.spread[:, None])
            confusion = confusion + confusion.T
            gradient += (np.diag(confusion.sum(axis=1)) - confusion) @ spread_weights
        return float(loss), gradient

    return evaluate


def _minimise(objective: Objective, point: Array) -> Array:
    """L-BFGS with backtracking. SciPy has one, but would double the daemon's memory."""
    loss, gradient = objective(point)
    goal = TOLERANCE * np.linalg.norm(gradient)
    history: deque[tuple[Array, Array, float]] = deque(maxlen=8)
    for _ in range(MAX_STEPS):
        if np.linalg.norm(gradient) <= goal:
            break
        direction = _direction(gradient, history)
        for _ in range(20):
            new_loss, new_gradient = objective(point + direction)
            if new_loss < loss + 1e-4 * np.vdot(gradient, direction):
                break
            direction = direction / 2
        else:
            break  # what is left to gain is below rounding error
        change = new_gradient - gradient
        if (curvature := float(np.vdot(direction, change))) > 0:
            history.append((direction, change, curvature))
        point, loss, gradient = point + direction, new_loss, new_gradient
    return point


def _direction(gradient: Array, history: Sequence[tuple[Array, Array, float]]) -> Array:
    if not history:
        return -gradient / max(4.0, float(np.linalg.norm(gradient)))
    direction = -gradient
    factors = []
    for step, change, curvature in reversed(history):
        factors.append(np.vdot(step, direction) / curvature)
        direction = direction - factors[-1] * change
    _, change, curvature = history[-1]
    direction = direction * (curvature / np.vdot(change, change))
    for step, change, curvature in history:
        direction = direction + (factors.pop() - np.vdot(change, direction) / curvature) * step
    return direction
