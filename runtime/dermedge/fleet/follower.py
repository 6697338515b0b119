"""Following the host's announcements: installing releases, trying candidates, and getting ready for new trunks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from dermedge.device import Device
from dermedge.errors import BundleError, MessageError
from dermedge.fleet import canary, carrying, failures
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.download import AlteredError, Download
from dermedge.fleet.loader import Loader
from dermedge.fleet.messages import Chunk, Parts, Release, Report, Trial
from dermedge.fleet.signing import latest_key, verify
from dermedge.learner import Learner
from dermedge.problems import Problems

TRIAL_SECONDS = 30  # after the host last asked; it asks every ten


class Follower:
    def __init__(self, config: FleetConfig, device: Device, learner: Learner, problems: Problems) -> None:
        self._configured_key, self._device, self._learner, self._problems = config.host_key, device, learner, problems
        self._lock = threading.RLock()  # files are installed from another thread
        self._loader = Loader(device, learner)
        self.announced: Release | None = None
        self.announcement: bytes = b""
        self.report: Report | None = None
        self._trial: Trial | None = None
        self._trial_ends = 0.0
        self._faults: dict[Parts, BundleError] = {}
        self._untidy = True  # a stop or a full disk may come between a change and its tidying
        self._examined: list[int] = []
        with suppress(MessageError):  # none yet, or another host's
            self.announced = self._check(stored := device.db.get("announcement", b""))
            self.announcement = stored

    @property
    def host_key(self) -> str:
        """The configured key, or the last that it has handed over to."""
        configured, _, latest = self._device.db.get("host_keys", "").partition(" ")
        return latest if configured == self._configured_key else self._configured_key

    @property
    def download(self) -> Download | None:
        return self._loader.download

    @property
    def progress(self) -> dict[str, int] | None:
        return {"cases_left": left} if (left := self._loader.cases_left) else None

    def installation(self) -> dict[str, object]:
        release, serving = self.announced, self._device.release
        fault = self._faults.get(release.parts) if release else None
        frozen = "the model is frozen by study.frozen" if self._frozen else None
        return {
            "announced": release and release.number,
            "serving": serving and serving.number,
            "problem": f"refused the release: {fault}" if fault else frozen or self._problems.current.get("installing"),
        }

    def consider(self, payload: bytes) -> None:
        with self._lock:
            release, old = self._check(payload), self.announced
            if payload != self.announcement and (
                not old or (release.number, release.revision) >= (old.number, old.revision)
            ):
                keys = f"{self._configured_key} {latest_key(payload, self.host_key)}"
                self._device.db.set(announcement=payload, host_keys=keys)
                self.announced, self.announcement = release, payload
                self._faults = {}
                self._tidy()
            self._faults = {parts: own for parts, own in self._faults.items() if not isinstance(own, AlteredError)}
            self._say_what_is_wrong()

    def take_file(self, file: IO[bytes]) -> None:
        with self._lock:
            announcement = carrying.read(file, self._check, self._device.db)
            self._faults, self._loader.download = {}, None
            self.consider(announcement)

    def take_trial(self, trial: Trial) -> None:
        with self._lock:
            self._trial = None if self.report and self.report.trial == trial else trial
            self._trial_ends = time.monotonic() + TRIAL_SECONDS

    def take_chunk(self, chunk: Chunk) -> bool:
        with self._lock:
            if download := self.download:
                with self._blaming(download.parts):
                    return download.receive(chunk)
            return False

    def step(self) -> bool:
        """Whether there is more to do at once."""
        with self._lock:
            release, serving = self.announced, self._device.release
            if release and self._untidy:
                self._tidy()
            if not release or self._frozen:
                return False
            self._go_back_if_failing()
            if self._trial and (self._trial.against != release.number or time.monotonic() > self._trial_ends):
                self._trial = None
            if (not serving or serving.number != release.number) and release.parts not in self._faults:
                with self._blaming(release.parts):
                    self._install(release)
            elif self._trial and serving and serving.number == release.number:
                self._try(self._trial)
            elif release.upcoming and release.upcoming not in self._faults and serving and not self._learner.upcoming:
                with self._blaming(release.upcoming):
                    self._get_ready(release.upcoming)
            else:
                self._loader.rest()
                return False
            return not self.download

    @property
    def _frozen(self) -> bool:
        return self._device.config.study.frozen and bool(self._device.model)

    def _check(self, payload: bytes) -> Release:
        release, known = verify(payload, Release, self.host_key), self.announced or self._device.release
        number = max(known.number if known else 0, self._device.highest_release)
        if release.number < number or (known and release.number == known.number and release.parts != known.parts):
            raise MessageError(f"number {release.number} is not newer than release {number}")
        return release

    @contextmanager
    def _blaming(self, parts: Parts) -> Iterator[None]:
        try:
            yield
        except BundleError as error:
            self._faults[parts], self._loader.download = error, None
            self._tidy()
            self._say_what_is_wrong()

    def _say_what_is_wrong(self) -> None:
        release, serving, report = self.announced, self._device.release, self._problems.report
        if not release:
            return
        if fault := self._faults.get(release.parts):
            if serving and serving.number == release.number:
                return report("release", f"release {release.number} has to stay: {fault}")
            report("release", f"refused a release: {fault}" + (f"; release {serving.number} serves" if serving else ""))
        elif release.upcoming and (fault := self._faults.get(release.upcoming)):
            report("release", f"refused the upcoming bundle: {fault}")
        elif self._frozen and serving and serving.number < release.clean_from:
            report("release", f"frozen on release {serving.number}, which holds something that was taken back since")
        else:
            self._problems.clear("release")

    def _tidy(self) -> None:
        """Let go of what the announcement has made useless, or has forbidden."""
        device, release, upcoming = self._device, self.announced, self._learner.upcoming
        assert release
        self._untidy = True
        if device.fallback and device.fallback.number < release.clean_from:
            device.db.set(fallback=None)
        if upcoming and (not release.upcoming or release.upcoming.manifest != device.db.get("upcoming")):
            self._learner.upcoming = None
        if not release.upcoming and device.outbox.upcoming.basis:
            device.outbox.upcoming.discard()
        wanted = (release, release.upcoming, self._trial and self._trial.candidate, device.installed, device.fallback)
        # A manifest that is still to come may name parts that are here already.
        if all(device.db.part(own.manifest) for own in (release, release.upcoming) if own):
            self._loader.keep_only([own.manifest for own in wanted if own])
        if self.download and self.download.parts not in (release.parts, release.upcoming):
            self._loader.download = None
        settled = device.release and device.release.number == release.number and not release.upcoming
        if settled and device.db.get("features_for") != (trunks := device.require_model().bundle.trunks):
            device.cases.keep_features(trunks)
            device.db.set(features_for=trunks)
        self._untidy = False

    def _install(self, release: Release) -> None:
        if (model := self._loader.load(release.parts)) and self._loader.embed(model):
            self._untidy = True
            self._learner.install(self._device.prepare(model.bundle, release, model))
            self._tidy()
            self._say_what_is_wrong()

    def _get_ready(self, parts: Parts) -> None:
        if (model := self._loader.load(parts)) and self._loader.embed(model):
            self._device.db.set(upcoming=parts.manifest)
            self._learner.upcoming = model
            self._tidy()
            self._learner.request()

    def _try(self, trial: Trial) -> None:
        device, tallies = self._device, None
        if trial.candidate not in self._faults:
            with self._blaming(trial.candidate):
                serving = device.require_model()
                if (model := self._loader.load(trial.candidate)) and self._loader.embed(
                    model, canary.jury(device, serving)
                ):
                    tallies = canary.compare(device, model, serving)
        fault = self._faults.get(trial.candidate)
        if isinstance(fault, AlteredError):  # no fault of the candidate's; the host asks again
            self._trial = None
            del self._faults[trial.candidate]
        elif fault or tallies is not None:
            self._trial, self.report = None, Report(trial, tallies or [], str(fault)[:500] if fault else None)

    def _go_back_if_failing(self) -> None:
        """To the last good release, if that can classify the images on which this one has just failed."""
        device, release = self._device, self._device.release
        if not release or not (failed := failures.latest(device, release.number)) or failed == self._examined:
            return
        self._examined = failed
        if not (error := failures.error_on(device, device.require_model(), failed)):
            return
        fallback = device.fallback
        model = fallback and device.prepare(device.db.bundle(fallback.manifest), fallback, device.model)
        if model and not failures.error_on(device, model, failed):
            failures.remember(device, failed)
            self._learner.go_back(model)
        self._faults[release.parts] = error
        self._say_what_is_wrong()
