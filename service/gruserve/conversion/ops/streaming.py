"""Lowers a whole graph, from any source. That it can be lowered with state is what it means for a model to stream."""

from collections.abc import Callable

from gruserve.bundle import Pace, next_name
from gruserve.conversion.graph.core import Graph, Node, Value, nodes_behind
from gruserve.conversion.graph.frames import progress, streamed
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import Discovery, Length
from gruserve.conversion.ops.traced import Traced
from gruserve.conversion.ops.weighted_sums import with_running_weights
from gruserve.errors import Unsupported

# What a reason calls a layer.
Title = Callable[[str], str]


def lower(graph: Graph, b: Lowering, title: Title) -> None:
    """Makes the outputs and the next states under their names. Raises LooksAhead, with a whole sentence."""
    if b.streams:
        graph = with_running_weights(graph)
    for name, value in graph.inputs.items():
        for axis in value.type.time_axes:
            dim = value.shape[axis]
            assert isinstance(dim, Length)
            b.timed_inputs.setdefault(dim.sources[0], Wire(name, value.type))
    try:
        results = dict(zip(graph.outputs, graph.lower(b, list(graph.inputs)), strict=True))
    except LooksAhead as reason:
        raise LooksAhead(f"{title(b.layer)} {reason}") from None
    if b.streams:
        _check_causal(graph, title)
    for name, value in graph.outputs.items():
        for axis, dim in enumerate(value.shape):
            if (length := streamed(b, dim)) and not length.is_whole:
                results[name] = b.op("Slice", results[name], b.ints(0), progress(b, length).longest, b.ints(axis))
    for name, x in (results | {next_name(state): x for state, x in b.carried.items()}).items():
        b.node("Identity", [x], [name])


def with_traces_raised(graph: Graph, title: Title) -> Graph:
    """Takes apart each traced layer that works across time. What follows one may then have frames where it had none."""
    known: set[Node] = set()

    def visit(node: Node, operands: list[Value]) -> list[Value]:
        op, types = node.op, [operand.type for operand in operands]
        is_changed = types != [operand.type for operand in node.operands]
        has_frames = any(kind.time_axes for kind in types)
        try:
            if isinstance(op, Traced) and has_frames and (is_changed or not op.is_island(*types)):
                results = op.as_ops(f"{node.layer}/{len(known)}", operands)
            else:
                results = op.giving(op.infer(*types) if is_changed else [y.type for y in node.outputs], *operands)
        except LooksAhead as reason:
            raise LooksAhead(f"{title(node.layer)} {reason}") from None
        except (Unsupported, Discovery):
            raise LooksAhead(f"{title(node.layer)} can't take the frames of a traced layer one by one") from None
        for new in nodes_behind(results, known.__contains__):
            new.layer = node.layer
            known.add(new)
        return results

    return Graph(graph.inputs, dict(zip(graph.outputs, graph.run(list(graph.inputs.values()), visit), strict=True)))


def pace_of(b: Lowering, output: Value) -> Pace | None:
    for dim in output.shape:
        if (length := streamed(b, dim)) and not length.is_whole:
            counter, _ = b.counters[length.sources[0]]
            return Pace(counter, length.first, length.stride)
    return None


def _check_causal(graph: Graph, title: Title) -> None:
    summaries: set[Value] = set()
    for node in graph.nodes:
        for value in node.outputs if node.op.reads_values else ():
            if value.type.time_axes and summaries.intersection(node.operands):
                raise LooksAhead(f"{title(node.layer)} makes each frame from a summary of the whole sequence")
            if len(value.type.time_axes) > 1:
                raise LooksAhead(f"{title(node.layer)} relates every frame to every other")
        summaries.update(node.summaries(summaries))
    if any(len(value.type.time_axes) > 1 for value in graph.inputs.values()):
        raise LooksAhead("an input has two time axes")
