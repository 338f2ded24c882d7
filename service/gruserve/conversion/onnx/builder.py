"""Adds nodes to an ONNX graph, in whichever opset it has, from 11 on."""

from collections.abc import Sequence
from copy import copy
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from gruserve.conversion.onnx.edit import END, all_graphs, all_nodes, declare, defined_in, element_type, opset_of


class Builder:
    """Appends nodes under names that are not `taken`. In a graph that had nodes before, `tidy` must follow."""

    def __init__(self, graph: GraphProto, opset: int, taken: set[str]) -> None:
        self.graph = graph
        self.opset = opset
        self.taken = taken
        self._numbers = count(len(taken))

    @staticmethod
    def of(model: ModelProto) -> "Builder":
        tensors = {name for inner in all_graphs(model.graph) for name in defined_in(inner)}
        return Builder(model.graph, opset_of(model), tensors | {node.name for node in all_nodes(model.graph)})

    def at(self, graph: GraphProto) -> Self:
        """The builder of a sub-graph."""
        other = copy(self)
        other.graph = graph
        return other

    def inner(self) -> Self:
        return self.at(GraphProto(name=self.fresh("body")))

    def name(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            name = f"{stem}_{next(self._numbers)}"
        self.taken.add(name)
        return name

    def fresh(self, hint: str) -> str:
        return self.name(f"added_{hint}")

    def node(self, op: str, inputs: Sequence[str], outputs: list[str], **settings: Any) -> list[str]:
        self.graph.node.append(helper.make_node(op, inputs, outputs, self.fresh(op), **settings))
        return outputs

    def multi(self, op: str, inputs: Sequence[str], outputs: int, **settings: Any) -> list[str]:
        return self.node(op, inputs, [self.fresh(op.lower()) for _ in range(outputs)], **settings)

    def op(self, op: str, *inputs: str, **settings: Any) -> str:
        return self.multi(op, inputs, 1, **settings)[0]

    def replace(self, node: NodeProto, values: Sequence[str]) -> None:
        """Has `values` stand for the outputs of `node`, which is left with none, for `tidy` to drop."""
        for name, value in zip(node.output, values, strict=False):
            if name and value:
                self.node("Identity", [value], [name])
        del node.output[:]

    def takes(self, dtype: DTypeLike) -> str:
        self.graph.input.append(declare(name := self.fresh("input"), dtype))
        return name

    def gives(self, x: str, dtype: DTypeLike, rank: int | None = None) -> None:
        """A Scan fails if onnxruntime can neither infer the rank of a result nor is told it."""
        self.graph.output.append(declare(self.op("Identity", x), dtype, None if rank is None else [None] * rank))

    def scan(self, body: Self, starts: Sequence[str], sequences: Sequence[str], **settings: Any) -> list[str]:
        """`body` takes the states and a frame of each sequence, and gives the next states and the frames to stack."""
        settings |= {"body": body.graph, "num_scan_inputs": len(sequences)}
        return self.multi("Scan", [*starts, *sequences], len(body.graph.output), **settings)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = self.fresh("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def _with_axes(self, op: str, x: str, axes: Sequence[int]) -> str:
        if not axes:
            return x
        return self.op(op, x, self.ints(*axes)) if self.opset >= 13 else self.op(op, x, axes=list(axes))

    def squeeze(self, x: str, *axes: int) -> str:
        return self._with_axes("Squeeze", x, axes)

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self._with_axes("Unsqueeze", x, axes)

    def reduce(self, op: str, x: str, axis: int, keepdims: bool = False) -> str:
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.op(op, x, self.ints(axis), keepdims=int(keepdims))
        return self.op(op, x, axes=[axis], keepdims=int(keepdims))

    def pick(self, x: str, index: int | list[int], axis: int = 0) -> str:
        return self.op("Gather", x, self.constant(index, np.int64), axis=axis)

    def slice(self, x: str, axis: int, start: int, stop: int = END, step: int = 1) -> str:
        return self.op("Slice", x, *map(self.ints, (start, stop, axis) if step == 1 else (start, stop, axis, step)))

    def size(self, x: str, axis: int) -> str:
        """The length of an axis, as int64 [1]."""
        return self.pick(self.op("Shape", x), [axis])

    def shape(self, *sizes: int | str) -> str:
        return self.op("Concat", *(size if isinstance(size, str) else self.ints(size) for size in sizes), axis=0)

    def arange(self, size: str) -> str:
        """0, 1, ... below `size`, an int64 [1]."""
        return self.op("Range", self.constant(0), self.squeeze(size, 0), self.constant(1))

    def windows(self, x: str, axis: int, span: int, stride: int) -> str:
        """Makes two axes of one: each window that fits, and the places in it."""
        end = self.squeeze(self.op("Sub", self.size(x, axis), self.ints(span - 1)), 0)
        starts = self.unsqueeze(self.op("Range", self.constant(0), end, self.constant(stride)), 1)
        return self.op("Gather", x, self.op("Add", starts, self.ints(*range(span))), axis=axis)

    def zeros(self, dtype: DTypeLike, *sizes: int | str) -> str:
        return self.op("Expand", self.constant(0, dtype), self.shape(*sizes))

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.op("Cast", x, to=element_type(dtype))

    def transpose(self, x: str, *order: int) -> str:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=order)

    def move_axis(self, x: str, rank: int, source: int, destination: int) -> str:
        order = [axis for axis in range(rank) if axis != source]
        return self.transpose(x, *order[:destination], source, *order[destination:])

    def where(self, condition: str, yes: str, no: str, dtype: DTypeLike) -> str:
        if np.dtype(dtype) == bool:  # onnxruntime has no Where for booleans.
            return self.op("Or", self.op("And", condition, yes), self.op("And", self.op("Not", condition), no))
        return self.op("Where", condition, yes, no)
