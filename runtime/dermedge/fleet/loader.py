"""Getting one bundle ready beside the serving model: fetching it, testing it, and embedding the stored cases.

All of it goes in short steps, and resumes from the store after a restart.
"""

import time
from collections.abc import Collection, Iterable

from dermedge.device import Device
from dermedge.fleet import failures
from dermedge.fleet.download import Download, prune
from dermedge.fleet.messages import Parts
from dermedge.learner import Learner
from dermedge.serving import Model

STEP_SECONDS = 0.5
UNLABELLED_CASES = 1000  # the newest are re-embedded too, for proposals


class Loader:
    def __init__(self, device: Device, learner: Learner) -> None:
        self._device, self._learner = device, learner
        self.rest()

    def rest(self) -> None:
        self.download: Download | None = None
        self._staged: tuple[Parts, Model] | None = None
        self._backlog: tuple[str, list[int]] = ("", [])  # trunks, and the cases that lack features under them

    @property
    def cases_left(self) -> int:
        return len(self._backlog[1])

    def keep_only(self, manifests: Collection[str]) -> None:
        """A model must not outlive its parts: it could be installed, and be gone after a restart."""
        if self._staged and self._staged[0].manifest not in manifests:
            self._staged = None
        prune(self._device.db, *manifests)

    def load(self, parts: Parts) -> Model | None:
        """Self-tested, or None while parts are missing."""
        device = self._device
        if self._staged and self._staged[0] == parts:
            self.download = None
            return self._staged[1]
        if not self.download or self.download.parts != parts:
            self.download = Download(parts, device.db)
        if not self.download.done:
            return None
        self.download, bundle = None, device.db.bundle(parts.manifest)
        loaded = (device.model, self._learner.upcoming, self._staged and self._staged[1])
        model = device.prepare(
            bundle, None, next((own for own in loaded if own and own.bundle.members == bundle.members), None)
        )
        if error := failures.error_on(device, model, failures.remembered(device)):
            raise error
        self._staged = parts, model
        return model

    def embed(self, model: Model, only: Iterable[int] | None = None) -> bool:
        """One step's worth of the features that stored cases lack under the model's trunks. Whether all are made."""
        cases, trunks, serving = self._device.cases, model.bundle.trunks, self._device.model
        if not serving or serving.bundle.trunks == trunks:
            return True
        if self._backlog[0] != trunks:
            self._device.db.set(features_for=None)
            recent = set(cases.embedded(serving.bundle.trunks, UNLABELLED_CASES, askable=True))
            recent -= set(cases.embedded(trunks, 2 * UNLABELLED_CASES))
            self._backlog = trunks, sorted({*cases.lacking_features(trunks), *recent})
        backlog, end = self._backlog[1], time.monotonic() + STEP_SECONDS
        due = backlog[:] if only is None else sorted(set(backlog) & set(only))
        while due and time.monotonic() < end:
            self._learner.embed(model, due[-1])
            backlog.remove(due.pop())
        return not due
