"""Puts a whole graph inside a Scan, so that it runs once for each row, or once for each frame."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto

from gruserve.conversion.importers.onnx.ports import Port
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder


@dataclass(frozen=True)
class Along:
    """The axis of the outer tensor that is walked. kept: the inner graph has that axis too, with a length of 1."""

    port: Port
    axis: int
    kept: bool


def scanned(
    model: ModelProto, inputs: Sequence[Along], outputs: Sequence[Along], carried: Sequence[tuple[Port, Port]] = ()
) -> ModelProto:
    """Inputs and outputs keep their names and order, but not their declared shapes."""
    wrapped = edit.copy_of(model)
    graph, outer = wrapped.graph, Builder.of(wrapped)
    body = outer.inner()
    inside = {value.name: outer.name("inner") for value in (*graph.input, *graph.output)}
    body.graph.node.extend(graph.node)
    edit.rename(body.graph, inside)
    del graph.node[:]
    for given, made in carried:
        body.node("Identity", [body.takes(given.dtype)], [inside[given.name]])
        body.gives(inside[made.name], made.dtype)
    for each in inputs:
        piece = body.takes(each.port.dtype)
        body.node("Identity", [body.unsqueeze(piece, each.axis) if each.kept else piece], [inside[each.port.name]])
    for each in outputs:
        piece = inside[each.port.name]
        body.gives(body.squeeze(piece, each.axis) if each.kept else piece, each.port.dtype)
    edit.tidy(body.graph)
    outer.node(
        "Scan",
        [given.name for given, _ in carried] + [each.port.name for each in inputs],
        [made.name for _, made in carried] + [each.port.name for each in outputs],
        body=body.graph,
        num_scan_inputs=len(inputs),
        scan_input_axes=[each.axis for each in inputs],
        scan_output_axes=[each.axis for each in outputs],
    )
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.ClearField("shape")
    return wrapped
