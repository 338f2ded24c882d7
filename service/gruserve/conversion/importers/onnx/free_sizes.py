"""Replaces the constants in which an exporter wrote down the size of its example."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from gruserve.conversion.importers.onnx.flow import Factor, Flow, Place, Track
from gruserve.conversion.importers.onnx.recurrences import Recurrence
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def with_free_sizes(model: ModelProto, flow: Flow, free: Sequence[Place]) -> ModelProto:
    """Only a candidate: the caller has to prove that it gives what `model` gives."""
    model = edit.copy_of(model)
    rewriter = _SizeRewriter(Builder.of(model), flow, {flow.group(place) for place in free})
    recurrences = {node.name: recurrence for node, recurrence in flow.recurrences}
    for node in list(model.graph.node):
        if node.name in recurrences:
            rewriter.recurrence(node, recurrences[node.name])
        elif node.op_type == "Reshape":
            rewriter.reshape(node)
        elif node.op_type == "Squeeze" and not node.attribute and not edit.slot(node.input, 1):
            rewriter.squeeze(node)
    edit.tidy(model.graph)
    return model


def _pass_on(node: NodeProto, value: str) -> None:
    node.op_type, node.input[:] = "Identity", [value]
    del node.attribute[:]


class _SizeRewriter:
    def __init__(self, b: Builder, flow: Flow, free: set[Place]) -> None:
        self.b, self.flow, self.free = b, flow, free

    def _is_free(self, factor: Factor) -> bool:
        return factor.root is not None and self.flow.group(factor.root) in self.free

    def _length(self, track: Track, size: int) -> int | str:
        varying = [factor.like for factor in track if factor.like and self._is_free(factor)]
        if not varying:
            return size
        length = self.b.constant([math.prod(factor.size for factor in track if not self._is_free(factor))])
        for place in varying:
            length = self.b.op("Mul", length, self.b.size(*place))
        return length

    def reshape(self, node: NodeProto) -> None:
        tracks, shape = self.flow.of(node.output[0]), self.flow.shape(node.output[0])
        counts = [sum(map(self._is_free, sum(each, ()))) for each in (self.flow.of(node.input[0]), tracks)]
        if not counts[0] == counts[1] > 0:
            return
        b, before = self.b, self.flow.of(node.input[0])
        lengths = list(map(self._length, tracks, shape))
        sizes = self.flow.shape(node.input[0])
        factors = [factor for track, size in zip(before, sizes, strict=True) for factor in track or [Factor(size)]]
        alone = [t for t in tracks if len(t) == 1 and t[0].size == 1 and self._is_free(t[0]) and t[0] in factors]
        if not alone:
            node.input[1] = b.shape(*lengths)
            return
        # An axis of length 1 may have changed places, which only a Transpose can do for a longer one.
        source = node.input[0]
        if len(factors) > len(before):
            source = b.op("Reshape", source, b.shape(*(self._length((factor,), factor.size) for factor in factors)))
        axis, source = tracks.index(alone[0]), b.move_axis(source, len(factors), factors.index(alone[0][0]), 0)
        reshaped = b.op("Reshape", source, b.shape(lengths.pop(axis), *lengths))
        _pass_on(node, b.move_axis(reshaped, len(shape), 0, axis))

    def squeeze(self, node: NodeProto) -> None:
        """With no axes named, it would also drop a batch of one row."""
        if axes := [axis for axis, size in enumerate(self.flow.shape(node.input[0])) if size == 1]:
            _pass_on(node, self.b.squeeze(node.input[0], *axes))

    def recurrence(self, node: NodeProto, recurrence: Recurrence) -> None:
        b, flow, sequence = self.b, self.flow, recurrence.sequences[0]
        frames, rows = (*flow.shape(sequence), 0)[:2]
        axis = recurrence.state_batch_axis
        for index, _ in recurrence.carried:
            start = edit.slot(node.input, index)
            shape = flow.shape(start)
            if start not in flow.data and shape[axis : axis + 1] == (rows,):
                lengths = (b.size(sequence, 1) if at == axis else size for at, size in enumerate(shape))
                one_row = b.slice(start, axis, 0, 1)
                if flow.trace[start].fill is not None:
                    one_row = b.constant(flow.trace[start].fill, flow.trace[start].dtype)
                node.input[index] = b.op("Expand", one_row, b.shape(*lengths))
        if recurrence.fused:
            lengths_name = edit.slot(node.input, 4)
            if lengths_name and lengths_name not in flow.data and flow.trace[lengths_name].fill == frames:
                node.input[4] = ""
            return
        body = edit.subgraphs(node)[0]
        values = {name: seen.value for name, seen in flow.trace.items() if name not in flow.sized}
        values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer if len(tensor.dims) < 2}
        for child in body.node:
            # Wherever the reshape worked, -1 stands for the number that it replaces.
            target = values.get(child.input[1]) if child.op_type == "Reshape" else None
            if target is not None and len(target) > 1 and target[-2] == rows and target.min() > 0:
                child.input[1] = b.ints(*target[:-2], -1, target[-1])
        if node.op_type == "Loop" and any(map(self._is_free, flow.of(sequence)[0])):
            self._trip_count(node, frames, b.size(sequence, 0), values)

    def _trip_count(self, node: NodeProto, frames: int, length: str, values: dict[str, np.ndarray | None]) -> None:
        b, body = self.b, edit.subgraphs(node)[0]

        def counted(name: str, value: np.ndarray | None) -> str:
            if value is None or value.ndim > 1 or value.size != 1 or value.item() != frames:
                return name
            return b.cast(length if value.ndim else b.squeeze(length, 0), value.dtype)

        node.input[:] = [counted(name, values.get(name)) for name in node.input]
        makers = {name: child for child in body.node for name in child.output}
        deciding = [body.output[0].name]
        while deciding:
            if child := makers.pop(deciding.pop(), None):
                deciding += child.input
                if child.op_type in (*_COMPARISONS, "Cast"):
                    child.input[:] = [counted(name, values.get(name)) for name in child.input]
