"""An update: all that a device has to contribute. MessagePack, with class means in float16.

Weights are int8, or are packed: a random share of the columns, rounded at random to fewer bits, so that what is lost
averages out over devices.
"""

import hashlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle.manifest import Digest
from dermedge.errors import LabelError, MessageError
from dermedge.fleet import messages
from dermedge.fleet.config import WeightBits, WeightShare
from dermedge.refusals import brief

MAX_COUNT = 1_000_000
MAX_VALUE = 1000.0  # of a mean or a weight; real ones stay under 3
MAX_COLUMNS = 32_768  # of packed weights, which grow when they are read


class _Sum(msgspec.Struct):
    label: messages.ClassName
    count: Annotated[int, Meta(ge=2, le=MAX_COUNT)]
    mean: bytes


class _Row(msgspec.Struct):
    label: messages.ClassName
    scale: Annotated[float, Meta(ge=0, le=MAX_VALUE)]
    values: bytes


class _Packing(msgspec.Struct):
    bits: WeightBits
    share: WeightShare
    columns: Annotated[int, Meta(ge=1, le=MAX_COLUMNS)]
    seed: Annotated[bytes, Meta(max_length=16)]

    def kept(self) -> Array:
        # From a hash, since NumPy's generators may differ between the device's version and the host's.
        return np.frombuffer(hashlib.shake_128(self.seed).digest(2 * self.columns), "<u2") < self.share * 2**16

    def pack(self, label: str, row: Array) -> _Row:
        values, top = row[self.kept()] / self.share, 2**self.bits - 1
        scale = float(np.abs(values).max(initial=0)) / (top / 2)
        dither = np.random.default_rng([*self.seed, *label.encode()]).random(len(values))
        levels = np.floor(values / (scale or 1) + top / 2 + dither).clip(0, top).astype(np.uint8)
        return _Row(label, scale, np.packbits(np.unpackbits(levels[:, None], axis=1)[:, -self.bits :]).tobytes())

    def unpack(self, row: _Row) -> Array:
        count = int((kept := self.kept()).sum())
        if len(row.values) != -(-count * self.bits // 8):
            raise MessageError("the update has an empty or cut-off array")
        bits = np.unpackbits(np.frombuffer(row.values, np.uint8), count=count * self.bits).reshape(count, self.bits)
        values = np.zeros(self.columns, np.float32)
        values[kept] = bits @ 2 ** np.arange(self.bits)[::-1] - (2**self.bits - 1) / 2
        return _scaled(values, row.scale)


class _Update(msgspec.Struct, omit_defaults=True):
    store: messages.StoreId
    sequence: messages.Number
    withdrawals: messages.Number
    trunks: Digest
    started_from: messages.Number
    sums: Annotated[list[_Sum], Meta(max_length=names.MAX_CLASSES)]
    weights: Annotated[list[_Row], Meta(max_length=names.MAX_CLASSES)]
    packing: _Packing | None = None


@dataclass(frozen=True)
class Update:
    store: str
    sequence: int
    withdrawals: int  # groups ever withdrawn
    trunks: str
    started_from: int  # the release that the weights were tuned against, or 0
    sums: dict[str, tuple[int, Array]]  # by class: patients, and their mean features
    weights: dict[str, Array]  # a row for each class of that release, or none

    def encode(self, bits: int = 8, share: float = 1) -> bytes:
        sums = [_Sum(label, count, mean.astype("<f2").tobytes()) for label, (count, mean) in self.sums.items()]
        packing = None
        if self.weights and (bits, share) != (8, 1):
            seed = hashlib.shake_128(f"{self.store} {self.started_from}".encode()).digest(8)
            packing = _Packing(bits, share, max(map(len, self.weights.values())), seed)
        rows = [(packing.pack if packing else _int8)(label, row) for label, row in self.weights.items()]
        header = self.store, self.sequence, self.withdrawals, self.trunks, self.started_from
        return msgspec.msgpack.encode(_Update(*header, sums, rows, packing))

    @classmethod
    def decode(cls, payload: bytes) -> "Update":
        wire = messages.decode(payload, _Update, packed=True)
        for labels in (tuple(entry.label for entry in wire.sums), tuple(row.label for row in wire.weights)):
            try:
                if names.distinct(map(names.checked, labels)) != labels:
                    raise MessageError("the update has repeated or untidy class names")
            except LabelError as error:
                raise MessageError(f"malformed update: {brief(error)}") from error
        sums = {entry.label: (entry.count, _numbers(entry.mean, "<f2", 1)) for entry in wire.sums}
        weights = {
            row.label: wire.packing.unpack(row) if wire.packing else _numbers(row.values, "i1", row.scale)
            for row in wire.weights
        }
        return cls(wire.store, wire.sequence, wire.withdrawals, wire.trunks, wire.started_from, sums, weights)

    def check_shapes(self, features: int, members: int) -> None:
        if any(len(mean) != features for _, mean in self.sums.values()):
            raise MessageError(f"the update's class means do not have {features} features")
        if any(len(row) != features + members for row in self.weights.values()):
            raise MessageError(f"the update's weights do not have {features + members} columns")


def _int8(label: str, row: Array) -> _Row:
    scale = float(np.abs(row).max()) / 127
    return _Row(label, scale, np.rint(row / (scale or 1)).astype(np.int8).tobytes())


def _numbers(data: bytes, dtype: str, scale: float) -> Array:
    if not data or len(data) % np.dtype(dtype).itemsize:
        raise MessageError("the update has an empty or cut-off array")
    return _scaled(np.frombuffer(data, dtype).astype(np.float32), scale)


def _scaled(values: Array, scale: float) -> Array:
    if not (np.isfinite(values).all() and float(np.abs(values).max()) * scale <= MAX_VALUE):
        raise MessageError("the update holds NaN, infinite or absurdly large numbers")
    return values * np.float32(scale)
