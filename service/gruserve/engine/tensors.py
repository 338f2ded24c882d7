"""Reads one tensor strictly, from nested lists or from an array, and says exactly what is wrong with it."""

import struct
from collections.abc import Sequence
from itertools import chain, starmap
from typing import Any

import numpy as np

from gruserve.bundle import Array, Axis, Tensor
from gruserve.engine.limits import MAX_NESTING
from gruserve.errors import BadInput, TooLarge

STRUCT_CODES = {
    "bool": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint8": "B", "uint16": "H", "uint32": "I",
    "uint64": "Q", "float16": "e", "float32": "f", "float64": "d", "complex64": "f", "complex128": "d",
}  # fmt: skip
MANY_VALUES = 2**16
JSON_KINDS = {type(None): "null", str: "a string", dict: "an object", list: "a list", bool: "true or false"}


def without_batch(tensor: Tensor) -> tuple[Axis, ...]:
    return tuple(axis for axis in tensor.shape if axis != "batch")


def kind_of(value: Any) -> str:
    return JSON_KINDS.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def is_finite(array: Array) -> bool:
    if array.size > MANY_VALUES and array.dtype.kind == "f":
        # A finite sum shows it in one pass, with nothing written.
        with np.errstate(all="ignore"):
            if np.isfinite(np.einsum("i->", array.ravel())):
                return True
    # Searching the bytes takes a third of the time of .all() on a small array.
    return array.dtype.kind not in "fc" or 0 not in np.isfinite(array).tobytes()


def check_nesting(value: Any) -> None:
    for _ in range(MAX_NESTING):
        if not isinstance(value, list | dict) or not value:
            return
        value = value[0] if isinstance(value, list) else next(iter(value.values()))
    raise TooLarge(f"the body is nested deeper than the limit of {MAX_NESTING} levels")


