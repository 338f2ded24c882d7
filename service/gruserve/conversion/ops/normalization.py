"""The normalisations, which when predicting are all arithmetic on their input."""

from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, as_weight, reads
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.shapes import fixed, normalize_axes, normalize_axis
from gruserve.conversion.ops.elementwise import apply, floats
from gruserve.conversion.ops.reduction import l2_normalize, reduce
from gruserve.conversion.ops.reshaping import Reshape
from gruserve.errors import Unsupported

KERAS_EPSILON = 1e-7


def _sizes(x: Value, axes: tuple[int, ...]) -> list[int]:
    return [fixed(x.shape[axis]) for axis in axes]


def _spread(weight: Array, x: Value, axes: tuple[int, ...]) -> Array:
    """A weight over some axes of x, shaped to broadcast against it."""
    return weight.reshape([fixed(x.shape[axis]) if axis in axes else 1 for axis in range(min(axes, default=0), x.rank)])


def _scale_and_centre(call: LayerCall, x: Value, axes: tuple[int, ...], weights: list[Array], scaled: bool) -> Signal:
    for function, weight in zip(["multiply", "add"] if scaled else ["add"], weights, strict=False):
        x = apply(function, x, _spread(weight, x, axes))
    return call.keeping_mask(x)


def _affine_weights(call: LayerCall, shape: list[int], *more: list[int]) -> tuple[list[Array], bool]:
    scaled, centred = call.config.flag("scale", default=True), call.config.flag("center", default=True)
    return call.weights(shape if scaled else None, shape if centred else None, *more), scaled


def _standardized(x: Value, axes: object, epsilon: float, centred: bool = True) -> Value:
    deviation = apply("subtract", x, reduce("mean", x, axes, keepdims=True))
    variance = reduce("mean", apply("multiply", deviation, deviation), axes, keepdims=True)
    return apply("divide", deviation if centred else x, apply("sqrt", apply("add", variance, epsilon)))


@reads("BatchNormalization", "BatchNormalizationV1", "BatchNormalizationV2", "SyncBatchNormalization")
def read_batch_normalization(call: LayerCall) -> Signal:
    call.config.ignore("momentum", "synchronized", "fused", "renorm_clipping", "renorm_momentum")
    if call.config.get("mode", default=0) != 0 or (call.config.flag("training") and call.config.flag("trainable")):
        raise Unsupported("it normalises with the statistics of each batch, so one request would change another's")
    x = floats(call)
    axes = normalize_axes(call.config.get("axis", default=-1), x.rank)
    # Over several axes, Keras 2 keeps the others in the weights, with length 1.
    shape = [fixed(x.shape[axis]) if axis in axes else 1 for axis in range(x.rank)] if axes[1:] else _sizes(x, axes)
    (*affine, mean, variance), scaled = _affine_weights(call, shape, shape, shape)
    spread = np.sqrt(variance.astype(np.float64) + call.config.number("epsilon", default=1e-3))
    factor = (affine.pop(0) if scaled else 1) / spread
    centred = apply("subtract", x, _spread(mean, x, axes))
    return _scale_and_centre(call, centred, axes, [as_weight(factor, call.dtype), *affine], scaled=True)


@reads("LayerNormalization")
def read_layer_normalization(call: LayerCall) -> Signal:
    x = floats(call)
    axes = normalize_axes(call.config.get("axis", default=-1), x.rank)
    epsilon = call.config.number("epsilon", default=1e-3)
    if call.config.flag("rms_scaling"):
        call.config.ignore("scale", "center")
        y = _standardized(x, axes, epsilon, centred=False)
        return _scale_and_centre(call, y, axes, call.weights(_sizes(x, axes)), scaled=True)
    weights, scaled = _affine_weights(call, _sizes(x, axes))
    return _scale_and_centre(call, _standardized(x, axes, epsilon), axes, weights, scaled)


@reads("RMSNormalization")
def read_rms_normalization(call: LayerCall) -> Value:
    x = floats(call)
    axes = normalize_axes(call.config.get("axis", default=-1), x.rank)
    square = reduce("mean", apply("multiply", x, x), axes, keepdims=True)
    y = apply("divide", x, apply("sqrt", apply("add", square, call.config.number("epsilon", default=1e-6))))
    return _scale_and_centre(call, y, axes, call.weights(_sizes(x, axes)), scaled=True).value


@reads("GroupNormalization")
def read_group_normalization(call: LayerCall) -> Signal:
    x = floats(call)
    last = x.rank - 1
    if normalize_axis(call.config.get("axis", default=-1), x.rank) != last or call.mask is not None:
        raise Unsupported("it has a mask, or its groups are not on the last axis")
    channels, groups = fixed(x.shape[last]), call.config.get("groups", default=32)
    groups = channels if groups == -1 else groups
    grouped = Reshape(last, (groups, channels // groups))(x)
    y = _standardized(grouped, [*range(1, last), last + 1], call.config.number("epsilon", default=1e-3))
    weights, scaled = _affine_weights(call, [channels])
    return _scale_and_centre(call, Reshape(last, (channels,))(y), (last,), weights, scaled)


@reads("UnitNormalization")
def read_unit_normalization(call: LayerCall) -> Signal:
    least_norm = 1e-12 if call.era.version >= (3, 6) else 1e-6
    return call.keeping_mask(l2_normalize(floats(call), call.config.get("axis", default=-1), least_norm))


def _preprocessed(call: LayerCall, y: Value) -> Signal:
    return Signal(y, call.mask if call.era.major >= 3 else None)


@reads("Normalization")
def read_normalization(call: LayerCall) -> Signal:
    x = floats(call)
    axes = normalize_axes(call.config.get("axis", default=[]), x.rank)
    sizes = _sizes(x, axes)
    given: list[Any] = [call.config.get(key, default=None) for key in ("mean", "variance")]
    if given[0] is None:
        given = call.weights(sizes, sizes, [])[:2]
    mean, variance = (_spread(_filled(as_weight(array, call.dtype), sizes), x, axes) for array in given)
    deviation = np.maximum(np.sqrt(variance), KERAS_EPSILON)
    if call.config.flag("invert"):
        return _preprocessed(call, apply("add", apply("multiply", x, deviation), mean))
    return _preprocessed(call, apply("divide", apply("subtract", x, mean), deviation))


def _filled(array: Array, sizes: list[int]) -> Array:
    return array.reshape(sizes) if array.size == np.prod(sizes) else np.broadcast_to(array, sizes)


@reads("Rescaling")
def read_rescaling(call: LayerCall) -> Signal:
    scale, offset = as_weight(call.config.get("scale"), call.dtype), call.config.get("offset", default=0.0)
    return _preprocessed(call, apply("add", apply("multiply", floats(call), scale), as_weight(offset, call.dtype)))
