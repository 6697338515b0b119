"""The device's cases, and what a clinician can do to them."""

from collections.abc import Callable, Sequence
from functools import cache

import msgspec

from dermedge import names
from dermedge.arrays import Array
from dermedge.config import Config
from dermedge.errors import InferenceError, LabelError
from dermedge.inference import images
from dermedge.inference.classifier import Verdict
from dermedge.learning.examples import Examples
from dermedge.learning.screening import UNFAMILIAR, WRONG_MODALITY
from dermedge.problems import Problems
from dermedge.serving import Model, Serving
from dermedge.store.case import Case
from dermedge.store.cases import Labelled
from dermedge.store.database import Database
from dermedge.store.groups import GroupStore
from dermedge.store.outbox import Outbox


class Who(msgspec.Struct, forbid_unknown_fields=True):
    """Whom a capture is of. None of this leaves the device."""

    patient: str | None = None
    lesion: str | None = None
    next_patient: bool = False


class Device(Serving):
    def __init__(self, config: Config, db: Database, problems: Problems) -> None:
        super().__init__(config, db, problems)
        self.groups, self.outbox = GroupStore(db), Outbox(db)
        self.on_label: Callable[[bool], None] = lambda urgent: None

    def capture(self, image: bytes, who: Who, file: str | None = None, frame: Array | None = None) -> Case:
        """Classify and store an image file's bytes; `frame` spares decoding them.

        If inference fails, the case is stored all the same, with no score.
        """
        model = self.require_model()
        patient, lesion = _reference(who.patient), _reference(who.lesion)
        try:
            verdict, features = model.classifier.examine(images.decode(image) if frame is None else frame)
        except InferenceError as error:
            verdict, features = Verdict(f"error: {error}"), None
        with self.db.transaction():
            gap = self.config.privacy.examination_gap_seconds
            case = self.cases.add(
                image,
                verdict=verdict,
                release=model.release.number if model.release else None,
                examination=self.cases.examination(patient, who.next_patient, gap),
                file=file,
                patient=patient,
                lesion=lesion,
            )
            if features is not None:
                self.cases.put_features(case.number, model.bundle.trunks, features)
        return case

    def label(
        self,
        number: int,
        label: str | None,
        new_class: bool = False,
        patient: str | None = None,
        lesion: str | None = None,
        provisional: bool = False,
    ) -> Case:
        """Give, correct or (with None) remove a label. `patient` and `lesion` stay as they are unless given."""
        with self.db.transaction():
            old = self.cases.get(number)
            label = None if label is None else self._class_name(label, new_class)
            if label and old.label and names.among(label, [self.require_model().head.resolve(old.label)]):
                label = old.label  # the same class, though the host may have renamed it since
            patient = old.patient if patient is None else _reference(patient)
            lesion = old.lesion if lesion is None else _reference(lesion)
            case = self.cases.amend(number, label, patient, lesion, provisional)
        if case != old:
            self.on_label(old.label is not None)
        return case

    def erase(self, number: int) -> None:
        """Remove a case from the disk and from the serving head at once, and from the fleet with the next update."""
        with self.db.transaction():
            case = self.cases.erase(number)
            if case.label:
                self.db.set(head=None, head_tensors=None)
                self.model = self.model and self.model.with_head(self.model.bundle.head)
        if case.label:
            self.on_label(True)

    def class_names(self) -> tuple[str, ...]:
        """The release's classes, and those that people have added here."""
        head = self.require_model().bundle.head
        return names.distinct([*map(head.resolve, self.cases.labels_in_use()), *head.classes])

    def labelled(self, model: Model) -> list[Labelled]:
        """The cases that may be learned from.

        One that was declined counts only once its modality or camera is admitted, or if it is of a new class, which
        the model had no way to know.
        """
        head = model.bundle.head

        @cache
        def admitted(status: str, modality: str | None, label: str) -> bool:
            if status == WRONG_MODALITY:
                return names.among(modality or "", model.scope.admitted)
            new = not names.among(head.resolve(label), head.classes)
            return status != UNFAMILIAR or new or self.config.admit_camera

        cases = self.cases.labelled(model.bundle.trunks)
        return [case for case in cases if admitted(case.status, case.modality, case.label)]

    def shareable(self, model: Model) -> dict[int, str]:
        """The class of each case that may go into a group, in one spelling."""
        cases = [case for case in self.labelled(model) if not case.held_back and not case.provisional]
        labels = [model.head.resolve(case.label) for case in cases]
        classes = names.distinct(labels)
        return {case.number: classes[at] for case, at in zip(cases, names.positions(labels, classes), strict=True)}

    def examples(self, model: Model, cases: Sequence[Labelled]) -> Examples:
        features = self.cases.features([case.number for case in cases], model.bundle)
        return Examples(features, [model.bundle.head.resolve(case.label) for case in cases])

    def _class_name(self, typed: str, new_class: bool) -> str:
        typed = names.checked(typed)
        meant, known = names.resolve(typed, names.by_identity(self.config.aliases)), self.class_names()
        for position in names.positions(map(self.require_model().head.resolve, (typed, meant)), known):
            if position >= 0:
                return known[position]
        if meant != typed:
            raise LabelError(f"[aliases] takes {typed!r} to {meant!r}, which is no class ({', '.join(sorted(known))})")
        if not new_class:
            raise LabelError(
                f"{typed!r} is not a class ({', '.join(sorted(known))}); to add it, and to let its name go to the host,"
                " repeat with --new-class"
            )
        if len(known) >= names.MAX_CLASSES:
            raise LabelError(f"there are already {names.MAX_CLASSES} classes, the most allowed")
        return typed


def _reference(text: str | None) -> str | None:
    return names.checked(text, "a patient or lesion reference") if text and text.strip() else None
