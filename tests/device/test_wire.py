from contextlib import suppress

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from dermedge import names
from dermedge.errors import MessageError
from dermedge.fleet.messages import MAX_MESSAGE_BYTES, Chunk, Fetch, Receipt, Release, Status, decode
from dermedge.fleet.signing import sign, verify
from dermedge.fleet.update import Update

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
PUBLIC = KEY.public_key().public_bytes_raw().hex()
RELEASE = Release(7, "c" * 64, 900, 3)

labels = st.lists(st.text("abcé皮/#+'\"<", min_size=1, max_size=9), max_size=5, unique_by=names.identity)


def update(classes=("a", "b"), width=20, seed=0):
    rng = np.random.default_rng(seed)
    sums = {name: (int(rng.integers(5, 900)), rng.uniform(0, 2.5, width)) for name in classes}
    return Update("0" * 16, 4, 1, "f" * 64, 2, sums, {name: rng.normal(0, 0.02, width + 3) for name in classes})


@given(labels, st.integers(1, 50), st.integers(0, 99))
def test_an_update_survives_the_wire(classes, width, seed):
    sent = update(classes, width, seed)
    got = Update.decode(sent.encode())
    assert (got.sequence, got.withdrawals, got.started_from, list(got.sums)) == (4, 1, 2, classes)
    for name in classes:
        assert got.sums[name][0] == sent.sums[name][0]
        assert got.sums[name][1] == pytest.approx(sent.sums[name][1], rel=2**-11, abs=1e-7)
        assert got.weights[name] == pytest.approx(sent.weights[name], abs=np.abs(sent.weights[name]).max() / 250)


def test_an_update_takes_under_5_kb_for_each_class_and_member(bundle):
    head = bundle.head
    assert len(update(head.classes, head.means.shape[1]).encode()) < 5000 * len(head.classes) * len(bundle.members)


@given(st.data())
def test_a_mangled_update_is_refused_or_finite(data):
    payload = bytearray(update().encode())
    for position, value in data.draw(st.lists(st.tuples(st.integers(0, len(payload) - 1), st.integers(0, 255)))):
        payload[position] = value
    with suppress(MessageError):
        got = Update.decode(bytes(payload))
        assert all(np.isfinite(row).all() for row in [*got.weights.values(), *(mean for _, mean in got.sums.values())])


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("sums", {"mean": np.full(20, np.nan, "<f2").tobytes()}, "NaN"),
        ("sums", {"mean": b"abc"}, "cut-off"),
        ("sums", {"count": 1}, "count"),
        ("sums", {"label": "B"}, "repeated"),
        ("sums", {"label": "\0"}, "printable"),
        ("sums", {"mean": bytes(MAX_MESSAGE_BYTES)}, "larger than"),
        ("weights", {"scale": float("nan")}, "scale"),
        ("weights", {"scale": 900.0}, "absurdly large"),
    ],
)
def test_a_wrong_update_names_the_cause(part, change, cause):
    wire = msgspec.msgpack.decode(update().encode())
    wire[part][0] |= change
    with pytest.raises(MessageError, match=cause):
        Update.decode(msgspec.msgpack.encode(wire))


@pytest.mark.parametrize(
    "payload", [b"", b"\xff\xfe", b"[]", b'{"x":' + b"[" * 200_000, b"\x81\xa1x" + b"\x91" * 200_000], ids=len
)
def test_junk_is_a_message_error_for_every_kind(payload):
    readers = [Update.decode, lambda data: decode(data, Chunk, packed=True), lambda data: verify(data, Release, PUBLIC)]
    for read in [*readers, lambda data: decode(data, Fetch), lambda data: decode(data, Status)]:
        with pytest.raises(MessageError):
            read(payload)


@given(st.data())
def test_no_change_to_a_signed_release_gives_another_release(data):
    payload = bytearray(sign(RELEASE, KEY))
    assert verify(bytes(payload), Release, PUBLIC) == RELEASE
    payload[data.draw(st.integers(0, len(payload) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(MessageError):
        assert verify(bytes(payload), Release, PUBLIC) == RELEASE


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (msgspec.json.encode(RELEASE), "is not signed"),
        (sign(RELEASE, Ed25519PrivateKey.generate()), "not signed with"),
        (sign(Receipt("0" * 16, 1), KEY), "altered"),
    ],
    ids=["unsigned", "other key", "other kind"],
)
def test_only_the_hosts_signature_on_a_release_counts(payload, cause):
    with pytest.raises(MessageError, match=cause):
        verify(payload, Release, PUBLIC)
