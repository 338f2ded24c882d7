"""The ONNX graph under construction, which each op adds its nodes and its state to."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto

from gruserve.bundle import Array, Tensor, next_name
from gruserve.conversion.graph.shapes import BATCH, Dim, Length, TensorType
from gruserve.conversion.onnx.builder import Builder

OPSET = 18
IR_VERSION = 8


class LooksAhead(Exception):
    """Why an op can't stream, as the rest of a sentence that starts with the layer's name."""


@dataclass(frozen=True)
class Wire:
    name: str
    type: TensorType


class Lowering(Builder):
    """`streams`: whether ops keep state between calls. `for_cuda`: whether only what cuDNN runs may be fused."""

    def __init__(self, taken: Iterable[str], *, streams: bool, for_cuda: bool = False, opset: int = OPSET) -> None:
        super().__init__(GraphProto(), opset, set(taken))
        self.streams = streams
        self.for_cuda = for_cuda
        self.layer = ""
        self.result_types: list[TensorType] = []
        self.constants: dict[str, Array] = {}
        self.states: list[Tensor] = []
        self.state_names: dict[str, list[str]] = {}
        self.carried: dict[str, str] = {}
        self.timed_inputs: dict[tuple[int, int], Wire] = {}
        self.counters: dict[tuple[int, int], tuple[str, str]] = {}
        self.progress: dict[Length, Any] = {}
        self._uses: Counter[str] = Counter()
        self._known: dict[object, str] = {}

    def fresh(self, hint: str) -> str:
        return self.name(f"{self.layer}/{hint}")

    def size(self, x: str, axis: int) -> str:
        return self.op("Shape", x, start=axis, end=axis + 1) if self.opset >= 15 else super().size(x, axis)

    def rows(self) -> str:
        """The size of the batch, as int64 [1]."""
        given = next(iter(self.timed_inputs.values()))
        return self.size(given.name, given.type.shape.index(BATCH))

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        """Stays an array until the file is written, and belongs to the outermost graph."""
        array = np.asarray(value, dtype)
        key = (array.dtype.name, array.shape, array.tobytes()) if array.size <= 8 else id(array)
        if key not in self._known:
            self._known[key] = self.fresh("constant")
            self.constants[self._known[key]] = array
        return self._known[key]

    def state(self, role: str, dtype: str, shape: Sequence[Dim], owner: str | None = None) -> str:
        """Declares a state [batch, *shape], zero at the start, and gives its name. `carry` must follow."""
        sizes = [dim for dim in shape if isinstance(dim, int)]
        if len(sizes) < len(shape):
            raise LooksAhead("would need a state of no fixed size")
        owner = self.layer if owner is None else owner
        stem = name = re.sub(r"\W+", "_", f"{owner}_{role}", flags=re.ASCII).lstrip("_")
        if role in ("h", "c") and self.state_names.get(owner):
            stem = name = self.state_names[owner].pop(0)
        while {name, next_name(name)} & self.taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem] + 1}"
        self.taken |= {name, next_name(name)}
        self.states.append(Tensor(name, dtype, ("batch", *sizes)))  # type: ignore[arg-type]
        return name

    def carry(self, state: str, value: str) -> str:
        self.carried[state] = value
        return value
