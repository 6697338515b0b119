"""Heads and whitenings as safetensors parts. Every shape and number is checked before it is used."""

from collections.abc import Callable

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle.manifest import HeadEntry
from dermedge.bundle.narrowing import Stepped, narrowest
from dermedge.errors import BundleError, LabelError
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head
from dermedge.learning.whitening import SHRINKAGE, Whitening
from dermedge.refusals import brief

MAX_MAGNITUDE = 1e12


def pack_head(head: Head, add: Callable[[bytes], str]) -> HeadEntry:
    more = {} if head.importance is None else {"importance": head.importance}
    matrices = _narrow("means", head.means) | _narrow("weights", head.weights)
    tensors = save(counts=head.counts.astype(np.float32), **matrices, **more)
    unproven = head.unproven or msgspec.UNSET
    return HeadEntry(head.classes, head.benign, head.fast, head.ensemble, add(tensors), head.aliases, (), unproven)


def unpack_head(entry: HeadEntry, data: bytes, space: Space) -> Head:
    try:
        if names.distinct(map(names.checked, entry.classes)) != entry.classes:
            raise BundleError("the head has repeated or untidy class names")
    except LabelError as error:
        raise BundleError(brief(error)) from error
    tensors, rows, width = Tensors(data), len(entry.classes), sum(len(member.centre) for member in space)
    counts = tensors.get("counts", rows, positive=True).astype(np.float64)
    means, weights = tensors.matrix("means", rows, width), tensors.matrix("weights", rows, width + len(space))
    importance = tensors.get("importance", *weights.shape) if "importance" in tensors else None
    described = entry.benign, entry.fast, entry.ensemble, entry.aliases
    return Head(entry.classes, counts, means, weights, *described, importance, entry.unproven or ())


def _narrow(name: str, matrix: Array) -> dict[str, Array]:
    if isinstance(form := narrowest(matrix), Stepped):
        return {f"{name}.{key}": tensor for key, tensor in form._asdict().items()}
    return {name: form}


def pack_whitening(own: Whitening) -> bytes:
    more = {} if own.shrinkage == SHRINKAGE else {"shrinkage": np.array([own.shrinkage], np.float32)}
    return save(centre=own.centre, scale=own.scale, axes=own.axes.astype(np.float16), variances=own.variances, **more)


def unpack_whitening(data: bytes, width: int) -> Whitening:
    tensors = Tensors(data)
    axes, scale = tensors.get("axes", None, width), tensors.get("scale", width, positive=True)
    variances = tensors.get("variances", len(axes) + 1, positive=True)
    shrinkage = float(tensors.get("shrinkage", 1, positive=True)[0]) if "shrinkage" in tensors else SHRINKAGE
    if shrinkage > 1:
        raise BundleError("the tensor 'shrinkage' is out of range")
    return Whitening(tensors.get("centre", width), scale, axes, variances, shrinkage)


def save(**tensors: Array) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()})


class Tensors:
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
