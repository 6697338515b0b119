"""An update: all that a device has to contribute. MessagePack, with class means in float16 and weights in int8."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Digest
from dermedge.errors import LabelError, MessageError
from dermedge.fleet import messages

MAX_COUNT = 1_000_000
MAX_VALUE = 1000.0  # of a mean or a weight; real ones stay under 3


class _Sum(msgspec.Struct):
    label: str
    count: Annotated[int, Meta(ge=2, le=MAX_COUNT)]
    mean: bytes


class _Row(msgspec.Struct):
    label: str
    scale: Annotated[float, Meta(ge=0, le=MAX_VALUE)]
    values: bytes


class _Update(msgspec.Struct):
    store: messages.StoreId
    sequence: messages.Number
    withdrawals: messages.Number
    trunks: Digest
    started_from: messages.Number
    sums: Annotated[list[_Sum], Meta(max_length=names.MAX_CLASSES)]
    weights: Annotated[list[_Row], Meta(max_length=names.MAX_CLASSES)]


@dataclass(frozen=True)
class Update:
    store: str
    sequence: int
    withdrawals: int  # groups ever withdrawn
    trunks: str
    started_from: int  # the release that the weights were tuned against, or 0
    sums: dict[str, tuple[int, Array]]  # by class: patients, and their mean features
    weights: dict[str, Array]  # a row for each class of that release, or none

    def encode(self) -> bytes:
        sums = [_Sum(label, count, mean.astype("<f2").tobytes()) for label, (count, mean) in self.sums.items()]
        rows = []
        for label, row in self.weights.items():
            scale = float(np.abs(row).max()) / 127
            rows.append(_Row(label, scale, np.rint(row / (scale or 1)).astype(np.int8).tobytes()))
        wire = _Update(self.store, self.sequence, self.withdrawals, self.trunks, self.started_from, sums, rows)
        return msgspec.msgpack.encode(wire)

    @classmethod
    def decode(cls, payload: bytes) -> "Update":
        wire = messages.decode(payload, _Update, packed=True)
        for labels in (tuple(entry.label for entry in wire.sums), tuple(row.label for row in wire.weights)):
            try:
                if names.distinct(map(names.checked, labels)) != labels:
                    raise MessageError("the update has repeated or untidy class names")
            except LabelError as error:
                raise MessageError(f"malformed update: {error}") from error
        sums = {entry.label: (entry.count, _numbers(entry.mean, "<f2", 1)) for entry in wire.sums}
        weights = {row.label: _numbers(row.values, "i1", row.scale) for row in wire.weights}
        return cls(wire.store, wire.sequence, wire.withdrawals, wire.trunks, wire.started_from, sums, weights)

    def check_shapes(self, features: int, members: int) -> None:
        if any(len(mean) != features for _, mean in self.sums.values()):
            raise MessageError(f"the update's class means do not have {features} features")
        if any(len(row) != features + members for row in self.weights.values()):
            raise MessageError(f"the update's weights do not have {features + members} columns")


def _numbers(data: bytes, dtype: str, scale: float) -> Array:
    if not data or len(data) % np.dtype(dtype).itemsize:
        raise MessageError("the update has an empty or cut-off array")
    values = np.frombuffer(data, dtype).astype(np.float32)
    if not (np.isfinite(values).all() and float(np.abs(values).max()) * scale <= MAX_VALUE):
        raise MessageError("the update holds NaN, infinite or absurdly large numbers")
    return values * np.float32(scale)