class TensorReader:
    """`role` is how messages call the tensor: "input" or "state". gaps: whether it may hold null or NaN."""

    def __init__(
        self, role: str, tensor: Tensor, *, batched: bool, dtype: str | None = None, gaps: bool = False
    ) -> None:
        self._gaps = gaps
        may_be_filled = role == "input" and tensor.dtype.startswith("float") and tensor.vocabulary is None
        self._of_gaps = "; to fill gaps, set input.missing in model.toml" * may_be_filled
        self.tensor = tensor
        self.shape = tensor.shape if batched else without_batch(tensor)
        self.dtype = np.dtype(dtype or tensor.dtype)
        self._title = f"{role} {tensor.name!r}"
        self._code = STRUCT_CODES[self.dtype.name]
        self._listed_shape = (*self.shape, 2) if self.dtype.kind == "c" else self.shape
        self._fixed = [(axis, length) for axis, length in enumerate(self.shape) if isinstance(length, int)]

    def read(self, value: Any) -> Array:
        array = self._cast(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else self._pack(value)
        self.check_shape(array.shape)
        self.check_values(array)
        return array

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) != len(self.shape) or any(shape[axis] != length for axis, length in self._fixed):
            raise self._refusal(f"must have shape {self._expected}, but has {list(shape)}")
        if 0 in shape:
            missing = "rows" if self.shape[shape.index(0)] == "batch" else "frames"
            raise self._refusal(f"has no {missing}: it must have shape {self._expected}, but has {list(shape)}")

    def check_values(self, array: Array) -> None:
        if not is_finite(array) and (wrong := np.isinf(array) if self._gaps else ~np.isfinite(array)).any():
            way_out = self._of_gaps * bool(np.isnan(array[wrong][0]))
            raise self._misfit(array, wrong, f"finite {self.dtype} numbers (no NaN or infinity)", way_out)
        if self.dtype.kind == "b" and array.view(np.uint8).max() > 1:
            raise self._misfit(array.view(np.uint8), array.view(np.uint8) > 1, "bytes that are 0 or 1")
        if (size := self.tensor.vocabulary) is not None:
            outside = (array < 0) | (array >= size)
            if array.dtype.kind == "f":
                outside |= array != np.floor(array)
            if outside.any():
                raise self._misfit(array, outside, f"tokens of its vocabulary: whole numbers from 0 to {size - 1}")

    @property
    def _expected(self) -> str:
        return f"[{', '.join(map(str, self.shape))}]"

    def _refusal(self, problem: str) -> BadInput:
        return BadInput(f"{self._title} {problem}", tensor=self.tensor.name)

    def _misfit(self, array: Array, wrong: Array, wanted: str, way_out: str = "") -> BadInput:
        place = [int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape)]
        return self._refusal(f"must hold {wanted}, but has {array[tuple(place)]} at {place}{way_out}")

    def _cast(self, array: Array) -> Array:
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind not in {"b": "b", "c": "iufc"}.get(self.dtype.kind, "iuf"):
            raise self._refusal(f"must hold {self.dtype}, but holds {array.dtype}")
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
        if self.dtype.kind == "f" and is_finite(cast):
            return cast
        changed = cast != array if self.dtype.kind in "iu" else np.isfinite(cast) != np.isfinite(array)
        if changed.any():
            raise self._misfit(array, changed, f"numbers that fit {self.dtype}")
        return cast

    def _pack(self, value: Any) -> Array:
        shape = first_lengths(value)
        if len(shape) == len(self._listed_shape) and shape[-1:] != [0]:
            array = self._pack_quickly(value, shape) if shape else None
            if array is None:
                numbers: list[Any] = []
                self._walk(value, shape, [], numbers)
                array = np.frombuffer(struct.pack(f"<{len(numbers)}{self._code}", *numbers), self.dtype)
            return array.reshape(shape[: len(self.shape)])
        check_nesting(value)
        if shape[-1:] == [0]:
            missing = "rows" if self.shape[len(shape) - 1 : len(shape)] == ("batch",) else "frames"
            raise self._refusal(f"has no {missing}: it must have shape {self._expected}, but has {shape}")
        pairs = " of [real, imaginary] pairs" if self.dtype.kind == "c" else ""
        found = f"has {shape}" if shape else f"is {kind_of(value)}"
        raise self._refusal(f"must have shape {self._expected}{pairs}, but {found}")

    def _pack_quickly(self, value: Any, shape: list[int]) -> Array | None:
        """None where something is unusual, for `_walk` to look into."""
        if self.dtype.kind == "c" and shape[-1] != 2:
            raise self._refusal(f"must hold [real, imaginary] pairs, but has shape {shape}")
        lists = [value]
        try:
            for length in shape[:-1]:
                if set(map(list.__len__, lists)) != {length}:
                    return None
                lists = list(chain.from_iterable(lists))
            packed = b"".join(starmap(struct.Struct(f"<{shape[-1]}{self._code}").pack, lists))
        except (TypeError, OverflowError, struct.error):
            return None
        numbers = np.frombuffer(packed, self._code)
        if self.dtype.kind == "b":
            strict = set(map(type, chain.from_iterable(lists))) == {bool}
        else:
            # struct takes true and false for 1 and 0, so types need a look only where those occur.
            suspect = ((numbers == 0) | (numbers == 1)).any()
            strict = not suspect or bool not in set(map(type, chain.from_iterable(lists)))
        return numbers.view(self.dtype) if strict else None

    def _walk(self, value: Any, shape: list[int], place: list[int], numbers: list[Any]) -> None:
        if len(place) == len(shape):
            numbers.append(self._number(value, place))
            return
        if not isinstance(value, list) or len(value) != shape[len(place)]:
            found = f"a list of {len(value)}" if isinstance(value, list) else kind_of(value)
            problem = f"has {found} at {place} and a list of {shape[len(place)]} beside it"
            raise self._refusal(f"must have shape {self._expected}, but {problem}")
        for index, item in enumerate(value):
            self._walk(item, shape, [*place, index], numbers)

    def _number(self, value: Any, place: list[int]) -> Any:
        if self.dtype.kind == "b":
            if isinstance(value, bool):
                return value
            raise self._refusal(f"must hold true or false, but has {kind_of(value)} at {place}")
        if value is None and self._gaps:
            return np.nan
        if isinstance(value, bool) or not isinstance(value, int | float):
            way_out = self._of_gaps * (value is None)
            raise self._refusal(f"must hold {self.dtype} numbers, but has {kind_of(value)} at {place}{way_out}")
        if self.dtype.kind in "iu" and isinstance(value, float):
            if not value.is_integer():
                raise self._refusal(f"must hold whole numbers ({self.dtype}), but has {value} at {place}")
            value = int(value)
        try:
            struct.pack(f"<{self._code}", value)
        except (OverflowError, struct.error):
            problem = f"must hold numbers that fit {self.dtype}, but has {value!s:.40} at {place}"
            raise self._refusal(problem) from None
        return value


def first_lengths(value: Any) -> list[int]:
    lengths = []
    while isinstance(value, list):
        lengths.append(len(value))
        value = value[0] if value else None
    return lengths
