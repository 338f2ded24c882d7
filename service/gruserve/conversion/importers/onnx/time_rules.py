"""Raises each node of a foreign graph by its rule, and says why if a node that works across time has none."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from gruserve.conversion.graph.core import Graph, Op, Value
from gruserve.conversion.graph.lowering import LooksAhead
from gruserve.conversion.graph.shapes import BATCH, Length
from gruserve.conversion.importers.onnx import ports
from gruserve.conversion.importers.onnx.flow import Use
from gruserve.conversion.importers.onnx.flow_rules import NodeRun
from gruserve.conversion.importers.onnx.raising import Raising
from gruserve.conversion.importers.onnx.recurrences import Recurrence, name_states
from gruserve.conversion.importers.onnx.sliding import SLIDES, Sliding, sliced
from gruserve.conversion.onnx import edit
from gruserve.conversion.ops.activation import Activation, Softmax
from gruserve.conversion.ops.dense import MatMul
from gruserve.conversion.ops.elementwise import Elementwise, Where, fold
from gruserve.conversion.ops.foreign import Carried, Chosen, FrameCount, FramesLeft, RecurrentNode, Regroup, Started
from gruserve.conversion.ops.reduction import Reduce
from gruserve.conversion.ops.reshaping import Transpose, expand_dims, frames_second, move_axis
from gruserve.conversion.ops.slicing import End

_ONLY_SHAPE_THEIR_INPUT = ("Reshape", "Expand", "Slice", "Gather", "Tile", "Loop", *edit.FUSED)
_REDUCTIONS = {
    "ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min", "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
}  # fmt: skip
# What attention is made of. As ops, their part in a weighted sum can be seen.
_ARITHMETIC: dict[str, Op] = {
    "Mul": Elementwise("multiply"),
    "Div": Elementwise("divide"),
    "Sub": Elementwise("subtract"),
    "Exp": Activation("exponential"),
    "Where": Where(),
}


@dataclass(frozen=True)
class Raised:
    """order: the states that come first, in the order that stored sessions have them in."""

    graph: Graph
    titles: dict[str, str]
    order: list[str]


def raise_graph(raising: Raising) -> Raised:
    flow, rules = raising.flow, _Rules(raising)
    for node, recurrence in flow.recurrences:
        if node.name in rules.walkers and recurrence.backward:
            raise LooksAhead(f"{edit.title(node)} reads the sequence backwards")
    for node in flow.graph.node:
        try:
            raising.add(node, rules.raised(node) if raising.matters(node) else raising.island(node))
        except LooksAhead as reason:
            raise LooksAhead(f"{edit.title(node)} {reason}") from None
    given = {port.name: raising.values[port.name] for port in raising.inputs}
    graph = Graph(given, {value.name: raising.values[value.name] for value in flow.graph.output})
    return Raised(graph, raising.titles, rules.sliding.histories + rules.states)


class _Rules:
    def __init__(self, raising: Raising) -> None:
        self.raising, self.flow = raising, raising.flow
        self.walkers = {
            node.name: recurrence
            for node, recurrence in self.flow.recurrences
            if any(kind.startswith(ports.TIME) for kind in raising.kinds(self.flow.of(recurrence.sequences[0])[0]))
        }
        self._names = name_states([each for each in self.flow.recurrences if each[0].name in self.walkers])
        self.sliding = Sliding(raising, set(self.walkers))
        self.states: list[str] = []
        self._started = Started()()
        # Lengths that the graph limits to the frames that it has, and so to those that a stream has had.
        limited = {node.output[0] for node in self.flow.graph.node if node.op_type == "Min"}
        self._up_to_now = ports.holding_values_of(self.flow.graph, limited, ports.KEEP_ALL_VALUES)

    def raised(self, node: NodeProto) -> list[Value]:
        raising, names = self.raising, edit.reads(node)
        run, uses = raising.run_of(node), raising.uses(node)
        is_timed = any(map(raising.is_timed, names))
        if not is_timed and (counted := _with_frame_count(raising, node)):
            return counted
        if not is_timed and (mask := _by_position(raising, node)):
            return mask
        if uses & {Use.MIXES, Use.TIES}:
            if rule := _ACROSS_TIME.get(node.op_type):
                return rule(raising, run)
            if end := _end(raising, run):
                return end
            if node.op_type in SLIDES:
                return self.sliding.raised(node)
            raise LooksAhead("works across frames, in a way that gruserve keeps no state for")
        if node.op_type not in _ONLY_SHAPE_THEIR_INPUT and any(map(raising.changes_with_length, names)):
            raise LooksAhead("depends on the length of the sequence, or on a frame's position in it")
        if not is_timed:
            return raising.island(node)
        if node.name in self.walkers:
            return self._recurrent(node, self.walkers[node.name])
        inner = (child for graph in edit.subgraphs(node) for child in edit.all_nodes(graph))
        if any(child.op_type in (*edit.FUSED, "Loop") for child in inner):
            raise LooksAhead("has a recurrent node inside it, whose state can't be reached")
        return _per_frame(raising, run)

    def _recurrent(self, node: NodeProto, recurrence: Recurrence) -> list[Value]:
        raising, flow, sequence = self.raising, self.flow, recurrence.sequences[0]
        lengths = edit.slot(node.input, 4) if recurrence.fused else ""
        has_lengths = lengths in flow.data
        is_whole = not lengths or (not has_lengths and flow.trace[lengths].fill == flow.shape(sequence)[0])
        if not is_whole and lengths not in self._up_to_now:
            raise LooksAhead("takes sequence_lens, which count from the start of a whole sequence")
        if any(map(raising.is_timed, recurrence.whole)):
            raise LooksAhead("reads the whole sequence at each frame")
        _, rows, *_ = *flow.of(sequence), ()
        if raising.kinds(rows[:1]) != [ports.BATCH]:
            raise LooksAhead("runs on rows that are not those of the batch")
        length = raising.values[sequence].shape[0]
        assert isinstance(length, Length)
        if not length.is_whole:
            raising.time_axis(sequence)
        bands, node = math.prod(factor.size for factor in rows[1:]), edit.copy_of(node)
        carried = tuple(self._carried(node, recurrence, *each, bands) for each in self._names[node.name].items())
        operands = raising.operands(node)
        types = [*raising.types(node, list(operands.values())), raising.values[sequence].type]
        started = [self._started] * any(each.has_start for each in carried)
        op = RecurrentNode(node, tuple(operands), length, carried, bands, has_lengths)
        return op.giving(types, *operands.values(), *started)

    def _carried(self, node: NodeProto, recurrence: Recurrence, name: str, number: int, bands: int) -> Carried:
        flow, axis, (taken, given) = self.flow, recurrence.state_batch_axis, recurrence.carried[number]
        start, rows = edit.slot(node.input, taken), flow.shape(recurrence.sequences[0])[1]
        shape = (1, rows, *flow.shape(node.input[2])[2:]) if recurrence.fused else flow.shape(start)
        if shape[axis : axis + 1] != (rows,):
            raise LooksAhead("carries a value that has no batch axis")
        dtype = flow.trace[node.input[0] if recurrence.fused else start].dtype
        if not edit.slot(node.output, given):
            edit.set_slot(node.output, given, f"{node.name}/final_{number}")
        has_start = bool(start and (start in flow.data or flow.trace[start].fill != 0))
        self.states += [name, *["started"] * has_start]
        kept = (bands,) * (bands > 1) + shape[axis + 1 :]
        return Carried(name, taken, given, dtype.name, (*shape[:axis], -1, *shape[axis + 1 :]), kept, has_start)


def _per_frame(raising: Raising, run: NodeRun) -> list[Value]:
    node, operands = run.node, list(raising.operands(run.node).values())
    result = raising.types(node, operands)[0]
    if node.op_type in _ARITHMETIC and result.dtype.startswith("float"):
        return raising.as_op(_ARITHMETIC[node.op_type], node, *map(raising.value, node.input))
    if all(dim.is_whole for x in operands for dim in x.shape if isinstance(dim, Length) and dim.timed):
        return raising.island(node)
    if Use.LAST in raising.uses(node) and (end := _end(raising, run)):
        return end
    if not any(map(raising.is_timed, node.output)):
        raise LooksAhead("makes one result of its frames in an unknown way, and a step may have none")
    if node.op_type == "Reshape" and (regroup := _regroup(raising, run, result.time_axes)):
        return raising.as_op(regroup, node, operands[0])
    return raising.island(node)


def _regroup(raising: Raising, run: NodeRun, time_axes: list[int]) -> Regroup | None:
    sizes, batch_axis = list(run.after), None
    for axis, track in enumerate(run.flow.of(run.output)):
        if axis in time_axes:
            sizes[axis] = -1
        elif raising.kinds(track) == [ports.BATCH]:
            sizes[axis] = math.prod(factor.size for factor in track if not raising.kinds((factor,)))
            batch_axis = axis
        elif raising.kinds(track):
            return None
    return Regroup(tuple(sizes), batch_axis)


def _with_frame_count(raising: Raising, node: NodeProto) -> list[Value] | None:
    """A mean may be written as a sum that is divided by the length, and a row's length may be limited to it."""
    flow, longer = raising.flow, raising.longer
    if node.op_type in ("Div", "Min") and len(node.input) == 2 and raising.changes_with_length(node.input[1]):
        divisors = flow.trace[node.input[1]].fill, longer.trace[node.input[1]].fill
        total = raising.values.get(node.input[0])
        for name, value in reversed(raising.values.items()):
            for axis in value.type.time_axes if total and BATCH in total.shape else ():
                if divisors == (flow.shape(name)[axis], longer.shape(name)[axis]):
                    length = value.shape[axis]
                    assert total and isinstance(length, Length)
                    return raising.island(node, {1: FrameCount(length).giving([total.type], total)[0]})
    return None


