"""Follows the writes to variables through a graph in which freezing has made each variable a constant."""

import re
from typing import Any

from gruserve.conversion.importers.tensorflow_graphs.screening import ancestors

_UPDATES = {"AssignVariableOp": "Identity", "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
# What inlining leaves of a function's argument.
_ARGUMENT = re.compile(r"(.*/)?Func/.*/input/_\d+")


def without_assignments(graph: Any) -> Any:
    """Each read gets the value of the last write that doesn't wait for it: freezing keeps no other sign of order."""
    arguments = {node.name: node.input[0] for node in graph.node if _ARGUMENT.fullmatch(node.name) and node.input}

    def origin(name: str) -> str:
        return origin(arguments[name]) if name in arguments else name

    writes = [node for node in graph.node if node.op in _UPDATES]
    waits_for = {write.name: {node.name for node in ancestors(graph, [write.name])} for write in writes}
    writes_to: dict[str, list[str]] = {}
    for write in sorted(writes, key=lambda write: len(waits_for[write.name])):
        writes_to.setdefault(origin(write.input[0]), []).append(write.name)

    def value_of(name: str, reader: str) -> str:
        earlier = [write for write in writes_to.get(origin(name), ()) if reader not in waits_for[write]]
        return earlier[-1] if earlier else name

    for node in graph.node:
        if node.name not in arguments:
            node.input[:] = [value_of(name, node.name) for name in node.input]
    for write in writes:
        dtype, write.op = write.attr["dtype"].type, _UPDATES[write.op]
        write.ClearField("attr")
        write.attr["T"].type = dtype
        write.input[:] = write.input[1:2] if write.op == "Identity" else write.input[:2]
    return graph
