"""The whole loop, with real processes, on each broker."""

from contextlib import closing
from dataclasses import replace
from itertools import combinations

import msgspec
import numpy as np

from dermedge import Classifier
from dermedge.bundle.manifest import digest
from dermedge.contribution import summarise
from dermedge.fleet.messages import CHUNK_BYTES, MAX_MESSAGE_BYTES, Chunk, Fetch, Release, Topics
from dermedge.fleet.signing import sign, verify
from dermedge.fleet.update import Update
from dermedge.inference.images import decode
from dermedge_host.fleet.state import HostState
from fleets import label, serving, settled
from support import NEW_CLASS, eventually, jpeg

TOPICS = Topics("default")


def recognised(daemon):
    return sum(
        daemon.client.capture(jpeg(NEW_CLASS, seed, clinic=1))["verdict"]["label"] == NEW_CLASS for seed in range(10)
    )


def test_a_class_learned_on_one_device_reaches_the_other_without_a_restart(fleet, bundle_file):
    teacher, pupil = fleet.device("teacher"), fleet.device("pupil")
    assert "waiting for the host" in pupil.cli("capture", bundle_file).stderr
    fleet.operator("publish", bundle_file)
    serving(teacher, 1), serving(pupil, 1)
    assert recognised(pupil) == 0
    first_download = len(fleet.heard("pupil/chunk"))
    label(teacher, NEW_CLASS, 15, "new", 100)
    label(teacher, "even", 10, "old", 100)
    serving(teacher, 2)
    assert recognised(teacher) >= 8, "a release must not wipe what only this device knows"
    assert fleet.status()["proposed"] == [NEW_CLASS]
    fleet.operator("approve", NEW_CLASS)
    eventually(lambda: NEW_CLASS in pupil.client.status()["classes"])
    last = settled(fleet, teacher, pupil)
    assert recognised(pupil) >= 6
    assert last["number"] <= 6, "rounds must stop soon after labels do"
    assert len(fleet.heard("pupil/chunk")) - first_download < first_download / 2, "only heads are sent again"
    assert "teacher" in fleet.operator("status")
    assert (fleet.host.stop(), teacher.stop()) == (0, 0)


def test_an_update_waits_for_the_host_itself_through_kills_of_everything(fleet, bundle_file):
    fleet.operator("publish", bundle_file)
    device = fleet.device("a")
    serving(device, 1)
    fleet.host.kill()
    label(device, "even", 6, "p", 100)
    eventually(lambda: fleet.heard("a/update"))
    fleet.tap.publish(TOPICS.down("a", "receipt"), b'{"body": {"sequence": 1}}')
    eventually(lambda: "not signed" in device.log)
    device.kill(), fleet.broker.kill()
    device.start()
    assert device.client.status()["fleet"]["outbox_bytes"]
    assert device.client.capture(jpeg())["release"] == 1
    fleet.broker.start(), fleet.host.start()
    serving(device, 2)
    settled(fleet, device)
    assert fleet.status()["devices"][0]["patients"] == {"even": 6}


def test_unsigned_altered_older_and_broken_releases_are_refused(fleet, bundle, bundle_file, tmp_path):
    fleet.operator("publish", bundle_file)
    device = fleet.device("a")
    serving(device, 1)
    first = fleet.heard("/release")[0]
    label(device, "even", 6, "p", 100)
    number = settled(fleet, device)["number"]
    fleet.host.stop()
    with closing(HostState(tmp_path / "host")) as state:
        key = state.key

    def refused(cause):
        eventually(lambda: cause in "".join(device.client.status()["problems"]))
        eventually(lambda: cause.encode() in fleet.heard("a/status")[-1])
        assert device.client.capture(jpeg())["release"] == number

    def offer(number, manifest, parts):
        """Play the host: announce a release, and answer the device's requests from `parts`."""

        def answer(client, _, message):
            fetch = msgspec.json.decode(message.payload, type=Fetch)
            data = {digest(manifest): manifest, **parts}[fetch.part]
            for offset in range(fetch.offset, len(data), CHUNK_BYTES):
                chunk = Chunk(fetch.part, offset, data[offset : offset + CHUNK_BYTES])
                client.publish(TOPICS.down("a", "chunk"), msgspec.msgpack.encode(chunk))

        fleet.tap.message_callback_add(TOPICS.up("a", "fetch"), answer)
        fleet.tap.publish(TOPICS.release, sign(Release(number, digest(manifest), len(manifest), 0), key))

    for payload, cause in [
        (msgspec.json.encode(msgspec.structs.replace(verify(first, Release, fleet.key), number=99)), "is not signed"),
        (first.replace(b'"number":1', b'"number":99'), "altered"),
        (first, "not newer"),
        (b"\xff" * 100, "malformed"),
    ]:
        fleet.tap.publish(TOPICS.release, payload)
        refused(cause)
    offer(50, b'{"format": 99}', {})
    refused("upgrade dermedge")
    wrong = replace(bundle.members[0], test_output=bundle.members[0].test_output * 2)
    manifest, parts = replace(bundle, members=(wrong, *bundle.members[1:])).pack()
    offer(51, manifest, {name: bytes(len(data)) for name, data in parts.items()})
    refused("arrived altered")
    offer(52, manifest, parts)
    refused("self-test failed")
    device.kill(), device.start()
    assert device.client.status()["release"] == number


