import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.bundle.narrowing import Stepped, narrowest, rounded
from dermedge.bundle.tensors import pack_head
from dermedge.errors import BundleError
from support import frame


def test_a_format_1_bundle_opens_whole_and_keeps_its_verdicts():
    """Version 0.1.0 wrote it, from drawn lesions and the first layers of the pretrained trunk."""
    old = Bundle.read(path := Path(__file__).parent / "fixtures/format-1.bundle")
    with zipfile.ZipFile(path) as archive:
        assert json.loads(old.pack()[0]) == json.loads(archive.read("manifest.json"))  # it has each part's hash
    assert old.trunks == "9dafce3e118244698966ed6479a52c7956638193483f484e931ec93347fa484d"
    verdict = Classifier.load(old, fast=True).classify(frame("ringed", 500))
    assert (verdict.label, verdict.refer, verdict.modality, verdict.caution) == ("ringed", True, "dermoscopic", None)
    assert verdict.probabilities["ringed"] == pytest.approx(0.9962, abs=1e-3)


def test_a_shrinkage_of_its_own_makes_it_format_2(bundle):
    def again(shrinkage):
        manifest, parts = replace(bundle, space=[replace(own, shrinkage=shrinkage) for own in bundle.space]).pack()
        return json.loads(manifest)["format"], Bundle.unpack(manifest, parts.get).space[-1].shrinkage

    assert again(0.75) == (2, 0.75)
    with pytest.raises(BundleError, match="out of range"):
        again(1.5)


@pytest.mark.parametrize(("bits", "share", "version"), [(16, 0.51, 1), (8, 0.33, 2)])
def test_a_rounded_head_is_stored_narrow_and_whole(bits, share, version):
    old = Bundle.read(Path(__file__).parent / "fixtures/format-1.bundle")
    head = replace(old.head, means=rounded(old.head.means, bits), weights=rounded(old.head.weights, bits))
    manifest, parts = replace(old, head=head).pack()
    again = Bundle.unpack(manifest, parts.get)
    assert (json.loads(manifest)["format"], again.pack()) == (version, (manifest, parts))
    assert np.array_equal(again.head.means, head.means)
    assert np.array_equal(again.head.weights, head.weights)
    assert len(pack_head(head, bytes).tensors) < share * len(pack_head(old.head, bytes).tensors) + 700


@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-999, 999, width=32)))
def test_rounding_to_8_bits_stays_within_a_step_and_the_narrowest_form_loses_nothing(matrix):
    near = rounded(matrix, 8)
    assert np.abs(near - matrix).max() <= np.abs(matrix).max() / 60 + 1e-7
    for own in (matrix, near, rounded(matrix, 16)):
        form = narrowest(own)
        assert np.array_equal(form.matrix if isinstance(form, Stepped) else form, own)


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
