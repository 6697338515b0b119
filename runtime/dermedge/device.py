"""The device's cases, and what a clinician can do to them."""

import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from dermedge import names, pictures
from dermedge.arrays import Array
from dermedge.bundle.manifest import digest
from dermedge.changes import Changes
from dermedge.config import Config
from dermedge.errors import InferenceError, LabelError
from dermedge.examination import Examination, Who, reference
from dermedge.inference import images
from dermedge.inference.classifier import Verdict
from dermedge.latency import Latency
from dermedge.learning.examples import Examples
from dermedge.learning.head import Head
from dermedge.learning.screening import UNFAMILIAR, WRONG_MODALITY
from dermedge.problems import Problems
from dermedge.serving import Model, Serving
from dermedge.store.case import Basis, Case
from dermedge.store.database import Database
from dermedge.store.features import Labelled
from dermedge.store.groups import GroupStore
from dermedge.store.outbox import Outbox
from dermedge.store.search import Search
from dermedge.vocabulary import by_full_name

__all__ = ["Device", "Who"]

MAX_NOTE_LENGTH = 2000


class Device(Serving):
    def __init__(self, config: Config, db: Database, problems: Problems) -> None:
        super().__init__(config, db, problems)
        self.groups, self.outbox, self.search = GroupStore(db), Outbox(db), Search(db, self.cases)
        self.examination = Examination(db, config.privacy.examination_gap_seconds)
        self.changes, self.latency, self.erasures = Changes(), Latency(), 0
        # One at a time: each frame in progress takes megabytes, and the server has many threads.
        self.inference = ThreadPoolExecutor(1, "inference")
        self.on_label: Callable[[bool], None] = lambda urgent: None
        self.on_verdict: Callable[[Case], None] = lambda case: None  # when a case's verdict may first be shown
        self.cases.set_blind(config.study.blind)

    def capture(self, image: bytes, who: Who, file: str | None = None, frame: Array | None = None) -> Case:
        """Classify and store an image file's bytes; `frame` spares decoding them.

        If inference fails, the case is stored all the same, with no score.
        """
        model = self.require_model()
        rough = model.classifier.embedder.is_rough
        with self.latency.timing():
            frame = images.decode(image) if frame is None else frame
            try:
                verdict, features = self.inference.submit(model.classifier.examine, frame).result()
            except InferenceError as error:
                verdict, features = Verdict(f"error: {error}"), None
            thumbnail = pictures.jpeg(frame, pictures.THUMBNAIL_SIDE)
            with self.db.transaction():
                case = self.cases.add(
                    image,
                    verdict=verdict,
                    release=model.release.number if model.release else None,
                    head=mark_of(model.head),
                    file=file,
                    **self.examination.admit(who)._asdict(),
                )
                self.cases.put_thumbnail(case.number, thumbnail)
                if features is not None:
                    self.cases.put_features(case.number, model.bundle.trunks, features, rough)
        self.changes.note()
        if not case.hidden:
            self.on_verdict(case)
        return case

    def name_subject(self, who: Who) -> None:
        with self.db.transaction():
            self.examination.name(who)
        self.changes.note()

    @property
    def labeller(self) -> str | None:
        """Whoever is at the device, as they have said."""
        return self.db.get("labeller")

    @labeller.setter
    def labeller(self, name: str | None) -> None:
        self.db.set(labeller=reference(name, "a labeller's name"))
        self.changes.note()

    def label(
        self,
        number: int,
        label: str | None,
        new_class: bool = False,
        patient: str | None = None,
        lesion: str | None = None,
        provisional: bool = False,
        basis: Basis = "opinion",
        labeller: str | None = None,
    ) -> Case:
        """Give, correct or (with None) remove a label. `patient` and `lesion` stay as they are unless given."""
        with self.db.transaction():
            old = self.cases.get(number)
            label = None if label is None else self.class_name(label, new_class)
            if label and old.label and names.among(label, [self.require_model().head.resolve(old.label)]):
                label = old.label  # the same class, though the host may have renamed it since
            if old.basis == "histopathology" != basis:
                if label != old.label:
                    raise LabelError(f"case {number} is {old.label} by histopathology, which an opinion cannot change")
                basis = old.basis
            who = self.labeller if labeller is None else reference(labeller, "a labeller's name")
            source = (basis, who) if label and not provisional else (None, None)
            case = self.cases.amend(number, label, *_references(old, patient, lesion), provisional, *source)
        return self._changed(old, case)

    def undo(self, number: int) -> Case:
        with self.db.transaction():
            old, case = self.cases.get(number), self.cases.undo(number)
        return self._changed(old, case)

    def describe(self, number: int, patient: str | None, lesion: str | None, note: str | None) -> Case:
        """Change those that are given. An empty text removes one."""
        if note and len(note) > MAX_NOTE_LENGTH:
            raise LabelError(f"a note must have at most {MAX_NOTE_LENGTH} characters")
        with self.db.transaction():
            old = self.cases.get(number)
            if note is not None:
                self.cases.annotate(number, unicodedata.normalize("NFKC", note).strip() or None)
            case = self.cases.amend(number, old.label, *_references(old, patient, lesion), old.provisional, old.basis)
        return self._changed(old, case)

    def _changed(self, old: Case, case: Case) -> Case:
        if _taught(case) != _taught(old):
            self.on_label(old.label is not None)
        if old.hidden and not case.hidden and not old.blind_label:  # else it was shown before an undo
            self.on_verdict(case)
        self.changes.note()
        return case

    def thumbnail(self, number: int) -> bytes:
        if not (data := self.cases.thumbnail(number)):  # a case from schema 1
            data = pictures.jpeg(images.decode(self.cases.image(number)), pictures.THUMBNAIL_SIDE)
            self.cases.put_thumbnail(number, data)
        return data

    def erase(self, number: int) -> None:
        """Remove a case from the disk and from the serving head at once, and from the fleet with the next update."""
        with self.db.transaction():
            case = self.cases.erase(number)
            if case.label:
                self.db.set(head=None, head_tensors=None)
                self.model = self.model and self.model.with_head(self.model.bundle.head)
            self.erasures += 1
        self.changes.note()
        if case.label:
            self.on_label(True)

    def class_names(self) -> tuple[str, ...]:
        """The release's classes, and those that people have added here."""
        head = self.require_model().bundle.head
        return names.distinct([*map(head.resolve, self.cases.labels_in_use()), *head.classes])

    def labelled(self, model: Model, waiting: bool = False) -> list[Labelled]:
        return self.learnable(model, self.cases.labelled(model.bundle.trunks, waiting))

    def learnable(self, model: Model, cases: Sequence[Labelled]) -> list[Labelled]:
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

        return [case for case in cases if admitted(case.status, case.modality, case.label)]

    def shareable(self, model: Model, waiting: bool = False) -> dict[int, str]:
        """The class of each case that may go into a group, in one spelling."""
        cases = [case for case in self.labelled(model, waiting) if not case.held_back and not case.provisional]
        labels = [model.head.resolve(case.label) for case in cases]
        classes = names.distinct(labels)
        return {case.number: classes[at] for case, at in zip(cases, names.positions(labels, classes), strict=True)}

    def examples(self, model: Model, cases: Sequence[Labelled]) -> Examples:
        """With features in float16, as stored: a full memory would take 35 MB in float32."""
        numbers, labels = [case.number for case in cases], [model.bundle.head.resolve(case.label) for case in cases]
        return Examples(self.cases.features(numbers, model.bundle, np.float16), labels, self.cases.subjects(numbers))

    def spellings(self, typed: str) -> list[str]:
        """The stored labels that stand for the class which this text means."""
        resolve, stored = self.require_model().head.resolve, list(filter(None, self.cases.label_counts()))
        meant = resolve(typed) if names.among(typed, stored) else self.class_name(typed, new_class=False)
        return [label for label in stored if names.among(resolve(label), [meant])]

    def class_name(self, typed: str, new_class: bool) -> str:
        typed = names.checked(typed)
        meant, known = names.resolve(typed, names.by_identity(self.config.aliases)), self.class_names()
        for position in names.positions(map(self.require_model().head.resolve, (typed, meant)), known):
            if position >= 0:
                return known[position]
        if name := by_full_name(meant, known, self.config.full_names):
            return name
        if meant != typed:
            raise LabelError(f"[aliases] takes {typed!r} to {meant!r}, which is no class ({', '.join(sorted(known))})")
        if not new_class:
            raise LabelError(
                f"{typed!r} is not a class ({', '.join(sorted(known))}); to add it, and to let its name go to the host,"
                " label one case with it as a new class (`dermedge label --new-class`)"
            )
        if len(known) >= names.MAX_CLASSES:
            raise LabelError(f"there are already {names.MAX_CLASSES} classes, the most allowed")
        return typed


def mark_of(head: Head) -> str:
    return digest("\n".join(head.classes).encode() + head.weights.tobytes())[:12]


def _references(case: Case, patient: str | None, lesion: str | None) -> tuple[str | None, str | None]:
    return case.patient if patient is None else reference(patient), case.lesion if lesion is None else reference(lesion)


def _taught(case: Case) -> tuple[object, ...]:
    return case.label, case.patient, case.lesion, case.provisional
