"""Checks the operations of a TensorFlow graph before any of them is loaded or run."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gruserve.errors import Refusal

_CUT_IT_OFF = "cut it off with --inputs and --outputs"
_REACHES_OUTSIDE = re.compile(
    "File|Dataset|Iterator|Reader|Record|PyFunc|Callback|Rpc|RPC|Debug|Dump|Print|Summary|Save|Restore|Checkpoint"
    "|Immutable|Load|Vocab|Send|Recv|Remote|Collective|Nccl|Xla|TPU|Abort"
)
# Any other stateful operation is refused, so that one which a later TensorFlow adds is too.
_HARMLESS_STATEFUL = re.compile(
    "Assert|Assign|Case|If|While|StatefulPartitionedCall|Var|ReadVariable|IsVariable|DisableCopyOnRead|Resource"
    "|DestroyResource|TensorArray|Stack|Random|Truncated|Multinomial|Rng|Stateful(Uniform|Standard|Truncated)|Cudnn"
    "|(Anonymous)?(Mutable)?(Dense)?HashTable|LookupTable|InitializeTable(V2)?$|Timestamp"
)


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def functions_of(graph: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in graph.library.function}


def ancestors(graph: Any, ends: Iterable[str]) -> list[Any]:
    by_name = {node.name: node for node in graph.node}
    found: set[str] = set()
    pending = [node_name(end) for end in ends]
    while pending:
        if (name := pending.pop()) in by_name and name not in found:
            found.add(name)
            pending += map(node_name, by_name[name].input)
    return [node for node in graph.node if node.name in found]


def called_by(node: Any) -> list[str]:
    named = [function.name for value in node.attr.values() for function in (value.func, *value.list.func)]
    return [name for name in (node.op, *named) if name]


def with_callees(graph: Any, nodes: Iterable[Any]) -> Iterator[Any]:
    unvisited, pending = functions_of(graph), list(nodes)
    while pending:
        yield (node := pending.pop())
        for name in called_by(node):
            if name in unvisited:
                pending += unvisited.pop(name).node_def


def refuse_side_effects(file: Path, graph: Any, nodes: Iterable[Any], way_out: str = _CUT_IT_OFF) -> None:
    from tensorflow.python.framework import op_def_registry

    functions = functions_of(graph)
    for node in with_callees(graph, nodes):
        if node.op in functions:
            continue
        if (definition := op_def_registry.get(node.op)) is None:
            raise Refusal(
                f"{file}: node {node.name!r} is a custom operation, {node.op}, and no operation library is ever "
                f"loaded; export the model without it, or {way_out}"
            )
        if _REACHES_OUTSIDE.search(node.op) or (definition.is_stateful and not _HARMLESS_STATEFUL.match(node.op)):
            raise Refusal(
                f"{file}: node {node.name!r} ({node.op}) could reach files, the network or Python, so the graph is "
                f"not run; export the model without it, or {way_out}"
            )


def refuse_cudnn(file: Path, graph: Any, nodes: Iterable[Any]) -> None:
    for node in with_callees(graph, nodes):
        if node.op.startswith("CudnnRNN"):
            raise Refusal(
                f"{file}: node {node.name!r} is a {node.op} operation, which runs only on a GPU, and the file has no "
                "layer configs to rebuild it from; give --architecture, or convert the model's .keras or .h5 file"
            )
