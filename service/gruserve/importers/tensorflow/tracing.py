"""Makes ops of the layers that we have none for, by running them in Keras."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gruserve.errors import Refusal, Unsupported
from gruserve.graph.calls import Reading, Signal, signals_in
from gruserve.graph.core import Value
from gruserve.graph.saved import SavedLayer
from gruserve.graph.shapes import BATCH, MustBeFixed, TensorType, expect, fixed
from gruserve.importers.keras.stock import every_layer
from gruserve.importers.keras.values import leaves, substitute
from gruserve.importers.tensorflow.capture import Capture, holds_recurrent
from gruserve.importers.tensorflow.cells import Recurrence
from gruserve.importers.tensorflow.fingerprint import fingerprint
from gruserve.importers.tensorflow.probing import Prober
from gruserve.importers.tensorflow.to_onnx import Function, as_graph_function, eager, to_trace
from gruserve.importers.tensorflow.workshop import Workshop, is_recurrent, split_recurrent_inputs
from gruserve.importers.user_code import blamed_on
from gruserve.ops.elementwise import cast
from gruserve.ops.layout import move_axis
from gruserve.ops.traced import Traced, TracedRecurrence

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def trace_call(
    workshop: Workshop, reading: Reading, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Signal]:
    if is_recurrent(layer):
        return _recurrent(workshop, layer, (args, kwargs))
    operands = _operands((args, kwargs))
    function, masks = _function(workshop, layer, (args, kwargs), operands)
    prober = _prober(function, operands)
    prober.run(prober.operands())
    if (opened := _opened(workshop, layer, (args, kwargs), prober, operands)) is not None:
        return reading.invoke(opened, args, {})
    source = fingerprint(workshop.code_digest(), layer, args, kwargs)
    key = (layer, source, prober.types)
    if key not in workshop.traced:
        workshop.traced[key] = _traced(layer, source, function, prober)
    values = workshop.traced[key].apply(*operands)
    made = iter(values[len(masks) :])
    return [
        Signal(value, None if mask is None else next(made) if mask == -1 else operands[mask])
        for value, mask in zip(values, masks, strict=False)
    ]


def _operands(arguments: Any) -> list[Value]:
    values = (value for signal in signals_in(arguments) for value in (signal.value, signal.mask))
    return list(dict.fromkeys(filter(None, values)))


def _prober(function: Function, operands: list[Value]) -> Prober:
    types = tuple(operand.type for operand in operands)
    return Prober(eager(function, types), types)


def _function(
    workshop: Workshop, layer: SavedLayer, arguments: Arguments, operands: list[Value]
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

        outputs = workshop.call(layer, *substitute(arguments, attach, Signal))
        found = [getattr(output, "_keras_mask", None) for output in outputs]
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        if tf.executing_eagerly():
            masks[:] = [None if mask is None else positions.get(id(mask), -1) for mask in found]
        return outputs + [tf.cast(mask, tf.bool) for mask, place in zip(found, masks, strict=True) if place == -1]

    return function, masks


def _traced(layer: SavedLayer, source: str, function: Function, prober: Prober) -> Traced:
    results = prober.result_types()
    try:
        traced = as_graph_function(function, prober.types)
    except Refusal:
        if prober.lengths:
            raise MustBeFixed(*prober.lengths) from None
        raise
    prober.check_rows_are_apart(results)
    trace = to_trace(_title(layer), traced, prober.run, prober.operands())
    weights = _weights(layer)
    bound = prober.token_bound({len(weight) for weight in weights if weight.ndim == 2})
    return Traced(source, weights, trace, results, prober.is_per_frame(results), bound)


def _opened(
    workshop: Workshop, layer: SavedLayer, arguments: Arguments, prober: Prober, operands: list[Value]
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
    if type(live).compute_mask is not workshop.keras.layers.Layer.compute_mask:
        return None
    arrays = prober.operands()
    example = substitute(args[0], lambda signal: arrays[operands.index(signal.value)], Signal)
    network = Capture(workshop.keras).inside(live, example)
    if network is None:
        return None
    for part in every_layer(network.layers):
        workshop.adopt(part)
    return SavedLayer("Functional", layer.name, {}, network=network)


def _recurrent(workshop: Workshop, layer: SavedLayer, arguments: Arguments) -> list[Signal]:
    """Traces one step of the cell. The rules for masks and directions stay ours, and the state becomes the bundle's."""
    use = split_recurrent_inputs(layer, *arguments)
    settings = layer.config | use.kwargs
    sequence, given_mask = use.args[0], leaves(use.kwargs.get("mask"))[0]
    mask = sequence.mask if given_mask is None else cast(given_mask.value, "bool")
    frames = move_axis(sequence.value, 0, 1) if settings.get("time_major") else sequence.value
    if frames.shape[0] is not BATCH or (mask is not None and (mask.rank != 2 or settings.get("time_major"))):
        raise Unsupported("a traced cell takes frames [batch, time, ...] and a mask [batch, time]")
    initial, constants = (
        [item.value for item in signals_in(use.kwargs.get(key))] for key in ("initial_state", "constants")
    )
    frame = frames.type.reshaped([BATCH, *map(fixed, frames.shape[2:])])

    plain = ((Signal(sequence.value),), {key: use.kwargs[key] for key in ("constants",) if key in use.kwargs})
    prober = _prober(_function(workshop, layer, plain, _operands(plain))[0], _operands(plain))
    prober.run(prober.operands())
    recurrence = Recurrence(layer.live, workshop.era)
    key = (layer, "step", (frame, *(value.type for value in constants)))
    if key not in workshop.traced:
        workshop.traced[key] = _step(workshop, layer, recurrence, frame, [value.type for value in constants])
    op = workshop.traced[key]
    if initial:
        _check_initial(initial, op)
    rule = (
        "state"
        if recurrence.outputs_state_when_masked
        else "zeros"
        if settings.get("zero_output_for_mask")
        else "previous"
    )
    op = replace(op, backwards=bool(settings.get("go_backwards")), when_masked=rule if mask else None)
    starts = [cast(value, state.dtype) for value, state in zip(initial, op.states, strict=False)]
    outputs, last, *states = (replace(op, defaults=()) if initial else op).apply(
        *filter(None, [frames, mask]), *starts, *constants
    )
    first = Signal(last)
    if settings.get("return_sequences"):
        first = Signal(move_axis(outputs, 1, 0) if settings.get("time_major") else outputs, mask)
    return [first, *map(Signal, states if settings.get("return_state") else [])]


