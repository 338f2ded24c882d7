"""Ops that move values about: transposes, reshapes, repeats and concatenation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, reads, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import streamed
from gruserve.conversion.graph.functions import argument, first_tensor
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import (
    BATCH,
    Dim,
    Length,
    TensorType,
    all_same,
    derived,
    fixed,
    normalize_axes,
    normalize_axis,
    within_row,
)
from gruserve.conversion.ops.elementwise import alike
from gruserve.errors import Unsupported

MAX_REPEATS = 2**20
MAX_COPIES = 2**10


class Transpose(Op, digest_name="Transpose"):
    keeps_values = True
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> list[TensorType]:
        if sorted(self.order) != list(range(x.rank)):
            raise Unsupported(f"{self.order} is not an order of {x.rank} axes")
        return [x.reshaped([x.shape[axis] for axis in self.order])]

    def evaluate(self, x: Array) -> list[Array]:
        return [x.transpose(self.order)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [b.transpose(x.name, *self.order)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.transpose(x, self.order)]


class Reshape(Op, digest_name="Reshape"):
    """Keeps the first `kept` axes, and gives the rest the shape `tail`, in which one -1 may stand for a free length."""

    keeps_values = True
    kept: int
    tail: tuple[int, ...]

    def infer(self, x: TensorType) -> list[TensorType]:
        rest = x.shape[self.kept :]
        if -1 in self.tail:
            free = derived(f"reshape {self.tail}", *rest)
            return [x.reshaped([*x.shape[: self.kept], *(free if size == -1 else size for size in self.tail)])]
        if math.prod(map(fixed, rest)) != math.prod(self.tail):
            raise Unsupported(f"it can't make the shape {self.tail} from {rest}")
        return [x.reshaped(x.shape[: self.kept] + self.tail)]

    def evaluate(self, x: Array) -> list[Array]:
        return [x.reshape(x.shape[: self.kept] + self.tail)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if any(streamed(b, dim) for dim in x.type.shape[self.kept :]):
            raise LooksAhead("reshapes across frames")
        return [b.op("Reshape", x.name, b.ints(*[0] * self.kept, *self.tail))]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        target = [-1 if size is None else size for size in (*x.shape[1 : self.kept], *self.tail)]
        if target.count(-1) > 1:
            raise Unsupported("a Keras Reshape can't keep two free lengths")
        return [keras.layers.Reshape(target, dtype=x.dtype if "float" in x.dtype else None)(x)]


class ExpandDims(Op, digest_name="ExpandDims"):
    keeps_values = True
    axis: int

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x.reshaped([*x.shape[: self.axis], 1, *x.shape[self.axis :]])]

    def evaluate(self, x: Array) -> list[Array]:
        return [np.expand_dims(x, self.axis)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [b.unsqueeze(x.name, self.axis)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.expand_dims(x, self.axis)]


class Squeeze(Op, digest_name="Squeeze"):
    keeps_values = True
    axis: int

    def infer(self, x: TensorType) -> list[TensorType]:
        if fixed(x.shape[self.axis]) != 1:
            raise Unsupported(f"it drops an axis of length {x.shape[self.axis]}")
        return [x.reshaped(x.shape[: self.axis] + x.shape[self.axis + 1 :])]

    def evaluate(self, x: Array) -> list[Array]:
        return [x.squeeze(self.axis)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [b.squeeze(x.name, self.axis)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.squeeze(x, self.axis)]


class Repeat(Op, digest_name="Repeat"):
    """Each element of an axis, `times` times in a row."""

    keeps_values = True
    axis: int
    times: int

    def infer(self, x: TensorType) -> list[TensorType]:
        dim = within_row(x.shape[self.axis])
        if not 1 <= self.times <= MAX_REPEATS:
            raise Unsupported(f"it repeats {self.times} times, and the limit is {MAX_REPEATS}")
        return [x.with_dim(self.axis, dim * self.times if isinstance(dim, int) else derived(f"x{self.times}", dim))]

    def evaluate(self, x: Array) -> list[Array]:
        return [np.repeat(x, self.times, self.axis)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if streamed(b, x.type.shape[self.axis]):
            raise LooksAhead("puts out more frames than it takes")
        times = b.ints(self.times)
        indices = b.op("Div", b.arange(b.op("Mul", b.size(x.name, self.axis), times)), times)
        return [b.op("Gather", x.name, indices, axis=self.axis)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.repeat(x, self.times, axis=self.axis)]


class Concat(Op, digest_name="Concat"):
    axis: int

    def infer(self, *operands: TensorType) -> list[TensorType]:
        first = operands[0]
        if any(operand.rank != first.rank for operand in operands):
            raise Unsupported("it joins tensors with different numbers of axes")
        for axis, dims in enumerate(zip(*(operand.shape for operand in operands), strict=True)):
            if axis != self.axis:
                all_same(dims)
        joined = [within_row(operand.shape[self.axis]) for operand in operands]
        sizes = [dim for dim in joined if isinstance(dim, int)]
        return [first.with_dim(self.axis, sum(sizes) if len(sizes) == len(joined) else derived("sum", *joined))]

    def evaluate(self, *operands: Array) -> list[Array]:
        return [np.concatenate(operands, self.axis)]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        if any(streamed(b, operand.type.shape[self.axis]) for operand in operands):
            raise LooksAhead("joins sequences end to end")
        return [b.op("Concat", *(operand.name for operand in operands), axis=self.axis)]

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        return [keras.ops.concatenate(list(operands), axis=self.axis)]


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(target, x.rank), order.pop(normalize_axis(source, x.rank)))
    return x if order == sorted(order) else Transpose(tuple(order))(x)


def frames_second(op: Op, *operands: Value) -> Value:
    """Applies an op on [batch, time, ...] to operands that have those axes elsewhere. The result keeps their order."""
    shape, (time,) = operands[0].shape, operands[0].type.time_axes
    if BATCH not in shape:
        raise LooksAhead("works across frames on a tensor whose rows are not those of the batch")
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] is not BATCH, axis != time))
    y = op(*(x if order == sorted(order) else Transpose(tuple(order))(x) for x in operands))
    order = order if y.rank == len(order) else [order[0], *order[2:]]
    return y if order == sorted(order) else Transpose(tuple(np.argsort(order).tolist()))(y)


def expand_dims(x: Value, axis: int) -> Value:
    return ExpandDims(normalize_axis(axis, x.rank + 1))(x)


def concat(values: Sequence[Value], axis: int) -> Value:
    return Concat(normalize_axis(axis, values[0].rank))(*alike(*values))


def channels_first(call: LayerCall) -> bool:
    known = ("channels_last", "channels_first", "tf", "th")
    return call.config.choice("data_format", "dim_ordering", of=known) in ("channels_first", "th")


def reshape_rows(x: Value, target: Sequence[int]) -> Value:
    """Reshapes each row. A leading length that the target only repeats, or leaves to -1, stays free."""
    if x.shape[0] is not BATCH:
        raise Unsupported("it reshapes across the rows of a batch")
    if list(target).count(-1) > 1 or not all(type(size) is int and (size == -1 or size > 0) for size in target):
        raise Unsupported(f"{list(target)} is not a shape")
    kept, tail = 1, list(target)
    while kept < x.rank and tail and _is_carried_over(x.shape[kept:], tail):
        kept, tail = kept + 1, tail[1:]
    rest = x.shape[kept:]
    if -1 in tail and not any(isinstance(dim, Length) for dim in rest):
        tail[tail.index(-1)] = math.prod(map(fixed, rest)) // -math.prod(tail)
    return Reshape(kept, tuple(tail))(x)


def _is_carried_over(dims: tuple[Dim, ...], target: list[int]) -> bool:
    first, *rest = dims
    if not isinstance(first, Length):
        return False
    if target[0] != -1:
        return target[0] == first.habitual
    sizes = [dim.habitual if isinstance(dim, Length) else dim for dim in rest]
    return all(isinstance(size, int) for size in sizes) and math.prod(map(fixed, rest)) == math.prod(target[1:])


@reads("Reshape")
def read_reshape(call: LayerCall) -> Value:
    return reshape_rows(call.input.value, call.config.get("target_shape"))


@reads("Flatten")
def read_flatten(call: LayerCall) -> Value:
    x = call.input.value
    x = move_axis(x, 1, -1) if channels_first(call) and x.rank > 2 else x
    if math.prod(map(fixed, x.shape[2:])) == 1:
        return reshape_rows(x, [-1])
    return Reshape(1, (math.prod(map(fixed, x.shape[1:])),))(x)


@reads("InstanceMethod")
def read_to_tensor(call: LayerCall) -> Value:
    """Each row of a ragged tensor runs as if alone, so there is no longer one to pad it to."""
    arguments = [call.config.get(key, default=None) for key in ("args", "kwargs")]
    if call.config.get("attr_name") != "to_tensor" or any(arguments):
        raise Unsupported("of a ragged tensor's methods, only to_tensor() without arguments is supported")
    return call.input.value


@reads("Permute")
def read_permute(call: LayerCall) -> Value:
    return Transpose((0, *call.config.get("dims")))(call.input.value)


@reads("RepeatVector")
def read_repeat_vector(call: LayerCall) -> Value:
    return Repeat(1, call.config.size("n"))(expand_dims(call.input.value, 1))


@reads("UpSampling1D")
def read_upsampling(call: LayerCall) -> Value:
    return Repeat(1, call.config.size("size", "length"))(call.input.value)


@reads_function("transpose")
def read_transpose(call: LayerCall) -> Value:
    x = first_tensor(call)
    order = argument(call, 1, "axes", "perm", default=None) or range(x.rank - 1, -1, -1)
    return Transpose(tuple(normalize_axis(axis, x.rank) for axis in order))(x)


@reads_function("swapaxes")
def read_swap_axes(call: LayerCall) -> Value:
    x = first_tensor(call)
    one, other = (normalize_axis(argument(call, i, f"axis{i}"), x.rank) for i in (1, 2))
    return Transpose(tuple({one: other, other: one}.get(axis, axis) for axis in range(x.rank)))(x)


@reads_function("moveaxis")
def read_move_axis(call: LayerCall) -> Value:
    return move_axis(first_tensor(call), argument(call, 1, "source"), argument(call, 2, "destination"))


@reads_function("reshape")
def read_reshape_function(call: LayerCall) -> Value:
    x = first_tensor(call)
    batch, *target = argument(call, 1, "newshape", "shape")
    sizes = [dim.habitual if isinstance(dim, Length) and dim.habitual else fixed(dim) for dim in x.shape[1:]]
    if batch != -1 or math.prod(target) != math.prod(sizes):
        raise Unsupported("it reshapes across the rows of a batch")
    return reshape_rows(x, target)


@reads_function("expanddims")
def read_expand_dims(call: LayerCall) -> Value:
    return expand_dims(first_tensor(call), argument(call, 1, "axis"))


@reads_function("squeeze")
def read_squeeze(call: LayerCall) -> Value:
    x = first_tensor(call)
    ones = [axis for axis, dim in enumerate(x.shape) if 1 in (dim, isinstance(dim, Length) and dim.habitual)]
    for axis in reversed(normalize_axes(argument(call, 1, "axis", default=ones), x.rank)):
        x = Squeeze(axis)(x)
    return x


@reads_function("concat", "concatenate")
def read_concat(call: LayerCall) -> Value:
    return concat(argument(call, 0, "values", "xs"), argument(call, 1, "axis", default=0))


@reads_function("stack")
def read_stack(call: LayerCall) -> Value:
    axis = argument(call, 1, "axis", default=0)
    return concat([expand_dims(x, axis) for x in argument(call, 0, "values", "x", "xs")], axis)


@reads_function("repeat")
def read_repeat(call: LayerCall) -> Value:
    x = first_tensor(call)
    return Repeat(normalize_axis(argument(call, 2, "axis"), x.rank), int(argument(call, 1, "repeats")))(x)


@reads_function("tile")
def read_tile(call: LayerCall) -> Value:
    x = first_tensor(call)
    for axis, times in zip(range(x.rank), argument(call, 1, "repeats", "multiples"), strict=True):
        if times != 1:
            if x.shape[axis] != 1 and not 1 <= times <= MAX_COPIES:
                raise Unsupported(f"it tiles an axis {times} times, and the limit is {MAX_COPIES}")
            x = Repeat(axis, times)(x) if x.shape[axis] == 1 else concat([x] * times, axis)
    return x


@reads_function("broadcastto")
def read_broadcast_to(call: LayerCall) -> Value:
    x = first_tensor(call)
    for axis, size in zip(range(x.rank), argument(call, 1, "shape"), strict=True):
        if x.shape[axis] == 1 and size != 1:
            x = Repeat(axis, int(size))(x)
    return x
