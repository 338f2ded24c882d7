"""Reads and edits an existing ONNX graph."""

import heapq
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

FUSED = ("GRU", "LSTM", "RNN")
END = 2**63 - 1

Proto = TypeVar("Proto", ModelProto, NodeProto)


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def attributes(node: NodeProto) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {entry.name: decoded(helper.get_attribute_value(entry)) for entry in node.attribute}


def slot(names: Sequence[str], index: int) -> str:
    """An optional input or output of a node, or "" if it is absent."""
    return names[index] if index < len(names) else ""


def set_slot(names: Any, index: int, name: str) -> None:
    names.extend([""] * (index + 1 - len(names)))
    names[index] = name


def title(node: NodeProto) -> str:
    return f"node {node.name or next(filter(None, node.output), '')!r} ({node.op_type})"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def defined_in(graph: GraphProto) -> set[str]:
    given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return given | {name for node in graph.node for name in node.output}


def makers_of(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and whatever its sub-graphs take from around them."""
    names = list(node.input)
    for inner in subgraphs(node):
        own = defined_in(inner)
        used = [name for child in inner.node for name in reads(child)] + [value.name for value in inner.output]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def rename(graph: GraphProto, names: dict[str, str]) -> None:
    for inner in all_graphs(graph):
        for value in (*inner.input, *inner.output, *inner.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in inner.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def bypass(graph: GraphProto, passed_on: Callable[[NodeProto], str | None], keep: Container[str] = ()) -> None:
    """Drops the nodes that only pass on a tensor, unless they give it a name that is to be kept."""
    names: dict[str, str] = {}
    for node in graph.node:
        if node.output[0] not in keep and (name := passed_on(node)):
            names[node.output[0]] = names.get(name, name)
    replace_all(graph.node, [node for node in graph.node if node.output[0] not in names])
    rename(graph, names)


def replace_all(field: Any, items: Iterable[Any]) -> None:
    kept = list(items)
    del field[:]
    field.extend(kept)


def tidy(graph: GraphProto) -> None:
    """Drops what no output needs, and puts each node after those that it reads."""
    nodes = list(graph.node)
    given = {value.name for value in graph.input}
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name and name not in given}
    needed = {value.name for value in graph.output}
    waits_for: dict[int, set[int]] = {}
    pending = list(needed)
    while pending:
        index = maker.get(pending.pop())
        if index is not None and index not in waits_for:
            names = reads(nodes[index])
            waits_for[index] = {maker[name] for name in names if name in maker}
            needed.update(names)
            pending += names
    readers: dict[int, list[int]] = {index: [] for index in waits_for}
    for index, earlier in waits_for.items():
        for other in earlier:
            readers[other].append(index)
    ready, ordered = sorted(index for index, earlier in waits_for.items() if not earlier), []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waits_for[reader].remove(index)
            if not waits_for[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(waits_for):
        raise ValueError("its nodes form a cycle")
    replace_all(graph.node, ordered)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def copy_of(original: Proto) -> Proto:
    copy = type(original)()
    copy.CopyFrom(original)
    return copy
