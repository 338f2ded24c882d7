"""A cell over a sequence as one fused ONNX node, in a graph of ours or in a foreign one."""

from collections.abc import Callable, Sequence

import numpy as np

from gruserve.conversion.graph.frames import take_frames
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.ops.recurrent.cell import Cell

# Takes x [batch, time, features], the states and the lengths [batch, 1]. Gives the outputs and the states.
RunWithLengths = Callable[[str, list[str], str], tuple[str, list[str]]]


def run_fused(
    b: Builder, cell: Cell, x: str, starts: Sequence[str], lengths: str | None = None
) -> tuple[str, list[str]]:
    """x [time, batch, features], starts [batch, units], lengths [batch, 1]. Gives the outputs and the states."""
    weights = map(b.constant, cell.fused_weights())
    per_row = b.cast(b.squeeze(lengths, 1), np.int32) if lengths else ""
    inputs = [x, *weights, per_row, *(b.unsqueeze(start, 0) for start in starts)]
    outputs, *ends = b.multi(cell.kind.removeprefix("Simple"), inputs, 1 + len(starts), **cell.fused_attributes())
    return b.squeeze(outputs, 1), [b.squeeze(end, 0) for end in ends]


def run_real_frames(
    b: Builder, run: RunWithLengths, x: str, real: str, starts: list[str], before: str
) -> tuple[str, list[str], str]:
    """Moves each row's real frames to the front, runs with lengths, and puts the outputs back.

    before: the output until a row's first real frame. The last result tells which rows have one.
    """
    ranks = b.op("CumSum", b.cast(real, np.int64), b.constant(1, np.int64))
    counts = b.slice(ranks, 1, -1)
    times = b.op("Expand", b.arange(b.size(real, 1)), b.op("Shape", real))
    places = b.op("Where", real, b.op("Sub", ranks, b.ints(1)), b.op("Add", counts, b.op("Sub", times, ranks)))
    packed = take_frames(b, x, b.op("ScatterElements", times, places, times, axis=1))
    # The fused node zeroes the state of an empty row, so such a row runs one frame and gets its state put back.
    outputs, ends = run(packed, starts, b.op("Max", counts, b.ints(1)))
    has_frames = b.op("Greater", counts, b.ints(0))
    ends = [b.op("Where", has_frames, end, start) for end, start in zip(ends, starts, strict=True)]
    return take_frames(b, b.op("Concat", b.unsqueeze(before, 1), outputs, axis=1), ranks), ends, has_frames
