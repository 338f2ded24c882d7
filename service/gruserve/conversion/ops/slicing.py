"""Parts of an axis: slices, single frames, cropping, and its opposite, padding."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, reads, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import first_index, progress, require_frames_second, streamed, take_frames
from gruserve.conversion.graph.functions import argument, first_tensor
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import (
    BATCH,
    Length,
    TensorType,
    derived,
    fixed,
    normalize_axes,
    normalize_axis,
    windowed,
    within_row,
)
from gruserve.conversion.onnx.edit import END
from gruserve.conversion.ops.reshaping import Squeeze, channels_first, expand_dims, move_axis
from gruserve.errors import Unsupported


def _at(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


class Slice(Op, digest_name="Slice"):
    axis: int
    start: int | None = None
    stop: int | None = None
    step: int = 1

    @property
    def _slice(self) -> slice:
        return slice(self.start, self.stop, self.step)

    def infer(self, x: TensorType) -> list[TensorType]:
        dim = within_row(x.shape[self.axis])
        start = self.start or 0
        if isinstance(dim, int):
            if not range(dim)[self._slice]:
                raise Unsupported(f"it takes an empty part of an axis of length {dim}")
            return [x.with_dim(self.axis, len(range(dim)[self._slice]))]
        if self._slice == slice(None, None, -1):
            return [x]
        if self.step > 0 and start >= 0 and (self.stop is None or self.stop < 0):
            return [x.with_dim(self.axis, windowed(dim, 1 + start - (self.stop or 0), self.step))]
        return [x.with_dim(self.axis, derived(str(self._slice), dim))]

    def evaluate(self, x: Array) -> list[Array]:
        return [x[_at(self.axis, self._slice)]]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if streamed(b, x.type.shape[self.axis]):
            if self.step < 0:
                raise LooksAhead("reads the sequence backwards")
            if self.stop is not None or (self.start or 0) < 0:
                raise LooksAhead("cuts the sequence at its end")
            return [_resample(b, x, x.name, self.start or 0, self.step)]
        ends = (0, END) if self.step > 0 else (-1, -END)
        start, stop = (
            end if given is None else given for given, end in zip((self.start, self.stop), ends, strict=True)
        )
        return [b.slice(x.name, self.axis, start, stop, self.step)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        if self._slice == slice(None, None, -1):
            return [keras.ops.flip(x, self.axis)]
        return [x[_at(self.axis, self._slice)]]


class End(Op, digest_name="End"):
    """The first or last element of a free axis, without that axis."""

    axis: int
    last: bool

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x.reshaped(x.shape[: self.axis] + x.shape[self.axis + 1 :])]

    def evaluate(self, x: Array) -> list[Array]:
        return [x[_at(self.axis, -self.last)]]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        length = streamed(b, x.type.shape[self.axis])
        if length is None or (self.last and length.is_whole):
            return [b.pick(x.name, -self.last, self.axis)]
        require_frames_second(x)
        frames = progress(b, length)
        held = b.state("last" if self.last else "first", x.type.dtype, x.type.shape[2:])
        index = b.op("Sub", frames.count, b.ints(1)) if self.last else b.op("Neg", frames.before)
        arrives = b.op("And", b.op("GreaterOrEqual", index, b.ints(0)), b.op("Less", index, frames.count))
        arrives = b.op("Reshape", arrives, b.ints(0, *[1] * (x.type.rank - 2)))
        return [b.carry(held, b.where(arrives, b.squeeze(take_frames(b, x.name, index), 1), held, x.type.dtype))]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [x[_at(self.axis, -self.last)]]


class Pad(Op, digest_name="Pad"):
    """Zeros at the ends of an axis."""

    axis: int
    before: int
    after: int

    def _widths(self, rank: int) -> list[tuple[int, int]]:
        return [(self.before, self.after) if axis == self.axis else (0, 0) for axis in range(rank)]

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x.with_dim(self.axis, windowed(x.shape[self.axis], 1 - self.before - self.after))]

    def evaluate(self, x: Array) -> list[Array]:
        return [np.pad(x, self._widths(x.ndim))]

    def lower(self, b: Lowering, x: Wire) -> list[str]:

        def padded(before: int, after: int) -> str:
            widths = np.zeros((2, x.type.rank), np.int64)
            widths[:, self.axis] = before, after
            return b.op("Pad", x.name, b.constant(widths.ravel()))

        if not streamed(b, x.type.shape[self.axis]):
            return [padded(self.before, self.after)]
        if self.after:
            raise LooksAhead("pads the end of the sequence")
        # Indices before the stream's start are clamped to the one zero frame in front.
        return [_resample(b, x, padded(1, 0), 1 - self.before, 1)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.pad(x, self._widths(len(x.shape)))]


def _resample(b: Lowering, x: Wire, frames: str, start: int, step: int) -> str:
    """This call's part of a stream whose frame j is at `start + j * step` in x."""
    require_frames_second(x)
    source, result = x.type.shape[1], b.result_types[0].shape[1]
    assert isinstance(source, Length) and isinstance(result, Length)
    steps = b.op("Mul", b.arange(progress(b, result).size), b.ints(step))
    return take_frames(b, frames, b.op("Add", first_index(b, source, result, start, step), steps))


