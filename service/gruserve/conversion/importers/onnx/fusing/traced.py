"""A graph with the values of one run, and parts of it that run by themselves."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from gruserve.bundle import Array
from gruserve.bundle.closeness import FLOAT32_BOUND, difference
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.files import array_of
from gruserve.conversion.onnx.runtime import open_session

PRODUCTS = ("MatMul", "Gemm")
_MEASURES = ("Shape", "Size")

Values = dict[str, Array]


class NoMatch(Exception):
    """The nodes are not of the form that was looked for."""


def same(got: Array, wanted: Array, bound: float = FLOAT32_BOUND) -> bool:
    return difference([got], [wanted], by_largest=True) <= bound


def value_reads(node: NodeProto) -> list[str]:
    return [] if node.op_type in _MEASURES else edit.reads(node)


def downstream(nodes: Iterable[NodeProto], names: Iterable[str], shapes_too: bool = False) -> set[str]:
    """The tensors that depend on the values of `names`, and these themselves."""
    found = set(names)
    for node in nodes:
        if not found.isdisjoint(edit.reads(node) if shapes_too else value_reads(node)):
            found.update(filter(None, node.output))
    return found


def upstream(nodes: Sequence[NodeProto], names: Iterable[str], stop: Iterable[str] = ()) -> list[NodeProto]:
    """The nodes that it takes to make `names` from `stop`, in order."""
    given, found = set(stop), []
    needed = set(names) - given
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            found.append(node)
            needed.update(name for name in edit.reads(node) if name not in given)
    return found[::-1]


class Traced:
    """data: the tensors that depend on the inputs' values. sized: those that depend on the inputs at all."""

    def __init__(self, model: ModelProto, scratch: Path, feeds: Values, values: Values | None = None) -> None:
        self.model, self.scratch = model, scratch
        self.nodes = list(model.graph.node)
        self.makers = edit.makers_of(self.nodes)
        self.data, self.sized = downstream(self.nodes, feeds), downstream(self.nodes, feeds, shapes_too=True)
        self._feeds, self._constants = feeds, {tensor.name for tensor in model.graph.initializer}
        self._values = dict(values or Part(self, self.nodes, feeds, self.makers)(feeds))

    def on(self, model: ModelProto) -> "Traced":
        """For a graph whose tensors all have the same values."""
        return Traced(model, self.scratch, self._feeds, self._values)

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._constants

    def __getitem__(self, name: str) -> Array:
        if name not in self._values:
            tensors = {tensor.name: tensor for tensor in self.model.graph.initializer}
            self._values[name] = array_of(tensors[name], self.scratch)
        return self._values[name]


class Part:
    """Makes `wanted` from `given`, which holds an example of each input. What else it reads keeps its traced value."""

    def __init__(self, traced: Traced, nodes: Sequence[NodeProto], given: Values, wanted: Iterable[str]) -> None:
        self._wanted = [name for name in dict.fromkeys(wanted) if name not in given]
        graph = GraphProto(name="part", node=upstream(nodes, self._wanted, given))
        for node in graph.node:
            node.output[:] = [f"{name}/cut off" if name in given else name for name in node.output]
        read = {name for node in graph.node for name in edit.reads(node)} - edit.makers_of(graph.node).keys()
        graph.initializer.extend(tensor for tensor in traced.model.graph.initializer if tensor.name in read)
        read -= {tensor.name for tensor in graph.initializer}
        self._inputs = {name: given[name] if name in given else traced[name] for name in sorted(read)}
        graph.input.extend(edit.declare(name, value.dtype, [None] * value.ndim) for name, value in self._inputs.items())
        for name in self._wanted:
            graph.output.add(name=name)
        model = ModelProto(ir_version=traced.model.ir_version, opset_import=traced.model.opset_import, graph=graph)
        self._session = open_session(model.SerializeToString(), traced.scratch, optimise=False)

    def __call__(self, given: Values) -> Values:
        feeds = {name: np.asarray(given.get(name, value)) for name, value in self._inputs.items()}
        results = zip(self._wanted, self._session.run(None, feeds), strict=True)
        return given | {name: value for name, value in results if isinstance(value, np.ndarray)}


def like(example: Array, rng: np.random.Generator, scale: float = 1.0) -> Array:
    """Other values that can stand where the example does: any numbers, any mask, or the same ids in another order."""
    if example.dtype.kind == "f":
        return np.asarray(rng.normal(0, scale, example.shape), example.dtype)
    if example.dtype.kind == "b":
        return np.asarray(rng.random(example.shape) < 0.5)
    return rng.permutation(example.ravel()).reshape(example.shape)
