"""Looks through a graph for a node that rules out streaming. A probe can miss one, and could not name it."""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from gruserve.conversion.importers.onnx.flow import MEASURES, Flow, Place, Use
from gruserve.conversion.importers.onnx.history import frames_dropped, left_padding
from gruserve.conversion.importers.onnx.recurrences import Recurrence
from gruserve.conversion.importers.onnx.runtime import Seen, Trace
from gruserve.conversion.onnx.edit import FUSED, all_nodes, reads, slot, subgraphs, title

_ONLY_SHAPE_THEIR_INPUT = ("Reshape", "Expand", "Slice", "Gather", "Tile", "Loop")


def walks_time(flow: Flow, recurrence: Recurrence, time: list[Place]) -> bool:
    return not {flow.group(place) for place in time}.isdisjoint(flow.groups(flow.of(recurrence.sequences[0])[0]))


def obstacles(flow: Flow, longer: Trace, time: list[Place]) -> Iterator[str]:
    """`longer` is the trace of a run that differs from the flow's only in its lengths."""
    groups = {flow.group(place) for place in time}
    walkers = {node.name: each for node, each in flow.recurrences if walks_time(flow, each, time)}

    def is_timed(name: str) -> bool:
        return not groups.isdisjoint(flow.groups(*flow.of(name)))

    nodes = [node for node in flow.graph.node if flow.is_live(node) and node.op_type not in MEASURES]
    yield from (
        f"{title(n)} reads the sequence backwards" for n in nodes if n.name in walkers and walkers[n.name].backward
    )
    for node, root, use in flow.uses:
        across = use in (Use.MIXES, Use.TIES) and flow.group(root) in groups
        if across and not left_padding(flow, node, time) and not frames_dropped(flow, node, time):
            yield f"{title(node)} works across frames, and is neither a recurrent node nor a causal convolution"
    from_frames = {place.tensor for place in time}
    for node in nodes:
        names = reads(node)
        if not from_frames.isdisjoint(names):
            from_frames.update(node.output)
        if not any(map(is_timed, names)):
            continue
        if any(name in from_frames and not is_timed(name) for name in names):
            yield f"{title(node)} gives each frame a value that comes from the whole sequence"
        if node.name in walkers:
            yield from _recurrent_obstacles(flow, node, walkers[node.name], list(filter(is_timed, names)))
        elif any(inner.op_type in (*FUSED, "Loop") for graph in subgraphs(node) for inner in all_nodes(graph)):
            yield f"{title(node)} has a recurrent node inside it, whose state can't be reached"
        if node.op_type not in (*_ONLY_SHAPE_THEIR_INPUT, *FUSED):
            for name in (name for name in names if name not in flow.data):
                if not _same(flow.trace.get(name), longer.get(name)):
                    yield f"{title(node)} depends on the length of the sequence, or on a frame's position in it"


def _recurrent_obstacles(flow: Flow, node: NodeProto, recurrence: Recurrence, timed: list[str]) -> Iterator[str]:
    lengths = slot(node.input, 4) if recurrence.fused else ""
    if lengths and (lengths in flow.data or flow.trace[lengths].fill != flow.shape(node.input[0])[0]):
        yield f"{title(node)} takes sequence_lens, which count from the start of a whole sequence"
    if set(timed) & set(recurrence.whole):
        yield f"{title(node)} reads the whole sequence at each frame"


def _same(one: Seen | None, other: Seen | None) -> bool:
    if one is None or other is None:
        return True
    if one.fill is not None or other.fill is not None:
        return bool(one.fill == other.fill)
    return one.shape == other.shape and (one.value is None or np.array_equal(one.value, np.asarray(other.value)))
