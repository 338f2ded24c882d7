"""Writes in ONNX the nodes of a TensorFlow Lite model that tf2onnx leaves as they are."""

from collections.abc import Callable

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from gruserve.bundle import Array
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.ops.recurrent.cell import Cell
from gruserve.conversion.ops.recurrent.fused import run_fused

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_LSTM_ACTIVATIONS = {"TANH": "tanh", "RELU": "relu"}


def mend(model: ModelProto) -> None:
    """A node of another form stays, and is refused as one that ONNX can't express."""
    b = Builder.of(model)
    constants = {tensor.name: tensor for graph in edit.all_graphs(model.graph) for tensor in graph.initializer}

    def value(name: str) -> Array:
        return numpy_helper.to_array(constants[name]) if name in constants else np.array(np.nan)

    lists = {node.output[0]: value(node.input[1]) for node in model.graph.node if node.op_type == "TensorListReserve"}
    for node in list(model.graph.node):
        if node.op_type == f"TFL_{LSTM}" and len(node.input) == 13 and constants.keys() >= set(node.input[1:]):
            _write_lstm(b, node, list(map(value, node.input[1:])))
        elif node.op_type == "Loop":
            # TensorFlow Lite writes an unknown shape as it does a scalar's.
            body = edit.subgraphs(node)[0]
            del body.value_info[:]
            for port in (*body.input[2:], *body.output[1:]):
                port.type.tensor_type.ClearField("shape")
            for index in reversed([index for index, name in enumerate(node.input) if name in lists]):
                _stack_list(b, node, index, lists[node.input[index]] == 1, value)
    edit.tidy(model.graph)


def _write_lstm(b: Builder, node: NodeProto, weights: list[Array]) -> None:
    """weights: a kernel for each gate, then a recurrent kernel, then a bias. That leaves no room for peepholes."""
    settings = edit.attributes(node)
    if settings["fused_activation_function"] not in _LSTM_ACTIVATIONS:
        return
    kernel, recurrent_kernel, bias = (np.concatenate(weights[start : start + 4]).T for start in (0, 4, 8))
    cell = Cell("LSTM", kernel, recurrent_kernel, bias, None, _LSTM_ACTIVATIONS[settings["fused_activation_function"]])
    order = (0, 1, 2) if settings["time_major"] else (1, 0, 2)
    x = b.transpose(node.input[0], *order)
    outputs, _ = run_fused(b, cell, x, [b.zeros(np.float32, b.size(x, 1), cell.units)] * 2)
    b.replace(node, [b.transpose(outputs, *order)])


def _stack_list(b: Builder, loop: NodeProto, index: int, holds_one: bool, value: Callable[[str], Array]) -> None:
    """A list that gets an element in each round becomes a stacked output of the Loop."""
    body = edit.subgraphs(loop)[0]
    makers = edit.makers_of(body.node)
    write = makers.get(body.output[index - 1].name)
    if not write or write.op_type != "TensorListSetItem" or write.input[0] != body.input[index].name:
        return
    counters = [
        given.name
        for start, given, made in zip(loop.input[2:], body.input[2:], body.output[1:], strict=False)
        if (add := makers.get(made.name)) and add.op_type == "Add" and add.input[0] == given.name
        if value(start) == 0 and value(add.input[1]) == 1
    ]
    keeps_last = holds_one and value(write.input[1]) == 0
    if not keeps_last and write.input[1] not in counters:
        return
    b.at(body).gives(write.input[2], helper.tensor_dtype_to_np_dtype(edit.attributes(write)["element_dtype"]))
    name = loop.output[index - 2]
    del loop.input[index], loop.output[index - 2], body.input[index], body.output[index - 1]
    loop.output.append(stacked := b.fresh("stacked"))
    b.node("Identity", [b.slice(stacked, 0, -1) if keeps_last else stacked], [name])
    edit.tidy(body)
