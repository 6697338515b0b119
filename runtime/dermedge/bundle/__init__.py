"""A bundle: a manifest, and parts addressed by their SHA-256. They are ONNX or safetensors; nothing is unpickled."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import msgspec
import numpy as np

from dermedge import archives
from dermedge.arrays import Array
from dermedge.bundle.manifest import MAX_MANIFEST_BYTES, PREPROCESSING, HeadEntry, Heads, Manifest, MemberEntry, digest
from dermedge.bundle.narrowing import Stepped, narrowest
from dermedge.bundle.tensors import (
    MAX_MAGNITUDE,
    Tensors,
    pack_head,
    pack_whitening,
    save,
    unpack_head,
    unpack_whitening,
)
from dermedge.errors import BundleError
from dermedge.files import write_atomically
from dermedge.inference.quality import Quality
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head, Voter
from dermedge.learning.screening import Scope
from dermedge.learning.whitening import SHRINKAGE
from dermedge.refusals import brief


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
            entry.whitenings = tuple(add(pack_whitening(own)) for own in space)
            return entry

        def add_member(own: Member) -> MemberEntry:
            needed = add(own.graph), add(save(input=own.test_input, output=own.test_output))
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
            test = Tensors(part(entry.self_test))
            pixels = test.get("input", entry.size, entry.size, 3).clip(0, 255).astype(np.uint8)
            optional = (part(name) if name else b"" for name in (entry.maps, entry.int8))
            return Member(entry.depth, part(entry.graph), pixels, test.get("output", None), *optional)

        def head(entry: HeadEntry) -> tuple[Space, Head]:
            if len(entry.whitenings) != len(members):
                raise BundleError("a head does not have one whitening for each member")
            pairs = zip(entry.whitenings, members, strict=True)
            space = tuple(unpack_whitening(part(name), len(own.test_output)) for name, own in pairs)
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
