"""How a model's tensors lie in the columns of a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gruserve.bundle import Array, Tensor
from gruserve.bundle.axes import axis_in, feature_axis, frame_axis
from gruserve.engine.codec import Codec
from gruserve.engine.top import top_of
from gruserve.errors import BadInput, Refusal


@dataclass(frozen=True)
class InputColumns:
    """`part` is where its values lie in a row; `shape` is that of one frame; `axis` is where frames run, if they do."""

    tensor: Tensor
    part: slice
    shape: tuple[int, ...]
    axis: int | None
    names: tuple[str, ...]
    text: bool
    whole_text: bool
    gaps: bool

    @property
    def kind(self) -> str:
        return "text" if self.text else "number or gap" if self.gaps else "number"

    def by_frame(self, rows: Sequence[Sequence[Any]]) -> Array:
        """With its frames first, if it has any."""
        array: Array = self.value(rows)
        return np.moveaxis(array, self.axis, 0) if self.axis else array

    def value(self, rows: Sequence[Sequence[Any]]) -> Any:
        """Without a batch axis. An input with no frames comes from the first row."""
        if self.whole_text:
            return rows[0][self.part.start]
        array = np.array([row[self.part] for row in rows], object if self.text else np.float64)
        array = array.reshape(len(rows), *self.shape)
        if self.tensor.dtype == "bool":
            if not np.isin(array, (0, 1)).all():
                raise BadInput(f"input {self.tensor.name!r} must hold true or false, or 1 or 0")
            array = array.astype(bool)
        if self.axis is None:
            return array[0, ...]
        return np.moveaxis(array, 0, self.axis) if self.axis else array


def input_columns(codec: Codec) -> list[InputColumns]:
    found, start = [], 0
    for tensor in codec.signature.inputs:
        listed = codec.describe(tensor)
        text, axis = bool(listed.get("text")), frame_axis(tensor)
        # A row holds one token of a lookup or of a vocabulary of words, and else a whole text.
        whole = text and tensor.name not in codec.looked_up and listed.get("tokens") != "words"
        shape = () if whole or "tokens" in listed else _frame_shape("input", tensor, axis)
        size = math.prod(shape)
        names = tuple(listed.get("features", ()))
        if len(names) != size:
            names = (tensor.name,) if size == 1 and len(codec.signature.inputs) > 1 else ()
        unbatched = None if whole or axis is None else axis_in(tensor, axis, len(tensor.shape) - 1)
        part = slice(start, start := start + size)
        found.append(InputColumns(tensor, part, shape, unbatched, names, text, whole, "gaps" in listed))
    if any(column.whole_text for column in found) and any(column.axis is not None for column in found):
        raise Refusal("the model takes both text and frames, which one table can't hold; use the server or the library")
    return found


class OutputColumns:
    """Each output gives its label, if it has labels, and then its values, or only the `top` highest and their names."""

    def __init__(self, codec: Codec, top: int | None = None) -> None:
        self._codec, self._top = codec, top
        self.titles: list[str] = []
        self._parts = []
        for tensor in codec.signature.outputs:
            listed = codec.describe(tensor)
            shape = _frame_shape("output", tensor, tensor.time_axis)
            names = listed.get("features") or listed.get("labels") or ()
            axis = feature_axis(tensor)
            label_count = math.prod(shape) // (1 if axis is None else int(tensor.shape[axis])) * ("labels" in listed)
            label = "label" if len(codec.signature.outputs) == 1 else f"{tensor.name}.label"
            size, is_topped = math.prod(shape), top and isinstance(last := tensor.shape[-1], int) and last > top
            self.titles += titles_of(label, label_count, ())
            if top and is_topped:
                size = size // shape[-1] * top
                self.titles += [
                    f"{tensor.name}.{kind}.{place + 1}" for kind in ("top", "score") for place in range(size)
                ]
            else:
                self.titles += titles_of(tensor.name, size, names)
            self._parts.append((tensor, label_count, size, is_topped))

    def cells(self, outputs: Mapping[str, Array], rows: int) -> list[list[str | None]]:
        """The cells for the last so many rows of a step. An output is empty on the rows that it has nothing for."""
        table: list[list[str | None]] = [[] for _ in range(rows)]
        labels = self._codec.labels(outputs)
        for tensor, label_count, size, is_topped in self._parts:
            if label_count:
                names = _by_frame(tensor, np.array(labels[tensor.name], object), label_count, labelled=True)
                _extend(table, names[-rows:].tolist(), label_count)
            arrays = [outputs[tensor.name]]
            if self._top and is_topped:
                indices, scores = top_of(arrays[0], self._top)
                arrays = [np.array(self._codec.names_of(tensor.name, indices) or indices), scores]
            for array in arrays:
                _extend(table, _by_frame(tensor, array, size)[-rows:].astype(str).tolist(), size)
        return table


def _by_frame(tensor: Tensor, array: Array, size: int, labelled: bool = False) -> Array:
    if tensor.time_axis is not None and array.size:
        axis = axis_in(tensor, tensor.time_axis, len(tensor.shape) - 1)
        classes = feature_axis(tensor)
        axis -= labelled and classes is not None and classes < tensor.time_axis
        array = np.moveaxis(array, axis, 0) if axis else array
    return array.reshape(-1, size)


def _extend(table: list[list[str | None]], last_rows: list[list[str]], width: int) -> None:
    missing = len(table) - len(last_rows)
    for index, cells in enumerate(table):
        cells += [None] * width if index < missing else last_rows[index - missing]


def _frame_shape(role: str, tensor: Tensor, axis: int | None) -> tuple[int, ...]:
    sizes = [size for index, size in enumerate(tensor.shape) if size != "batch" and index != axis]
    if not all(isinstance(size, int) for size in sizes) or tensor.dtype.startswith("complex"):
        problem = f"{role} {tensor.name!r} ({tensor.dtype}, {list(tensor.shape)}) does not fit the columns of a table"
        raise Refusal(f"{problem}; use the server or the library")
    return tuple(map(int, sizes))


def titles_of(name: str, count: int, parts: Sequence[str]) -> list[str]:
    if count == 1:
        return [name]
    return [f"{name}.{part}" for part in (parts if len(parts) == count else range(count))]
