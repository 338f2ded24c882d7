"""Checks the ids and positions that a graph computes from a request, on the host and before the run.

Given one that is out of range, CUDA's operators write zeros or read past their memory. So the few nodes that lead to
them are cut out, and run on the CPU first. An input that holds only ids needs none of this: it has a vocabulary.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from gruserve.bundle import Array, Signature
from gruserve.bundle.laws import Run
from gruserve.engine.device import CPU, FUSED_OPS, RECURRENT_OPS, open_session
from gruserve.errors import BadInput

INDEXING = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
# These give values of their first operand.
COPYING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice",
           "Gather", "Split"}  # fmt: skip
# What these give does not grow with the numbers that they take.
BOUNDING = {"Shape", "Size", "ArgMax", "ArgMin", "TopK", "NonZero", "Min", "Clip", "Equal", "Less", "LessOrEqual",
            "Greater", "GreaterOrEqual"}  # fmt: skip


@dataclass(frozen=True)
class Lookup:
    """`ids` pick from `table`, or are the lengths of its sequences. from_end: whether -1 means the last place."""

    op: str
    table: str
    ids: str
    axis: int
    from_end: bool
    inputs: list[str]

    def check(self, shape: Array, ids: Array) -> None:
        size = shape[self.axis : self.axis + ids.shape[-1]] if self.op.endswith("ND") else shape[self.axis]
        if self.op in FUSED_OPS:
            wrong, problem = (ids < 0) | (ids > size), f"a length that its rows don't have; send 1 to {size}"
        else:
            wrong = (ids >= size) | (ids < (-size if self.from_end else 0))
            problem = f"an id outside its table; send what gives ids from 0 to {size - 1}"
        if wrong.any():
            raise BadInput(f"input {' or '.join(map(repr, self.inputs))} leads to {problem}", tensor=self.inputs[0])


class Lookups:
    """unchecked: the nodes whose ids or table are known only inside a loop or after a recurrent layer."""

    def __init__(self, file: Path, signature: Signature) -> None:
        model = ModelProto.FromString(file.read_bytes())
        flow, outermost = _Flow(model.graph, signature), {name for node in model.graph.node for name in node.output}
        self.unchecked: list[str] = []
        self._lookups: list[Lookup] = []
        for node in flow.nodes:
            if lookup := flow.lookup_of(node):
                ops, _ = flow.ancestry([lookup.table, lookup.ids])
                in_time = not outermost.isdisjoint(node.output) and not ops & RECURRENT_OPS
                # cuDNN refuses a wrong length too, so that is not worth running a convolution twice.
                if in_time and (node.op_type in INDEXING or "Conv" not in ops):
                    self._lookups.append(lookup)
                elif node.op_type in INDEXING:
                    self.unchecked.append(node.name or node.output[0])
        self._session: Any = open_session(self._cut(model, flow), CPU) if self._lookups else None

    def guard(self, run: Run) -> Run:
        def guarded(feeds: dict[str, Array]) -> list[Array]:
            found = self._session.run(None, feeds)
            for lookup, shape, ids in zip(self._lookups, found[::2], found[1::2], strict=True):
                lookup.check(shape, ids)
            return run(feeds)

        return guarded if self._lookups else run

    def _cut(self, model: ModelProto, flow: "_Flow") -> bytes:
        """A graph with the same inputs, which gives the table's shape and the ids of each lookup."""
        ends = []
        for at, each in enumerate(self._lookups):
            shape, ids = [f"gruserve/lookup/{at}/shape"], [f"gruserve/lookup/{at}/ids"]
            if each.table in flow.tables:  # Its weights would be held a second time.
                dims = numpy_helper.from_array(np.array(flow.tables[each.table], np.int64))
                ends.append(helper.make_node("Constant", [], shape, value=dims))
            else:
                ends.append(helper.make_node("Shape", [each.table], shape))
            ends.append(helper.make_node("Identity", [each.ids], ids))
        _, needed = flow.ancestry(name for end in ends for name in end.input)
        graph = helper.make_graph(
            [node for node in model.graph.node if needed.intersection(node.output)] + ends,
            "lookups",
            model.graph.input,
            [helper.make_empty_tensor_value_info(end.output[0]) for end in ends],
            [tensor for tensor in model.graph.initializer if tensor.name in needed],
        )
        cut = ModelProto(graph=graph, ir_version=model.ir_version, opset_import=model.opset_import)
        cut.functions.extend(model.functions)
        return bytes(cut.SerializeToString())


