"""The device's cases and its serving model, and what a clinician can do to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import msgspec

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle, HeadEntry, digest, pack_head, unpack_head
from dermedge.config import Config
from dermedge.errors import BundleError, ConfigError, InferenceError, LabelError, NotReadyError
from dermedge.fleet.messages import Release
from dermedge.inference import images
from dermedge.inference.classifier import Classifier, Verdict
from dermedge.learning.examples import Examples
from dermedge.learning.head import Head
from dermedge.learning.screening import UNFAMILIAR, WRONG_MODALITY, Scope
from dermedge.problems import Problems
from dermedge.store.case import Case
from dermedge.store.cases import CaseStore, Labelled
from dermedge.store.database import Database
from dermedge.store.groups import GroupStore
from dermedge.store.outbox import Outbox


@dataclass(frozen=True)
class Model:
    """All that a verdict depends on. It is swapped whole, so no capture sees half of one."""

    bundle: Bundle
    release: Release | None  # None for a bundle from a file
    classifier: Classifier  # with the bundle's head and scope, or this device's own
    learned_to: int = 0  # the last label that the head has learned from, in the order of labelling

    @property
    def head(self) -> Head:
        return self.classifier.voter.head

    @property
    def tuned(self) -> bool:
        return self.head is not self.bundle.head

    @property
    def scope(self) -> Scope:
        return self.classifier.screen.scope

    def with_head(self, head: Head, learned_to: int = 0, reach: float = 1) -> "Model":
        own = replace(self.bundle, head=head, scope=replace(self.scope, reach=reach))
        classifier = Classifier(self.classifier.embedder, own, voting=self.classifier.voting)
        return replace(self, classifier=classifier, learned_to=learned_to)


class Who(msgspec.Struct, forbid_unknown_fields=True):
    """Whom a capture is of. None of this leaves the device."""

    patient: str | None = None
    lesion: str | None = None
    next_patient: bool = False


class Device:
    def __init__(self, config: Config, db: Database, problems: Problems) -> None:
        self.config, self.db = config, db
        self.cases, self.groups, self.outbox = CaseStore(db), GroupStore(db), Outbox(db)
        self.on_label: Callable[[bool], None] = lambda urgent: None
        self.model = self._load(problems)

    @property
    def release(self) -> Release | None:
        """The serving release, if the configured host signed it."""
        return self.model.release if self.model and self.highest_release else None

    @property
    def highest_release(self) -> int:
        """Release numbers count for one host key."""
        fleet, stored = self.config.fleet, self._stored_release()
        return stored.number if stored and (not fleet or fleet.host_key == self.db.get("release_key")) else 0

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

    def prepare(self, bundle: Bundle, release: Release | None, old: Model | None = None) -> Model:
        """A model that has passed its self-test. It shares the engine of `old` if the members are the same."""
        config = self.config
        if old and old.bundle.members == bundle.members:
            bundle, embedder = replace(bundle, members=old.bundle.members), old.classifier.embedder
        else:
            embedder = Classifier.load(bundle, config.threads).embedder
        scope = replace(bundle.scope, admitted=(*bundle.scope.admitted, *config.admit_modalities))
        return Model(bundle, release, Classifier(embedder, replace(bundle, scope=scope), voting=config.voting))

    def serve(self, model: Model, retractions: int) -> bool:
        """Store and swap in a model, unless a label has been taken back since `retractions`."""
        with self.db.transaction():
            if retractions != self.cases.retractions:
                return False
            old = self.model
            if model.release and self.config.fleet and (not old or old.bundle is not model.bundle):
                self.db.set(release=msgspec.json.encode(model.release), release_key=self.config.fleet.host_key)
                self.db.keep_bundles(model.release.manifest)
                self.cases.keep_features(model.bundle.trunks)
            self.db.set(head=None, head_tensors=None, head_retractions=retractions)
            if model.tuned:
                entry = pack_head(model.head, self._keep_head_tensors)
                self.db.set(head=msgspec.json.encode(entry), head_of=_mark(model.bundle), learned_to=model.learned_to)
        with self.db.transaction():  # an erasure may have slipped in after the commit
            self.model = model if retractions == self.cases.retractions else model.with_head(model.bundle.head)
        return True

    @property
    def head_is_stale(self) -> bool:
        """Whether the serving head may rest on a label that has since been taken back."""
        return self.db.get("head_retractions", 0) != self.cases.retractions

    def _keep_head_tensors(self, data: bytes) -> str:
        self.db.set(head_tensors=data)
        return digest(data)

    def require_model(self) -> Model:
        if not self.model:
            raise NotReadyError("no model yet: the device is waiting for the host's first release")
        return self.model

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

    def _stored_release(self) -> Release | None:
        stored = self.db.get("release")
        return msgspec.json.decode(stored, type=Release) if stored else None

    def _load(self, problems: Problems) -> Model | None:
        """In a fleet, the installed release; else the configured bundle."""
        config, release = self.config, self._stored_release()
        # Read even if it will not serve: a wrong setting should not lie hidden until it is needed.
        bundle = Bundle.read(config.model) if config.model else None
        if release and (config.fleet or not bundle):
            try:
                return self._restore(self.db.bundle(release.manifest), release, problems)
            except BundleError as error:
                if not config.fleet:
                    raise
                problems.report("release", f"release {release.number} cannot serve, and is fetched again: {error}")
        known = bundle.scope.modality.classes if bundle and bundle.scope.modality else ()
        if bundle and -1 in names.positions(config.admit_modalities, known):
            raise ConfigError(f"admit_modalities: the bundle's modalities are {', '.join(known) or 'none'}")
        if not bundle and not config.fleet:
            raise ConfigError("model: give a bundle with --model, or a [fleet] to get one from")
        return self._restore(bundle, None, problems) if bundle else None

    def _restore(self, bundle: Bundle, release: Release | None, problems: Problems) -> Model:
        model = self.prepare(bundle, release)
        if (stored := self.db.get("head")) and self.db.get("head_of") == _mark(bundle):
            entry, tensors = msgspec.json.decode(stored, type=HeadEntry), self.db.get("head_tensors")
            if digest(tensors) == entry.tensors:
                return model.with_head(unpack_head(entry, tensors, bundle.space), self.db.get("learned_to"))
            problems.report("learning", "the tuned head is damaged, and is tuned again")
        return model


def _reference(text: str | None) -> str | None:
    return names.checked(text, "a patient or lesion reference") if text and text.strip() else None


def _mark(bundle: Bundle) -> str:
    return digest(bundle.trunks.encode() + msgspec.json.encode(pack_head(bundle.head, digest)))
