"""Layers that join several tensors, and their masks.

In Keras 1 and 2 a frame is kept if every mask keeps it. From 3.4 it is kept if any does, and Multiply, Maximum and
Minimum leave masked operands out.
"""

from gruserve.conversion.graph.calls import LayerCall, Signal, reads
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.shapes import Length, broadcast, normalize_axis
from gruserve.conversion.ops.dense import MatMul
from gruserve.conversion.ops.elementwise import apply, fold, true_like, where
from gruserve.conversion.ops.reduction import l2_normalize, reduce
from gruserve.conversion.ops.reshaping import Repeat, Squeeze, concat, expand_dims, move_axis
from gruserve.errors import Unsupported

_FUNCTIONS = {
    "Add": "add", "Subtract": "subtract", "Multiply": "multiply", "Average": "add", "Maximum": "maximum",
    "Minimum": "minimum",
}  # fmt: skip
_KERAS_1_MODES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}


def _any_mask_keeps(call: LayerCall) -> bool:
    return call.era.version >= (3, 4)


def _merged_mask(call: LayerCall, masks: list[Value | None]) -> Value | None:
    given = list(dict.fromkeys(mask for mask in masks if mask is not None))
    if not given or (_any_mask_keeps(call) and None in masks):
        return None
    return fold("logical_or" if _any_mask_keeps(call) else "logical_and", given)


def _without_masked(function: str, signals: list[Signal]) -> Value:
    flags = [signal.mask and expand_dims(signal.mask, -1) for signal in signals]
    if function == "multiply":
        factors = [where(flag, s.value, 1) if flag else s.value for s, flag in zip(signals, flags, strict=True)]
        given = list(filter(None, flags))
        product = fold(function, factors)
        return where(fold("logical_or", given), product, 0) if len(given) == len(flags) else product
    result, kept = signals[0].value, flags[0]
    for signal, flag in zip(signals[1:], flags[1:], strict=True):
        x = where(flag, signal.value, result) if flag else signal.value
        result = apply(function, where(kept, result, x) if kept else result, x)
        kept = apply("logical_or", kept, flag) if kept and flag else None
    return result


def _stretched(signals: list[Signal]) -> list[Signal]:
    """A vector that is repeated to the usual length of the sequence that it joins is repeated to any length."""
    sequences = (signal.value for signal in signals if signal.value.rank == 3)
    sequence = next((x for x in sequences if isinstance(x.shape[1], Length)), None)

    def stretched(signal: Signal) -> Signal:
        node = signal.value.node
        if not (sequence and node and isinstance(node.op, Repeat) and node.op.axis == 1 and signal.value.rank == 3):
            return signal
        length, (vector,) = sequence.shape[1], node.operands
        if vector.shape[1] != 1 or not isinstance(length, Length) or length.habitual != node.op.times:
            return signal
        return Signal(where(reduce("any", true_like(sequence), -1, keepdims=True), vector, 0), signal.mask)

    return list(map(stretched, signals))


def _elementwise(call: LayerCall, kind: str) -> Signal:
    rank = max(signal.value.rank for signal in call.inputs)
    signals = []
    for signal in _stretched(call.inputs):
        while signal.value.rank < rank:
            signal = Signal(expand_dims(signal.value, 1))
        signals.append(signal)
    broadcast(*(signal.value.shape for signal in signals))
    if kind in ("Multiply", "Maximum", "Minimum") and _any_mask_keeps(call):
        y = _without_masked(_FUNCTIONS[kind], signals)
    else:
        y = fold(_FUNCTIONS[kind], [signal.value for signal in signals])
    y = apply("divide", y, len(signals)) if kind == "Average" else y
    return Signal(y, _merged_mask(call, [signal.mask for signal in signals]))


def _concatenated(call: LayerCall, axis: object) -> Signal:
    values, masks = [signal.value for signal in call.inputs], [signal.mask for signal in call.inputs]
    axis = normalize_axis(axis, values[0].rank)
    if axis != 1:
        values = [signal.value for signal in _stretched(call.inputs)]
    y = concat(values, axis)
    if not any(masks):
        return Signal(y)
    kind = "any" if _any_mask_keeps(call) else "all"
    masks = [reduce(kind, mask, -1) if mask and mask.rank == y.rank else mask for mask in masks]
    filled = [mask or reduce("any", true_like(value), -1) for value, mask in zip(values, masks, strict=True)]
    if axis < y.rank - 1:
        return Signal(y, concat(filled, axis))
    return Signal(y, _merged_mask(call, list(filled) if _any_mask_keeps(call) else masks))


def _dot(call: LayerCall, axes: object, least_norm: float | None) -> Value:
    if len(call.inputs) != 2:
        raise Unsupported(f"it takes two tensors, but is given {len(call.inputs)}")
    operands = []
    for signal, given in zip(call.inputs, axes if isinstance(axes, list | tuple) else [axes] * 2, strict=True):
        x = signal.value
        if x.rank not in (2, 3):
            raise Unsupported("it multiplies tensors of more than three axes")
        x = move_axis(x, normalize_axis(given, x.rank), -1)
        x = x if least_norm is None else l2_normalize(x, -1, least_norm)
        operands.append(expand_dims(x, 1) if x.rank == 2 else x)
    y = MatMul()(operands[0], move_axis(operands[1], 1, 2))
    ranks = [signal.value.rank for signal in call.inputs]
    return y if ranks == [3, 3] else Squeeze(1 if ranks[0] == 2 else 2)(y)


def _keras_1_cosine(call: LayerCall) -> Value:
    one, other = (signal.value for signal in call.inputs)
    if (one.rank, other.rank) != (2, 2):
        raise Unsupported("it takes the cosine of more than two vectors")
    product, *squares = (
        reduce("sum", apply("multiply", *pair), 1, keepdims=True) for pair in ((one, other), (one, one), (other, other))
    )
    return expand_dims(apply("divide", product, apply("maximum", apply("sqrt", fold("multiply", squares)), 1e-7)), 1)


@reads(*_FUNCTIONS)
def read_elementwise_merge(call: LayerCall) -> Signal:
    return _elementwise(call, call.layer.class_name)


@reads("Concatenate")
def read_concatenate(call: LayerCall) -> Signal:
    return _concatenated(call, call.config.get("axis", default=-1))


@reads("Dot")
def read_dot(call: LayerCall) -> Value:
    least_norm = 1e-7 if call.era.major >= 3 else 1e-6
    return _dot(call, call.config.get("axes"), least_norm if call.config.flag("normalize") else None)


@reads("Merge")
def read_keras_1_merge(call: LayerCall) -> Signal | Value:
    call.config.ignore("mode_type", "output_shape", "output_shape_type", "output_mask_type", "arguments")
    mode = call.config.choice("mode", of=(*_KERAS_1_MODES, "concat", "dot", "cos"))
    concat_axis, dot_axes = call.config.get("concat_axis", default=-1), call.config.get("dot_axes", default=-1)
    if mode == "dot":
        return _dot(call, dot_axes, None)
    if mode == "cos":
        return _keras_1_cosine(call)
    return _concatenated(call, concat_axis) if mode == "concat" else _elementwise(call, _KERAS_1_MODES[mode])
