"""Finds where a graph cuts a signal into frames, and writes that in the one form that the other rules know.

Exporters write it in many ways: a Reshape, a Gather, a Slice for each frame. So it is told by its values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from gruserve.bundle import Array
from gruserve.conversion.importers.onnx import runtime
from gruserve.conversion.importers.onnx.flow import Flow
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner, agree
from gruserve.conversion.importers.onnx.ports import Port, Values, draw, with_sizes
from gruserve.conversion.importers.onnx.sandbox import Failed
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder

_MOVING = ("Slice", "Reshape", "Gather", "Concat", "Unsqueeze", "Squeeze", "Transpose", "Identity")
_MOST_TRIES = 4


@dataclass(frozen=True)
class _Framing:
    """`framed` holds windows of `signal`. The places in a window follow `axis`, or come last.

    trailing: the shape that it has behind `axis`.
    """

    signal: str
    framed: str
    axis: int
    span: int
    stride: int
    places_last: bool
    trailing: tuple[int, ...]


def _untraced_recurrences(flow: Flow) -> int:
    return sum(not flow.groups(flow.of(recurrence.sequences[0])[0]) for _, recurrence in flow.recurrences)


def with_plain_framing(
    runner: GraphRunner,
    model: ModelProto,
    declared: Sequence[Port],
    flow: Flow,
    untraced: Callable[[Flow], int] = _untraced_recurrences,
) -> tuple[ModelProto, Flow] | None:
    """None unless the rewriting leaves fewer sequences that can't be traced back to an axis of the inputs."""
    original = model
    ports = with_sizes(declared, {port.name: flow.shape(port.name) for port in declared})
    feeds = draw(ports, {}, Values.POSITIVE)
    while untraced(flow) and (pairs := list(_pairs(flow))):
        try:
            found = runner.sandbox.call(_framings, model.SerializeToString(), runner.scratch, feeds, pairs)
        except Failed:
            break
        for framing in found[:_MOST_TRIES]:
            rewritten = _rewritten(model, framing)
            if _agrees(runner, model, rewritten, declared, ports):
                after = runner.follow(rewritten, feeds)
                if untraced(after) < untraced(flow):
                    model, flow = rewritten, after
                    break
        else:
            break
    return None if model is original else (model, flow)


def _pairs(flow: Flow) -> Iterator[tuple[str, str, int]]:
    """A tensor, one that is made of its values alone, and an axis that was lost on the way. The furthest come first."""
    origins: dict[str, list[str]] = {}
    for node in flow.graph.node:
        if node.op_type in _MOVING and flow.is_live(node) and (taken := [x for x in node.input if x in flow.data]):
            chains = [[*origins.get(name, []), name] for name in taken]
            origins[node.output[0]] = [name for name in chains[0] if all(name in chain for chain in chains)]
    for framed, signals in reversed(origins.items()):
        for signal in signals:
            for axis, (track, after) in enumerate(zip(flow.of(signal), flow.of(framed), strict=False)):
                if len(track) == 1 and flow.groups(track)[0] not in flow.groups(after):
                    yield signal, framed, axis


def _framings(
    model: bytes, scratch: Path, feeds: dict[str, Array], pairs: list[tuple[str, str, int]]
) -> list[_Framing]:
    arrays, found = runtime.all_tensors(ModelProto.FromString(model), scratch, feeds), []
    for signal, framed, axis in pairs:
        x, y = arrays[signal], arrays[framed]
        length, count = x.shape[axis], y.shape[axis]
        span, rest = divmod(y.size * length, x.size * count or 1)
        if rest or span < 2 or count < 2 or x.shape[:axis] != y.shape[:axis] or y.min() == y.max():
            continue
        for stride in range((length - span) // count + 1, (length - span) // (count - 1) + 1):
            windows = x.take(np.arange(count)[:, None] * stride + np.arange(span), axis)
            for last in (False, True):
                if np.array_equal((np.moveaxis(windows, axis + 1, -1) if last else windows).ravel(), y.ravel()):
                    found.append(_Framing(signal, framed, axis, span, stride, last, y.shape[axis + 1 :]))
                    break
    return found


def _rewritten(model: ModelProto, framing: _Framing) -> ModelProto:
    model = edit.copy_of(model)
    b, axis = Builder.of(model), framing.axis
    maker = next(node for node in model.graph.node if node.output[0] == framing.framed)
    maker.output[0] = b.name("unused")
    windows = b.windows(framing.signal, axis, framing.span, framing.stride)
    if framing.places_last:
        merged = b.op("Reshape", windows, b.ints(*[0] * (axis + 2), -1))
        windows = b.move_axis(merged, axis + 3, axis + 1, axis + 2)
    b.node("Reshape", [windows, b.ints(*[0] * (axis + 1), *framing.trailing)], [framing.framed])
    edit.tidy(model.graph)
    return model


def _agrees(
    runner: GraphRunner, model: ModelProto, rewritten: ModelProto, declared: Sequence[Port], ports: Sequence[Port]
) -> bool:
    """Wherever the original gives an answer, that is the answer."""
    answered = []
    for times, more in ((1, 0), (1, 1), (2, 0), (2, 3)):
        shapes = {port.name: tuple(int(size) * times + more for size in port.dims) for port in ports}
        feeds = draw(with_sizes(declared, shapes), {}, Values.POSITIVE)
        if wanted := runner.attempt(model, feeds, judge_may_fail=True):
            answered.append(agree(runner.attempt(rewritten, feeds, judge_may_fail=True), wanted))
    return bool(answered) and all(answered)
