"""Quantised and sparsified weights on the wire."""

from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermedge.contribution import refresh_outbox
from dermedge.errors import MessageError
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.messages import Release
from dermedge.fleet.update import Update
from support import teach

# Written by version 0.1.0.
RELEASED = bytes.fromhex(
    "87a573746f7265b030303030303030303030303030303030a873657175656e636504ab7769746864726177616c7301a67472756e6b73d940"
    "6666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666"
    "6666666666666666ac737461727465645f66726f6d02a473756d739183a56c6162656ca161a5636f756e7405a46d65616ec40400380040a7"
    "776569676874739183a56c6162656ca161a57363616c65cb3f90000000000000a676616c756573c403810040"
)

bits, shares = st.integers(2, 8), st.floats(0.05, 1)


def update(columns=200, seed=0):
    weights = dict(zip("aé", np.random.default_rng(seed).normal(0, 0.02, (2, columns)), strict=True))
    return Update("0" * 16, 4, 1, "f" * 64, 2, {"a": (5, np.ones(3))}, weights)


def test_an_update_of_the_first_release_is_read_and_written_alike():
    got = Update.decode(RELEASED)
    assert (got.sequence, got.sums["a"][0], got.sums["a"][1].tolist()) == (4, 5, [0.5, 2])
    assert got.weights["a"].tolist() == [-127 / 64, 0, 1]
    assert got.encode() == RELEASED


@given(bits, shares, st.integers(1, 300), st.integers(0, 99))
def test_each_weight_is_dropped_or_within_a_step(bits, share, columns, seed):
    sent = update(columns, seed)
    got = Update.decode(sent.encode(bits, share))
    for name, row in sent.weights.items():
        kept, step = got.weights[name] != 0, 2 * np.abs(row).max() / (2**bits - 2)
        assert len(got.weights[name]) == columns
        assert got.weights[name][kept] * share == pytest.approx(row[kept], abs=step)


@pytest.mark.parametrize(("bits", "share"), [(2, 1), (8, 0.25), (3, 0.5)])
def test_packing_saves_what_it_should_and_what_it_loses_averages_out(bits, share):
    sent = update(2000)
    payloads = [replace(sent, store=f"{number:016x}").encode(bits, share) for number in range(200)]
    size = np.mean([len(msgspec.msgpack.decode(payload)["weights"][0]["values"]) for payload in payloads])
    assert size == pytest.approx(2000 * share * bits / 8, rel=0.02)
    errors = np.array([Update.decode(payload).weights["a"] for payload in payloads]) - sent.weights["a"]
    assert errors.mean(axis=0).std() < 1.5 * errors.std() / np.sqrt(200)


@given(bits, shares, st.data())
def test_a_mangled_packed_update_is_refused_or_finite(bits, share, data):
    payload = bytearray(update(20).encode(bits, share))
    for position, value in data.draw(st.lists(st.tuples(st.integers(120, len(payload) - 1), st.integers(0, 255)))):
        payload[position] = value
    with suppress(MessageError):
        assert all(np.isfinite(row).all() for row in Update.decode(bytes(payload)).weights.values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"columns": 10**9}, "columns"), ({"columns": 900}, "cut-off"), ({"bits": 9}, "bits"), ({"share": 0.0}, "share")],
)
def test_wrong_packing_names_the_cause(change, cause):
    wire = msgspec.msgpack.decode(update().encode(4, 0.5))
    wire["packing"] |= change
    with pytest.raises(MessageError, match=cause):
        Update.decode(msgspec.msgpack.encode(wire))


def test_a_device_packs_its_weights_as_configured(make_daemon, monkeypatch):
    daemon = make_daemon(fleet=FleetConfig(host_key="ab" * 32, weight_bits=2, weight_share=0.25))
    teach(device := daemon.device, "even", 10)
    daemon.learner.learn()
    release = Release(1, "c" * 64, 900, 1)
    monkeypatch.setattr(type(device), "release", release)
    assert refresh_outbox(device, replace(device.model, release=release))
    row = Update.decode(device.outbox.payload).weights["even"]
    assert (np.mean(row != 0), len(set(row) - {0})) == (pytest.approx(0.25, abs=0.04), pytest.approx(3, abs=1))
