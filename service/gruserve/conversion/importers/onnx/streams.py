"""Gives a foreign graph its state by raising it to ops and lowering those, and checks the result with a probe."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
from onnx import ModelProto, numpy_helper

from gruserve.bundle import Signature, next_name
from gruserve.bundle.laws import Runs
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.lowering import LooksAhead, Lowering
from gruserve.conversion.graph.shapes import Discovery, Length, clock_of
from gruserve.conversion.importers.onnx.axes import places_of
from gruserve.conversion.importers.onnx.fit import Fitted
from gruserve.conversion.importers.onnx.flow import Flow, Use
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner, agree
from gruserve.conversion.importers.onnx.ports import BATCH, TIME, Port, Sizes, declare_ports, tensors
from gruserve.conversion.importers.onnx.raising import Raising
from gruserve.conversion.importers.onnx.sandbox import Failed
from gruserve.conversion.importers.onnx.time_rules import raise_graph
from gruserve.conversion.onnx import edit
from gruserve.conversion.ops.streaming import lower, pace_of
from gruserve.errors import Unsupported

# Single frames, short steps and a long one, so that history and positions both show.
_CUTS = (0, 1, 3, 4, 5, 12, 45, 46, 131)
_ROWS = 3
_OLDEST_OPSET = 12


class DoesNotStream(Exception):
    pass


@dataclass(frozen=True)
class Stateful:
    """The graph takes the inputs and then the states, and gives the outputs and then the next states."""

    model: ModelProto
    states: list[Port] = field(default_factory=list)


def with_state(runner: GraphRunner, fitted: Fitted) -> tuple[Fitted, Stateful]:
    """An output that falls behind its input comes back with a time axis and a pace."""
    if why := fitted.why_fixed_length:
        raise DoesNotStream(why)
    if not fitted.clocks:
        raise DoesNotStream("no recurrent node runs along an axis of the inputs")
    if fitted.why_not_batching or fitted.row_by_row:
        raise DoesNotStream(
            fitted.why_not_batching or "its nodes are fixed to one row; export it with a free batch axis"
        )
    model = _with_integer_extremes(fitted.model)
    flow, longer = _two_runs(runner, replace(fitted, model=edit.copy_of(model)))
    taken = {name for graph in edit.all_graphs(model.graph) for name in edit.defined_in(graph)}
    b = Lowering(taken, streams=True, opset=edit.opset_of(model))
    try:
        raised = raise_graph(Raising(flow, longer, fitted.inputs))
        lower(raised.graph, b, raised.titles.__getitem__)
    except LooksAhead as reason:
        raise DoesNotStream(str(reason)) from None
    except (Unsupported, Discovery, LookupError, ValueError) as error:
        # A form of a node that its rule doesn't foresee is no reason to refuse the graph.
        raise DoesNotStream(f"its frames can't be followed through it ({error!r})") from None

    fitted = _at_its_pace(fitted, raised.graph, b)
    order = [*raised.order, *(state.name for state in b.states)]
    states = [Port(t.name, np.dtype(t.dtype), t.shape) for t in sorted(b.states, key=lambda t: order.index(t.name))]
    edit.replace_all(model.graph.node, b.graph.node)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in b.constants.items())
    declare_ports(model.graph.input, fitted.inputs + states)
    declare_ports(model.graph.output, fitted.outputs + [replace(state, name=next_name(state.name)) for state in states])
    edit.tidy(model.graph)
    stateful, unknown = Stateful(model, states), flow.first_use(places_of(fitted.inputs, TIME), Use.UNKNOWN)
    check_streams(runner, fitted, stateful, f"; the cause may be {edit.title(unknown)}" if unknown else "")
    return fitted, stateful


def _at_its_pace(fitted: Fitted, graph: Graph, b: Lowering) -> Fitted:
    outputs, min_frames = [], dict(fitted.min_frames)
    for port, value in zip(fitted.outputs, graph.outputs.values(), strict=True):
        if pace := pace_of(b, value):
            (axis,) = value.type.time_axes
            dims = (*port.dims[:axis], f"{TIME}{clock_of(value.shape[axis])}", *port.dims[axis + 1 :])
            port = replace(port, dims=dims, pace=pace)
        outputs.append(port)
    # onnxruntime pools a sequence that is shorter than the window, so trial runs may have found too few.
    for dim in (dim for node in graph.nodes for value in node.outputs for dim in value.shape):
        if isinstance(dim, Length) and dim.timed:
            clock = f"{TIME}{clock_of(dim)}"
            min_frames[clock] = max(min_frames[clock], dim.first)
    return replace(fitted, outputs=outputs, min_frames=min_frames)


def _sizes(fitted: Fitted, frames: int) -> Sizes:
    return fitted.sizes | dict.fromkeys(fitted.clocks, frames) | {BATCH: _ROWS}


def _two_runs(runner: GraphRunner, fitted: Fitted) -> tuple[Flow, Flow]:
    """At two lengths, both so long that no window leaves just one frame."""
    scale = max(fitted.min_frames.values())
    try:
        while True:
            drawn = (runner.draw(fitted.inputs, _sizes(fitted, scale * times + 8)) for times in (3, 5))
            flow, longer = (runner.follow(fitted.model, feeds) for feeds in drawn)
            tied = flow.first_use(places_of(fitted.inputs, TIME), Use.TIES)
            if not tied or scale > max(fitted.sizes[clock] for clock in fitted.clocks):
                return flow, longer
            scale *= 4
    except Failed:
        raise DoesNotStream("it doesn't run on sequences of every length") from None


def _with_integer_extremes(model: ModelProto) -> ModelProto:
    """Counting frames needs opset 12, which takes the nodes of opset 11 as they are, but for Dropout's ratio."""
    model = edit.copy_of(model)
    if edit.opset_of(model) < _OLDEST_OPSET:
        for entry in model.opset_import:
            entry.version = _OLDEST_OPSET if entry.domain in ("", "ai.onnx") else entry.version
        for node in edit.all_nodes(model.graph):
            if node.op_type == "Dropout":
                del node.attribute[:]
    return model


def check_streams(runner: GraphRunner, fitted: Fitted, stateful: Stateful, hint: str = "") -> None:
    """After every step, the outputs must be those of one call of the graph without state on all the frames so far."""
    shortest = max(fitted.min_frames.values(), default=1)
    cuts = sorted({*_CUTS, *(shortest * cut for cut in (1, 3, 4)), shortest - 1})
    inputs = runner.draw(fitted.inputs, _sizes(fitted, cuts[-1]))
    signature = Signature(tensors(fitted.inputs), tensors(fitted.outputs), tensors(stateful.states))
    steps = Runs(signature, partial(runner.run, stateful.model)).stepwise(list(inputs.values()), cuts)
    for start, end in pairwise(cuts):
        try:
            frames, so_far = next(steps)
            if end < shortest:
                continue
            wanted = runner.run(fitted.model, dict(zip(inputs, frames, strict=True)))
        except Failed as error:
            raise DoesNotStream(f"it fails on a step of {end - start} frames after {start} ({error})") from None
        for port, got, want in zip(fitted.outputs, so_far, wanted, strict=True):
            if not agree([got], [want]):
                raise DoesNotStream(f"a probe in steps gave another {port.name!r} than in one call{hint}")
