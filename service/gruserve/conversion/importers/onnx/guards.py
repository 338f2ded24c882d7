"""Puts bad input out of range where onnxruntime would give a plausible answer, or abort the process.

The engine refuses what is out of range before a run, on any device. Without gruserve, onnxruntime does so on a CPU.
"""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from gruserve.conversion.importers.onnx.ports import KEEP_SOME_VALUES, Port, holding_values_of, lookups
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.edit import END, FUSED, all_graphs, slot, tidy


def guard_lookups(model: ModelProto, ports: Sequence[Port]) -> None:
    """Gather takes -1 for the last row. Where ids are only part of an input, no vocabulary can keep that out."""
    editor = Builder.of(model)
    unchecked = {port.name for port in ports if port.vocabulary is None}
    reached = holding_values_of(model.graph, unchecked, KEEP_SOME_VALUES)
    for node, _ in list(lookups(model.graph)):
        if node.input[1] in reached:
            ids = editor.cast(node.input[1], np.int64)
            node.input[1] = editor.op("Where", editor.op("Less", ids, editor.constant(0)), editor.constant(END), ids)
    tidy(model.graph)


def guard_recurrent_nodes(model: ModelProto, refuse_empty_rows: bool) -> None:
    """An empty sequence aborts onnxruntime. A length of zero gives zeros, where PyTorch raises an error."""
    outermost = Builder.of(model)
    for graph in reversed(list(all_graphs(model.graph))):
        editor = outermost.at(graph)
        for node in [node for node in graph.node if node.op_type in FUSED]:
            node.input[0] = editor.op("Reshape", node.input[0], _zero_to(editor, editor.op("Shape", node.input[0]), 1))
            if refuse_empty_rows and slot(node.input, 4):
                node.input[4] = editor.cast(_zero_to(editor, editor.cast(node.input[4], np.int64), -1), np.int32)
        tidy(graph)


def _zero_to(editor: Builder, numbers: str, replacement: int) -> str:
    return editor.op("Where", editor.op("Equal", numbers, editor.constant(0)), editor.constant(replacement), numbers)
