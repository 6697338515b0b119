"""Looking over the cases in the background: drift, proposals and rankings."""

import logging
import threading
from collections.abc import Sequence

import numpy as np

from dermedge import names
from dermedge.clustering import partition_in_child
from dermedge.device import Device
from dermedge.errors import LabelError
from dermedge.fleet.messages import Drift
from dermedge.learning import discovery, insights
from dermedge.problems import Problems
from dermedge.rankings import Rankings
from dermedge.store.proposals import Proposal, ProposalStore

log = logging.getLogger(__name__)


class Reviewer:
    def __init__(self, device: Device, problems: Problems) -> None:
        self._device, self._problems, self._config = device, problems, device.config.discovery
        self.proposals = ProposalStore(device.db)
        self.rankings = Rankings(device)
        self.drift: list[Drift] = []
        self._clustering = threading.Lock()

    def run(self, stop: threading.Event) -> None:
        seen = None
        while not stop.wait(max(0.5, self._device.config.learning.delay_seconds)):
            if self._device.model and seen != (seen := self._device.db.changes):
                with self._problems.watch("review"):
                    self.review()

    def review(self) -> None:
        device, model = self._device, self._device.require_model()
        with device.db.transaction():
            numbers = device.cases.embedded(model.bundle.trunks, insights.RECENT + insights.EARLIER)
            features = device.cases.features(numbers, model.bundle)
        wrong = device.cases.corrections(insights.RECENT + insights.EARLIER)
        found: dict[Drift, bool] = {
            "inputs": insights.inputs_shifted(model.bundle.space, model.head, features),
            "errors": insights.errors_rose(wrong),
        }
        if (drift := [kind for kind, shifted in found.items() if shifted]) and drift != self.drift:
            log.warning("drift in %s", " and ".join(drift))
        self.drift = drift
        self.rankings.prepare()
        if self.proposals.fresh >= self._config.pool_size:
            self.propose()

    def propose(self) -> list[Proposal]:
        """Cluster the pool now."""
        device, model = self._device, self._device.require_model()
        with self._clustering:
            with device.db.transaction():
                pool = dict(self.proposals.pool(model.bundle.trunks))
                features = device.cases.features(numbers := list(pool), model.bundle, np.float16)
            clusters = []
            if len(pool) >= discovery.MIN_CASES:
                labels = [label and model.head.resolve(label) for label in pool.values()]
                clusters = discovery.cluster(model.bundle.space, model.head, features, labels, partition_in_child)
            with device.db.transaction():
                made = self.proposals.replace([([numbers[row] for row in rows], name) for rows, name in clusters])
                for number in made if self._config.unattended else ():
                    self._name_provisionally(self.proposals.get(number))
            log.info("%d proposals from %d cases", len(made), len(pool))
        return self.proposals.open()

    def accept(self, numbers: Sequence[int], label: str, new_class: bool, left_out: Sequence[int]) -> list[int]:
        """Give one label to the cases of these proposals, and return those cases. A person's own label stands."""
        device, labelled = self._device, []
        with device.db.transaction():
            proposals = [self.proposals.get(number) for number in dict.fromkeys(numbers)]
            if strangers := set(left_out).difference(*(proposal.cases for proposal in proposals)):
                raise LabelError(f"case {min(strangers)} is not in the proposal")
            for proposal in proposals:
                for case in map(device.cases.get, proposal.cases):
                    if case.number not in left_out and (case.provisional or not case.label):
                        labelled.append(device.label(case.number, label, new_class).number)
                    elif case.provisional:
                        device.label(case.number, None)
                self.proposals.close(proposal.number, left_out)
        return labelled

    def dismiss(self, number: int) -> None:
        with self._device.db.transaction():
            for case in map(self._device.cases.get, self.proposals.get(number).cases):
                if case.provisional:
                    self._device.label(case.number, None)
            self.proposals.close(number)

    def _name_provisionally(self, proposal: Proposal) -> None:
        label = proposal.known_as or f"new-{proposal.number}"
        if proposal.known_as or len(self._device.require_model().head.classes) < names.MAX_CLASSES:
            self.proposals.mark_provisional(proposal.number, label)
            for case in map(self._device.cases.get, proposal.cases):
                if not case.label:
                    self._device.label(case.number, label, new_class=True, provisional=True)
