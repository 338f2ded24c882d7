"""Causal convolutions stream if the zeros that pad them on the left become the frames that came before."""

from dataclasses import dataclass

from onnx import NodeProto

from gruserve.conversion.importers.onnx.flow import Flow, Place
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder


@dataclass(frozen=True)
class LeftPadding:
    """`pads` is what the node is left with, once `frames` of history stand before its input."""

    frames: int
    time_axis: int
    pads: list[int]


def _time_axis(flow: Flow, name: str, time: list[Place]) -> int | None:
    groups = {flow.group(place) for place in time}
    tracks = enumerate(flow.of(name))
    return next((axis for axis, track in tracks if len(track) == 1 and groups.intersection(flow.groups(track))), None)


def _constants(flow: Flow, name: str) -> list[int] | None:
    seen = flow.trace.get(name)
    return None if name in flow.sized or seen is None or seen.value is None else list(seen.value.ravel().tolist())


def left_padding(flow: Flow, node: NodeProto, time: list[Place]) -> LeftPadding | None:
    """None unless the node is a Pad or a Conv that reads no later frame."""
    if node.op_type not in ("Pad", "Conv") or (axis := _time_axis(flow, node.input[0], time)) is None:
        return None
    settings, rank = edit.attributes(node), len(flow.shape(node.input[0]))
    if node.op_type == "Pad":
        pads, at, filler = _constants(flow, node.input[1]), axis, edit.slot(node.input, 2)
        plain = settings.get("mode", "constant") == "constant" and not edit.slot(node.input, 3)
        if not pads or not plain or (filler and _constants(flow, filler) != [0]):
            return None
    else:
        pads, at = settings.get("pads", [0] * 2 * (rank - 2)), axis - 2
        if at < 0 or settings.get("auto_pad", "").startswith("SAME") or settings.get("strides", [1] * rank)[at] != 1:
            return None
    ahead = pads[at + len(pads) // 2]
    readers = [other for other in flow.graph.node if node.output[0] in edit.reads(other)]
    if pads[at] < 0 or (ahead and not all(frames_dropped(flow, reader, time) == ahead for reader in readers)):
        return None
    return LeftPadding(pads[at], axis, [0 if index == at else count for index, count in enumerate(pads)])


def frames_dropped(flow: Flow, node: NodeProto, time: list[Place]) -> int:
    """How many frames a Slice takes off the end, as PyTorch code does after padding both sides."""
    if node.op_type != "Slice" or (axis := _time_axis(flow, node.input[0], time)) is None:
        return 0
    starts, ends = (_constants(flow, name) for name in node.input[1:3])
    dropped = flow.shape(node.input[0])[axis] - flow.shape(node.output[0])[axis]
    return dropped if starts == [0] and ends == [-dropped] else 0


def put_history_first(b: Builder, node: NodeProto, padding: LeftPadding, history: str) -> str:
    """Returns the history for the next step."""
    node.input[0] = b.op("Concat", history, node.input[0], axis=padding.time_axis)
    if node.op_type == "Pad":
        node.input[1] = b.constant(padding.pads)
    else:
        next(entry for entry in node.attribute if entry.name == "pads").ints[:] = padding.pads
    return b.slice(node.input[0], padding.time_axis, -padding.frames)