def _all_operands(node: NodeProto) -> Iterator[str]:
    """With whatever its bodies read, since it can't run without that."""
    yield from node.input
    for body in (setting.g for setting in node.attribute if setting.HasField("g")):
        yield from (value.name for value in body.output)
        for inner in body.node:
            yield from _all_operands(inner)


class _Flow:
    """Where each value of a graph, or of a graph inside it, comes from."""

    def __init__(self, graph: GraphProto, signature: Signature) -> None:
        self.nodes = list(_flattened(graph))
        self._inputs = {tensor.name: tensor for tensor in signature.inputs + signature.state}
        self.tables = {tensor.name: tensor.dims for tensor in graph.initializer}
        self._makers = defaultdict(list)
        for node in self.nodes:
            for name in node.output:
                self._makers[name].append(node)

    def ancestry(
        self, names: Iterable[str], operands: Callable[[NodeProto], Iterable[str]] = _all_operands
    ) -> tuple[set[str], set[str]]:
        """The operators and the names that are met on the way back from `names`."""
        ops, met, pending = set(), set(), list(names)
        while pending:
            if (name := pending.pop()) and name not in met:
                met.add(name)
                ops |= {node.op_type for node in self._makers[name]}
                pending += [operand for node in self._makers[name] for operand in operands(node)]
        return ops, met

    def lookup_of(self, node: NodeProto) -> Lookup | None:
        """None if no request can take the node out of range."""
        is_fused = node.op_type in FUSED_OPS and len(node.input) > 4
        if not is_fused and node.op_type not in INDEXING:
            return None
        table, ids = node.input[0], node.input[4 if is_fused else 1]
        axis = next((setting.i for setting in node.attribute if setting.name in ("axis", "batch_dims")), 0)
        ops, met = self.ancestry([ids], _operands_with_values)
        inputs = [tensor for name, tensor in self._inputs.items() if name in met and tensor.dtype != "bool"]
        size = self.tables[table][axis] if table in self.tables and node.op_type == "Gather" else 0
        if inputs and ops <= COPYING | {"Where"} and all(0 < (t.vocabulary or 0) <= size for t in inputs):
            return None
        is_fixed = self._inputs.keys().isdisjoint(self.ancestry([table])[1])
        from_end = not (is_fixed and inputs and ops <= COPYING)
        if is_fixed and not inputs:  # A table of positions is too short for some requests, whatever their numbers.
            inputs = [self._inputs[name] for name in sorted(self._inputs.keys() & self.ancestry([ids])[1])]
        names = [tensor.name for tensor in inputs]
        return Lookup(node.op_type, table, ids, axis, from_end, names) if names else None


def _operands_with_values(node: NodeProto) -> list[str]:
    to_bool = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == TensorProto.BOOL
    if to_bool or node.op_type in BOUNDING or node.op_type in ("If", "Loop", "Scan"):
        return []
    return list(node.input[:1] if node.op_type in COPYING else node.input[node.op_type == "Where" :])


def _flattened(graph: GraphProto) -> Iterator[NodeProto]:
    """All nodes, and an Identity for each value that passes into a body, round it or out of it."""
    for node in graph.node:
        yield node
        if node.op_type == "TopK":  # Its first result holds values, such as sorted lengths.
            yield helper.make_node("Identity", node.input[:1], node.output[:1])
        for body in (setting.g for setting in node.attribute if setting.HasField("g")):
            yield from _flattened(body)
            takes, gives = [value.name for value in body.input], [value.name for value in body.output]
            # Before its variables, a Loop's body takes a count and a condition, and gives a condition.
            skip = int(node.op_type == "Loop")
            carried = len(takes) - next((each.i for each in node.attribute if each.name == "num_scan_inputs"), 0)
            for sources, targets in (node.input, takes), (gives, takes[skip:carried]), (gives[skip:], node.output):
                yield from (helper.make_node("Identity", [a], [b]) for a, b in zip(sources, targets, strict=False))
