"""What the rules for operators work with: tensors, and numbers that follow the sizes of the inputs.

A module is recorded at several sizes. A number that differs between the recordings is explained by a size that differs
in the same way, and is worked out from that in the graph.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import torch
from onnx import GraphProto

from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.formulas import Formula

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
RANDOM = "draws random numbers, so no answer could be checked or repeated; leave that out when not self.training"


def rule(names: str) -> Callable[[Rule], Rule]:
    """A rule takes the writer, and the operator's arguments by name. It gives a name or a Value for each result."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Untranslatable(Exception):
    """The message completes a sentence about a line of code."""


class FixedSize(Exception):
    """The graph can't follow a number that had these values in the recordings."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values = values


@dataclass(frozen=True)
class Varying:
    """A number, by its value in each recording. Any use as a plain number fixes the sizes that it follows."""

    values: tuple[Any, ...]

    def _as_number(self, *other: object) -> Any:
        raise FixedSize(self.values)

    __index__ = __int__ = __float__ = __lt__ = __gt__ = __le__ = __ge__ = __mod__ = __floordiv__ = _as_number
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _as_number


Size = int | Varying


def number(values: Sequence[Any]) -> Any:
    return values[0] if all(each == values[0] or each != each for each in values) else Varying(tuple(values))


def difference(one: Size, other: Size) -> Size:
    count = max(len(each.values) if isinstance(each, Varying) else 1 for each in (one, other))
    columns = (each.values if isinstance(each, Varying) else (each,) * count for each in (one, other))
    size: Size = number([a - b for a, b in zip(*columns, strict=True)])
    return size


def dtype_of(tensor: Any) -> np.dtype[Any]:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


@dataclass(eq=False)
class Value:
    """A tensor of the graph. Without a name or parts it is a constant, and `tensor` is its value.

    parts: the real and the imaginary one. notes: what a rule knows of it, for a later rule.
    """

    tensor: Any
    shape: tuple[Size, ...]
    name: str = ""
    parts: "tuple[Value, Value] | None" = None
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_constant(self) -> bool:
        return not self.name and not self.parts

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.tensor)

    def array(self) -> Any:
        if not self.is_constant:
            raise Untranslatable("computes a layer's weights from its input")
        return self.tensor.resolve_conj().resolve_neg().numpy()


class Writer(Builder):
    """results: those of the operator whose rule is running, with no names yet. result: the first of them.

    simplifies_packing: whether packed rows keep their order, and are unpacked to the length that they came with.
    """

    def __init__(self, opset: int, taken: set[str], simplifies_packing: bool) -> None:
        super().__init__(GraphProto(name="forward"), opset, taken)
        self.simplifies_packing = simplifies_packing
        self.results: list[Value] = []
        self.result = Value(None, ())
        self.sizes: dict[Varying, Callable[[], str]] = {}
        self._written: dict[object, str] = {}

    def once(self, key: object, write: Callable[[], str]) -> str:
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]

    @property
    def f(self) -> Formula:
        return Formula(self, self.result.dtype)

    def named(self, name: str, shape: Sequence[Size] | None = None, **notes: Any) -> Value:
        return Value(self.result.tensor, self.result.shape if shape is None else tuple(shape), name, notes=notes)

    def like(self, x: Any) -> str:
        """In the type of the result."""
        return self.of(x, self.result.dtype)

    def of(self, x: Any, dtype: Any = None) -> str:  # type: ignore[override]
        """The name of a tensor or a number."""
        if isinstance(x, Varying):
            name = self.once(("scalar", x), lambda: self.squeeze(self.follow(x), 0))
            return self.cast(name, dtype) if dtype not in (None, np.asarray(x.values).dtype) else name
        if not isinstance(x, Value):
            with np.errstate(over="ignore"):
                return self.constant(np.asarray(x).astype(dtype or np.asarray(x).dtype))
        dtype = x.dtype if dtype is None else np.dtype(dtype)
        if x.is_constant:
            return self.once((x, dtype), lambda: self.constant(x.array().astype(dtype)))
        return x.name if dtype == x.dtype else self.cast(x.name, dtype)

    def vector(self, sizes: Sequence[Size]) -> str:
        if not any(isinstance(size, Varying) for size in sizes):
            return self.constant(np.array(sizes), np.int64)
        return self.shape(*(self.follow(size) if isinstance(size, Varying) else size for size in sizes))

    def filled(self, value: Any, sizes: Sequence[Size]) -> str:
        return self.op("Expand", self.like(value), self.vector(sizes))

    def common(self, *operands: Any) -> list[str]:
        """In the type in which PyTorch would compare them."""
        examples = (
            x.tensor if isinstance(x, Value) else x.values[0] if isinstance(x, Varying) else x for x in operands
        )
        dtype = dtype_of(torch.empty(0, dtype=torch.result_type(*examples)))
        return [self.of(x, dtype) for x in operands]

    def follow(self, wanted: Varying) -> str:
        """The number, with the shape [1]."""
        found = self.sizes.get(wanted) or next(_Explanations(self, wanted.values).all(), None)
        if found is None:
            raise FixedSize(wanted.values)
        return self.once(wanted, found)


class _Explanations:
    """Ways to work a number out from the known sizes, the plainest first."""

    def __init__(self, b: Writer, wanted: tuple[Any, ...]) -> None:
        self.b, self.wanted = b, np.array(wanted)
        self.known = [(np.array(size.values), size) for size in b.sizes]

    def all(self) -> Iterator[Callable[[], str]]:
        if self.wanted.dtype.kind == "f":
            yield from self._powers()
        if self.wanted.dtype.kind not in "if" or (self.wanted != np.round(self.wanted)).any():
            return
        for values, op, operands in self._terms():
            moved = int(np.abs(values - values[0]).argmax())
            times = int(self.wanted[moved] - self.wanted[0]) // int(values[moved] - values[0] or 1)
            plus = int(self.wanted[0] - times * values[0])
            if (times * values + plus == self.wanted).all():
                yield lambda op=op, operands=operands, times=times, plus=plus: self._linear(op, operands, times, plus)  # type: ignore[misc]

    def _terms(self) -> Iterator[tuple[Any, str, list[Any]]]:
        yield from ((values, "", [size]) for values, size in self.known)
        for (one, first), (other, second) in combinations(self.known, 2):
            for op, values in (("Mul", one * other), ("Add", one + other), ("Sub", one - other)):
                yield values, op, [first, second]
        moved = self.wanted - self.wanted[0]
        for values, size in self.known:
            # A number that moves with a size, but only so far.
            highest, lowest = (int(values[0] + end) for end in (moved.max(), moved.min()))
            yield np.minimum(values, highest), "Min", [size, highest]
            yield np.maximum(values, lowest), "Max", [size, lowest]
        for values, size in self.known:
            # Some step would explain any one outlier, so several sizes must reach it.
            for step in range(2, min(int(np.unique(values)[-3:][0]), 1024) + 1):
                yield values // step, "Div", [size, step]
                yield (values + step - 1) // step, "Div", [size, step, step - 1]
                yield values % step, "Mod", [size, step]
                yield -values % step, "Mod", [size, -step]

    def _linear(self, op: str, operands: list[Any], times: int, plus: int) -> str:
        b = self.b
        x, *others = (b.follow(each) if isinstance(each, Varying) else b.ints(each) for each in operands)
        x = b.op("Add", x, others.pop()) if len(others) > 1 else x
        x = b.op(op, x, *others) if op else x
        x = b.op("Neg", x) if op == "Mod" and operands[1] < 0 else x
        x = b.op("Mul", x, b.ints(times)) if times != 1 else x
        x = b.op("Add", x, b.ints(plus)) if plus else x
        return b.cast(x, np.float64) if self.wanted.dtype.kind == "f" else x

    def _powers(self) -> Iterator[Callable[[], str]]:
        f = Formula(self.b, np.float64)
        for values, size in self.known:
            for power in (-1.0, 0.5, -0.5, 1.0):
                factors = self.wanted / np.maximum(values, 1) ** power
                if all(math.isclose(factor, factors[0], rel_tol=1e-6) for factor in factors):
                    length = self.b.cast(self.b.follow(size), np.float64)
                    length = length if power == 1 else f("Pow", length, power)
                    yield lambda length=length, factor=factors[0]: length if factor == 1 else f("Mul", length, factor)  # type: ignore[misc]
