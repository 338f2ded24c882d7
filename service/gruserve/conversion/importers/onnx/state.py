"""Lifts the state of a graph's recurrent nodes to inputs and outputs, and probes whether it then streams."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
from onnx import ModelProto, NodeProto

from gruserve.bundle import Signature, next_name
from gruserve.bundle.laws import Runs
from gruserve.conversion.importers.onnx.axes import places_of
from gruserve.conversion.importers.onnx.causality import obstacles, walks_time
from gruserve.conversion.importers.onnx.fit import Fitted
from gruserve.conversion.importers.onnx.flow import Flow, Use
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner, agree
from gruserve.conversion.importers.onnx.history import LeftPadding, left_padding, put_history_first
from gruserve.conversion.importers.onnx.ports import BATCH, TIME, Port, Sizes, tensors
from gruserve.conversion.importers.onnx.recurrences import Recurrence
from gruserve.conversion.importers.onnx.sandbox import Failed
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder

# Single frames, short steps and a long one, so that history and positions both show.
_CUTS = (0, 1, 3, 4, 5, 12, 45, 46, 131)
_ROWS = 3


class DoesNotStream(Exception):
    pass


@dataclass(frozen=True)
class Stateful:
    """The graph takes the inputs and then the states, and gives the outputs and then the next states."""

    model: ModelProto
    states: list[Port] = field(default_factory=list)


def lift_state(runner: GraphRunner, fitted: Fitted) -> Stateful:
    if why := fitted.why_fixed_length:
        raise DoesNotStream(why)
    if not fitted.clocks:
        raise DoesNotStream("no recurrent node runs along an axis of the inputs")
    if fitted.why_not_batching or fitted.row_by_row:
        raise DoesNotStream(
            fitted.why_not_batching or "its nodes are fixed to one row; export it with a free batch axis"
        )
    time, shortest = places_of(fitted.inputs, TIME), max(fitted.min_frames.values())
    try:
        drawn = (runner.draw(fitted.inputs, _sizes(fitted, shortest + more)) for more in (10, 12))
        flow, longer = (runner.follow(fitted.model, feeds) for feeds in drawn)
    except Failed:
        raise DoesNotStream("it doesn't run on short sequences") from None
    if why := next(obstacles(flow, longer.trace, time), None):
        raise DoesNotStream(why)
    if shortest > 1:
        node = flow.first_use(time, Use.MIXES, Use.UNKNOWN)
        raise DoesNotStream(f"{edit.title(node) if node else 'the graph'} needs more than one frame at a time")
    lifter = _Lifter(edit.copy_of(fitted.model), flow, fitted.inputs)
    walkers = {node.name: each for node, each in flow.recurrences if walks_time(flow, each, time)}
    nodes = [node for node in lifter.model.graph.node if flow.is_live(node)]
    padded = [(node, each) for node in nodes if (each := left_padding(flow, node, time)) and each.frames]
    for index, (node, padding) in enumerate(padded):
        lifter.lift_history(node, padding, f"history{index}")
    for index, node in enumerate(node for node in nodes if node.name in walkers):
        lifter.lift(node, walkers[node.name], f"{node.op_type.lower()}{index}")
    edit.tidy(lifter.model.graph)
    stateful = Stateful(lifter.model, lifter.states)
    unknown = flow.first_use(time, Use.UNKNOWN) or flow.first_use(time, Use.MIXES)
    check_streams(runner, fitted, stateful, f"; the cause may be {edit.title(unknown)}" if unknown else "")
    return stateful


def _sizes(fitted: Fitted, frames: int) -> Sizes:
    return fitted.sizes | dict.fromkeys(fitted.clocks, frames) | {BATCH: _ROWS}


def add_state(b: Builder, stem: str, dtype: np.dtype[np.generic], shape: Sequence[int]) -> Port:
    """The caller makes the tensor NAME_next."""
    name = b.name(stem)
    while b.name(next_name(name)) != next_name(name):
        name = b.name(stem)
    b.graph.input.append(edit.declare(name, dtype, [BATCH, *shape]))
    b.graph.output.append(edit.declare(next_name(name), dtype, [BATCH, *shape]))
    return Port(name, dtype, (BATCH, *shape))


class _Lifter:
    def __init__(self, model: ModelProto, flow: Flow, inputs: Sequence[Port]) -> None:
        self.model, self.flow, self.b = model, flow, Builder.of(model)
        self.batch = {flow.group(place) for place in places_of(inputs, BATCH)}
        self.states: list[Port] = []
        self._started: str | None = None

    def lift(self, node: NodeProto, recurrence: Recurrence, stem: str) -> None:
        b, flow, axis = self.b, self.flow, recurrence.state_batch_axis
        rows = flow.of(recurrence.sequences[0])[1:2]
        if not rows or not rows[0] or not self.batch.intersection(flow.groups(rows[0][:1])):
            raise DoesNotStream(f"the rows of {edit.title(node)} are not those of the batch")
        row_count = flow.shape(recurrence.sequences[0])[1]
        for number, (taken, given) in enumerate(recurrence.carried):
            start = edit.slot(node.input, taken)
            if recurrence.fused:
                dtype = flow.trace[node.input[0]].dtype
                shape: tuple[int, ...] = (1, row_count, flow.shape(node.input[2])[2])
            else:
                dtype, shape = flow.trace[start].dtype, flow.shape(start)
            if shape[axis : axis + 1] != (row_count,):
                raise DoesNotStream(f"{edit.title(node)} carries a value that has no batch axis")
            # Several of the node's rows may belong to one of the batch, as when it runs once for each frequency.
            own = (row_count // _ROWS,) * (row_count > _ROWS) + shape[axis + 1 :]
            state = add_state(b, f"{stem}_{'hc'[number] if recurrence.fused else number}", dtype, own)
            self.states.append(state)
            inner = b.constant([*shape[:axis], -1, *shape[axis + 1 :]])
            value = state.name
            if start and (start in flow.data or flow.trace[start].fill != 0):
                first = b.op("Reshape", start, b.constant([-1, *own]))
                value = self._choose(value, first, dtype, len(own))
            edit.set_slot(node.input, taken, b.op("Reshape", value, inner))
            if not edit.slot(node.output, given):
                edit.set_slot(node.output, given, b.name("final"))
            b.node("Reshape", [node.output[given], b.constant([-1, *own])], [next_name(state.name)])

    def lift_history(self, node: NodeProto, padding: LeftPadding, stem: str) -> None:
        b, flow, frames = self.b, self.flow, node.input[0]
        shape = list(flow.shape(frames))
        rows = [at for at, track in enumerate(flow.of(frames)) if self.batch.intersection(flow.groups(track))]
        if not rows or shape[rows[0]] != _ROWS:
            raise DoesNotStream(f"the rows of {edit.title(node)} are not those of the batch")
        shape[padding.time_axis] = padding.frames
        state = add_state(b, stem, flow.trace[frames].dtype, shape[: rows[0]] + shape[rows[0] + 1 :])
        self.states.append(state)
        after = put_history_first(b, node, padding, b.move_axis(state.name, len(shape), 0, rows[0]))
        b.node("Identity", [b.move_axis(after, len(shape), rows[0], 0)], [next_name(state.name)])

    def _choose(self, carried: str, first: str, dtype: np.dtype[np.generic], rank: int) -> str:
        """The graph's own initial state serves until a row has started."""
        b = self.b
        if self._started is None:
            flag = add_state(b, "started", np.dtype(np.float32), [1])
            self.states.append(flag)
            b.node("Max", [flag.name, b.constant(1, np.float32)], [next_name(flag.name)])
            self._started = b.op("Greater", flag.name, b.constant(0, np.float32))
        started = b.op("Reshape", self._started, b.constant([-1] + [1] * rank))
        return b.where(started, carried, first, dtype)


def check_streams(runner: GraphRunner, fitted: Fitted, stateful: Stateful, hint: str = "") -> None:
    """After every step, the outputs must be those of one call of the unlifted graph on all the frames so far."""
    inputs = runner.draw(fitted.inputs, _sizes(fitted, _CUTS[-1]))
    signature = Signature(tensors(fitted.inputs), tensors(fitted.outputs), tensors(stateful.states))
    steps = Runs(signature, partial(runner.run, stateful.model)).stepwise(list(inputs.values()), _CUTS)
    for start, end in pairwise(_CUTS):
        try:
            frames, so_far = next(steps)
            wanted = runner.run(fitted.model, dict(zip(inputs, frames, strict=True)))
        except Failed as error:
            raise DoesNotStream(f"it fails on a step of {end - start} frames after {start} ({error})") from None
        for port, got, want in zip(fitted.outputs, so_far, wanted, strict=True):
            if not agree([got], [want]):
                raise DoesNotStream(f"a probe in steps gave another {port.name!r} than in one call{hint}")
