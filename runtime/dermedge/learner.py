"""Background learning: tune the serving head, seal groups, fill the outbox, and take up releases.

It reads a snapshot, computes without holding the store, and commits only if no label was taken back meanwhile.
The computing runs at low priority. New labels wait while the board is hot; a label that was taken back never does.
"""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from dermedge.arrays import Array
from dermedge.contribution import refresh_outbox
from dermedge.device import Device
from dermedge.errors import ImageError, InferenceError, UnknownCaseError
from dermedge.inference import images
from dermedge.learning.head import Head
from dermedge.learning.replay import restart
from dermedge.learning.screening import Screen
from dermedge.learning.tuning import improve, strategy
from dermedge.lessons import gather
from dermedge.problems import Problems
from dermedge.serving import Model
from dermedge.thermal import Thermostat

log = logging.getLogger(__name__)

RETRY_SECONDS = 30
COOLING_SECONDS = 5  # between looks at a hot board
HOT_REST_SECONDS = 1  # between cases, when features have to be made again on a hot board
NICENESS = 10  # at 19, a busy machine would starve the thread while it holds Python's interpreter lock

Result = TypeVar("Result")


class Learner:
    def __init__(self, device: Device, problems: Problems) -> None:
        self._device, self._problems = device, problems
        self._work = threading.Lock()
        self._changed = threading.Condition()
        self._thermostat = Thermostat(device.config.learning.pause_above_celsius)
        # A thread cannot take its priority back, and hands it to those it starts. So this one only computes: engines
        # are loaded, and the store is held for long, by the caller's.
        self._background = ThreadPoolExecutor(1, "learning", _lower_priority)
        self._due = 0.0  # a first pass makes up for whatever a stop cut short
        self.outcome: str | None = None
        self.upcoming: Model | None = None  # with other trunks, once the stored cases have features under them
        self.on_update: Callable[[], None] = lambda: None
        device.on_label = lambda urgent: self.request(0 if urgent else device.config.learning.delay_seconds)

    @property
    def busy(self) -> bool:
        with self._changed:
            return self._due < math.inf or self._work.locked()

    def request(self, delay: float = 0) -> None:
        with self._changed:
            self._due = min(self._due, time.monotonic() + delay)
            self._changed.notify()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with self._changed:
                if (wait := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(wait, 3600))
                    continue
            with self._problems.watch("learning"):
                self._learn_unless_hot()

    def _learn_unless_hot(self) -> None:
        with self._changed:
            # Before the look at the store, so that a withdrawal which comes after it brings the next pass forward.
            self._due = time.monotonic() + COOLING_SECONDS
        if self._should_rest():
            self._problems.report("heat", f"learning is paused: the board passed {self._thermostat.limit:g} °C")
        else:
            self.learn()

    def learn(self) -> None:
        with self._working():
            self._problems.clear("heat")
            with self._changed:
                self._due = math.inf
            try:
                if model := self._device.model:
                    self._adopt(model)
            except Exception:
                self.request(RETRY_SECONDS)
                raise

    def install(self, model: Model) -> None:
        """Tune a release while the old model serves, then swap it in."""
        with self._working():
            try:
                self._adopt(model)
            except Exception:
                self.request(RETRY_SECONDS)  # it may serve already, with its update still to make
                raise
            log.info("serving release %d", model.release.number if model.release else 0)

    def go_back(self, model: Model) -> None:
        """At once and untuned, since the serving model gives no verdicts."""
        with self._working():
            while not self._device.serve(model, self._device.cases.retractions):
                pass
        self.request()

    def embed(self, model: Model, number: int) -> None:
        """Store a case's features under the model's trunks."""
        cases = self._device.cases

        def embed(image: bytes) -> Array:
            return model.classifier.embedder.embed(images.decode(image))

        # Slowed and not stopped: a release can carry another device's withdrawal, and the outbox waits behind it.
        if self._should_rest() and not self._device.outbox.payload:
            time.sleep(HOT_REST_SECONDS)
        try:
            cases.put_features(number, model.bundle.trunks, self._compute(embed, cases.image(number)))
        except UnknownCaseError:
            pass  # erased meanwhile
        except (ImageError, InferenceError) as error:
            log.warning("case %d is left out of learning: %s", number, error)

    @contextmanager
    def _working(self) -> Iterator[None]:
        heartbeats = self._problems.heartbeats
        while not self._work.acquire(timeout=0.25):
            heartbeats.beat()  # whoever holds it is watched
        try:
            with heartbeats.turn("learning"):
                yield
        finally:
            self._work.release()

    def _compute(self, work: Callable[..., Result], *args: object) -> Result:
        try:
            return self._background.submit(work, *args).result()
        finally:
            self._problems.heartbeats.beat()

    def _should_rest(self) -> bool:
        """Asks the store about withdrawals, so that one made before a restart counts too."""
        device = self._device
        if not self._thermostat.is_hot() or device.head_is_stale:
            return False
        return not (device.config.fleet and device.groups.withdrawals and device.outbox.basis is None)

    def _adopt(self, model: Model) -> None:
        device = self._device
        previous = device.model.head.classes if device.model else ()
        self._embed_missing(model)
        while True:
            with suppress(UnknownCaseError):  # erased while the lesson was gathered
                if device.serve(*self._tune(model, previous)):
                    break
        if not device.config.fleet or device.db.get("restored"):  # a backup does not know what was sent since
            return
        retractions, size = device.cases.retractions, device.config.privacy.group_size
        device.groups.seal(device.shareable(model, waiting=True), size, lambda: retractions == device.cases.retractions)
        if self._compute(refresh_outbox, device, model):
            self.on_update()
        if (upcoming := self.upcoming) and upcoming.bundle.trunks != model.bundle.trunks:
            self._embed_missing(upcoming)
            if self._compute(refresh_outbox, device, upcoming, device.outbox.upcoming):
                self.on_update()

    def _tune(self, model: Model, previous: tuple[str, ...]) -> tuple[Model, int]:
        device = self._device
        with device.db.transaction():
            retractions, serving = device.cases.retractions, device.model
            kept = serving if serving and serving.bundle is model.bundle and not device.head_is_stale else None
            if device.config.study.frozen:
                self.outcome = "frozen: the model stays as it is"
                return kept or model.with_head(model.bundle.head), retractions
            learned_to = kept.learned_to if kept else 0
        lesson, held_back, newest = gather(device, model, learned_to)
        if not newest:
            self.outcome = None
            return model.with_head(model.bundle.head), retractions

        def tune() -> tuple[Head, Head | None, float]:
            current = kept.head if kept else restart(lesson, previous)
            better = improve(strategy(device.config.learning.strategy), lesson, current, held_back)
            own = Screen(lesson.space, better or current, model.scope)
            return current, better, own.reach_for(lesson.examples.features) if device.config.admit_camera else 1

        current, better, reach = self._compute(tune)
        if better:
            self.outcome = f"tuned on {len(lesson.examples.labels)} cases, checked on {len(held_back.labels)} held back"
        elif newest > learned_to:
            self.outcome = "kept the serving head: a tuned one was worse on held-back cases or on the old classes"
        else:
            self.outcome = self.outcome or "nothing new to learn"
        log.info("%s", self.outcome)
        return model.with_head(better or current, newest if better else learned_to, reach), retractions

    def _embed_missing(self, model: Model) -> None:
        """Features for labelled cases that were captured in INT8, under other trunks, or while inference failed."""
        for number in self._device.cases.lacking_features(model.bundle.trunks):
            self.embed(model, number)
        model.classifier.embedder.rest()


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere, niceness belongs to the whole process
        with suppress(OSError):
            os.nice(NICENESS)
