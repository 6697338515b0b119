"""People at the devices: they capture, label, correct and erase, and note what each daemon told them."""

import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dermedge.console.client import DaemonError
from faulting import toy
from faulting.rig import WITNESS

ERASED = "(erased)"
PAUSE_SECONDS = 0.3


@dataclass
class Note:
    frame: np.ndarray
    truth: str
    answer: dict  # to the capture
    possible: set  # what it was last confirmed as, and what has been asked for since without an answer


class Clinic(threading.Thread):
    def __init__(self, device, seed):
        super().__init__(daemon=True)
        self.device, self._rng = device, np.random.default_rng([seed, *device.name.encode()])
        self.notes, self.confirmed, self.refusals = [], Counter(), []
        self.working, self.open = threading.Lock(), threading.Event()

    def run(self):
        while self.open.wait():
            with self.working, suppress(DaemonError):
                if self.open.is_set():
                    self.act()
            time.sleep(PAUSE_SECONDS)

    def act(self):
        rng, draw = self._rng, self._rng.random()
        standing = [note for note in self.notes if ERASED not in note.possible and self.device.name != WITNESS]
        if standing and draw < 0.1:
            self._change(standing[rng.integers(len(standing))], ERASED, "erasures")
        elif draw < 0.25 and (wrong := [note for note in standing if note.possible != {note.truth}]):
            self._change(note := wrong[rng.integers(len(wrong))], note.truth, "corrections")
        else:
            self.see(str(rng.choice([*toy.COLOURS])), mistaken=rng.random() < 0.1)

    def see(self, truth, mistaken=False):
        (frame,) = toy.frames(truth, 1, self._rng)
        answer = self.device.client.capture(toy.png(frame), patient=self._rng.bytes(8).hex())
        self.notes.append(note := Note(frame, truth, answer, {None}))
        self.confirmed["captures"] += 1
        if self.device.name != WITNESS:
            self._change(note, str(self._rng.choice(toy.BASE_CLASSES)) if mistaken else truth, "labels")

    def _change(self, note, label, what, again=True):
        client, number = self.device.client, note.answer["number"]
        try:
            client.erase(number) if label == ERASED else client.label(number, label, new_class=True)
        except DaemonError as error:
            if error.__cause__:  # the daemon died, before or after its commit
                note.possible.add(label)
            elif again:  # the disk may have filled in the middle of that very commit
                self._change(note, label, what, again=False)
            else:
                self.refusals.append(f"case {number} could not become {label}: {error}")
        else:
            note.possible = {label}
            self.confirmed[what] += 1
