"""Beside Flower: the bytes and the time until four sites are within 0.02 of pooled balanced accuracy.

Usage: python benchmarks/flower.py DATA WORK    (needs mosquitto; Flower is installed into WORK, and tuned once)

Neither side is a whole product. Ours has no daemons: it is the product's tuning, wire formats, screening and
aggregation over Mosquitto, without storage, signatures, the gate, canaries or the wait for a round to fill.

Both sides run one process a site and one for the server, all connected, with the base at every site. Each site has
its cases in memory in the form that it learns from: scaled rows for Flower, and for us the groups that a device seals
as labels come. Bytes are those on the sites' links, both ways.
"""

import json
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import msgspec
import numpy as np
import paho.mqtt.client as mqtt
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from clinics import ROUNDS, Cases, Study, federate, update_from
from common import conclude, peer_scores, show
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import HeadEntry
from dermedge.bundle.tensors import pack_head, unpack_head
from dermedge.fleet.update import Update
from dermedge.learning.fitting import softmax, whiten
from dermedge.learning.head import Head, Voter
from dermedge_host.fleet.aggregation import AggregationConfig, Aggregator
from dermedge_host.heads import folds
from dermedge_host.simulation.processes import Process, free_port, wait_until

FLOWER = "flwr==1.42.0"
PEER = Path(__file__).with_name("flower_peer.py")
WITHIN = 0.02
REPEATS = 5
OURS = {"dermedge": AggregationConfig(), "dermedge, head_bits = 8": AggregationConfig(head_bits=8)}
NO_DELAY = socket.IPPROTO_TCP, socket.TCP_NODELAY, 1


class Meter:
    """A loopback relay to `target` that notes when each byte passes."""

    def __init__(self, target: int) -> None:
        self._listener, self.passed = socket.create_server(("127.0.0.1", 0)), []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[target], daemon=True).start()

    def _accept(self, target: int) -> None:
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", target))
            for pair in (ends, ends[::-1]):
                pair[0].setsockopt(*NO_DELAY)
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(2**20):
                self.passed.append((time.time(), len(data)))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def rounds(self, start: float, ends: Sequence[float], scores: Sequence[float]) -> Array:
        """A row for each round: the bytes and the seconds up to its end, and its balanced accuracy."""
        sent = [sum(size for when, size in self.passed if start <= when <= end) for end in ends]
        return np.column_stack([sent, np.subtract(ends, start), scores])


def connect(port: int, topic: str) -> tuple[mqtt.Client, queue.Queue]:
    client, inbox, ready = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), queue.Queue(), threading.Event()
    client.on_message, client.on_subscribe = lambda *args: inbox.put(args[2]), lambda *_: ready.set()
    client.connect("127.0.0.1", port)
    client.socket().setsockopt(*NO_DELAY)
    client.subscribe(topic)
    client.loop_start()
    ready.wait(60)
    return client, inbox


def site(port: int, device: int, cases: Cases, together: threading.Barrier) -> None:
    together.wait()  # a site that is forked while the meter connects another can inherit a held lock
    (client, inbox), release = connect(port, "release"), base
    groups = list(cases.groups())
    for number in range(1, ROUNDS + 1):
        together.wait()
        client.publish(f"update/{device}", update_from(groups, release, device, number).encode())
        entry, tensors = msgspec.msgpack.decode(inbox.get(timeout=60).payload, type=tuple[HeadEntry, bytes])
        release = replace(base, head=unpack_head(entry, tensors, base.space))
        together.wait()


def packed(head: Head) -> bytes:
    parts = []
    return msgspec.msgpack.encode((pack_head(head, lambda part: parts.append(part) or "0" * 64), *parts))


def ours(settings: AggregationConfig) -> Array:
    """The product's groups, updates, aggregation and head format. A round ends when every site has the release."""
    context, meter = multiprocessing.get_context("fork"), Meter(port := free_port())
    (config := work / "mosquitto.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
    )
    together, history = context.Barrier(len(sites) + 1, timeout=60), []
    with Process(work / "mosquitto.log", "mosquitto", "-c", config) as broker:
        broker.await_port(port)
        for device, cases in enumerate(sites.values()):
            context.Process(target=site, args=(meter.port, device, cases, together), daemon=True).start()
        together.wait()
        client, inbox = connect(port, "update/+")
        wait_until(lambda: together.n_waiting == len(sites), "the sites", 20)
        start = time.time()
        for number in range(1, ROUNDS + 1):
            together.wait()  # only now, so that no byte of this round counts toward the last
            aggregator = Aggregator(base, settings)
            updates = {own.topic: Update.decode(own.payload) for own in (inbox.get(timeout=60) for _ in sites)}
            outliers = aggregator.outliers(updates, [])
            head = aggregator.aggregate({key: updates[key] for key in sorted(updates.keys() - outliers)}, [], number)
            client.publish("release", packed(head))
            together.wait()
            history.append((time.time(), head))
        client.disconnect()
    ends, heads = zip(*history, strict=True)
    return meter.rounds(start, ends, [study.scores(head)["balanced_accuracy"] for head in heads])


