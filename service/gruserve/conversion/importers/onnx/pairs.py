"""Streams a graph that takes and gives its own state, once the user has named the pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
from onnx import ModelProto

from gruserve.bundle import Array, next_name
from gruserve.bundle.laws import Predict
from gruserve.conversion.importers.onnx.fit import Fitted, fit
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner
from gruserve.conversion.importers.onnx.ports import BATCH, TIME, Port, declare_ports, tensors
from gruserve.conversion.importers.onnx.streams import DoesNotStream, Stateful, check_streams
from gruserve.conversion.importers.onnx.wrap import Along, scanned
from gruserve.conversion.importers.state_pairs import Pairs, axis_for_frames, check_names, likely_flags, misfit
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.errors import Refusal

_FromZeros = Callable[[Predict, list[Array]], list[Array]]
_CLOCK = f"{TIME}0"


@dataclass(frozen=True)
class Paired:
    """`from_zeros` runs the source, in the given way, on inputs like those of `fitted`, and gives its outputs."""

    fitted: Fitted
    stateful: Stateful
    from_zeros: _FromZeros


def pair_state(
    runner: GraphRunner, model: ModelProto, declared: Sequence[Port], pairs: Pairs, keeps_replies: bool = False
) -> Paired:
    check_names([value.name for value in model.graph.input], [value.name for value in model.graph.output], pairs)
    runner.carried = frozenset(taken for taken, _ in pairs)
    source = fit(runner, model, declared, free_time=False)
    by_name = {port.name: port for port in source.inputs + source.outputs}
    for taken, given in ((by_name[one], by_name[other]) for one, other in pairs):
        if taken.dtype != given.dtype or taken.dims != given.dims or set(taken.dims) & set(source.sizes) - {BATCH}:
            raise misfit(taken.tensor(), given.tensor())
    if source.clocks and source.why_not_batching:
        raise Refusal(f"it can't stream with --state, as {source.why_not_batching}; export it with a free batch axis")
    names = {name for pair in pairs for name in pair}
    inputs, outputs = ([p for p in ports if p.name not in names] for ports in (source.inputs, source.outputs))
    carried = [(by_name[taken], by_name[given]) for taken, given in pairs]
    if source.clocks:
        fitted = replace(source, inputs=inputs, outputs=outputs)
        from_zeros: _FromZeros = partial(_in_one_call, source, fitted)
    else:
        stepper = _Stepper(source, inputs, outputs, carried, keeps_replies)
        fitted, carried, from_zeros = stepper.fitted, stepper.carried, stepper.from_zeros
    stateful = _as_states(fitted, carried)
    fitted = replace(fitted, model=_starting_from_zeros(stateful, fitted))
    try:
        check_streams(runner, fitted, stateful)
    except DoesNotStream as error:
        raise Refusal(f"it doesn't stream with these --state pairs: {error}; name every pair, or none") from None
    return Paired(fitted, stateful, from_zeros)


def likely_pairs(fitted: Fitted) -> str:
    """Where the length is fixed, these explain why the graph doesn't stream."""
    return "" if fitted.clocks else likely_flags(tensors(fitted.inputs), tensors(fitted.outputs))


def _add_state(b: Builder, stem: str, dtype: np.dtype[np.generic], shape: Sequence[int]) -> Port:
    """The caller makes the tensor NAME_next."""
    name = b.name(stem)
    while b.name(next_name(name)) != next_name(name):
        name = b.name(stem)
    b.graph.input.append(edit.declare(name, dtype, [BATCH, *shape]))
    b.graph.output.append(edit.declare(next_name(name), dtype, [BATCH, *shape]))
    return Port(name, dtype, (BATCH, *shape))


def _as_states(fitted: Fitted, carried: Sequence[tuple[Port, Port]]) -> Stateful:
    model = edit.copy_of(fitted.model)
    b = Builder.of(model)
    inside = {port.name: b.name("carried") for pair in carried for port in pair}
    edit.rename(model.graph, inside)
    declare_ports(model.graph.input, fitted.inputs)
    declare_ports(model.graph.output, fitted.outputs)
    b, states = Builder.of(model), []
    for taken, given in carried:
        axis, rank = taken.dims.index(BATCH), len(taken.dims)
        state = _add_state(b, taken.name, taken.dtype, [dim for dim in taken.dims if isinstance(dim, int)])
        b.node("Identity", [b.move_axis(state.name, rank, 0, axis)], [inside[taken.name]])
        b.node("Identity", [b.move_axis(inside[given.name], rank, axis, 0)], [next_name(state.name)])
        states.append(state)
    edit.tidy(model.graph)
    return Stateful(model, states)


def _starting_from_zeros(stateful: Stateful, fitted: Fitted) -> ModelProto:
    model = edit.copy_of(stateful.model)
    b, first = Builder.of(model), fitted.inputs[0]
    rows = b.size(first.name, first.dims.index(BATCH))
    for state in stateful.states:
        b.node("Expand", [b.constant(0, state.dtype), b.shape(rows, *state.dims[1:])], [state.name])
    declare_ports(model.graph.input, fitted.inputs)
    declare_ports(model.graph.output, fitted.outputs)
    edit.tidy(model.graph)
    return model


def _in_one_call(source: Fitted, fitted: Fitted, run: Predict, arrays: list[Array]) -> list[Array]:
    """For a graph that takes any number of frames."""
    feeds = {port.name: array for port, array in zip(fitted.inputs, arrays, strict=True)}
    sizes = {BATCH: arrays[0].shape[fitted.inputs[0].dims.index(BATCH)]}
    given = run([feeds[p.name] if p.name in feeds else np.zeros(p.shape(sizes), p.dtype) for p in source.inputs])
    return [array for port, array in zip(source.outputs, given, strict=True) if port in fitted.outputs]


