"""Raises the ONNX graph of a traced Keras layer that works across time, by the rules for any foreign graph."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from onnx import GraphProto, compose, helper, numpy_helper

from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.lowering import IR_VERSION, OPSET, LooksAhead
from gruserve.conversion.graph.shapes import BATCH, Length, TensorType
from gruserve.conversion.importers.onnx import ports
from gruserve.conversion.importers.onnx.axes import places_of
from gruserve.conversion.importers.onnx.flow import Flow, Use
from gruserve.conversion.importers.onnx.framing import with_plain_framing
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner, taking
from gruserve.conversion.importers.onnx.raising import Raising
from gruserve.conversion.importers.onnx.repairs import forget_shapes
from gruserve.conversion.importers.onnx.sandbox import Failed, NeverEnds, Sandbox
from gruserve.conversion.importers.onnx.time_rules import raise_graph
from gruserve.conversion.ops.elementwise import Constant

_UNKNOWN = "is traced from code, and works across frames in a way that gruserve keeps no state for"


def raise_trace(
    graph: GraphProto, results: Sequence[TensorType], frames: int, layer: str, operands: Sequence[Value]
) -> list[Value]:
    """No probe of the steps follows, so nothing is accepted on a guess. frames: a length that it takes."""
    lengths = list(dict.fromkeys(dim for x in operands for dim in x.shape if isinstance(dim, Length)))
    names = {dim: f"{ports.TIME if dim.timed else ports.ANY}{at}" for at, dim in enumerate(lengths)}
    graph = compose.add_prefix_graph(graph, f"{layer}/raised/")
    inputs = [
        ports.Port(
            value.name,
            np.dtype(x.dtype),
            tuple(ports.BATCH if dim is BATCH else dim if isinstance(dim, int) else names[dim] for dim in x.shape),
        )
        for value, x in zip(graph.input, operands, strict=True)
    ]
    try:
        flow, longer = _two_runs(graph, inputs, frames)
        given = {tensor.name: Constant(numpy_helper.to_array(tensor))() for tensor in flow.graph.initializer}
        given |= {port.name: x for port, x in zip(inputs, operands, strict=True)}
        raised = raise_graph(Raising(flow, longer, inputs, given))
    except (Failed, NeverEnds, LookupError, ValueError):
        raise LooksAhead(_UNKNOWN) from None
    except LooksAhead as reason:
        raise LooksAhead(f"is traced from code, and its {reason}") from None
    values = list(raised.graph.outputs.values())
    is_guess = flow.recurrences or flow.first_use(places_of(inputs, ports.TIME), Use.UNKNOWN)
    if is_guess or any(_free_axes(result) - _free_axes(y.type) for y, result in zip(values, results, strict=True)):
        raise LooksAhead(_UNKNOWN)
    return values


def _free_axes(kind: TensorType) -> set[int]:
    return {axis for axis, dim in enumerate(kind.shape) if isinstance(dim, Length)}


def _two_runs(graph: GraphProto, inputs: list[ports.Port], frames: int) -> tuple[Flow, Flow]:
    def untraced(flow: Flow) -> int:
        time = {flow.group(place) for place in places_of(inputs, ports.TIME)}
        return sum(time.isdisjoint(flow.groups(*flow.of(value.name))) for value in flow.graph.output)

    forget_shapes(graph)
    opsets = [helper.make_opsetid("", OPSET)]
    model = taking(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), inputs)
    names = {dim for port in inputs for dim in port.dims if isinstance(dim, str)}
    lengths = frames + 47, 2 * frames + 55
    sizes = ({name: n if name.startswith(ports.TIME) else frames for name in names} for n in lengths)
    feeds, longer = (ports.draw(inputs, each | {ports.BATCH: 3}, ports.Values.POSITIVE) for each in sizes)
    with closing(Sandbox()) as sandbox:
        runner = GraphRunner(sandbox, Path())
        flow = runner.follow(model, feeds)
        model, flow = with_plain_framing(runner, model, inputs, flow, untraced) or (model, flow)
        return flow, runner.follow(model, longer)