def test_the_host_refuses_bad_messages_one_by_one_and_keeps_serving(fleet, bundle, bundle_file):
    fleet.operator("publish", bundle_file)
    eventually(lambda: fleet.heard("/release"))
    width = bundle.head.means.shape[1]

    def update(mean):
        return Update("0" * 16, 1, 0, bundle.trunks, 0, {"even": (5, mean)}, {}).encode()

    for device, kind, payload, cause in [
        ("x", "update", b"junk", "malformed update"),
        ("x", "update", bytes(MAX_MESSAGE_BYTES + 9), "larger than"),
        ("x", "update", update(np.full(width, np.nan)), "NaN"),
        ("x", "update", update(np.ones(width - 1)), f"do not have {width} features"),
        ("x", "fetch", b'{"part": "../signing-key.pem", "offset": 0, "chunks": 1}', "malformed fetch"),
        ("x", "status", b"[]", "malformed status"),
        ("a b", "update", update(np.ones(width)), "no valid device name"),
    ]:
        fleet.tap.publish(TOPICS.up(device, kind), payload)
        eventually(lambda cause=cause: fleet.host.log.count(cause) == 1)
    serving(fleet.device("a"), 1)
    assert [device["device"] for device in fleet.status()["devices"]] == ["a"]
    assert "Traceback" not in fleet.host.log


def test_traffic_holds_no_image_no_identifier_and_no_single_case(fleet, bundle, bundle_file):
    fleet.operator("publish", bundle_file)
    device, images, groups = fleet.device("a"), {}, {}
    serving(device, 1)
    for step, (pattern, count) in enumerate(
        [("even", 5), ("even", 1), ("dotted", 11), (None, 0), ("even", 5), ("dotted", 5)]
    ):
        if pattern:
            images |= label(device, pattern, count, f"Mustermann{step}", 100 * step + 100)
        else:
            device.client.erase(1)
            device.client.learn()
        settled(fleet, device)
        for case in device.client.cases():
            if case["sealed_group"]:
                groups.setdefault(case["sealed_group"], (case["label"], set()))[1].add(case["number"])

    embed = Classifier.load(bundle).embedder.embed
    cases = np.array([embed(decode(image)) for image in images.values()]).astype(np.float16).astype(np.float32)
    everything = b"".join(topic.encode() + payload for topic, payload in fleet.traffic)
    assert b"mustermann" not in everything.lower()
    assert b"JFIF" not in everything
    for image, features in zip(images.values(), cases, strict=True):
        assert image[2000:2032] not in everything
        assert not any(features.astype(kind).tobytes()[400:432] in everything for kind in ("<f2", "<f4"))

    # Express every sum, every row of weights, and every difference of two, as a mixture of the cases' features.
    updates = [Update.decode(payload) for payload in dict.fromkeys(fleet.heard("a/update"))]
    assert len(updates) >= 5 and sum(bool(update.weights) for update in updates) >= 4
    for name in ("even", "dotted"):
        sums = [np.zeros(cases.shape[1])] + [u.sums[name][0] * u.sums[name][1] for u in updates if name in u.sums]
        for before, after in combinations(sums, 2):
            shares = np.linalg.lstsq(cases.T, after - before, rcond=None)[0]
            assert np.count_nonzero(np.abs(shares) > 0.1) not in (1, 2, 3, 4)

    # Weights: whatever tells a case from the others of its groups must be absent, from each row and so from all
    # differences. The same measure finds it at once in weights that are tuned on single cases.
    whitening, width = bundle.space[0], len(bundle.space[0].centre)
    rows = whitening.apply(cases[:, :width])[:, :-1]
    membership = np.array([[number in members for number in images] for _, members in groups.values()], float)
    public = np.vstack([membership @ rows, whitening.apply(bundle.head.means[:, :width])[:, :-1], whitening.axes])
    basis = np.linalg.svd(public, full_matrices=False)[2]
    private = rows - rows @ basis.T @ basis

    def exposure(weights):
        matrix = np.array(list(weights.values()))[:, :width]
        return (np.abs(private @ matrix.T) / np.linalg.norm(private, axis=1)[:, None]).max() / np.linalg.norm(matrix)

    assert max(exposure(update.weights) for update in updates if update.weights) < 0.01
    assert exposure(summarise([("even", 1, row) for row in cases[:5]], bundle, tune=True)[1]) > 0.1
