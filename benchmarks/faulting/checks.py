"""The invariants. They go by the clinics' notes, the recorded traffic and the toy trunks, not by the host's books."""

import hashlib
import itertools
import json
from collections import defaultdict

import msgspec
import numpy as np

from dermedge.bundle import Bundle
from dermedge.errors import BundleError
from dermedge.inference.classifier import Classifier
from faulting import toy
from faulting.clinic import ERASED
from faulting.rig import TEACHERS, WITNESS

CLASSES = [*toy.COLOURS]


class BrokenError(Exception):
    """An invariant does not hold."""


def require(condition, complaint):
    if not condition:
        raise BrokenError(complaint)


def _whole_parts(db):
    rows = db.execute("SELECT digest, data FROM parts")
    return {name: data for name, data in rows if hashlib.sha256(data).hexdigest() == name}


def stored_release_is_whole(name, db):
    """What a process would serve if it started from this database."""
    require(db.execute("PRAGMA integrity_check").fetchall() == [("ok",)], f"{name}: the database is damaged")
    if db.execute("PRAGMA user_version").fetchone()[0]:
        for (text,) in db.execute("SELECT value FROM state WHERE name = 'release'").fetchall():
            parts, manifest = _whole_parts(db), json.loads(text)["manifest"]
            whole = manifest in parts and parts.keys() >= json.loads(parts[manifest])["parts"].keys()
            require(whole, f"{name}: a half-installed release is stored as the serving one")


def is_downloading(db):
    parts = _whole_parts(db)
    manifests = (json.loads(data) for data in parts.values() if data.startswith(b'{"format"'))
    return any(own["parts"].keys() - parts.keys() for own in manifests)


class Traffic:
    """The releases and updates that crossed the proxies."""

    def __init__(self, wire):
        self.manifests, self.updates, chunks = {}, defaultdict(dict), defaultdict(dict)
        self._clean_from = {}
        for topic, payload in list(wire):
            *_, device, kind = topic.split("/")
            if kind == "release":
                body = json.loads(payload)["body"]
                known = self.manifests.setdefault(body["number"], body["manifest"])
                require(known == body["manifest"], f"two releases have the number {body['number']}")
                self._clean_from[body["number"]] = body["clean_from"]
            elif kind == "chunk":
                chunk = msgspec.msgpack.decode(payload)
                chunks[chunk["part"]][chunk["offset"]] = chunk["data"]
            elif kind == "update":
                update = msgspec.msgpack.decode(payload)
                sums = [(own["label"], own["count"], np.frombuffer(own["mean"], "<f2")) for own in update["sums"]]
                self.updates[device, update["trunks"]][repr(update["sums"])] = _totals(sums)
        self._parts = {name: b"".join(own[at] for at in sorted(own)) for name, own in chunks.items()}

    def withdrawn(self, last):
        """The releases before the last withdrawal, but for those that were made again since, and the plain bases."""
        clean = {own for number, own in self.manifests.items() if number >= self._clean_from[last]}
        earlier = {number: self.bundle(number) for number, own in self.manifests.items() if own not in clean}
        return [number for number, own in earlier.items() if own and (own.head.counts != toy.BASE_CASES).any()]

    def bundle(self, number):
        """None unless all of it has been fetched."""
        try:
            return Bundle.unpack(self._parts[self.manifests[number]], self._parts.get)
        except (KeyError, BundleError):
            return None


def _totals(sums):
    """For each class: the count, and then the sum of the features."""
    totals = np.zeros((len(CLASSES), 1 + toy.WIDTH))
    for label, count, mean in sums:
        totals[CLASSES.index(label)] += float(count) * np.append(1, mean.astype(float))
    return totals


def _with_base(bundle, rig):
    """The totals of a release, and of its base."""
    (base,) = (own for own in rig.bases if own.trunks == bundle.trunks)
    return (_totals(zip(own.classes, own.counts, own.means, strict=True)) for own in (bundle.head, base.head))


def _agree(found, wanted):
    """Counts exactly; means as far as float16 allows, in which features, updates and releases are kept."""
    return (found[:, 0] == wanted[:, 0]).all() and (
        abs(found - wanted) <= abs(wanted) / 1e3 + wanted[:, :1] / 1e4
    ).all()


