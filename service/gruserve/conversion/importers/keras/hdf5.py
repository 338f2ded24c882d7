"""Reads HDF5 without leaving the file, loading a plug-in, or unpacking more than the file can plausibly hold."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import h5py
import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.importers.keras.documents import Damaged, Unreadable

MAX_OBJECTS = 50_000
MAX_DEPTH = 64
MAX_UNPACKED_BYTES = 8 * 2**30
MAX_EXPANSION = 100
FREE_BYTES = 64 * 2**20
_HEAP = b"GCOL\x01\x00\x00\x00"
_HEAP_ITEM = struct.Struct("<H6xQ")
_BLOCK_BYTES = 2**22
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}


class Allowance:
    """How many more bytes may be unpacked from a checkpoint of a given size."""

    def __init__(self, stored_bytes: int) -> None:
        self.stored_bytes = stored_bytes
        self.limit = min(MAX_UNPACKED_BYTES, FREE_BYTES + MAX_EXPANSION * stored_bytes)
        self.spent = 0

    def spend(self, count: int) -> None:
        self.spent += count
        if self.spent > self.limit:
            raise Unreadable(
                f"would unpack from {self.stored_bytes:,} bytes to {self.spent:,} or more, past the limit of "
                f"{self.limit:,} ({MAX_EXPANSION} times its size, and at most {MAX_UNPACKED_BYTES // 2**30} GiB)"
            )


class Hdf5:
    def __init__(self, file: h5py.File, allowance: Allowance) -> None:
        self._file = file
        self._allowance = allowance
        self.paths = _hard_links(file)

    def has(self, path: str) -> bool:
        return path in self._file

    def is_array(self, path: str) -> bool:
        return isinstance(self._file[path], h5py.Dataset)

    def text(self, path: str, name: str) -> str | None:
        value = self._file[path].attrs.get(name)
        return None if value is None else _text(value)

    def names(self, path: str, name: str) -> list[str] | None:
        """Keras splits a list that is too long for one attribute into NAME0, NAME1, ..."""
        attributes = self._file[path].attrs
        if name in attributes:
            return [_text(item) for item in attributes[name]]
        chunks: list[Any] = []
        while f"{name}{len(chunks)}" in attributes:
            chunks.append(attributes[f"{name}{len(chunks)}"])
        return [_text(item) for chunk in chunks for item in chunk] if chunks else None

    def array(self, path: str) -> Array:
        dataset = self._file[path]
        self._check_storage(dataset)
        if dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2 and self.text(path, "dtype") == "bfloat16":
            return widen_bfloat16(np.asarray(dataset[()]))
        if dataset.dtype.kind not in "biufc":
            raise Unreadable(f"stores {path!r} as {dataset.dtype}, not as numbers")
        return np.asarray(dataset[()], dataset.dtype.newbyteorder("="))

    def _check_storage(self, dataset: h5py.Dataset) -> None:
        name = dataset.name
        layout = dataset.id.get_create_plist()
        if layout.get_external_count() or dataset.is_virtual:
            raise Unreadable(f"keeps {name!r} in an external file, which is never read")
        if any(layout.get_filter(i)[0] not in _BUILT_IN_FILTERS for i in range(layout.get_nfilters())):
            raise Unreadable(f"packs {name!r} with an HDF5 filter plug-in, which is never loaded")
        chunk_bytes = int(np.prod(dataset.chunks, dtype=object)) * dataset.dtype.itemsize if dataset.chunks else 0
        self._allowance.spend(max(int(np.prod(dataset.shape, dtype=object)) * dataset.dtype.itemsize, chunk_bytes))
        is_whole = dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
        if dataset.size and not is_whole:
            raise Damaged(f"is incomplete: the values of {name!r} were never written")


@contextmanager
def open_hdf5(stream: IO[bytes], allowance: Allowance) -> Iterator[Hdf5]:
    """From a stream, the library takes no lock, and has no path beside which to look for other files."""
    _check_heaps(stream)
    with h5py.File(stream, "r") as file:
        yield Hdf5(file, allowance)


def widen_bfloat16(raw: Array) -> Array:
    widened: Array = np.asarray(raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return widened


def _check_heaps(stream: IO[bytes]) -> None:
    """The HDF5 library loops for ever over a heap of strings with a hole of zeros, as a broken copy leaves."""
    for start in range(0, stream.seek(0, 2), _BLOCK_BYTES):
        stream.seek(start)
        block = stream.read(_BLOCK_BYTES + len(_HEAP) - 1)
        for found in re.finditer(_HEAP, block):
            _check_heap(stream, start + found.start())


def _check_heap(stream: IO[bytes], start: int) -> None:
    def read_item(position: int) -> tuple[int, int]:
        stream.seek(position)
        return _HEAP_ITEM.unpack(stream.read(_HEAP_ITEM.size))

    end, position = start + read_item(start)[1], start + _HEAP_ITEM.size
    while position + _HEAP_ITEM.size <= end:
        number, size = read_item(position)
        # Item 0 is the free space, whose size includes its header.
        step = _HEAP_ITEM.size + -(-size // 8) * 8 if number else size
        if step < _HEAP_ITEM.size or position + step > end:
            raise Damaged(f"is damaged: its heap of strings breaks off at byte {position:,}")
        position += step


def _hard_links(file: h5py.File) -> list[str]:
    paths: list[str] = []

    def visit(name: bytes, info: Any) -> str | None:
        path = name.decode(errors="replace")
        if info.type != h5py.h5l.TYPE_HARD:
            kind = "a soft" if info.type == h5py.h5l.TYPE_SOFT else "an external"
            return f"holds {kind} link at {path!r}, which is never followed"
        if path.count("/") >= MAX_DEPTH:
            return f"nests groups deeper than the limit of {MAX_DEPTH}"
        paths.append(path)
        return f"holds more objects than the limit of {MAX_OBJECTS:,}" if len(paths) > MAX_OBJECTS else None

    if problem := file.id.links.visit(visit, info=True):
        raise Unreadable(problem)
    return paths


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
