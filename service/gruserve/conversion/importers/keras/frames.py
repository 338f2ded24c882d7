"""Lets the recurrent layers of a graph carry the state that its caller, or Keras, hands from call to call.

They then stay fused. A state that is anything else is made an input and an output, and paired as in a foreign graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gruserve.conversion.graph.core import Graph, Node, Value, nodes_behind
from gruserve.conversion.graph.shapes import BATCH, Length
from gruserve.conversion.importers.state_pairs import Pairs, axis_for_frames
from gruserve.conversion.ops.activation import Activation
from gruserve.conversion.ops.dense import Dense
from gruserve.conversion.ops.distributed import Distributed
from gruserve.conversion.ops.elementwise import Cast, Elementwise, Where, where
from gruserve.conversion.ops.embedding import Embedding
from gruserve.conversion.ops.lookup import IntegerLookup
from gruserve.conversion.ops.recurrent.op import Recurrent
from gruserve.conversion.ops.reshaping import Concat, ExpandDims, Reshape, Squeeze, expand_dims, move_axis
from gruserve.conversion.ops.slicing import index

TIME = Length(((0, 1),), timed=True)
# A recurrent node gives its sequence, its last output, and then its states.
FIRST_STATE = 2
_FOR_ANY_LEADING_AXES = (Activation, Cast, Dense, Elementwise, Embedding, IntegerLookup, Where)
# For each recurrent node, the pairs of its states.
Owners = dict[Node, list[tuple[str, str]]]


def with_explicit_state(graph: Graph, stateful: Mapping[str, bool]) -> tuple[Graph, list[tuple[str, str]]]:
    """Makes the states of these layers inputs and outputs. Each says whether it puts out its state when masked."""
    inputs, outputs, pairs = dict(graph.inputs), {}, []

    def visit(node: Node, operands: list[Value]) -> Sequence[Value]:
        op = node.op
        if node.layer not in stateful or not is_recurrent(node):
            return op.apply(*operands)
        if isinstance(op, Recurrent):
            op = replace(op, leads_with_state=op.masked and stateful[node.layer])
        starts = [Value(state.type) for state in node.outputs[FIRST_STATE:]]
        results = op.apply(*operands, *starts)
        roles = op.cell.state_roles if isinstance(op, Recurrent) else [f"state_{i}" for i in range(len(starts))]
        for role, start, end in zip(roles, starts, results[FIRST_STATE:], strict=True):
            stem = name = f"{node.layer}_{role}".replace(".", "_")
            number = 1
            while {name, f"{name}_out"} & {*inputs, *graph.outputs}:
                name = f"{stem}_{(number := number + 1)}"
            inputs[name], outputs[f"{name}_out"] = start, end
            pairs.append((name, f"{name}_out"))
        return results

    results = _rebuilt(graph, list(graph.inputs.values()), visit)
    return Graph(inputs, results | outputs), pairs


def is_recurrent(node: Node) -> bool:
    is_wrapper = isinstance(node.op, Distributed)
    return not is_wrapper and node.op.sequence_length(*(operand.type for operand in node.operands)) is not None


def owners_of_state(graph: Graph, pairs: Pairs | None = None) -> Owners:
    """The nodes that start from inputs which nothing else reads, and whose ends are outputs: any, or those paired."""
    names = {value: name for name, value in graph.inputs.items()}
    reads = [operand for node in graph.nodes for operand in node.operands] + list(graph.outputs.values())
    owners = {}
    for node in graph.nodes:
        if not isinstance(node.op, Recurrent):
            continue
        starts, found = node.operands[1 + node.op.masked :], []
        for number, start in enumerate(starts):
            ends = [node.outputs[FIRST_STATE + number], *node.outputs[1:2] * (number == 0 and not node.op.masked)]
            given = [name for end in ends for name, value in reversed(graph.outputs.items()) if value is end]
            fitting = [(names[start], name) for name in given] if start in names and reads.count(start) == 1 else []
            found += [pair for pair in fitting if pairs is None or pair in pairs][:1]
        if starts and len(found) == len(starts):
            owners[node] = found
    return owners


def without_pairs(graph: Graph, owners: Owners) -> Graph:
    """For a graph that takes sequences. A stream carries the state of every recurrent node anyway."""

    def visit(node: Node, operands: list[Value]) -> Sequence[Value]:
        return node.op.apply(*operands[: len(operands) - len(owners.get(node, ()))])

    return _unpaired(graph.inputs, _rebuilt(graph, list(graph.inputs.values()), visit), owners)


def can_line_up(graph: Graph, owners: Owners) -> bool:
    """Each owner must take one frame a call, and the only state that it has for every frame is its output."""
    paired = {given for pairs in owners.values() for _, given in pairs}
    used = {operand for node in graph.nodes for operand in node.operands}
    used |= {value for name, value in graph.outputs.items() if name not in paired}
    values = [*graph.inputs.values(), *(value for node in graph.nodes for value in node.outputs)]
    return (
        all(node.operands[0].shape[1] == 1 and used.isdisjoint(node.outputs[FIRST_STATE + 1 :]) for node in owners)
        and all(BATCH not in value.shape[1:] for value in values)
        and all(value.shape[:1] == (BATCH,) for value in graph.outputs.values())
    )


def lined_up(graph: Graph, owners: Owners, keeps_replies: bool) -> Graph:
    """The graph for many calls in a row. Inside it, each tensor with rows has the calls as its second axis.

    keeps_replies: if no input gains an axis, then no output may either, and such a one is that of the last frame.
    """
    states = {taken for pairs in owners.values() for taken, _ in pairs}
    inputs, lifted = {}, []
    for name, value in graph.inputs.items():
        axis = axis_for_frames(value.shape, bool(graph.vocabulary(value)) or "int" in value.dtype)
        given = Value(
            value.type.reshaped([BATCH, TIME, *value.shape[1:]]) if axis is None else value.type.with_dim(axis, TIME)
        )
        inputs[name] = given
        lifted.append(given if axis is None else expand_dims(move_axis(given, axis, 1), axis + 1))
    gains_axis = any(inputs[name].rank > value.rank for name, value in graph.inputs.items() if name not in states)

    def visit(node: Node, operands: list[Value]) -> Sequence[Value]:
        return _across_calls(node, operands) if node in owners else _in_each_call(node, operands)

    outputs = {}
    for name, y in _rebuilt(graph, lifted, visit).items():
        if (axis := axis_for_frames(graph.outputs[name].shape, False)) is not None:
            outputs[name] = move_axis(Squeeze(axis + 1)(y), 1, axis)
        else:
            outputs[name] = index(y, 1, -1) if keeps_replies and not gains_axis else y
    return _unpaired(inputs, outputs, owners)


def _across_calls(node: Node, operands: list[Value]) -> list[Value]:
    op = node.op
    assert isinstance(op, Recurrent)
    frames = [Squeeze(2)(operand) for operand in operands[: 1 + op.masked]]
    state = output = replace(op, leads_with_state=False)(*frames)
    if op.masked and not op.leads_with_state:
        # A masked frame repeats the previous output, and a call of one frame has none.
        output = where(expand_dims(frames[1], -1), state, 0)
    return [expand_dims(output, 2), output, *[state] * len(op.cell.state_roles)]


def _in_each_call(node: Node, operands: list[Value]) -> Sequence[Value]:
    op, with_rows = node.op, [operand for operand in node.operands if BATCH in operand.shape]
    if not with_rows or isinstance(op, _FOR_ANY_LEADING_AXES):
        return op.apply(*operands)
    if isinstance(op, Concat | ExpandDims | Squeeze):
        return replace(op, axis=op.axis + 1).apply(*operands)
    if isinstance(op, Reshape):
        return replace(op, kept=op.kept + 1).apply(*operands)
    frames = {old: Value(old.type) for old in with_rows}
    results = op.apply(*(frames.get(operand, operand) for operand in node.operands))
    inputs = {f"frame_{i}": x for i, x in enumerate(frames.values())}
    inner = Graph(inputs, {f"result_{i}": y for i, y in enumerate(results)})
    return Distributed(inner).apply(*(operands[node.operands.index(old)] for old in frames))


def _rebuilt(
    graph: Graph, inputs: list[Value], visit: Callable[[Node, list[Value]], Sequence[Value]]
) -> dict[str, Value]:
    def named(node: Node, operands: list[Value]) -> Sequence[Value]:
        results = visit(node, operands)
        for made in nodes_behind(results, skip=lambda each: bool(each.layer)):
            made.layer = node.layer
        return results

    return dict(zip(graph.outputs, graph.run(inputs, named), strict=True))


def _unpaired(inputs: dict[str, Value], outputs: dict[str, Value], owners: Owners) -> Graph:
    paired = {name for pairs in owners.values() for pair in pairs for name in pair}
    return Graph(*({name: value for name, value in side.items() if name not in paired} for side in (inputs, outputs)))
