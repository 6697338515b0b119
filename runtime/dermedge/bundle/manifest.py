"""A bundle's manifest: what it holds, and the limits that are checked before any part is read."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

from dermedge import names
from dermedge.errors import BundleError
from dermedge.inference.quality import Quality
from dermedge.learning.head import Calibration
from dermedge.refusals import brief

FORMAT = 2  # adds a whitening's own shrinkage, and heads in 8 bits; a bundle with neither is written as format 1
PREPROCESSING = "field-squeeze"
MAX_BUNDLE_BYTES = 512 * 2**20
MAX_TENSOR_BYTES = 64 * 2**20  # of those; a part counts each time that it is used, as it is then unpacked anew
MAX_MANIFEST_BYTES = 2**20

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
# Normalising a name takes quadratic time, so its length is checked first. Folding its case can triple it.
Name = Annotated[str, Meta(max_length=3 * names.MAX_NAME_LENGTH)]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class MemberEntry(msgspec.Struct, omit_defaults=True):
    depth: Name
    size: Annotated[int, Meta(ge=32, le=1024)]
    graph: Digest
    self_test: Digest
    maps: Digest | None = None
    int8: Digest | None = None


class HeadEntry(msgspec.Struct):
    classes: Annotated[tuple[Name, ...], Meta(min_length=2, max_length=names.MAX_CLASSES)]
    benign: tuple[Name, ...]
    fast: Calibration
    ensemble: Calibration
    tensors: Digest
    aliases: dict[Name, Name] = {}
    whitenings: tuple[Digest, ...] = ()  # one for each member; a tuned head has those of its bundle
    unproven: tuple[Name, ...] | msgspec.UnsetType = msgspec.UNSET  # left out when empty, so equal heads hash alike


class Heads(msgspec.Struct):
    lesion: HeadEntry
    modality: HeadEntry | None = None


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    preprocessing: str
    members: Annotated[list[MemberEntry], Meta(min_length=1, max_length=16)]
    heads: Heads
    admitted: tuple[Name, ...]  # the modalities that the lesion head answers for
    max_distance: Annotated[float, Meta(gt=0)]
    quality: Quality
    parts: Annotated[dict[Digest, Annotated[int, Meta(ge=1)]], Meta(max_length=256)]  # sizes in bytes

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        try:
            if (version := msgspec.json.decode(data, type=_Versioned).format) not in range(1, FORMAT + 1):
                raise BundleError(
                    f"the bundle has format {brief(version)}, and this runtime reads up to {FORMAT}: upgrade dermedge"
                )
            manifest = msgspec.json.decode(data, type=cls)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise BundleError(f"the manifest is damaged: {brief(error)}") from error
        if manifest.preprocessing != PREPROCESSING:
            raise BundleError(
                f"the bundle needs the preprocessing {brief(repr(manifest.preprocessing))}: upgrade dermedge"
            )
        if sum(manifest.parts.values()) > MAX_BUNDLE_BYTES:
            raise BundleError(f"the bundle is larger than {MAX_BUNDLE_BYTES // 2**20} MB")
        heads = (own for own in (manifest.heads.lesion, manifest.heads.modality) if own)
        tensors = [own.self_test for own in manifest.members]
        tensors += [name for own in heads for name in (own.tensors, *own.whitenings)]
        if sum(manifest.parts.get(name, 0) for name in tensors) > MAX_TENSOR_BYTES:
            raise BundleError(f"the bundle's heads and self-tests are larger than {MAX_TENSOR_BYTES // 2**20} MB")
        return manifest