def no_label_is_lost(clinic):
    with clinic.device.reading() as db:
        sql = "SELECT number, label, data FROM cases JOIN images USING (number)"
        stored = {number: (label, image) for number, label, image in db.execute(sql)}
    for note in clinic.notes:
        where = f"{clinic.device.name}: case {note.answer['number']}"
        label, image = stored.get(note.answer["number"], (ERASED, None))
        require(label in note.possible, f"{where} was confirmed as {note.possible}, and is {label}")
        require(label == ERASED or image == toy.png(note.frame), f"{where} has another image")
    require(not clinic.refusals, f"{clinic.device.name}: {clinic.refusals[:1]}")


def only_whole_releases_served(clinic, traffic):
    name, numbers = clinic.device.name, [note.answer["release"] for note in clinic.notes]
    require(numbers == sorted(numbers), f"{name} went back to an earlier release")
    for number, notes in itertools.groupby(clinic.notes, lambda note: note.answer["release"]):
        require(bundle := traffic.bundle(number), f"{name} served release {number}, which never came whole")
        classifier = name == WITNESS and Classifier.load(bundle)
        for note in notes:
            given = note.answer["verdict"]["probabilities"]
            wanted = classifier.classify(note.frame).probabilities if classifier else given
            same = given and given.keys() == wanted.keys() and np.allclose([*given.values()], [*wanted.values()])
            require(same, f"{name}: the verdict on case {note.answer['number']} is not that of release {number}")


def no_update_counted_twice(rig, traffic):
    """Every release that was fetched is its base and at most one update of each device. Returns how many there were."""
    bundles = {number: bundle for number in traffic.manifests if (bundle := traffic.bundle(number))}
    for number, bundle in bundles.items():
        counted = np.isin(CLASSES, bundle.head.classes)[:, None]
        *others, last = (
            [own * counted for own in (_totals([]), *traffic.updates[name, bundle.trunks].values())]
            for name in TEACHERS
        )
        by_counts, (found, base) = defaultdict(list), _with_base(bundle, rig)
        for own in last:
            by_counts[own[:, 0].tobytes()].append(own)
        sums = (sum(chosen, base) for chosen in itertools.product(*others))
        explained = any(_agree(found, own + more) for own in sums for more in by_counts[(found - own)[:, 0].tobytes()])
        require(explained, f"release {number} is no sum of one update from each device")
    return len(bundles)


def fleet_has_converged(rig, clinics):
    """All serve the last release. It has the newest trunks, and just the images in the devices' sealed groups."""
    statuses = [device.client.status() for device in rig.devices]
    traffic = Traffic(rig.wire)
    last, serving = max(traffic.manifests), [own["release"] for own in statuses]
    require(set(serving) == {last}, f"the last release is {last}, and the devices serve {serving}")
    require(not any(own["learning"]["busy"] or own["fleet"]["outbox_bytes"] for own in statuses), "a device is busy")
    require(not (problems := [text for own in statuses for text in own["problems"]]), problems)
    bundle, sealed = traffic.bundle(last), []
    require(bundle and bundle.trunks == rig.bases[-1].trunks, "the newest trunks do not serve")
    for clinic in clinics:
        with clinic.device.reading() as db:
            labels = dict(db.execute("SELECT number, label FROM cases WHERE sealed_group NOTNULL"))
        sealed += [(labels[n], note.frame) for note in clinic.notes if (n := note.answer["number"]) in labels]
    rows = toy.features(np.array([frame for _, frame in sealed]), len(rig.bases) - 1)
    wanted = _totals((label, 1, row) for (label, _), row in zip(sealed, rows, strict=True))
    found, base = _with_base(bundle, rig)
    counts = f"{(found - base)[:, 0]} and {wanted[:, 0]} cases"
    require(_agree(found, base + wanted), f"release {last} and the sealed groups differ, with {counts}")
    withdrawn = traffic.withdrawn(last)
    for node in rig.nodes:
        with node.reading() as db:
            parts = _whole_parts(db)
        kept = [number for number in withdrawn if traffic.manifests[number] in parts]
        require(not kept, f"{node.name} keeps releases {kept}, which hold withdrawn cases")
    with rig.host.reading() as db:
        conflicts = db.execute("SELECT device, conflict FROM devices WHERE conflict NOTNULL").fetchall()
    require(not conflicts, f"a false alarm: {conflicts}")
    return len(sealed)


def nothing_crashed(rig):
    for node in rig.nodes:
        _, found, rest = node.log.read_text().partition("Traceback")
        require(not found and not node.dead, f"{node.name} has crashed{rest[:3000]}")
