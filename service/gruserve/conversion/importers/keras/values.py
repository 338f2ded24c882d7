"""The plain values behind the JSON in which each Keras wrote configs and call arguments."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

_CONSTANT = "_CONSTANT_VALUE"


@dataclass(frozen=True)
class Link:
    """A tensor as a file names it: output `index` of use number `node` of a layer."""

    layer: str
    node: int
    index: int


def plain_config(value: Any) -> Any:
    """Tuples, shapes and arrays become lists. Serialised objects (dtype policies, functions) stay as they are."""
    if isinstance(value, list):
        return [plain_config(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get("class_name"):
        case "__tuple__" | "TensorShape":
            return plain_config(_items(value))
        case "__numpy__" | "__tensor__":
            return value["config"]["value"]
    return {key: plain_config(item) for key, item in value.items()}


def read_node(node: Any, layers: Container[str], keeps_lists: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of one call, with Links for tensors.

    keeps_lists: whether a list of one tensor means that list. For most layers of Keras 2 it means the tensor.
    """
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return tuple(_argument(node["args"], ())), _argument(node["kwargs"], ())
    kwargs: dict[str, Any] = {}

    def first_argument(item: Any) -> Any:
        item = _items(item) if isinstance(item, dict) and item.get("class_name") == "__tuple__" else item
        if isinstance(item, dict):
            return {key: first_argument(inner) for key, inner in item.items()}
        if not (item and isinstance(item[0], str)):
            return [first_argument(inner) for inner in item]
        if len(item) > 3 and item[3]:
            kwargs.update(_argument(item[3], layers))
        return _argument(item[2], ()) if item[0] == _CONSTANT else Link(item[0], int(item[1]), int(item[2]))

    inputs = first_argument(node)
    if not keeps_lists and len(leaves(inputs)) == 1 and not isinstance(inputs, dict):
        inputs = leaves(inputs)[0]
    return (inputs,), kwargs


def read_ends(structure: Any) -> list[tuple[str | None, Link]]:
    """A model's inputs or outputs in Keras's flat order, each with its key if it stands directly in a dict."""
    if isinstance(structure, dict) and structure.get("class_name") == "__tuple__":
        structure = _items(structure)
    if isinstance(structure, dict):
        ends = {key: read_ends(structure[key]) for key in sorted(structure)}
        return [(key if len(ends[key]) == 1 else inner, link) for key in ends for inner, link in ends[key]]
    if structure and isinstance(structure[0], str):
        return [(None, Link(structure[0], int(structure[1]), int(structure[2])))]
    return [end for item in structure for end in read_ends(item)]


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    elif isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def substitute(value: Any, replacements: Any, kind: type) -> Any:
    """`value` with `replacements(item)` in place of each item of that kind."""
    if isinstance(value, kind):
        return replacements(value)
    if isinstance(value, dict):
        return {key: substitute(item, replacements, kind) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*substitute([value.start, value.stop, value.step], replacements, kind))
    if isinstance(value, list | tuple):
        return type(value)(substitute(item, replacements, kind) for item in value)
    return value


def _argument(value: Any, layers: Container[str]) -> Any:
    if isinstance(value, list):
        if len(value) == 3 and [type(item) for item in value] == [str, int, int] and value[0] in layers:
            return Link(*value)
        return [_argument(item, layers) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"start", "stop", "step"}:
        return slice(*(_argument(value[key], layers) for key in ("start", "stop", "step")))
    match value.get("class_name"):
        case "__keras_tensor__":
            return read_ends(value["config"]["keras_history"])[0][1]
        case "__tuple__" | "TensorShape":
            items = _argument(_items(value), layers)
            return items if isinstance(items, Link) else tuple(items)
        case "__slice__":
            return _argument(value["config"], layers)
        case "__ellipsis__":
            return Ellipsis
        case "__numpy__" | "__tensor__":
            return np.array(value["config"]["value"], value["config"]["dtype"])
    return {key: _argument(item, layers) for key, item in value.items()}


def _items(value: dict[str, Any]) -> Any:
    return value["items"] if "items" in value else value["config"]
