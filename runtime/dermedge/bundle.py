"""The bundle format: a manifest, and parts addressed by their SHA-256.

Parts are ONNX or safetensors, so nothing is unpickled. Every size is checked before a part is read, and every hash,
shape and number before it is used.
"""

import hashlib
import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from msgspec import Meta

from dermedge import archives, names
from dermedge.arrays import Array
from dermedge.errors import BundleError, LabelError
from dermedge.files import write_atomically
from dermedge.inference.quality import Quality
from dermedge.learning.fitting import Space
from dermedge.learning.head import Calibration, Head, Voter
from dermedge.learning.screening import Scope
from dermedge.learning.whitening import SHRINKAGE, Whitening
from dermedge.narrowing import Stepped, narrowest
from dermedge.refusals import brief

FORMAT = 2  # adds a whitening's own shrinkage, and heads in 8 bits; a bundle with neither is written as format 1
PREPROCESSING = "field-squeeze"
MAX_BUNDLE_BYTES = 512 * 2**20
MAX_TENSOR_BYTES = 64 * 2**20  # of those; a part counts each time that it is used, as it is then unpacked anew
MAX_MANIFEST_BYTES = 2**20
MAX_MAGNITUDE = 1e12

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


@dataclass(frozen=True, eq=False)
class Member:
    depth: str
    graph: bytes  # ONNX: "frame", 1 x size x size x 3 uint8, to "features"
    test_input: Array
    test_output: Array
    maps: bytes = b""  # ONNX too: joined to the end of `graph`, as protobuf allows, it adds the heat map's outputs
    int8: bytes = b""  # the same graph quantised, if it has passed the host's parity gate

    @property
    def size(self) -> int:
        return len(self.test_input)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and all(
            np.array_equal(own, theirs) if isinstance(own, np.ndarray) else own == theirs
            for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )


@dataclass(frozen=True)
class Bundle:
    members: tuple[Member, ...]
    space: Space
    head: Head
    scope: Scope
    quality: Quality  # the least that a frame must have

    @property
    def width(self) -> int:
        """How many features the members give together."""
        return self.head.means.shape[1]

    @cached_property
    def trunks(self) -> str:
        """Names the feature space: features and class sums carry over between bundles exactly when this is equal."""
        return digest(" ".join([PREPROCESSING, *(digest(member.graph) for member in self.members)]).encode())

    def pack(self) -> tuple[bytes, dict[str, bytes]]:
        """The manifest, and the parts by hash."""
        parts: dict[str, bytes] = {}

        def add(data: bytes) -> str:
            parts[name := digest(data)] = data
            return name

        def add_head(space: Space, head: Head) -> HeadEntry:
            entry = pack_head(head, add)
            entry.whitenings = tuple(add(_pack_whitening(own)) for own in space)
            return entry

        def add_member(own: Member) -> MemberEntry:
            needed = add(own.graph), add(_save(input=own.test_input, output=own.test_output))
            return MemberEntry(own.depth, own.size, *needed, *(add(g) if g else None for g in (own.maps, own.int8)))

        members = list(map(add_member, self.members))
        modality = add_head(self.scope.modality_space, self.scope.modality) if self.scope.modality else None
        heads = Heads(add_head(self.space, self.head), modality)
        sizes = {name: len(data) for name, data in parts.items()}
        shrunk = any(own.shrinkage != SHRINKAGE for own in (*self.space, *self.scope.modality_space))
        matrices = (own for head in (self.head, self.scope.modality) if head for own in (head.means, head.weights))
        version = 2 if shrunk or any(isinstance(narrowest(own), Stepped) for own in matrices) else 1
        manifest = Manifest(
            version, PREPROCESSING, members, heads, self.scope.admitted, self.scope.max_distance, self.quality, sizes
        )
        return msgspec.json.encode(manifest), parts

    @classmethod
    def unpack(cls, manifest_data: bytes, fetch: Callable[[str], bytes | None]) -> "Bundle":
        manifest = Manifest.parse(manifest_data)

        @cache
        def part(name: str) -> bytes:
            data = fetch(name) if name in manifest.parts else None
            if data is None or digest(data) != name:
                raise BundleError(f"part {name[:12]} is missing or altered")
            return data

        def member(entry: MemberEntry) -> Member:
            test = _Tensors(part(entry.self_test))
            pixels = test.get("input", entry.size, entry.size, 3).clip(0, 255).astype(np.uint8)
            optional = (part(name) if name else b"" for name in (entry.maps, entry.int8))
            return Member(entry.depth, part(entry.graph), pixels, test.get("output", None), *optional)

        def head(entry: HeadEntry) -> tuple[Space, Head]:
            if len(entry.whitenings) != len(members):
                raise BundleError("a head does not have one whitening for each member")
            pairs = zip(entry.whitenings, members, strict=True)
            space = tuple(_whitening(part(name), len(own.test_output)) for name, own in pairs)
            found = unpack_head(entry, part(entry.tensors), space)
            with np.errstate(all="ignore"):  # numbers that are each in range can still overflow together
                logits = Voter(space, found).logits(np.concatenate([own.test_output for own in members]))
            if not np.abs(logits).max() < MAX_MAGNITUDE:
                raise BundleError("a head gives NaN or values out of range on the self-test")
            return space, found

        members = tuple(map(member, manifest.members))
        modality_space, modality = head(manifest.heads.modality) if manifest.heads.modality else ((), None)
        scope = Scope(manifest.max_distance, modality, modality_space, manifest.admitted)
        return cls(members, *head(manifest.heads.lesion), scope, manifest.quality)

    def write(self, path: Path) -> None:
        manifest, parts = self.pack()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            # ZipInfo's fixed date makes equal bundles equal files.
            archive.writestr(zipfile.ZipInfo("manifest.json"), manifest)
            for name, data in parts.items():
                archive.writestr(zipfile.ZipInfo(f"parts/{name}"), data)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = archives.read(archive, "manifest.json", MAX_MANIFEST_BYTES + 1)
                sizes = Manifest.parse(manifest).parts
                return cls.unpack(manifest, lambda name: archives.read(archive, f"parts/{name}", sizes[name]))
        except BundleError as error:
            raise BundleError(f"{path}: {error}") from error
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise BundleError(f"cannot read the bundle {path}: {error.strerror}") from error
        except archives.DAMAGE as error:
            raise BundleError(f"{path}: damaged, or not a dermedge bundle ({brief(error)})") from error