def _by_position(raising: Raising, node: NodeProto) -> list[Value] | None:
    """A mask that compares each frame's place with a row's length. A step's places count from its own start."""
    if node.op_type not in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        return None
    for at, (places, other) in enumerate((node.input[::-1], node.input)):
        lengths, runs = raising.values.get(other), (raising.flow, raising.longer)
        if (
            not lengths
            or BATCH not in lengths.shape
            or lengths.dtype != "int64"
            or not raising.changes_with_length(places)
        ):
            continue
        for name, value in raising.values.items():
            for axis in value.type.time_axes:
                seen = [(np.asarray(run.trace[places].value), run.shape(name)[axis]) for run in runs]
                counted = [np.array_equal(found.ravel(), range(length)) for found, length in seen]
                if all(counted) and isinstance(length := value.shape[axis], Length) and length.is_whole:
                    return raising.island(node, {at: FramesLeft(length).giving([lengths.type], lengths)[0]})
    return None


def _end(raising: Raising, run: NodeRun) -> list[Value] | None:
    """The first or the last frame, if that is what the node picks."""
    node = run.node
    if node.op_type not in ("Gather", "Slice") or not run.flow.data.isdisjoint(node.input[1:]):
        return None
    axis = raising.time_axis(node.input[0])

    def picked(each: NodeRun) -> range:
        frames = range(each.before[axis])
        if node.op_type == "Slice":
            return frames[slice(*each.slices[axis])]
        indices = each.flow.trace[node.input[1]]
        return frames[indices.fill :][:1] if math.prod(indices.shape) == 1 else frames

    runs = run, raising.run_of(node, raising.longer)
    last = all(list(picked(each)) == [each.before[axis] - 1] for each in runs)
    if not last and not all(list(picked(each)) == [0] for each in runs):
        return None
    x = frames_second(End(1, last), raising.values[node.input[0]])
    if node.op_type == "Slice":
        return sliced(raising, run, expand_dims(x, axis), (0, 1, 1))
    for _ in run.flow.shape(node.input[1]):
        x = expand_dims(x, axis)
    return [x]


