"""Keras's recurrent layers and their Bidirectional wrapper, with each era's rules for masks."""

from dataclasses import dataclass

from gruserve.conversion.graph.calls import Config, LayerCall, Signal, reads, signals_in
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.saved import Era, SavedLayer
from gruserve.conversion.ops.elementwise import apply, cast, where
from gruserve.conversion.ops.recurrent.cell import Cell
from gruserve.conversion.ops.recurrent.op import Recurrent
from gruserve.conversion.ops.recurrent.weights import kind_of, read_cell
from gruserve.conversion.ops.reshaping import concat, expand_dims, move_axis
from gruserve.conversion.ops.slicing import index, reverse
from gruserve.errors import Refusal, Unsupported

_MERGES = {"sum": "add", "mul": "multiply", "ave": "add"}


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer. A backward pass's sequence is in the order in which it was read."""

    output: Value
    states: list[Value]
    returns_sequence: bool
    returns_state: bool
    time_axis: int


def recurrent_operands(call: LayerCall) -> tuple[Value, Value | None, list[Value]]:
    x, *initial = call.inputs
    initial = initial or list(signals_in([call.args[1:2], call.config.get("initial_state", default=None)]))
    call.config.ignore("initial_state")
    mask = call.mask
    if call.era.major >= 3 and initial and mask and not call.config.get("mask", default=None):
        call.reading.warn("ignores its input's mask because it is given an initial state, as Keras 3 did in training")
        mask = None
    return x.value, mask and cast(mask, "bool"), [signal.value for signal in initial]


def output_mask(call: LayerCall) -> Value | None:
    if call.era.version >= (3, 16):
        if call.inputs[0].mask:
            call.reading.warn("does not hand its mask on to later layers, as Keras 3.16 did not in training")
        return None
    return call.onward_mask


def outputs_state_when_masked(era: Era, unrolled: bool) -> bool:
    """Until 2.2.4, the TensorFlow loop put out the first state on a masked frame, in place of the previous output."""
    changed = (2, 2, 4) if era.tf_keras else (2, 2, 5)
    return era.version < changed and era.backend == "tensorflow" and not unrolled


def zeroes_masked_frames(era: Era, layer: SavedLayer, config: Config, wrapped: bool, suits_cudnn: bool = False) -> bool:
    """TensorFlow 1.13 to 2.1 all stamp 2.2.4, and differ.

    In 1.13, Bidirectional zeroes a last output too, and saves that setting. In 2.0 and 2.1, whose initializers have no
    dtype, a layer that could run on cuDNN ignores the setting.
    """
    asked, returns_sequence = config.flag("zero_output_for_mask"), config.flag("return_sequences")
    if not (era.tf_keras and era.version == (2, 2, 4)):
        return returns_sequence if wrapped and (era.major >= 3 or (era.tf_keras and era.version > (2, 2, 4))) else asked
    initializer = layer.config.get("kernel_initializer")
    if isinstance(initializer, dict) and "dtype" not in initializer["config"]:
        is_plain = config.flag("use_bias") and not config.flag("unroll") and not layer.config.get("recurrent_dropout")
        if layer.class_name in ("GRU", "LSTM") and is_plain and suits_cudnn:
            return False
        return returns_sequence if wrapped else asked
    return asked or (wrapped and returns_sequence)


def _cells(call: LayerCall, layer: SavedLayer, config: Config) -> list[Cell]:
    if kind := kind_of(layer):
        return [read_cell(call, layer, config, kind)]
    if layer.custom or layer.class_name not in ("RNN", "StackedRNNCells"):
        raise Unsupported(f"{layer.class_name} is not a stock recurrent layer or cell")
    config.ignore("cell", "cells")
    cells = []
    for inner in layer.inner:
        inner_config = Config(inner.config)
        cells += _cells(call, inner, inner_config)
        inner_config.check_all_read()
    return cells


