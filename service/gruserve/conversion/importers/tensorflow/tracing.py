"""Makes ops of the layers that we have none for, by running them in Keras."""

from functools import partial
from typing import Any

import tensorflow as tf

from gruserve.conversion.graph.calls import LayerCall, Signal, signals_in
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.saved import SavedLayer, every_layer
from gruserve.conversion.graph.shapes import BATCH, MustBeFixed
from gruserve.conversion.importers.keras.stock import title, weights_in
from gruserve.conversion.importers.keras.values import leaves, substitute
from gruserve.conversion.importers.onnx.traces import raise_trace
from gruserve.conversion.importers.tensorflow.capture import Capture, holds_recurrent
from gruserve.conversion.importers.tensorflow.fingerprint import fingerprint
from gruserve.conversion.importers.tensorflow.keras_runner import KerasRunner, is_recurrent
from gruserve.conversion.importers.tensorflow.probing import Function, Prober
from gruserve.conversion.importers.tensorflow.to_onnx import as_graph_function, to_trace
from gruserve.conversion.importers.tensorflow.tracing_cells import has_plain_cells, trace_recurrent
from gruserve.conversion.ops.traced import Traced
from gruserve.errors import NotOnnx, Refusal, Unsupported

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def trace_call(runner: KerasRunner, call: LayerCall, kwargs: dict[str, Any]) -> list[Signal]:
    layer, args = call.layer, call.args
    if has_plain_cells(layer):
        return trace_recurrent(runner, call)
    if layer.class_name == "TFOpLambda" and layer.config["function"].rpartition(".")[2] in ("shape", "size"):
        raise NotOnnx(f"{title(layer)} turns a tensor's shape into values, which our graph doesn't follow")
    has_mask = kwargs.get("mask") is not None or any(signal.mask for signal in signals_in(args))
    if has_mask and any(map(is_recurrent, every_layer([layer]))) and not runner.keeps_the_rules(with_masks=True):
        raise Unsupported("it can't be traced, since today's Keras treats its mask otherwise than its own did")
    operands = _operands((args, kwargs))
    function, masks = _function(runner, layer, (args, kwargs), operands)
    prober = Prober(function, tuple(operand.type for operand in operands))
    prober.run(prober.operands())
    if (opened := _opened(runner, layer, (args, kwargs), prober, operands)) is not None:
        return call.reading.invoke(opened, args, {})
    source = fingerprint(runner.code_digest(), layer, args, kwargs)
    key = (layer, source, prober.types)
    if key not in runner.traced:
        runner.traced[key] = _traced(layer, source, prober)
    values = runner.traced[key].apply(*operands)
    made = iter(values[len(masks) :])
    return [
        Signal(value, None if mask is None else next(made) if mask == -1 else operands[mask])
        for value, mask in zip(values, masks, strict=False)
    ]


def _operands(arguments: Any) -> list[Value]:
    values = (value for signal in signals_in(arguments) for value in (signal.value, signal.mask))
    return list(dict.fromkeys(filter(None, values)))


def _function(
    runner: KerasRunner, layer: SavedLayer, arguments: Arguments, operands: list[Value]
) -> tuple[Function, list[int | None]]:
    """The call as a function of the operands, which gives the outputs and then any masks that it makes.

    Each run fills the list with every output's mask: None, the position of the operand that it is, or -1 if made.
    """
    masks: list[int | None] = []

    def function(*tensors: Any) -> list[Any]:
        def attach(signal: Signal) -> Any:
            tensor = tensors[operands.index(signal.value)]
            if signal.mask is not None:
                tensor = tf.identity(tensor)
                tensor._keras_mask = tensors[operands.index(signal.mask)]
            return tensor

        outputs = runner.call(layer, *substitute(arguments, attach, Signal))
        found = [getattr(output, "_keras_mask", None) for output in outputs]
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        if tf.executing_eagerly():
            masks[:] = [None if mask is None else positions.get(id(mask), -1) for mask in found]
        return outputs + [tf.cast(mask, tf.bool) for mask, place in zip(found, masks, strict=True) if place == -1]

    return function, masks


def _traced(layer: SavedLayer, source: str, prober: Prober) -> Traced:
    results = prober.result_types()
    try:
        traced = as_graph_function(prober)
    except Refusal:
        if prober.lengths:
            raise MustBeFixed(*prober.lengths) from None
        raise
    prober.check_rows_are_apart(results)
    trace = to_trace(title(layer), traced, prober)
    weights = weights_in(layer)
    bound = prober.token_bound({len(weight) for weight in weights if weight.ndim == 2})
    as_ops = partial(raise_trace, trace.graph, results, max(prober.usual.values()))
    return Traced(source, weights, trace, results, prober.is_per_frame(results), bound, as_ops)


def _opened(
    runner: KerasRunner, layer: SavedLayer, arguments: Arguments, prober: Prober, operands: list[Value]
) -> SavedLayer | None:
    """A layer of the user's as the network of the layers inside it, so that the recurrent ones become ours.

    Symbolic inputs have no masks, so a layer that would look at one is left whole.
    """
    args, kwargs = arguments
    live, signals = layer.live, leaves(args)
    if not layer.custom or not holds_recurrent(live) or len(args) != 1 or any(kwargs.values()):
        return None
    if not all(isinstance(signal, Signal) and signal.value.shape[:1] == (BATCH,) for signal in signals):
        return None
    if any(signal.mask for signal in signals) and (live.supports_masking or "mask" in live.call.__code__.co_varnames):
        return None
    if type(live).compute_mask is not runner.keras.layers.Layer.compute_mask:
        return None
    arrays = prober.operands()
    example = substitute(args[0], lambda signal: arrays[operands.index(signal.value)], Signal)
    network = Capture(runner.keras).inside(live, example)
    if network is None:
        return None
    for part in every_layer(network.layers):
        runner.adopt(part)
    return SavedLayer("Functional", layer.name, {}, network=network)
