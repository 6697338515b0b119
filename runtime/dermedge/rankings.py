"""Which cases deserve a clinician's minute. A case is scored once for each model and label."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from dermedge.arrays import Array
from dermedge.device import Device
from dermedge.errors import UnknownCaseError
from dermedge.learning import insights
from dermedge.learning.examples import Examples
from dermedge.learning.head import Voter
from dermedge.serving import Model
from dermedge.store.case import Case

RANKED = 2000  # the newest cases that a ranking looks at
BATCH = 50  # between batches, the store is free for a capture


class _Scores:
    def __init__(self, device: Device, score: Callable[[Voter, Examples], Array]) -> None:
        self._device, self._score = device, score
        self._known: tuple[Voter | None, dict[tuple[int, str], float]] = None, {}

    def best(self, model: Model, labels: Mapping[int, str], limit: int) -> list[Case]:
        """Of the cases with these numbers, those that score above 0, highest first."""
        device, voter = self._device, model.classifier.voter
        scored_by, known = self._known
        scores = {key: known[key] for key in labels.items() if scored_by is voter and key in known}
        missing = [key for key in labels.items() if key not in scores]
        for start in range(0, len(missing), BATCH):
            with device.db.transaction():
                batch = [
                    key
                    for key in missing[start : start + BATCH]
                    if device.cases.has_features(key[0], model.bundle.trunks)
                ]
                features = device.cases.features([number for number, _ in batch], model.bundle)
            if batch:
                values = self._score(voter, Examples(features, [label for _, label in batch]))
                scores.update(zip(batch, values.tolist(), strict=True))
        self._known, found = (voter, scores), []
        for number, _ in sorted(filter(scores.get, scores), key=lambda key: -scores[key])[:limit]:
            with suppress(UnknownCaseError):  # erased meanwhile
                found.append(device.cases.get(number))
        return found


class Rankings:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._teaching = _Scores(device, lambda voter, cases: insights.teaching_value(voter, cases.features))
        self._suspicion = _Scores(device, insights.suspicion)

    def prepare(self) -> None:
        """Score what is new, so that a page need not wait for it, and forget what is gone."""
        self.worth_labelling(0)
        self.suspects(0)

    def worth_labelling(self, limit: int) -> list[Case]:
        device, model = self._device, self._device.require_model()
        if device.config.study.blind:  # the order would tell what the model doubts
            return device.cases.newest(limit, unlabelled=True)
        numbers = device.cases.embedded(model.bundle.trunks, RANKED, askable=True)
        return self._teaching.best(model, dict.fromkeys(numbers, ""), limit)

    def suspects(self, limit: int) -> list[Case]:
        device, model = self._device, self._device.require_model()
        cases = device.learnable(model, device.cases.last_labelled(model.bundle.trunks, RANKED))
        return self._suspicion.best(
            model, {case.number: model.bundle.head.resolve(case.label) for case in cases}, limit
        )
