"""What the ops' Keras forms share."""

from collections.abc import Sequence
from typing import Any

from gruserve.bundle import Array
from gruserve.conversion.graph.core import Graph, Node
from gruserve.errors import Refusal, Unsupported


def call_with_weights(layer: Any, weights: Sequence[Array | None], *args: Any, **kwargs: Any) -> Any:
    """A layer makes its variables when it is first called, so the weights come second."""
    result = layer(*args, **kwargs)
    layer.set_weights([weight for weight in weights if weight is not None])
    return result


def keras_model(keras: Any, graph: Graph) -> Any:
    def visit(node: Node, operands: list[Any]) -> list[Any]:
        try:
            return node.op.to_keras(keras, *operands)
        except Unsupported as error:
            raise Refusal(f"layer {node.layer!r} has no exact form in stock Keras 3: {error}") from error

    inputs = [
        keras.Input(
            batch_shape=[dim if isinstance(dim, int) else None for dim in value.shape],
            dtype=value.dtype,
            name=_plain(name),
        )
        for name, value in graph.inputs.items()
    ]
    outputs = [
        keras.layers.Identity(name=_plain(name), autocast=False)(y)
        for name, y in zip(graph.outputs, graph.run(inputs, visit), strict=True)
    ]
    _make_names_unique(inputs, outputs)
    return keras.Model(inputs if inputs[1:] else inputs[0], outputs if outputs[1:] else outputs[0])


def _plain(name: str) -> str:
    return name.replace("/", "_")


def _make_names_unique(inputs: list[Any], outputs: list[Any]) -> None:
    """Keras numbers its own names, which may then be those of the source's inputs and outputs."""
    ends = {id(tensor._keras_history.operation) for tensor in inputs + outputs}
    taken = {tensor._keras_history.operation.name for tensor in inputs + outputs}
    waiting, seen = list(outputs), set()
    while waiting:
        operation, node_index, _ = waiting.pop()._keras_history
        if id(operation) not in seen:
            seen.add(id(operation))
            while id(operation) not in ends and operation.name in taken:
                operation.name += "_layer"
            taken.add(operation.name)
            waiting += operation._inbound_nodes[node_index].input_tensors