class _Stepper:
    """For a graph of fixed length: each call of it is one frame. If it can't batch, it is also run once per row.

    Rows and frames take the axes of length 1 that the tensor has, first rows and then frames, or else new ones.
    keeps_replies: if no input gains an axis for frames, then no output may either, and such a one is that of the last.
    """

    def __init__(
        self,
        source: Fitted,
        inputs: list[Port],
        outputs: list[Port],
        carried: list[tuple[Port, Port]],
        keeps_replies: bool,
    ):
        self.source, self.pairs = source, {taken.name: given.name for taken, given in carried}
        self.batches = not source.why_not_batching
        ports = [self._one_row(port) for port in (*inputs, *outputs)]
        rows = {port.name: self._rows(port) for port in ports}
        frames = {port.name: self._frames(rows[port.name].port) for port in ports}
        taken, given = [frames[port.name] for port in inputs], [frames[port.name] for port in outputs]
        model, self.carried = source.model, carried
        if not self.batches:
            self.carried = [(self._stacked(one), self._stacked(other)) for one, other in carried]
            rows |= {port.name: Along(port, 0, False) for pair in self.carried for port in pair}
            model = scanned(model, [rows[p.name] for p in source.inputs], [rows[p.name] for p in source.outputs])
        self._given = [each.port for each in given]
        self.fitted = Fitted(
            scanned(model, taken, given, self.carried),
            inputs=[each.port for each in taken],
            outputs=list(self._given),
            sizes={BATCH: 2, _CLOCK: 3},
        )
        if keeps_replies and not any(each.port.added_axes for each in taken):
            for number, each in enumerate(given):
                self.fitted.outputs[number] = each.port if each.kept else _last_frame(self.fitted.model, each)

    def _one_row(self, port: Port) -> Port:
        dims = tuple(dim if dim == BATCH else self.source.sizes.get(str(dim), dim) for dim in port.dims)
        if any(isinstance(dim, str) and dim != BATCH for dim in dims) or set(self.source.sizes) - {BATCH}:
            raise Refusal(f"{port.name!r} has a free axis of unknown meaning; for --state, export it with fixed shapes")
        return replace(port, dims=dims)

    def _stacked(self, port: Port) -> Port:
        return replace(port, dims=(BATCH, *port.dims))

    def _rows(self, port: Port) -> Along:
        if BATCH in port.dims:
            return Along(port, port.dims.index(BATCH), True)
        kept = port.dims[:1] == (1,)
        return Along(replace(port, dims=(BATCH, *port.dims[kept:]), added_axes=() if kept else (0,)), 0, kept)

    def _frames(self, port: Port) -> Along:
        dims, known = list(port.dims), self.source.frame_axes.get(port.name) if self.batches else None
        axis = known if known is not None and dims[known] == 1 else axis_for_frames(dims, bool(port.vocabulary))
        added = port.added_axes
        if axis is None:
            dims.insert(dims.index(BATCH) + 1, _CLOCK)
            added += (dims.index(_CLOCK),)
        else:
            dims[axis] = _CLOCK
        return Along(replace(port, dims=tuple(dims), added_axes=added), dims.index(_CLOCK), axis is not None)

    def from_zeros(self, run: Predict, arrays: list[Array]) -> list[Array]:
        source, fitted = self.source, self.fitted
        rows_per_call = source.sizes.get(BATCH, 1)

        def call(feeds: dict[str, Array]) -> dict[str, Array]:
            """One row, repeated if the source needs several."""
            arrays = [
                np.broadcast_to(feeds[p.name].reshape(p.shape({BATCH: 1})), p.shape(source.sizes))
                for p in source.inputs
            ]
            results = zip(source.outputs, run([array.copy() for array in arrays]), strict=True)
            return {p.name: y.take([0], p.axis(BATCH)) if rows_per_call > 1 else y for p, y in results}

        given = {p.name: _rows_then_frames(p, array) for p, array in zip(fitted.inputs, arrays, strict=True)}
        rows, frames = next(iter(given.values())).shape[:2]
        outputs = [np.zeros(port.shape({BATCH: rows, _CLOCK: frames}), port.dtype) for port in self._given]
        zeros = {p.name: np.zeros(p.shape({BATCH: 1}), p.dtype) for p in source.inputs if p.name in self.pairs}
        state = zeros
        for at in product(range(rows), range(frames)):
            results = call({name: np.asarray(x[at]) for name, x in given.items()} | (state if at[1] else zeros))
            state = {taken: results[made] for taken, made in self.pairs.items()}
            for port, output in zip(self._given, outputs, strict=True):
                view = _rows_then_frames(port, output)
                view[at] = results[port.name].reshape(view.shape[2:])
        ends = zip(self._given, fitted.outputs, outputs, strict=True)
        return [y if port == final else y.take(-1, port.dims.index(_CLOCK)) for port, final, y in ends]


def _last_frame(model: ModelProto, output: Along) -> Port:
    port, b = output.port, Builder.of(model)
    scan = next(node for node in model.graph.node if port.name in node.output)
    scan.output[list(scan.output).index(port.name)] = frames = b.name("frames")
    b.node("Identity", [b.pick(frames, -1, output.axis)], [port.name])
    return replace(port, dims=tuple(dim for dim in port.dims if dim != _CLOCK), added_axes=())


def _rows_then_frames(port: Port, array: Array) -> Array:
    return np.moveaxis(array, (port.dims.index(BATCH), port.dims.index(_CLOCK)), (0, 1))