def pack_head(head: Head, add: Callable[[bytes], str]) -> HeadEntry:
    more = {} if head.importance is None else {"importance": head.importance}
    matrices = _narrow("means", head.means) | _narrow("weights", head.weights)
    tensors = _save(counts=head.counts.astype(np.float32), **matrices, **more)
    unproven = head.unproven or msgspec.UNSET
    return HeadEntry(head.classes, head.benign, head.fast, head.ensemble, add(tensors), head.aliases, (), unproven)


def unpack_head(entry: HeadEntry, data: bytes, space: Space) -> Head:
    try:
        if names.distinct(map(names.checked, entry.classes)) != entry.classes:
            raise BundleError("the head has repeated or untidy class names")
    except LabelError as error:
        raise BundleError(brief(error)) from error
    tensors, rows, width = _Tensors(data), len(entry.classes), sum(len(member.centre) for member in space)
    counts = tensors.get("counts", rows, positive=True).astype(np.float64)
    means, weights = tensors.matrix("means", rows, width), tensors.matrix("weights", rows, width + len(space))
    importance = tensors.get("importance", *weights.shape) if "importance" in tensors else None
    described = entry.benign, entry.fast, entry.ensemble, entry.aliases
    return Head(entry.classes, counts, means, weights, *described, importance, entry.unproven or ())


def _narrow(name: str, matrix: Array) -> dict[str, Array]:
    if isinstance(form := narrowest(matrix), Stepped):
        return {f"{name}.{key}": tensor for key, tensor in form._asdict().items()}
    return {name: form}


def _pack_whitening(own: Whitening) -> bytes:
    more = {} if own.shrinkage == SHRINKAGE else {"shrinkage": np.array([own.shrinkage], np.float32)}
    return _save(centre=own.centre, scale=own.scale, axes=own.axes.astype(np.float16), variances=own.variances, **more)


def _whitening(data: bytes, width: int) -> Whitening:
    tensors = _Tensors(data)
    axes, scale = tensors.get("axes", None, width), tensors.get("scale", width, positive=True)
    variances = tensors.get("variances", len(axes) + 1, positive=True)
    shrinkage = float(tensors.get("shrinkage", 1, positive=True)[0]) if "shrinkage" in tensors else SHRINKAGE
    if shrinkage > 1:
        raise BundleError("the tensor 'shrinkage' is out of range")
    return Whitening(tensors.get("centre", width), scale, axes, variances, shrinkage)


def _save(**tensors: Array) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()})


class _Tensors:
    def __init__(self, data: bytes) -> None:
        try:
            self._tensors = safetensors.numpy.load(data)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise BundleError(f"a part is not valid safetensors: {brief(error)}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str, rows: int, columns: int) -> Array:
        if f"{name}.levels" in self:
            first, steps = self.get(f"{name}.first", columns), self.get(f"{name}.steps", rows - 1)
            self._tensors[name] = Stepped(first, steps, self.get(f"{name}.levels", rows - 1, columns)).matrix
        return self.get(name, rows, columns)

    def get(self, name: str, *shape: int | None, positive: bool = False) -> Array:
        """The tensor as float32. None in `shape` stands for any length."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.ndim != len(shape) or not tensor.size:
            raise BundleError(f"the tensor {name!r} is missing or misshapen")
        if any(wanted not in (None, length) for wanted, length in zip(shape, tensor.shape, strict=True)):
            raise BundleError(f"the tensor {name!r} has the wrong shape {tensor.shape}")
        if tensor.dtype.kind not in "fiu":
            raise BundleError(f"the tensor {name!r} does not hold real numbers")
        with np.errstate(all="ignore"):
            tensor = tensor.astype(np.float32)
        if not (tensor.min() > (0 if positive else -MAX_MAGNITUDE) and tensor.max() < MAX_MAGNITUDE):
            raise BundleError(f"the tensor {name!r} holds NaN or values out of range")
        return tensor
