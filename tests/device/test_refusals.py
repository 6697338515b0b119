"""One test for each kind of fault that benchmarks/fuzz.py guards against."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from dermedge.bundle import Bundle
from dermedge.bundle.manifest import MAX_TENSOR_BYTES, digest
from dermedge.errors import BundleError, MessageError
from dermedge.fleet import carrying
from dermedge.fleet.messages import Status, decode
from dermedge.fleet.update import Update
from dermedge.handpiece.protocol import MAX_LINE, Conversation, encode

pytestmark = pytest.mark.filterwarnings("error")
FILE = Path(__file__).parent / "fixtures/format-1.bundle"
MARKS = "\u0301" * 5000 + "\u0316" * 5000  # a megabyte of these takes minutes to normalise


@pytest.fixture
def packed():
    listing, parts = Bundle.read(FILE).pack()
    return json.loads(listing), parts


def unpack(manifest, parts):
    return Bundle.unpack(json.dumps(manifest).encode(), parts.get)


def repack(path, method, **directory):
    with zipfile.ZipFile(FILE) as source, zipfile.ZipFile(path, "w", method) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
        for key, value in directory.items():
            setattr(archive.getinfo("manifest.json"), key, value)
    return path


def test_deflate_is_read_and_compression_with_no_bound_is_not(tmp_path):
    assert Bundle.read(repack(tmp_path / "file", zipfile.ZIP_DEFLATED)).trunks == Bundle.read(FILE).trunks
    for method in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with pytest.raises(BundleError, match="not with deflate"):
            Bundle.read(repack(tmp_path / "file", zipfile.ZIP_STORED, compress_type=method))
        with zipfile.ZipFile(tmp_path / "file", "w") as archive:
            archive.writestr(carrying.ANNOUNCEMENT, b"{}")
            archive.getinfo(carrying.ANNOUNCEMENT).compress_type = method
        with pytest.raises(BundleError, match="not with deflate"):
            carrying.read(tmp_path / "file", None, None)


@pytest.mark.parametrize("offset", [2**63 - 1, 2**64 - 1])
def test_an_offset_beyond_any_file_is_damage(tmp_path, offset):
    with pytest.raises(BundleError, match="damaged"):
        Bundle.read(repack(tmp_path / "file", zipfile.ZIP_STORED, header_offset=offset))


def test_a_part_that_is_named_many_times_is_read_once_and_its_tensors_count_each_time(packed):
    manifest, parts = packed
    manifest["members"] = manifest["members"][:1] * 16
    asked = []
    with pytest.raises(BundleError, match="one whitening for each"):
        Bundle.unpack(json.dumps(manifest).encode(), lambda name: asked.append(name) or parts[name])
    assert len(asked) == len(set(asked))
    manifest["parts"][manifest["members"][0]["self_test"]] = MAX_TENSOR_BYTES // 15
    with pytest.raises(BundleError, match="self-tests are larger than"):
        unpack(manifest, {})


@pytest.mark.parametrize(
    ("dtype", "value", "cause"), [("f8", 1e300, "out of range"), ("c8", 1j, "real numbers"), ("?", 1, "real numbers")]
)
def test_a_tensor_of_another_type_is_refused_without_a_warning(packed, dtype, value, cause):
    manifest, parts = packed
    tensors = safetensors.numpy.load(parts[manifest["heads"]["lesion"]["tensors"]])
    data = safetensors.numpy.save(tensors | {"means": np.full(tensors["means"].shape, value, dtype)})
    manifest["heads"]["lesion"]["tensors"], manifest["parts"][digest(data)] = digest(data), len(data)
    with pytest.raises(BundleError, match=cause):
        unpack(manifest, parts | {digest(data): data})


def test_numbers_that_overflow_only_together_are_refused():
    bundle = Bundle.read(FILE)
    space = [replace(own, scale=np.full_like(own.scale, 1e-44)) for own in bundle.space]
    listing, parts = replace(bundle, space=space).pack()
    with pytest.raises(BundleError, match="on the self-test"):
        Bundle.unpack(listing, parts.get)


@pytest.mark.parametrize("field", ["classes", "benign", "unproven"])
def test_a_long_name_in_a_manifest_is_refused_before_it_is_normalised(packed, field):
    packed[0]["heads"]["lesion"][field] = ["a", MARKS]
    with pytest.raises(BundleError, match="length <= 300"):
        unpack(*packed)


@pytest.mark.parametrize("content", [({MARKS: (5, np.ones(3))}, {}), ({}, {MARKS: np.ones(3)})], ids=["sum", "row"])
def test_a_long_name_in_an_update_is_refused_before_it_is_normalised(content):
    with pytest.raises(MessageError, match="length <= 100"):
        Update.decode(Update("0" * 16, 1, 0, "f" * 64, 0, *content).encode())


def test_a_refusal_is_one_short_line_whatever_it_quotes(packed):
    noise, (manifest, parts) = "\x1b[2J\n" * 2000, packed
    for read in (
        lambda: unpack(manifest | {"preprocessing": noise}, parts),
        lambda: decode(msgspec.json.encode({"online": True, "drift": [noise]}), Status),
        lambda: Update.decode(Update("0" * 16, 1, 0, "f" * 64, 0, {"\U000e0001" * 99: (5, np.ones(3))}, {}).encode()),
    ):
        with pytest.raises((BundleError, MessageError)) as refusal:
            read()
        assert len(str(refusal.value)) < 300
        assert str(refusal.value).isprintable()


def test_no_reply_to_the_handpiece_is_longer_than_a_line():
    replies = [Conversation().answer(f"PING {'a' * length}", "SHOW IDLE")[0] for length in range(MAX_LINE)]
    assert replies[8] == "RESET aaaaaaaa"
    assert max(len(encode(reply)) for reply in replies if reply) <= MAX_LINE