def spaces() -> Iterator[tuple[str, Array, Array, Array]]:
    """A name, the fleet's and the test's rows, and weights from the base's images to start from."""
    centre, scale = own.features.mean(axis=0), own.features.std(axis=0) + 1e-3
    rows = [np.pad((c.features - centre) / scale, ((0, 0), (0, 1)), constant_values=4) for c in (own, fleet, test)]
    model = LogisticRegression(C=10 / len(own.labels), class_weight="balanced", fit_intercept=False, max_iter=300)
    yield "standardised", *rows[1:], model.fit(rows[0], own.labels).coef_
    # Here Flower is handed dermedge's own coordinates and base head as well.
    start = base.head.weights * base.head.ensemble.sharpness / len(base.space)
    yield "whitened", whiten(base.space, fleet.features), whiten(base.space, test.features), start


def cross_validated(learn: Callable[[Cases], Bundle]) -> float:
    guesses = np.empty_like(labels)
    for fold in tested:
        bundle = learn(fleet[~fold])
        guesses[fold] = Voter(bundle.space, bundle.head).logits(fleet.features[fold]).argmax(axis=1)
    return balanced_accuracy_score(labels, guesses)


def our_rounds_in_cross_validation(settings: AggregationConfig) -> int:
    def enough(rounds: int) -> bool:
        def learn(cases: Cases) -> Bundle:
            return replace(base, head=federate(base, cases.by_site(), settings, rounds=rounds)[0])

        print(f"{settings}, round {rounds}: {(score := cross_validated(learn)):.3f} in cross-validation")
        return score >= training_goal

    return next(filter(enough, range(1, ROUNDS + 1)), ROUNDS + 1)


def tune(space: str, rows: Array, start: Array) -> None:
    arrays = {"rows": rows.astype(np.float32), "start": start.astype(np.float32), "folds": np.argmax(tested, axis=0)}
    np.savez(work / f"{space}.npz", labels=labels, sites=fleet.sites, goal=training_goal, **arrays)
    subprocess.run([python, PEER, "tune", work, space], check=True)


def measure(name: str, run: Callable[[], Array], in_cross_validation: int) -> None:
    """The cost of the rounds that the goal takes, by each measure. If it is never reached, that of all rounds."""
    rounds = np.median([run() for _ in range(REPEATS)], axis=0)
    on_test = 1 + int(np.argmax([*(rounds[:, 2] >= goal), True]))
    for where, number in {"test.csv": on_test, "cross-validation": in_cross_validation}.items():
        sent, seconds, _ = rounds[:number][-1]
        needed = number if number <= len(rounds) else f"over {len(rounds)}"
        best = rounds[:number, 2].max()
        results[where][name] = {"rounds": needed, "bytes": int(sent), "seconds": seconds, "best on test.csv": best}


def flower(space: str, test_rows: Array) -> Array:
    meter, log = Meter(port := free_port()), work / "flower.log"
    with ExitStack() as stack:
        server = stack.enter_context(Process(log, python, PEER, "server", work, space, str(port)))
        server.await_port(port)
        for name in sites:
            stack.enter_context(Process(log, python, PEER, "client", work, space, str(meter.port), name))
        server.child.wait(300)
    (start, *ends), (_, *heads) = np.load(work / f"{space}-rounds.npz").values()
    truth = np.searchsorted(base.head.classes, test.labels)
    scores = [peer_scores(truth, softmax(test_rows @ head.T))["balanced_accuracy"] for head in heads]
    return meter.rounds(start, ends, scores)


os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
study = Study()
base, fleet, test, work = study.base, study.fleet, study.test, study.work
own, sites, python = study.cases("ham10000/base").not_held_back(), fleet.by_site(), work / "flower/bin/python"
if not python.exists():
    subprocess.run([sys.executable, "-m", "uv", "venv", work / "flower"], check=True)
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--python", python, FLOWER], check=True)
together = study.fitted(own + fleet)
goal = study.scores(together.head, together)["balanced_accuracy"] - WITHIN
labels = np.searchsorted(base.head.classes, fleet.labels)
tested = list(folds(labels, fleet.lesions))
training_goal = cross_validated(lambda cases: study.fitted(own + cases)) - WITHIN
print(f"the goal is {goal:.3f} on test.csv, and {training_goal:.3f} in cross-validation on fleet.csv")

results, targets = {"test.csv": {}, "cross-validation": {}}, []
for name, settings in OURS.items():
    measure(name, partial(ours, settings), our_rounds_in_cross_validation(settings))
for space, rows, test_rows, start in spaces():
    if not (choice := work / f"{space}.json").exists():
        tune(space, rows, start)
    print(space, setting := json.loads(choice.read_text()))
    measure(f"Flower, {space}", partial(flower, space, test_rows), setting["rounds in cross-validation"])
for where, rows in results.items():
    print(f"\nTo reach the goal, by {where}:")
    show(rows, *rows["dermedge"])
    for own, mine in {own: rows.pop(own) for own in OURS}.items():
        targets.append((f"{where}: {own} reaches the goal", int(isinstance(mine["rounds"], int)), ">=", 1))
        for (name, peer), (cost, times) in product(rows.items(), {"bytes": 5, "seconds": 2}.items()):
            targets.append((f"{where}: {cost} of {name} over {own}", peer[cost] / mine[cost], ">=", times))
conclude(*targets)