def _reduced(function: str, x: Value, axes: Sequence[int], time: int) -> Value:
    x = Reduce(function, time)(x) if x.shape[0] is BATCH else frames_second(Reduce(function, 1), x)
    for axis in sorted(set(axes) - {time}, reverse=True):
        x = Reduce(function, axis - (axis > time))(x)
    return x


def _reduction(raising: Raising, run: NodeRun) -> list[Value]:
    name, axes = run.node.input[0], run.reduced_axes
    y = _reduced(_REDUCTIONS[run.node.op_type], raising.values[name], axes, raising.time_axis(name))
    for axis in axes if run.settings.get("keepdims", 1) else ():
        y = expand_dims(y, axis)
    return [y]


def _softmax(raising: Raising, run: NodeRun) -> list[Value]:
    name = run.node.input[0]
    return [Softmax(raising.time_axis(name), log=run.node.op_type == "LogSoftmax")(raising.values[name])]


def _product(raising: Raising, run: NodeRun) -> list[Value]:
    operands = list(map(raising.value, run.node.input))
    if not all(x.type.time_axes and x.rank > 1 for x in operands):
        raise LooksAhead("weighs each frame by its place in the whole sequence")
    for name in run.node.input:
        raising.time_axis(name)
    return raising.as_op(MatMul(), run.node, *operands)


def _einsum(raising: Raising, run: NodeRun) -> list[Value]:
    (terms, result), node = run.subscripts, run.node
    if raising.is_timed(run.output):
        raise LooksAhead("relates every frame to every other")
    raising.types(node, list(raising.operands(node).values()))
    letters, factors = list(dict.fromkeys(result + "".join(terms))), []
    for term, name in zip(terms, node.input, strict=True):
        x = Transpose(tuple(term.index(letter) for letter in letters if letter in term))(raising.value(name))
        for axis in (axis for axis, letter in enumerate(letters) if letter not in term):
            x = expand_dims(x, axis)
        factors.append(x)
    times = {
        term[raising.time_axis(name)] for term, name in zip(terms, node.input, strict=True) if raising.is_timed(name)
    }
    if len(times) > 1:
        raise LooksAhead("relates every frame to every other")
    return [_reduced("sum", fold("multiply", factors), range(len(result), len(letters)), letters.index(times.pop()))]


def _chosen(raising: Raising, run: NodeRun) -> list[Value]:
    (name, places), axis = run.node.input, run.axis(0)
    x, others = raising.values[name], run.before[:axis] + run.before[axis + 1 :]
    if axis != raising.time_axis(name) or run.after != (*others[:axis], 1, *others[axis:]) or BATCH not in x.shape[:2]:
        raise LooksAhead("picks several frames by their place in the whole sequence")
    if axis > 1:
        raise LooksAhead("has its time axis in a place where it can't keep history")
    x, chosen = (move_axis(each, axis, 1) for each in (x, raising.value(places)))
    return [move_axis(Chosen()(x, chosen), 1, axis)]


def _backwards(raising: Raising, run: NodeRun) -> list[Value]:
    raise LooksAhead("reads the sequence backwards")


_ACROSS_TIME: dict[str, Callable[[Raising, NodeRun], list[Value]]] = dict.fromkeys(_REDUCTIONS, _reduction) | {
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "MatMul": _product,
    "Einsum": _einsum,
    "GatherElements": _chosen,
    "ReverseSequence": _backwards,
}
