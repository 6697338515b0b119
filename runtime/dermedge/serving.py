"""The model that serves: loading it, storing it and swapping it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import msgspec

from dermedge import names
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import HeadEntry, digest
from dermedge.bundle.tensors import pack_head, unpack_head
from dermedge.config import Config
from dermedge.errors import BundleError, ConfigError, NotReadyError, StoreError
from dermedge.fleet.messages import Release
from dermedge.inference.classifier import Classifier
from dermedge.learning.head import Head
from dermedge.learning.screening import Scope
from dermedge.problems import Problems
from dermedge.store.cases import CaseStore
from dermedge.store.database import Database

MAX_DEATHS = 3  # in a row, while loading the same engine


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


class Serving:
    def __init__(self, config: Config, db: Database, problems: Problems) -> None:
        self.config, self.db, self.cases = config, db, CaseStore(db)
        self._deadly: set[str] = set()
        self.model = self._load(problems)

    @property
    def release(self) -> Release | None:
        """The serving release, if the configured host signed it."""
        return self.model.release if self.model and self.highest_release else None

    @property
    def highest_release(self) -> int:
        """Release numbers count for one host key."""
        fleet, stored = self.config.fleet, self.installed
        return stored.number if stored and (not fleet or fleet.host_key == self.db.get("release_key")) else 0

    @property
    def installed(self) -> Release | None:
        return self._stored("release")

    @property
    def fallback(self) -> Release | None:
        """The last good release before the installed one."""
        return self._stored("fallback")

    def prepare(self, bundle: Bundle, release: Release | None, old: Model | None = None) -> Model:
        """A model that has passed its self-test. It shares the engine of `old` if the members are the same."""
        config = self.config
        if old and old.bundle.members == bundle.members:
            bundle, embedder = replace(bundle, members=old.bundle.members), old.classifier.embedder
        else:
            with self._counting_deaths(bundle.trunks):
                embedder = Classifier.load(bundle, config.threads, int8=config.int8).embedder
        scope = replace(bundle.scope, admitted=(*bundle.scope.admitted, *config.admit_modalities))
        return Model(bundle, release, Classifier(embedder, replace(bundle, scope=scope), voting=config.voting))

    def serve(self, model: Model, retractions: int) -> bool:
        """Store and swap in a model, unless a label has been taken back since `retractions`."""
        with self.db.transaction():
            if retractions != self.cases.retractions:
                return False
            old = self.model
            if model.release and self.config.fleet and (not old or old.bundle is not model.bundle):
                fallback = self._fallback_from(model.release)
                self.db.set(
                    release=msgspec.json.encode(model.release),
                    release_key=self.config.fleet.host_key,
                    fallback=fallback and msgspec.json.encode(fallback),
                )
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

    def _stored(self, name: str) -> Release | None:
        stored = self.db.get(name)
        return msgspec.json.decode(stored, type=Release) if stored else None

    def _fallback_from(self, release: Release) -> Release | None:
        """The serving release takes the place of the fallback only once it has given a verdict."""
        old, latest = self.release, self.db.query("SELECT release, status FROM cases ORDER BY number DESC LIMIT 1")
        proven = old and any(number == old.number and not status.startswith("error") for number, status in latest)
        choices = (old, self.fallback) if proven else (self.fallback, old)
        return next((own for own in choices if old and own and release.clean_from <= own.number < release.number), None)

    @contextmanager
    def _counting_deaths(self, trunks: str) -> Iterator[None]:
        """An engine that crashes the process, or takes all memory, must not do so for ever."""
        if not self.config.fleet:
            yield
            return
        name = f"deaths {trunks}"
        try:
            if (deaths := self.db.get(name, 0)) >= MAX_DEATHS or trunks in self._deadly:
                self._deadly.add(trunks)
                raise BundleError(f"the daemon died {MAX_DEATHS} times while loading it")
            with suppress(StoreError):  # a full disk must not keep the model from serving
                self.db.set(**{name: deaths + 1})
            yield
        finally:
            with suppress(StoreError):
                self.db.query("DELETE FROM state WHERE name = ?", name)

    def _load(self, problems: Problems) -> Model | None:
        """In a fleet, the installed release; else the configured bundle."""
        config, release = self.config, self.installed
        # Read even if it will not serve: a wrong setting should not lie hidden until it is needed.
        bundle = Bundle.read(config.model) if config.model else None
        if release and (config.fleet or not bundle):
            try:
                return self._restore(self.db.bundle(release.manifest), release, problems)
            except BundleError as error:
                if not config.fleet:
                    raise
                problems.report("release", f"release {release.number} cannot serve, and is fetched again: {error}")
            if fallback := self.fallback:
                with suppress(BundleError):
                    return self._restore(self.db.bundle(fallback.manifest), fallback, problems)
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


def _mark(bundle: Bundle) -> str:
    return digest(bundle.trunks.encode() + msgspec.json.encode(pack_head(bundle.head, digest)))
