"""The digest of a canonical graph, from which a model's version is made.

Released versions rest on this encoding and on each op's `digest_name` and fields. A field that has its default is
left out, so an op may gain one.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from itertools import count
from types import NoneType
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.core import Digested, Graph


def digest(graph: Graph) -> str:
    hashed = hashlib.sha256()
    for part in _parts(graph):
        if isinstance(part, np.ndarray):
            hashed.update(f"{part.dtype.name}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
        else:
            hashed.update(part if isinstance(part, bytes) else f"{part!r};".encode())
    return hashed.hexdigest()


def arrays_in(item: object) -> list[Array]:
    return [part for part in _parts(item) if isinstance(part, np.ndarray)]


def _parts(item: Any) -> Iterator[object]:
    if isinstance(item, Graph):
        yield from _graph_parts(item)
    elif isinstance(item, Digested) and item.digest_name and is_dataclass(item):
        yield item.digest_name
        for field in fields(item):
            value = getattr(item, field.name)
            if field.compare and (isinstance(value, np.ndarray) or value != field.default):
                yield field.name
                yield from _parts(value)
    elif isinstance(item, tuple | list):
        yield f"{len(item)} items"
        for member in item:
            yield from _parts(member)
    elif isinstance(item, np.ndarray | np.generic) or type(item) in (NoneType, bool, int, float, str, bytes):
        yield item.item() if isinstance(item, np.generic) else item
    else:
        raise TypeError(f"{type(item)} can't go into a version; make it a Digested dataclass with a digest_name")


def _graph_parts(graph: Graph) -> Iterator[object]:
    numbers = count()
    number = {value: next(numbers) for value in graph.inputs.values()}
    for name, value in graph.inputs.items():
        yield name, value.dtype, [dim if isinstance(dim, int) else None for dim in value.shape]
    for node in graph.nodes:
        yield node.layer, [number[operand] for operand in node.operands]
        yield from _parts(node.op)
        number.update((value, next(numbers)) for value in node.outputs)
    yield [(name, number[value]) for name, value in graph.outputs.items()]
