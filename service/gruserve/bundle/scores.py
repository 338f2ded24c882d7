"""Reads from a graph whether an output holds logits or probabilities."""

from pathlib import Path
from typing import Any

from gruserve.bundle.processing import Scores

_MOVE_VALUES = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Gather", "Cast"}
_DECIDE: dict[str, Scores] = {"Softmax": "probabilities", "Sigmoid": "probabilities", "LogSoftmax": "logits"}


def scores_in(graph_file: Path, output: str) -> Scores | None:
    """None unless the last thing that is done to the values shows it. A layer of weights alone gives logits."""
    import onnx

    graph = onnx.load(graph_file, load_external_data=False).graph
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if constants.issuperset(filter(None, node.input)) and not any(each.g.node for each in node.attribute):
            constants.update(node.output)

    def kind(node: Any) -> Scores | None:
        while node is not None and node.op_type in _MOVE_VALUES:
            node = makers.get(node.input[0])
        if node is None or node.op_type in _DECIDE:
            return node and _DECIDE[node.op_type]
        varying = [makers.get(name) for name in node.input if name and name not in constants]
        if len(varying) != 1:
            return None
        if node.op_type in ("MatMul", "Gemm", "Conv", "Einsum"):
            return "logits"
        before = kind(varying[0]) if node.op_type in ("Add", "Sub", "Mul", "Div", "Log") else None
        return "logits" if before == ("probabilities" if node.op_type == "Log" else "logits") else None

    return kind(makers.get(output))
