import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.errors import BundleError


def test_reading_and_writing_gives_the_same_file(bundle, bundle_file, tmp_path):
    bundle.write(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == bundle_file.read_bytes()


def test_a_new_head_changes_one_part(bundle):
    changed = replace(bundle, head=replace(bundle.head, weights=bundle.head.weights * 2))
    assert len(changed.pack()[1].keys() - bundle.pack()[1].keys()) == 1
    assert changed.trunks == bundle.trunks


@given(data=st.data())
def test_a_damaged_file_is_refused_or_still_the_same_bundle(bundle, bundle_file, tmp_path_factory, data):
    raw = bytearray(bundle_file.read_bytes())
    size = len(raw)
    position = data.draw(st.integers(0, 3000) | st.integers(size - 1500, size - 1) | st.integers(0, size - 1))
    if data.draw(st.booleans()):
        del raw[position:]
    else:
        raw[position] ^= data.draw(st.integers(1, 255))
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(raw)
    try:
        opened = Bundle.read(path)
    except BundleError as error:
        assert str(path) in str(error)
    else:
        assert opened.pack()[0] == bundle.pack()[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda head: {"weights": head.weights * np.nan}, "NaN"),
        (lambda head: {"weights": head.weights[:, 1:]}, "wrong shape"),
        (lambda head: {"counts": head.counts * 0}, "out of range"),
        (lambda head: {"classes": head.classes[1:]}, "wrong shape"),
        (lambda head: {"classes": ("a", "A", "b", "c")}, "repeated"),
        (lambda head: {"classes": ("a", "\x1b[2J", "b", "c")}, "printable"),
    ],
)
def test_a_wrong_head_is_refused_though_its_hash_is_right(bundle, change, cause):
    manifest, parts = replace(bundle, head=replace(bundle.head, **change(bundle.head))).pack()
    with pytest.raises(BundleError, match=cause):
        Bundle.unpack(manifest, parts.get)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3, "members": None}, "upgrade dermedge"),
        ({"preprocessing": "other"}, "upgrade dermedge"),
        ({"parts": {"0" * 64: 2**40}}, "larger than"),
        ({"parts": {}}, "missing or altered"),
        ({"members": []}, "members"),
    ],
)
def test_a_wrong_manifest_names_the_cause(bundle, change, cause):
    manifest, parts = bundle.pack()
    with pytest.raises(BundleError, match=cause):
        Bundle.unpack(json.dumps(json.loads(manifest) | change).encode(), parts.get)


def test_a_graph_that_is_no_graph_is_refused(bundle):
    with pytest.raises(BundleError, match="cannot load a graph"):
        Classifier.load(replace(bundle, members=(replace(bundle.members[0], graph=b"junk"),)), fast=True)
