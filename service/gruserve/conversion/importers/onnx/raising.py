"""Turns a foreign graph into a graph of ops: a rule for each node that works across time, and islands for the rest."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
from onnx import NodeProto, helper

from gruserve.conversion.graph.core import Op, Value, nodes_behind
from gruserve.conversion.graph.lowering import LooksAhead
from gruserve.conversion.graph.shapes import BATCH, Dim, Length, TensorType, is_timed
from gruserve.conversion.importers.onnx import ports
from gruserve.conversion.importers.onnx.flow import MEASURES, Flow, Place, Track, Use
from gruserve.conversion.importers.onnx.flow_rules import NodeRun
from gruserve.conversion.importers.onnx.ports import KEEP_SOME_VALUES, Port
from gruserve.conversion.onnx import edit
from gruserve.conversion.ops.elementwise import Constant
from gruserve.conversion.ops.foreign import FREE, Bands, Island, Measurement, Movement
from gruserve.conversion.ops.reshaping import move_axis


class Raising:
    """What has been raised so far. `longer` is a run that differs from `flow` only in its lengths.

    given: the values of its inputs and initializers, if the graph is to be part of another.
    titles: what a reason calls each layer. Each node is a layer, and names the states of its ops.
    """

    def __init__(self, flow: Flow, longer: Flow, inputs: Sequence[Port], given: dict[str, Value] | None = None) -> None:
        self.flow, self.longer, self.inputs = flow, longer, inputs
        self.values = dict(given or {})
        self.titles: dict[str, str] = {}
        self._kinds = {
            flow.group(Place(port.name, axis)): dim
            for port in inputs
            for axis, dim in enumerate(port.dims)
            if isinstance(dim, str)
        }
        self._clocks = {
            kind: Length(((int(kind.removeprefix(ports.TIME)), 0),), timed=True)
            for kind in self._kinds.values()
            if kind.startswith(ports.TIME)
        }
        for port in (port for port in inputs if port.name in self.values):
            dims = zip(port.dims, self.values[port.name].shape, strict=True)
            self._clocks |= {str(kind): dim for kind, dim in dims if kind in self._clocks and isinstance(dim, Length)}
        self._uses: dict[tuple[str, ...], set[Use]] = defaultdict(set)
        for node, root, use in flow.uses:
            if self._kinds.get(flow.group(root)) in self._clocks:
                self._uses[tuple(node.output)].add(use)
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in filter(self.matters, flow.graph.node):
            for name in edit.reads(node):
                self.readers[name].append(node)
        self._numbers: dict[str, count[int]] = defaultdict(count)
        for port in inputs:
            self.values.setdefault(port.name, Value(self.type_of(port.name, list(self._clocks.values()))))

    def matters(self, node: NodeProto) -> bool:
        """Whether it passes values of the inputs on towards an output."""
        return self.flow.is_live(node) and node.op_type not in MEASURES and not self.flow.data.isdisjoint(node.output)

    def uses(self, node: NodeProto) -> set[Use]:
        """What it does with an axis of time, beyond carrying it along."""
        return self._uses[tuple(node.output)]

    def run_of(self, node: NodeProto, flow: Flow | None = None) -> NodeRun:
        return NodeRun(flow or self.flow, node, edit.attributes(node), next(filter(None, node.output)))

    def kinds(self, track: Track) -> list[str]:
        return [self._kinds[group] for group in self.flow.groups(track) if group in self._kinds]

    def is_timed(self, name: str) -> bool:
        return any(kind in self._clocks for track in self.flow.of(name) for kind in self.kinds(track))

    def time_axis(self, name: str) -> int:
        tracks = self.flow.of(name)
        axes = [axis for axis, track in enumerate(tracks) if self._clocks.keys() & self.kinds(track)]
        if len(axes) > 1:
            raise LooksAhead("relates every frame to every other")
        if not axes or len(tracks[axes[0]]) > 1:
            raise LooksAhead("works across frames that share an axis with something else")
        return axes[0]

    def changes_with_length(self, name: str) -> bool:
        one, other = self.flow.trace.get(name), self.longer.trace.get(name)
        if name in self.flow.data or name not in self.flow.sized or one is None or other is None:
            return False
        if one.fill is not None or other.fill is not None:
            return bool(one.fill != other.fill)
        return one.shape != other.shape or not (one.value is None or np.array_equal(one.value, np.asarray(other.value)))

    def type_of(self, name: str, lengths: Sequence[Length]) -> TensorType:
        def dim(track: Track, size: int) -> Dim:
            kinds = self.kinds(track)
            clocks = [self._clocks[kind].sources for kind in kinds if kind in self._clocks]
            if timed := [length for length in lengths if length.sources in clocks]:
                return timed[0]
            return BATCH if kinds == [ports.BATCH] and len(track) == 1 else FREE if kinds else size

        dtype = self.flow.trace[name].dtype.name if name in self.flow.trace else ""
        return TensorType(dtype, tuple(map(dim, self.flow.of(name), self.flow.shape(name))))

    def types(self, node: NodeProto, operands: Sequence[Value]) -> list[TensorType]:
        """Of its outputs, if it gives a frame for each of its operands'."""
        lengths = {dim for x in operands for dim in x.shape if isinstance(dim, Length) and is_timed(dim)}
        if not self.matters(node):
            lengths = set()
        if len({length.sources for length in lengths}) < len(lengths):
            raise LooksAhead("joins sequences that fall behind the input by different amounts")
        return [self.type_of(name, list(lengths)) for name in node.output]

    def value(self, name: str) -> Value:
        """Of any tensor, an initializer included."""
        seen = self.flow.trace[name]
        if name not in self.flow.sized and seen.value is not None:
            return Constant(seen.value)()
        if name not in self.values:
            copy = Measurement(helper.make_node("Identity", [name], [f"{name}_read"]), ())
            return copy.giving([self.type_of(name, [])])[0]
        return self.values[name]

    def rows_first(self, name: str) -> tuple[Value, Callable[[Value], Value]]:
        """A tensor with the batch alone on its first axis, and the way back for a result of the same rank.

        A model that works on each band or channel alone has made those part of its batch.
        """
        x, tracks = self.values[name], self.flow.of(name)
        axis = next((at for at, track in enumerate(tracks) if self.kinds(track) == [ports.BATCH]), None)
        if axis is None or not self.kinds(tracks[axis][:1]):
            raise LooksAhead("works across frames on a tensor whose rows are not those of the batch")
        x, bands = move_axis(x, axis, 0), math.prod(factor.size for factor in tracks[axis][1:])
        if x.shape[0] is BATCH:
            return x, lambda y: move_axis(y, 0, axis)
        return Bands(bands)(x), lambda y: move_axis(Bands(None)(y), 0, axis)

    def operands(self, node: NodeProto) -> dict[str, Value]:
        return {name: self.values[name] for name in edit.reads(node) if name in self.values}

    def island(self, node: NodeProto, replaced: dict[int, Value] | None = None) -> list[Value]:
        """The node itself, with other values in some input slots."""
        operands = self.operands(node)
        if replaced:
            node = edit.copy_of(node)
            for index, value in replaced.items():
                edit.set_slot(node.input, index, name := f"{node.output[0]} operand {index}")
                operands[name] = value
            operands = {name: operands[name] for name in edit.reads(node) if name in operands}
        kind = Measurement if not self.matters(node) else Movement if node.op_type in KEEP_SOME_VALUES else Island
        return self.as_op(kind(node, tuple(operands)), node, *operands.values())

    def as_op(self, op: Op, node: NodeProto, *operands: Value) -> list[Value]:
        return op.giving(self.types(node, operands), *operands)

    def numbered(self, stem: str) -> str:
        return f"{stem}{next(self._numbers[stem])}"

    def add(self, node: NodeProto, results: Sequence[Value]) -> None:
        layer = self.numbered(f"{node.op_type.lower().removeprefix('reduce')}_")
        self.titles[layer] = edit.title(node)
        for new in nodes_behind(results, lambda known: bool(known.layer)):
            new.layer = layer
        self.values.update((name, value) for name, value in zip(node.output, results, strict=False) if name)
