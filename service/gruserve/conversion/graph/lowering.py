"""The ONNX graph under construction, which each op adds its nodes and its state to."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, helper

from gruserve.bundle import Array, Tensor, next_name
from gruserve.conversion.graph.shapes import Dim, Length, TensorType

OPSET = 18
END = 2**63 - 1


class LooksAhead(Exception):
    """Why an op can't stream, as the rest of a sentence that starts with the layer's name."""


@dataclass(frozen=True)
class Wire:
    name: str
    type: TensorType


def onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Lowering:
    """`streams`: whether ops keep state between calls. `for_cuda`: whether only what cuDNN runs may be fused."""

    def __init__(self, taken: Sequence[str], *, streams: bool, for_cuda: bool = False) -> None:
        self.streams = streams
        self.for_cuda = for_cuda
        self.layer = ""
        self.result_types: list[TensorType] = []
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.states: list[Tensor] = []
        self.carried: dict[str, str] = {}
        self.timed_inputs: dict[tuple[int, int], Wire] = {}
        self.counters: dict[tuple[int, int], tuple[str, str]] = {}
        self.progress: dict[Length, Any] = {}
        self._taken = set(taken)
        self._uses: Counter[str] = Counter()
        self._known: dict[object, str] = {}

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """Collects the nodes that are added meanwhile. Their constants stay in the outer graph."""
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def fresh(self, hint: str) -> str:
        stem = f"{self.layer}/{hint}"
        self._uses[stem] += 1
        name = f"{stem}:{self._uses[stem]}"
        return self.fresh(hint) if name in self._taken else name

    def multi(self, op_type: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        names = [self.fresh(op_type) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, name=names[0], **attributes))
        return names

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.multi(op_type, inputs, 1, **attributes)[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        array = np.asarray(value, dtype)
        key = (array.dtype.name, array.shape, array.tobytes()) if array.size <= 8 else id(array)
        if key not in self._known:
            self._known[key] = self.fresh("constant")
            self.constants[self._known[key]] = array
        return self._known[key]

    def ints(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def state(self, role: str, dtype: str, shape: Sequence[Dim], owner: str | None = None) -> str:
        """Declares a state [batch, *shape], zero at the start, and gives its name. `carry` must follow."""
        sizes = [dim for dim in shape if isinstance(dim, int)]
        if len(sizes) < len(shape):
            raise LooksAhead("would need a state of no fixed size")
        stem = name = re.sub(r"\W+", "_", f"{owner or self.layer}_{role}", flags=re.ASCII).lstrip("_")
        while {name, next_name(name)} & self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem] + 1}"
        self._taken |= {name, next_name(name)}
        self.states.append(Tensor(name, dtype, ("batch", *sizes)))  # type: ignore[arg-type]
        return name

    def carry(self, state: str, value: str) -> str:
        self.carried[state] = value
        return value

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.op("Cast", x, to=onnx_type(dtype))

    def transpose(self, x: str, *order: int) -> str:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=order)

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.op("Unsqueeze", x, self.ints(*axes)) if axes else x

    def squeeze(self, x: str, *axes: int) -> str:
        return self.op("Squeeze", x, self.ints(*axes))

    def slice(self, x: str, axis: int, start: int, stop: int = END, step: int = 1) -> str:
        return self.op("Slice", x, self.ints(start), self.ints(stop), self.ints(axis), self.ints(step))

    def size(self, x: str, axis: int) -> str:
        """The length of an axis, as int64 [1]."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def arange(self, size: str) -> str:
        """0, 1, ... below `size`, an int64 [1]."""
        return self.op("Range", self.constant(0, np.int64), self.squeeze(size, 0), self.constant(1, np.int64))

    def where(self, condition: str, yes: str, no: str, dtype: str) -> str:
        if dtype == "bool":  # onnxruntime has no Where for booleans.
            return self.op("Or", self.op("And", condition, yes), self.op("And", self.op("Not", condition), no))
        return self.op("Where", condition, yes, no)
