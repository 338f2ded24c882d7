"""One session's tensors as a string of bytes, and many such strings as a batch.

A session keeps bytes, not a slot in a shared array: they join into a batch just as fast, and since they can't change,
a commit is one assignment, a fork copies nothing, and every store holds the same thing.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gruserve.bundle import Array, Tensor
from gruserve.engine.batches import Rows
from gruserve.engine.tensors import without_batch
from gruserve.errors import VersionMismatch

MAX_KEPT_PACKINGS = 256


def misfit() -> VersionMismatch:
    return VersionMismatch("what is stored of the session does not fit its model; delete it, and create a new one")


class Packing:
    """Tensors of known shapes without their batch axis, row-major and one after the other.

    tag: the lengths of their free axes, which is all that `Packings` needs to find this packing again.
    seed: for digests, so that the same bytes in other shapes are other input.
    """

    def __init__(self, tensors: Sequence[Tensor], lengths: tuple[int, ...], frames_axes: Sequence[int | None]) -> None:
        free = iter(lengths)
        self.tensors, self.lengths = tensors, lengths
        self.shapes = [tuple(a if isinstance(a, int) else next(free) for a in without_batch(t)) for t in tensors]
        self.tag = struct.pack(f"<{len(lengths)}I", *lengths)
        self.seed = zlib.crc32(self.tag)
        counts = [shape[axis] for shape, axis in zip(self.shapes, frames_axes, strict=True) if axis is not None]
        self.frames = counts[0] if counts else 0
        self.most_frames = max(counts, default=1)
        self.fields = [(t.name, np.dtype(t.dtype), shape) for t, shape in zip(tensors, self.shapes, strict=True)]
        self._record = np.dtype(self.fields)
        self.size = self._record.itemsize
        self._whole = np.dtype((np.void, self.size))
        self._fields = [(t.name, t.batch_axis) for t in tensors]
        self._lone = (tensors[0].name, self.shapes[0], np.dtype(tensors[0].dtype)) if len(tensors) == 1 else None

    def unpack(self, data: bytes) -> dict[str, Array]:
        if len(data) != self.size:
            raise misfit()
        if self._lone is not None:
            name, shape, dtype = self._lone
            return {name: np.ndarray(shape, dtype, data)}
        record: Array = np.ndarray((), self._record, data)
        return {name: record[name].copy() for name, _ in self._fields}

    def stack(self, rows: Sequence[bytes]) -> dict[str, Array]:
        """A tensor that has no batch axis comes from the only row."""
        records: Array = np.ndarray(len(rows), self._record, b"".join(rows))
        arrays = {}
        for name, axis in self._fields:
            array = records[name]
            if axis != 0:
                array = array[0, ...] if axis is None else np.moveaxis(array, 0, axis)
            arrays[name] = array if self._lone is not None and axis == 0 else array.copy()
        return arrays

    def stack_stored(self, rows: Sequence[bytes]) -> dict[str, Array]:
        """One row of another size would shift all those behind it."""
        if set(map(len, rows)) != {self.size}:
            raise misfit()
        return self.stack(rows)

    def unstack(self, arrays: Mapping[str, Any], count: int) -> list[bytes]:
        if not self.size:
            return [b""] * count
        records = np.empty(count, self._record)
        for name, axis in self._fields:
            records[name] = np.moveaxis(arrays[name], axis, 0) if axis else arrays[name]
        rows: list[Any] = np.ndarray(count, self._whole, records).tolist()
        return rows


class Packings:
    """The packings of some tensors, for whatever lengths their free axes take."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        shapes = [without_batch(tensor) for tensor in tensors]
        self.frames_axes = [shape.index("time") if "time" in shape else None for shape in shapes]
        self._free = [
            (tensor.name, axis, axis + (tensor.batch_axis is not None and tensor.batch_axis <= axis))
            for tensor, shape in zip(tensors, shapes, strict=True)
            for axis, length in enumerate(shape)
            if not isinstance(length, int)
        ]
        self.free_axes = len(self._free)
        self.tag_size = 4 * self.free_axes
        self._kept: dict[tuple[int, ...], Packing] = {}

    def of(self, lengths: tuple[int, ...]) -> Packing:
        if (packing := self._kept.get(lengths)) is None:
            if len(self._kept) >= MAX_KEPT_PACKINGS:
                self._kept.clear()
            packing = self._kept[lengths] = Packing(self.tensors, lengths, self.frames_axes)
        return packing

    def tagged(self, data: bytes, offset: int = 0) -> Packing:
        try:
            return self.of(struct.unpack_from(f"<{self.free_axes}I", data, offset))
        except (struct.error, ValueError):
            raise misfit() from None

    def pack(self, arrays: Mapping[str, Array]) -> tuple[Packing, bytes]:
        packing = self.of(tuple(arrays[name].shape[axis] for name, axis, _ in self._free))
        return packing, b"".join(arrays[t.name].astype(t.dtype, copy=False).tobytes() for t in self.tensors)

    def unstack(self, batch: Mapping[str, Rows], count: int) -> tuple[list[Packing], list[bytes]]:
        dense = {name: rows for name, rows in batch.items() if not isinstance(rows, list)}
        if len(dense) == len(batch):
            packing = self.of(tuple([dense[name].shape[axis] for name, _, axis in self._free]))
            return [packing] * count, packing.unstack(dense, count)
        columns = {t.name: np.moveaxis(dense[t.name], t.batch_axis or 0, 0) for t in self.tensors if t.name in dense}
        both = {**batch, **columns}
        packed = [self.pack({name: rows[index] for name, rows in both.items()}) for index in range(count)]
        return [packing for packing, _ in packed], [data for _, data in packed]


NOTHING = Packing((), (), ())