def _run(
    call: LayerCall,
    layer: SavedLayer,
    config: Config,
    x: Value,
    mask: Value | None,
    initial: list[Value],
    wrapped: bool,
) -> _Pass:
    cells = _cells(call, layer, config)
    returns_sequence, time_major = config.flag("return_sequences"), config.flag("time_major")
    leads_with_state = outputs_state_when_masked(call.era, config.flag("unroll"))
    zeroes = zeroes_masked_frames(call.era, layer, config, wrapped, suits_cudnn=cells[0].why_not_cudnn is None)
    # Before Keras 2.2.3, stacked cells list their states from the last cell to the first.
    order = list(range(len(cells)))[:: -1 if call.era.version < (2, 2, 3) else 1]
    owners = [number for number in order for _ in cells[number].state_roles]
    if len(initial) not in (0, len(owners)):
        raise Unsupported(f"it has {len(owners)} states, but is given {len(initial)} initial ones")

    sequence = last = cast(x, call.dtype)
    if time_major:
        sequence, mask = move_axis(sequence, 0, 1), mask and move_axis(mask, 0, 1)
    config.ignore("stateful")
    given_mask = mask
    if config.flag("go_backwards"):
        sequence, mask = reverse(sequence, 1), mask and reverse(mask, 1)
    states, sequences = [], []
    for number, cell in enumerate(cells):
        starts = [cast(state, call.dtype) for state, owner in zip(initial, owners, strict=False) if owner == number]
        op = Recurrent(cell, mask is not None, bool(mask and starts and leads_with_state))
        sequence, last, *ends = op.apply(sequence, *filter(None, [mask]), *starts)
        states.append(ends)
        sequences.append(sequence)
    if mask and leads_with_state and order[0] != len(cells) - 1:
        sequence = where(expand_dims(mask, -1), sequence, sequences[order[0]])
        last = index(sequence, 1, -1)

    output = sequence if returns_sequence else last
    if mask and given_mask and zeroes:
        # Unrolled, Keras zeroes a reversed sequence by the mask as it was given.
        kept = (given_mask if config.flag("unroll") else mask) if returns_sequence else index(mask, 1, -1)
        output = where(expand_dims(kept, -1), output, 0)
    if time_major and returns_sequence:
        output = move_axis(output, 0, 1)
    ordered = [state for number in order for state in states[number]]
    return _Pass(output, ordered, returns_sequence, config.flag("return_state"), 0 if time_major else 1)


def _results(call: LayerCall, outputs: list[Value], *passes: _Pass) -> list[Signal]:
    mask = output_mask(call) if passes[0].returns_sequence else None
    states = [state for each in passes for state in each.states] if passes[0].returns_state else []
    return [Signal(output, mask) for output in outputs] + list(map(Signal, states))


@reads("GRU", "LSTM", "SimpleRNN", "CuDNNGRU", "CuDNNLSTM", "RNN")
def read_recurrent(call: LayerCall) -> list[Signal]:
    only = _run(call, call.layer, call.config, *recurrent_operands(call), wrapped=False)
    return _results(call, [only.output], only)


@reads("Bidirectional")
def read_bidirectional(call: LayerCall) -> list[Signal]:
    call.config.ignore("layer", "backward_layer")
    mode = call.config.choice("merge_mode", of=(None if "merge_mode" in call.config else "concat", "concat", *_MERGES))
    x, mask, initial = recurrent_operands(call)
    half = len(initial) // 2
    passes = []
    for layer, starts in zip(call.layer.inner, (initial[:half], initial[half:]), strict=True):
        config = Config(layer.config)
        passes.append(_run(call, layer, config, x, mask, starts, wrapped=True))
        config.check_all_read()
    forward, backward = passes
    if backward.returns_sequence and backward.time_axis == 0 and call.era.version <= (2, 2, 4):
        raise Refusal(
            f"layer {call.layer.name!r} (Bidirectional) is time_major, for which TensorFlow 2.1 and earlier reversed "
            "the batch in place of time, so each answer depends on another row; train it again on a later version"
        )
    outputs = [
        forward.output,
        reverse(backward.output, backward.time_axis) if backward.returns_sequence else backward.output,
    ]
    return _results(call, merge_directions(mode, outputs), *passes)


def read_cell_call(call: LayerCall) -> list[Value]:
    """A cell that is called by itself, on one frame and its states."""
    x, *states = (signal.value for signal in signals_in([call.args, call.config.get("states", default=None)]))
    (cell,) = _cells(call, call.layer, call.config)
    if len(states) != len(cell.state_roles):
        raise Unsupported(f"it has {len(cell.state_roles)} states, but is given {len(states)}")
    x, *states = (cast(value, call.dtype) for value in (x, *states))
    return Recurrent(cell).apply(expand_dims(x, 1), *states)[1:]


def merge_directions(mode: str | None, outputs: list[Value]) -> list[Value]:
    if mode is None or mode == "concat":
        return [concat(outputs, -1)] if mode else outputs
    if mode not in _MERGES:
        raise Unsupported("its merge_mode is not one of Keras's")
    merged = apply(_MERGES[mode], *outputs)
    return [apply("divide", merged, 2) if mode == "ave" else merged]
