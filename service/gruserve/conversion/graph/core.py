"""Ops, the values that flow between them, and the graph that they make."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import Dim, TensorType

T = TypeVar("T")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class Digested:
    """Each subclass is a frozen dataclass. It goes into a version as its fields and a name that never changes."""

    digest_name: ClassVar[str]

    def __init_subclass__(cls, digest_name: str = "") -> None:
        cls.digest_name = digest_name
        dataclass(frozen=True, eq=False)(cls)


class Op(Digested, ABC):
    """Masks are ordinary boolean operands. The fields are all that decides the answers.

    Each op names its own operands, which come as TensorTypes, arrays, Wires or Keras tensors.
    """

    keeps_values: ClassVar[bool] = False
    """Whether the op only moves the values of its first operand about."""

    reads_values: ClassVar[bool] = True
    """False if no frame's answer can depend on other frames through the op, as when it only measures a shape."""

    @abstractmethod
    def infer(self, *operands: Any, **_: Any) -> list[TensorType]: ...

    @abstractmethod
    def evaluate(self, *operands: Any, **_: Any) -> list[Array]:
        """The plain meaning of the op on whole sequences, in the precision of its operands."""

    @abstractmethod
    def lower(self, b: Lowering, *operands: Any, **_: Any) -> list[str]:
        """Raises LooksAhead if `b` streams and the op can't."""

    @abstractmethod
    def to_keras(self, keras: Any, *operands: Any, **_: Any) -> list[Any]:
        """The same on symbolic tensors, in stock Keras 3."""

    def sequence_length(self, *operands: TensorType) -> Dim | None:
        """The axis along which the op recurs, if it does."""
        return None

    def vocabulary(self) -> int | None:
        """The bound on the op's first operand, if that holds token ids."""
        return None

    def apply(self, *operands: Value) -> list[Value]:
        return self.giving(self.infer(*(operand.type for operand in operands)), *operands)

    def giving(self, types: Sequence[TensorType], *operands: Value, layer: str = "") -> list[Value]:
        """For a caller that knows the types of the results."""
        node = Node(self, operands, layer=layer)
        node.outputs = [Value(found, node) for found in types]
        return node.outputs

    def __call__(self, *operands: Value) -> Value:
        return self.apply(*operands)[0]


class StreamingOp(Op):
    """Made only to be lowered with state. It is in no version, and its source is what it is checked against."""

    def infer(self, *operands: Any, **_: Any) -> list[TensorType]:
        raise TypeError(f"{type(self).__name__} is given the types of its results")

    def evaluate(self, *operands: Any, **_: Any) -> list[Array]:
        raise TypeError(f"{type(self).__name__} is only lowered")

    def to_keras(self, keras: Any, *operands: Any, **_: Any) -> list[Any]:
        raise TypeError(f"{type(self).__name__} is only lowered")


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    operands: tuple[Value, ...]
    outputs: list[Value] = field(default_factory=list)
    layer: str = ""

    def summaries(self, known: set[Value]) -> list[Value]:
        """The outputs that stand for all the frames so far, and so change with each new one."""
        from_frames = any(operand.type.time_axes or operand in known for operand in self.operands)
        return [value for value in self.outputs if from_frames and self.op.reads_values and not value.type.time_axes]


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An output of `node`, or an input of the graph."""

    type: TensorType
    node: Node | None = None

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank


def nodes_behind(values: Iterable[Value], skip: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """In an order in which they can run."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(value.node, False) for value in reversed(list(values))]
    while stack:
        node, ready = stack.pop()
        if node is not None and ready:
            ordered.append(node)
        elif node is not None and node not in seen and not skip(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand.node, False) for operand in reversed(node.operands))
    return ordered


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: dict[str, Value]
    outputs: dict[str, Value]

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes_behind(self.outputs.values())

    def run(self, inputs: Sequence[T], visit: Callable[[Node, list[T]], Sequence[T]]) -> list[T]:
        """Carries anything through the graph, dropping each result after its last use."""
        known = dict(zip(self.inputs.values(), inputs, strict=True))
        last_use = {operand: node for node in self.nodes for operand in node.operands}
        kept = set(self.outputs.values())
        for node in self.nodes:
            known.update(zip(node.outputs, visit(node, [known[operand] for operand in node.operands]), strict=True))
            for operand in set(node.operands) - kept:
                if last_use[operand] is node:
                    del known[operand]
        return [known[value] for value in self.outputs.values()]

    def evaluate(self, inputs: Sequence[Array], precision: str | None = None) -> list[Array]:
        """`precision` is the dtype for all floats; without it, each has its own."""

        def typed(array: Array, value: Value) -> Array:
            return np.asarray(array, precision if precision and value.dtype.startswith("float") else value.dtype)

        def visit(node: Node, operands: list[Array]) -> list[Array]:
            return list(map(typed, node.op.evaluate(*operands), node.outputs))

        with np.errstate(all="ignore"):
            return self.run(list(map(typed, inputs, self.inputs.values())), visit)

    def lower(self, b: Lowering, inputs: Sequence[str]) -> list[str]:
        """Lowers the graph on the named tensors. The nodes of a graph within an op belong to that op's layer."""
        outer = b.layer

        def visit(node: Node, names: list[str]) -> list[str]:
            b.layer, b.result_types = outer or node.layer, [value.type for value in node.outputs]
            return node.op.lower(b, *map(Wire, names, (operand.type for operand in node.operands)))

        results = self.run(inputs, visit)
        b.layer = outer
        return results

    def vocabulary(self, value: Value) -> int | None:
        """The bound on an input whose values all go to embeddings."""
        carriers, bounds = {value}, []
        for node in self.nodes:
            if node.operands and node.operands[0] in carriers:
                bounds.append(node.op.vocabulary())
                if node.op.keeps_values:
                    carriers.update(node.outputs)
        return min(filter(None, bounds), default=None)