def reverse(x: Value, axis: int) -> Value:
    return Slice(axis, step=-1)(x)


def index(x: Value, axis: int, position: int) -> Value:
    dim = within_row(x.shape[axis])
    if isinstance(dim, int):
        if not -dim <= position < dim:
            raise Unsupported(f"it takes element {position} of an axis of length {dim}")
        return Squeeze(axis)(Slice(axis, position % dim, position % dim + 1)(x))
    if axis == 0 and x.rank > 1 and x.shape[1] is BATCH:
        return index(move_axis(x, 0, 1), 1, position)
    if position not in (0, -1):
        x = (Slice(axis, start=position) if position > 0 else Slice(axis, stop=position + 1))(x)
    return End(axis, last=position < 0)(x)


def _sliced(x: Value, axis: int, part: slice) -> Value:
    if not all(bound is None or type(bound) is int for bound in (part.start, part.stop, part.step)) or part.step == 0:
        raise Unsupported("its slice has bounds that are not whole numbers")
    step = part.step or 1
    start = None if part.start == 0 and step > 0 else part.start
    if (start, part.stop, step) == (None, None, 1):
        return x
    if (start, part.stop, step) in ((-1, None, 1), (None, 1, 1)):
        return expand_dims(index(x, axis, start or 0), axis)
    return Slice(axis, start, part.stop, step)(x)


@reads_function("getitem")
def read_get_item(call: LayerCall) -> Value:
    x, key = first_tensor(call), argument(call, 1, "key", "slice_spec")
    parts = list(key) if isinstance(key, list) else [key]
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
        raise Unsupported("it indexes with a tensor or a list")
    if ... in parts:
        skipped = x.rank - sum(part is not None and part is not ... for part in parts)
        parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * skipped
    axis = 0
    for part in parts:
        if isinstance(part, int):
            x = index(x, normalize_axis(axis, x.rank), part)
        else:
            x = expand_dims(x, axis) if part is None else _sliced(x, normalize_axis(axis, x.rank), part)
            axis += 1
    return x


@reads_function("flip", "reverse")
def read_flip(call: LayerCall) -> Value:
    x = first_tensor(call)
    for axis in normalize_axes(argument(call, 1, "axis"), x.rank):
        x = reverse(x, axis)
    return x


@reads_function("split")
def read_split(call: LayerCall) -> list[Value]:
    x = first_tensor(call)
    how = argument(call, 1, "indices_or_sections", "num_or_size_splits")
    axis = normalize_axis(argument(call, 2, "axis", default=0), x.rank)
    size = fixed(x.shape[axis])
    if isinstance(how, int):
        cuts = list(range(size // how, size, size // how))
    elif call.layer.operation:
        cuts = how
    else:
        cuts = list(accumulate(size - sum(how) - 1 if part == -1 else part for part in how))[:-1]
    return [Slice(axis, start, stop)(x) for start, stop in pairwise([0, *cuts, size])]


@reads_function("unstack")
def read_unstack(call: LayerCall) -> list[Value]:
    x = first_tensor(call)
    axis = normalize_axis(argument(call, 2, "axis", default=0), x.rank)
    call.config.ignore("num")
    return [index(x, axis, position) for position in range(fixed(x.shape[axis]))]


@reads_function("pad")
def read_pad(call: LayerCall) -> Value:
    x = first_tensor(call)
    mode, value = argument(call, 2, "mode", default="constant"), argument(call, 3, "constant_values", default=0)
    if mode.lower() != "constant" or value:
        raise Unsupported("it pads with something other than zeros")
    for axis, widths in zip(range(x.rank), argument(call, 1, "pad_width", "paddings"), strict=True):
        x = Pad(axis, *map(int, widths))(x) if any(widths) else x
    return x


def _margins(call: LayerCall, key: str) -> list[tuple[int, int, int]]:
    """(axis, before, after) for each spatial axis."""
    count = int(call.layer.class_name[-2])
    given = np.asarray(call.config.get(key))
    if given.dtype.kind != "i" or given.min() < 0:
        raise Unsupported(f"its {key!r} is not made of whole numbers")
    if count > 1 and given.shape == (count,):
        given = given[:, None]
    margins = given.reshape(count, 2) if given.size == 2 * count else np.broadcast_to(given, (count, 2))
    start = 2 if channels_first(call) else 1
    return [(start + axis, int(before), int(after)) for axis, (before, after) in enumerate(margins)]


@reads("ZeroPadding1D", "ZeroPadding2D")
def read_zero_padding(call: LayerCall) -> Value:
    x = call.input.value
    for axis, before, after in _margins(call, "padding"):
        x = Pad(axis, before, after)(x) if before or after else x
    return x


@reads("Cropping1D", "Cropping2D")
def read_cropping(call: LayerCall) -> Value:
    x = call.input.value
    for axis, before, after in _margins(call, "cropping"):
        x = _sliced(x, axis, slice(before, -after or None))
    return x
