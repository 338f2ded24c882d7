"""Runs graphs on onnxruntime, in whichever process calls it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, numpy_helper

from gruserve.bundle import Array
from gruserve.conversion.onnx.runtime import open_session

_SMALL = 64


@dataclass(frozen=True)
class Seen:
    """What one tensor held in one run. value: if it is small. fill: if all its elements are equal.

    hop: if its rows are the places of windows that lie so far apart, from 0 on.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    value: Array | None = None
    fill: Any = None
    hop: int = 0

    @classmethod
    def of(cls, array: Array) -> "Seen":
        uniform = array.size and (array == array.flat[0]).all()
        small = array if array.size <= _SMALL else None
        return cls(array.shape, array.dtype, small, array.flat[0] if uniform else None, _hop(array))


def _hop(array: Array) -> int:
    if array.dtype.kind != "i" or array.ndim != 2 or min(array.shape) < 2:
        return 0
    starts, places = np.arange(len(array))[:, None], np.arange(array.shape[1])
    return max(int(array[1, 0]), 0) if (array == starts * array[1, 0] + places).all() else 0


Trace = dict[str, Seen]


_recent_session = lru_cache(maxsize=2)(open_session)


def check_loads(model: bytes, scratch: Path, optimise: bool = True) -> None:
    _recent_session(model, scratch, optimise)


def run(model: bytes, scratch: Path, feeds: dict[str, Array]) -> list[Array]:
    outputs = _recent_session(model, scratch, True).run(None, feeds)
    if not all(isinstance(output, np.ndarray) for output in outputs):
        raise TypeError("an output is not a tensor; cut the graph before it with --outputs")
    return list(outputs)


def all_tensors(model: ModelProto, scratch: Path, feeds: dict[str, Array]) -> dict[str, Array]:
    """The inputs, and what each node of the outermost graph gives."""
    graph = model.graph
    listed = {value.name for value in graph.output}
    for name in (name for node in graph.node for name in node.output if name and name not in listed):
        graph.output.add(name=name)
    results = open_session(model.SerializeToString(), scratch, optimise=False).run(None, feeds)
    arrays = feeds | dict(zip((value.name for value in graph.output), results, strict=True))
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def trace(serialised: bytes, scratch: Path, feeds: dict[str, Array]) -> Trace:
    model = ModelProto.FromString(serialised)
    seen = {name: Seen.of(array) for name, array in all_tensors(model, scratch, feeds).items()}
    for tensor in model.graph.initializer:
        seen[tensor.name] = Seen.of(numpy_helper.to_array(tensor, str(scratch)))
    return seen
