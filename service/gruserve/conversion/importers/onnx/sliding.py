"""The rules for nodes that slide along time. Each stays as it is, and is given the earlier frames that it needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.lowering import LooksAhead
from gruserve.conversion.importers.onnx.flow import Use
from gruserve.conversion.importers.onnx.flow_rules import NodeRun
from gruserve.conversion.importers.onnx.raising import Raising
from gruserve.conversion.onnx import edit
from gruserve.conversion.ops.elementwise import Constant
from gruserve.conversion.ops.foreign import Context, Framing
from gruserve.conversion.ops.reshaping import frames_second
from gruserve.conversion.ops.slicing import Pad

_FUTURE = "pads the end of the sequence, so it reads future frames"


@dataclass(frozen=True)
class Slide:
    """A result for every `stride` frames, made from `span` of them, with zeros `before` and `after` the sequence.

    unpadded(frames, span): the node without those zeros. A Slice gets a shorter span where it dropped padding.
    """

    unpadded: Callable[[Value, int], list[Value]]
    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    drops: int = 0


def ints(*values: int) -> Value:
    return Constant(np.array(values, np.int64))()


def sliced(raising: Raising, run: NodeRun, x: Value, on_time: tuple[int, int, int]) -> list[Value]:
    """A Slice with other bounds on the axis of time: a start, an end and a step."""
    time = raising.time_axis(run.node.input[0])
    kept = {at: bounds for at, bounds in run.slices.items() if run.before[at] != run.after[at] or bounds[2] != 1}
    kept[time] = on_time
    starts, ends, steps = (ints(*column) for column in zip(*kept.values(), strict=True))
    return raising.island(run.node, {0: x, 1: starts, 2: ends, 3: ints(*kept), 4: steps})


def _window(raising: Raising, run: NodeRun, axis: int) -> Slide:
    at, settings, spatial = axis - 2, run.settings, len(run.before) - 2
    if at < 0:
        raise LooksAhead("takes the frames as its channels")
    size = (settings.get("kernel_shape") or run.flow.shape(run.node.input[1])[2:])[at]
    span = (size - 1) * settings.get("dilations", [1] * spatial)[at] + 1
    stride, pads = settings.get("strides", [1] * spatial)[at], settings.get("pads", [0] * 2 * spatial)
    if span > 1 and (settings.get("auto_pad", "").startswith("SAME") or (settings.get("ceil_mode") and stride > 1)):
        raise LooksAhead(_FUTURE)
    before, after = pads[at], pads[at + spatial]
    if before and run.node.op_type != "Conv":
        raise LooksAhead(_FUTURE if after else "pads the start of the sequence with something other than zeros")
    node = edit.copy_of(run.node)
    for entry in node.attribute:
        if entry.name == "pads":
            entry.ints[at] = entry.ints[at + spatial] = 0
    return Slide(lambda x, _: raising.island(node, {0: x}), span, stride, before, after)


def _pad(raising: Raising, run: NodeRun, axis: int) -> Slide:
    node, pads = run.node, run.numbers("pads", 1)
    if node.input[1] in run.flow.data or raising.changes_with_length(node.input[1]):
        raise LooksAhead("pads the sequence by an amount that depends on it")
    axes = [at % len(run.before) for at in run.numbers("axes", 3)] or list(range(len(run.before)))
    first, last = axes.index(axis), axes.index(axis) + len(axes)
    before, after = pads[first], pads[last]
    if run.settings.get("mode", "constant") != "constant" or any(run.numbers("value", 2)) or before < 0:
        raise LooksAhead(_FUTURE if after else "pads the start of the sequence with something other than zeros")
    pads[first] = pads[last] = 0
    return Slide(lambda x, _: raising.island(node, {0: x, 1: ints(*pads)}), before=before, after=after)


def _slice(raising: Raising, run: NodeRun, axis: int) -> Slide:
    def margins(each: NodeRun) -> tuple[int, int, int]:
        start, end, step = slice(*each.slices[axis]).indices(each.before[axis])
        return start, each.before[axis] - end, step

    start, drops, step = margins(run)
    if step < 0:
        raise LooksAhead("reads the sequence backwards")
    by_data = not run.flow.data.isdisjoint(run.node.input[1:])
    if by_data or margins(raising.run_of(run.node, raising.longer)) != (start, drops, step):
        raise LooksAhead("takes a part of the sequence that depends on where it ends")

    def unpadded(x: Value, span: int) -> list[Value]:
        return sliced(raising, run, x, (start, start + 1 - span or edit.END, step))

    return Slide(unpadded, 1 + start + drops, step, drops=drops)


def _stft(raising: Raising, run: NodeRun, axis: int) -> Slide:
    (span,) = run.numbers("", 3) or run.flow.shape(run.node.input[2])
    return Slide(lambda x, _: raising.island(run.node, {0: x}), span, *run.numbers("", 1))


def _framing(raising: Raising, run: NodeRun, axis: int) -> Slide:
    indices = run.flow.trace[run.node.input[1]]
    if not indices.hop or run.axis(0) != axis:
        raise LooksAhead("picks frames by their place in the whole sequence")
    op = Framing(axis, indices.shape[1], indices.hop)
    return Slide(lambda x, _: raising.as_op(op, run.node, x), op.span, op.stride)


SLIDES = {"Pad": _pad, "Slice": _slice, "STFT": _stft, "Gather": _framing} | dict.fromkeys(
    ("Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool"), _window
)


class Sliding:
    """Zeros before a sequence that later windows use up exactly are one state, the `history` of the padded tensor.

    Elsewhere they are frames of the stream, and each window keeps its own history.
    """

    def __init__(self, raising: Raising, walkers: set[str]) -> None:
        self.histories: list[str] = []
        self._raising, self._walkers = raising, walkers
        self._spare: dict[str, int] = {}
        self._left_out: dict[str, int] = {}

    def slide_of(self, node: NodeProto) -> Slide:
        raising = self._raising
        return SLIDES[node.op_type](raising, raising.run_of(node), raising.time_axis(node.input[0]))

    def raised(self, node: NodeProto) -> list[Value]:
        raising, slide, name = self._raising, self.slide_of(node), node.input[0]
        span = slide.span - self._left_out.get(name, 0)
        if slide.after:
            if slide.stride > 1 or not self._is_dropped(node.output[0], slide.after):
                raise LooksAhead(_FUTURE)
            self._left_out[node.output[0]] = slide.after
        x, restored = raising.rows_first(name)
        if slide.before and (spare := self._used_up(node, slide.before, slide)) is not None:
            self._spare |= spare
            self.histories.append(raising.numbered("history"))
            x = Context(slide.before + 1, padding=slide.before, state=self.histories[-1])(x)
        elif not self._spare.get(name):
            x = frames_second(Pad(1, slide.before, 0), x) if slide.before else x
            x = Context(span, slide.stride)(x) if (span, slide.stride) != (1, 1) else x
        return slide.unpadded(restored(x), span)

    def _is_dropped(self, name: str, frames: int) -> bool:
        """PyTorch code pads both ends, and then cuts the end off again."""
        readers = self._raising.readers[name]
        cuts = all(node.op_type == "Slice" and self._raising.uses(node) for node in readers)
        return bool(readers) and cuts and all(self.slide_of(node).drops >= frames for node in readers)

    def _used_up(self, padded: NodeProto, before: int, slide: Slide) -> dict[str, int] | None:
        """How many frames of the history each tensor still has in front, if none is left over anywhere."""
        raising, spare = self._raising, {}
        pending = [(padded.output[0], before + slide.after + 1 - slide.span, slide.stride)]
        while pending:
            name, frames, stride = pending.pop()
            if frames < (slide.after if name == padded.output[0] else 0) or stride > 1:
                return None
            if not frames or name in spare or not raising.is_timed(name):
                continue
            spare[name] = frames - (slide.after if name == padded.output[0] else 0)
            if name in (value.name for value in raising.flow.graph.output):
                return None
            for node in raising.readers[name]:
                if not raising.uses(node) - {Use.LAST, Use.UNKNOWN} and node.name not in self._walkers:
                    pending += [(output, frames, 1) for output in node.output]
                    continue
                try:
                    other = self.slide_of(node)
                except (LooksAhead, KeyError):
                    return None
                if other.before or other.after:
                    return None
                pending.append((node.output[0], frames + 1 - other.span, other.stride))
        return spare
