"""Where each row of a batch stands in its stream.

Behind a valid or strided window, rows put out different numbers of frames in one call, even none. Such a tensor holds
each row's frames at the front, and is padded to the longest row, and to at least one frame, since onnxruntime aborts
on an empty axis. All counts follow from one counter of input frames for each clock.
"""

from dataclasses import dataclass

from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Dim, Length, is_timed
from gruserve.conversion.onnx.builder import Builder


@dataclass(frozen=True)
class Progress:
    """before, count: int64 [batch, 1], the frames of earlier calls and of this one. longest, size: int64 [1]."""

    before: str
    count: str
    longest: str
    size: str


def streamed(b: Lowering, dim: Dim) -> Length | None:
    """The axis, if calls continue one another along it."""
    return dim if b.streams and isinstance(dim, Length) and is_timed(dim) else None


def require_frames_second(x: Wire) -> None:
    if x.type.shape[0] is not BATCH or x.type.time_axes != [1]:
        raise LooksAhead("has its time axis in a place where it can't keep history")


def progress(b: Lowering, length: Length) -> Progress:
    if length not in b.progress:
        before, after = (_total(b, length, seen) for seen in _counter(b, length))
        count = b.op("Sub", after, before)
        longest = b.reduce("ReduceMax", count, 0)
        b.progress[length] = Progress(before, count, longest, b.op("Max", longest, b.ints(1)))
    found: Progress = b.progress[length]
    return found


def present(b: Lowering, length: Length) -> str | None:
    """bool [batch, time]: which frames are real. None if all are."""
    if length.is_whole:
        return None
    frames = progress(b, length)
    return b.op("Less", b.arange(frames.size), frames.count)


def take_frames(b: Builder, x: str, indices: str) -> str:
    """x [batch, time, ...] at indices [batch, n], which are clamped to the axis."""
    clamped = b.op("Min", b.op("Max", indices, b.ints(0)), b.op("Sub", b.size(x, 1), b.ints(1)))
    return b.op("GatherND", x, b.unsqueeze(clamped, 2), batch_dims=1)


def first_index(b: Lowering, source: Length, result: Length, start: int, stride: int) -> str:
    """int64 [batch, 1]: where this call's first result lies in its source frames. Result j is at start + j*stride."""
    position = b.op("Add", b.op("Mul", progress(b, result).before, b.ints(stride)), b.ints(start))
    return b.op("Sub", position, progress(b, source).before)


def with_history(
    b: Lowering, x: Wire, result: Length, span: int, stride: int, padding: int, name: str | None = None
) -> str:
    """The frames on which a valid window gives this call's results. `padding` zeros stand before the stream.

    name: that of the state, if it is not to be named after the layer.
    """
    if x.type.shape[0] is not BATCH or len(x.type.time_axes) != 1:
        raise LooksAhead("has its time axis in a place where it can't keep history")
    (axis,), rank = x.type.time_axes, x.type.rank
    source = x.type.shape[axis]
    assert isinstance(source, Length)
    kept = span - 1
    frames = x.name

    def taken(indices: str) -> str:
        return b.move_axis(take_frames(b, b.move_axis(frames, rank, axis, 1), indices), rank, 1, axis)

    if kept:
        shape = x.type.with_dim(axis, kept).shape[1:]
        history = b.state(name or "history", x.type.dtype, shape, owner="" if name else None)
        frames = b.op("Concat", history, x.name, axis=axis)
        if source.is_whole:
            b.carry(history, b.slice(frames, axis, -kept))
        else:
            b.carry(history, taken(b.op("Add", progress(b, source).count, b.ints(*range(kept)))))
    if result == source:
        return frames
    needed = b.op("Add", b.op("Mul", progress(b, result).size, b.ints(stride)), b.ints(span - stride))
    return taken(b.op("Add", first_index(b, source, result, kept - padding, stride), b.arange(needed)))


def _counter(b: Lowering, length: Length) -> tuple[str, str]:
    source = length.sources[0]
    if source not in b.counters:
        given = b.timed_inputs[source]
        seen = b.state("frames_seen", "int64", (1,), owner=given.name)
        b.counters[source] = seen, b.carry(seen, b.op("Add", seen, b.size(given.name, given.type.time_axes[0])))
    return b.counters[source]


def _total(b: Lowering, length: Length, seen: str) -> str:
    """`Pace.total` in ONNX."""
    if length.is_whole:
        return seen
    reach = b.op("Max", b.op("Add", seen, b.ints(length.stride - length.first)), b.ints(0))
    total = b.op("Div", reach, b.ints(length.stride))
    return total if length.first >= 1 else b.op("Mul", total, b.op("Min", seen, b.ints(1)))
