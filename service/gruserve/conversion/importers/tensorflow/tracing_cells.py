"""Recurrent layers whose cell is code. One step is traced; masks, directions and the state stay ours."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gruserve.conversion.graph.calls import Config, LayerCall, Signal
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.saved import SavedLayer
from gruserve.conversion.graph.shapes import BATCH, TensorType, fixed
from gruserve.conversion.importers.keras.stock import title, weights_in
from gruserve.conversion.importers.keras.values import leaves
from gruserve.conversion.importers.tensorflow.cells import SteppedLayer
from gruserve.conversion.importers.tensorflow.fingerprint import fingerprint
from gruserve.conversion.importers.tensorflow.keras_runner import KerasRunner, is_recurrent
from gruserve.conversion.importers.tensorflow.probing import Prober
from gruserve.conversion.importers.tensorflow.to_onnx import as_graph_function, to_trace
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.conversion.ops.elementwise import cast
from gruserve.conversion.ops.recurrent.layers import (
    merge_directions,
    output_mask,
    outputs_state_when_masked,
    recurrent_operands,
    zeroes_masked_frames,
)
from gruserve.conversion.ops.reshaping import move_axis
from gruserve.conversion.ops.slicing import reverse
from gruserve.conversion.ops.traced import TracedRecurrence
from gruserve.errors import Unsupported


def has_plain_cells(layer: SavedLayer) -> bool:
    """Whether it runs cells that take just a frame and their state, in one direction or in both."""
    if layer.class_name == "Bidirectional" and layer.inner:
        return all(map(has_plain_cells, layer.inner)) and not layer.config.get("num_constants")
    return is_recurrent(layer) and not layer.config.get("num_constants")


def trace_recurrent(runner: KerasRunner, call: LayerCall) -> list[Signal]:
    x, mask, initial = recurrent_operands(call)
    layers = call.layer.inner if call.layer.class_name == "Bidirectional" else [call.layer]
    settings, share = layers[0].config, len(initial) // len(layers)
    time_axis, returns_sequence = (0 if settings.get("time_major") else 1), settings.get("return_sequences")
    x, mask = move_axis(x, time_axis, 1), mask and move_axis(mask, time_axis, 1)
    if x.shape[0] is not BATCH or (mask and mask.rank != 2) or len(call.inputs) > len(initial) + 1:
        raise Unsupported("a traced cell takes frames [batch, time, ...] and a mask [batch, time]")
    outputs, states = [], []
    for number, layer in enumerate(layers):
        op = _traced_step(runner, layer, x)
        starts = _checked(initial[number * share : (number + 1) * share], op)
        op = replace(
            op, when_masked=_when_masked(call, layer) if mask else None, defaults=() if starts else op.defaults
        )
        operands = [reverse(value, 1) if layer.config.get("go_backwards") else value for value in (x, mask) if value]
        sequence, last, *ends = op.apply(*operands, *starts)
        outputs.append(
            move_axis(reverse(sequence, 1) if number else sequence, 1, time_axis) if returns_sequence else last
        )
        states += ends if settings.get("return_state") else []
    merged = merge_directions(call.layer.config.get("merge_mode", "concat") if layers[1:] else None, outputs)
    onward = output_mask(call) if returns_sequence else None
    return [Signal(output, onward) for output in merged] + list(map(Signal, states))


def _when_masked(call: LayerCall, layer: SavedLayer) -> str:
    if outputs_state_when_masked(call.era, bool(layer.config.get("unroll"))):
        return "state"
    if not zeroes_masked_frames(call.era, layer, Config(layer.config), wrapped=layer is not call.layer):
        return "previous"
    if all(layer.config.get(key) for key in ("unroll", "go_backwards", "return_sequences")):
        raise Unsupported(
            "unrolled and backwards, Keras zeroes the wrong frames of it, which a traced cell can't follow"
        )
    return "zeros"


def _checked(initial: list[Value], op: TracedRecurrence) -> list[Value]:
    given = [(value.shape[0], *map(fixed, value.shape[1:])) for value in initial]
    if given and given != [state.shape for state in op.states]:
        raise Unsupported(f"its cell has states {[state.shape for state in op.states]}, but it is given {given}")
    return [cast(value, state.dtype) for value, state in zip(initial, op.states, strict=False)]


def _traced_step(runner: KerasRunner, layer: SavedLayer, frames: Value) -> TracedRecurrence:
    frame = frames.type.reshaped([BATCH, *map(fixed, frames.shape[2:])])
    if (layer, "step", frame) not in runner.traced:
        runner.traced[layer, "step", frame] = _trace_step(runner, layer, frame)
    op: TracedRecurrence = runner.traced[layer, "step", frame]
    return op


def _trace_step(runner: KerasRunner, layer: SavedLayer, frame: TensorType) -> TracedRecurrence:
    frames = np.random.default_rng(0).uniform(0.1, 1, [2, 2, *map(fixed, frame.shape[1:])]).astype(frame.dtype)
    runner.call(layer, (tf.constant(frames),), {})
    recurrence = SteppedLayer(layer.live)
    with blamed_on(f"asking {title(layer)} for its initial state"):
        defaults = [np.asarray(state) for state in recurrence.initial_state(tf.constant(frames))]
    if not all(len(state) == 2 and np.array_equal(*state) for state in defaults):
        raise Unsupported("its cell's initial state is random, or follows from the whole input")
    states = [TensorType(state.dtype.name, (BATCH, *state.shape[1:])) for state in defaults]

    def step(*tensors: Any) -> list[Any]:
        with blamed_on(f"calling the cell of {title(layer)}"):
            output, following = recurrence.step(tensors[0], list(tensors[1:]), [])
        if len(leaves(output)) != 1:
            raise Unsupported("its cell gives more than one output")
        return [output, *following]

    prober = Prober(step, (frame, *states))
    output, *following = results = prober.result_types()
    if following != states:
        raise Unsupported("its cell changes the shape or the type of its state")
    prober.check_rows_are_apart(results)
    trace = to_trace(title(layer), as_graph_function(prober), prober)
    source, firsts = fingerprint(runner.code_digest(), layer), tuple(state[:1] for state in defaults)
    return TracedRecurrence(source, weights_in(layer), None, trace, output, tuple(states), firsts)