def _step(
    workshop: Workshop, layer: SavedLayer, recurrence: Recurrence, frame: TensorType, constants: list[TensorType]
) -> TracedRecurrence:
    with blamed_on(f"asking {_title(layer)} for its initial state"):
        frames = np.random.default_rng(0).normal(size=[2, 3, *map(fixed, frame.shape[1:])]).astype(frame.dtype)
        defaults = [np.asarray(state) for state in recurrence.initial_state(tf.constant(frames))]
    if not all(len(state) == 2 and np.array_equal(*state) for state in defaults):
        raise Unsupported("its cell's initial state is random, or follows from the whole input")
    states = [TensorType(state.dtype.name, (BATCH, *state.shape[1:])) for state in defaults]

    def step(*tensors: Any) -> list[Any]:
        with blamed_on(f"calling the cell of {_title(layer)}"):
            output, following = recurrence.step(
                tensors[0], [*tensors[1 : len(states) + 1]], [*tensors[len(states) + 1 :]]
            )
        if len(leaves(output)) != 1:
            raise Unsupported("its cell gives more than one output")
        return [output, *following]

    types = (frame, *states, *constants)
    prober = Prober(eager(step, types), types)
    output, *following = results = prober.result_types()
    if following != states:
        raise Unsupported("its cell changes the shape or the type of its state")
    prober.check_rows_are_apart(results)
    trace = to_trace(_title(layer), as_graph_function(step, types), prober.run, prober.operands())
    source = fingerprint(workshop.code_digest(), layer)
    firsts = tuple(state[:1] for state in defaults)
    return TracedRecurrence(source, _weights(layer), False, None, trace, output, tuple(states), firsts)


def _check_initial(initial: list[Value], op: TracedRecurrence) -> None:
    if [value.rank for value in initial] != [state.rank for state in op.states]:
        raise Unsupported(f"its cell has states {[state.shape for state in op.states]}, but it is given others")
    for value, state in zip(initial, op.states, strict=True):
        for dim, size in zip(value.shape[1:], state.shape[1:], strict=True):
            expect(dim, fixed(size), "units of state")


def _weights(layer: SavedLayer) -> tuple[Any, ...]:
    return tuple(weight for part in every_layer([layer]) for weight in part.weights)


def _title(layer: SavedLayer) -> str:
    return f"layer {layer.name!r} ({layer.class_name})"
