"""Sums, means and extremes over axes, and the global pooling layers. Over time they run on in the state."""

from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, reads, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import present, progress, streamed
from gruserve.conversion.graph.functions import argument, first_tensor, function_name
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Length, TensorType, normalize_axes, normalize_axis, within_row
from gruserve.conversion.ops.elementwise import apply, cast, floats, where
from gruserve.conversion.ops.reshaping import channels_first, expand_dims, move_axis
from gruserve.errors import Unsupported

_ONNX = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}


class Reduce(Op, digest_name="Reduce"):
    """Over one axis, which it drops."""

    function: str
    axis: int

    def infer(self, x: TensorType) -> list[TensorType]:
        within_row(x.shape[self.axis])
        return [x.reshaped(x.shape[: self.axis] + x.shape[self.axis + 1 :])]

    def evaluate(self, x: Array) -> list[Array]:
        return [getattr(np, self.function)(x, self.axis)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if length := streamed(b, x.type.shape[self.axis]):
            return [self._lower_running(b, x, length)]
        if self.function in ("sum", "mean") and isinstance(x.type.shape[self.axis], Length):
            # A float32 sum over many frames drifts.
            wide = b.reduce(_ONNX[self.function], b.cast(x.name, "float64"), self.axis)
            return [b.cast(wide, x.type.dtype)]
        return [b.reduce(_ONNX[self.function], x.name, self.axis)]

    def _lower_running(self, b: Lowering, x: Wire, length: Length) -> str:
        """Before its first frame, a stream's value is zero."""
        (result,) = b.result_types
        if x.type.shape[0] is not BATCH:
            raise LooksAhead("pools a tensor whose first axis is not the batch")
        adds = self.function in ("sum", "mean")
        dtype = "float64" if adds else x.type.dtype
        state = b.state("sum" if adds else self.function, dtype, result.shape[1:])
        frames = b.cast(x.name, dtype) if adds else x.name
        if real := present(b, length):
            real = b.unsqueeze(real, *(axis for axis in range(1, x.type.rank) if axis != self.axis))
            # Repeating the first frame changes no extreme.
            frames = b.op("Where", real, frames, b.constant(0, dtype) if adds else b.slice(frames, self.axis, 0, 1))
        here = b.reduce(_ONNX["sum" if adds else self.function], frames, self.axis)
        if self.function == "sum":
            return b.cast(b.carry(state, b.op("Add", state, here)), result.dtype)

        seen = progress(b, length)
        per_row = b.ints(0, *[1] * (result.rank - 1))
        before, count = b.op("Reshape", seen.before, per_row), b.op("Reshape", seen.count, per_row)
        if self.function == "mean":
            total = b.cast(b.op("Max", b.op("Add", before, count), b.ints(1)), dtype)
            return b.cast(b.op("Div", b.carry(state, b.op("Add", state, here)), total), result.dtype)
        both = b.op("Where", b.op("Equal", before, b.ints(0)), here, b.op(self.function.title(), state, here))
        return b.carry(state, b.op("Where", b.op("Equal", count, b.ints(0)), state, both))

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [getattr(keras.ops, self.function)(x, axis=self.axis)]


class CumulativeSum(Op, digest_name="CumulativeSum"):
    axis: int

    def infer(self, x: TensorType) -> list[TensorType]:
        within_row(x.shape[self.axis])
        return [x]

    def evaluate(self, x: Array) -> list[Array]:
        return [np.cumsum(x, self.axis)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if streamed(b, x.type.shape[self.axis]):
            raise LooksAhead("sums along the sequence, and keeps no state for that")
        return [b.op("CumSum", x.name, b.constant(self.axis, np.int64))]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.cumsum(x, axis=self.axis)]


def reduce(function: str, x: Value, axes: object, keepdims: bool = False) -> Value:
    """`function` may also be "any" or "all"."""
    if function in ("any", "all"):
        flags = cast(cast(x, "bool"), "int32")
        return cast(reduce("max" if function == "any" else "min", flags, axes, keepdims), "bool")
    listed = normalize_axes(axes, x.rank)
    if function == "mean" and not x.dtype.startswith("float"):
        raise Unsupported("it takes the mean of integers")
    for axis in reversed(listed):
        time_major = axis == 0 and x.rank > 1 and x.shape[1] is BATCH
        x = Reduce(function, 1)(move_axis(x, 0, 1)) if time_major else Reduce(function, axis)(x)
    for axis in listed if keepdims else ():
        x = expand_dims(x, axis)
    return x


def l2_normalize(x: Value, axes: object, least_norm: float) -> Value:
    norm = apply("sqrt", reduce("sum", apply("multiply", x, x), axes, keepdims=True))
    return apply("divide", x, apply("maximum", norm, least_norm))


@reads("GlobalAveragePooling1D", "GlobalAveragePooling2D", "GlobalMaxPooling1D", "GlobalMaxPooling2D")
def read_global_pooling(call: LayerCall) -> Value:
    x, mask = floats(call), call.mask
    first, keepdims = channels_first(call), call.config.flag("keepdims")
    axes = range(2, x.rank) if first else range(1, x.rank - 1)
    if "Max" in call.layer.class_name:
        return reduce("max", x, axes, keepdims)
    if mask is None or x.rank != 3:
        return reduce("mean", x, axes, keepdims)
    call.reading.warn("averages no frames to 0, where Keras gives NaN for a row that is all padding")
    real = expand_dims(cast(mask, "bool"), 1 if first else 2)
    count = apply("maximum", reduce("sum", cast(real, x.dtype), axes, keepdims), 1)
    return apply("divide", reduce("sum", where(real, x, 0), axes, keepdims), count)


_KINDS = (*_ONNX, "any", "all")
_BY_FUNCTION_NAME = {prefix + kind: kind for kind in _KINDS for prefix in ("", "reduce")} | {
    "amax": "max",
    "amin": "min",
}


@reads_function(*_BY_FUNCTION_NAME)
def read_reduction(call: LayerCall) -> Value:
    x = first_tensor(call)
    axes, keepdims = argument(call, 1, "axis", default=None), argument(call, 2, "keepdims", default=False)
    function = _BY_FUNCTION_NAME[str(function_name(call.layer))]
    return reduce(
        function, cast(x, "int32") if x.dtype == "bool" else x, range(x.rank) if axes is None else axes, keepdims
    )


@reads_function("cumsum")
def read_cumulative_sum(call: LayerCall) -> Value:
    x = first_tensor(call)
    return CumulativeSum(normalize_axis(argument(call, 1, "axis"), x.rank))(x)


@reads_function("l2normalize")
def read_l2_normalize(call: LayerCall) -> Value:
    least_square = argument(call, 2, "epsilon", default=1e-12)
    return l2_normalize(first_tensor(call), argument(call, 1, "axis", "dim"), least_square**0.5)
