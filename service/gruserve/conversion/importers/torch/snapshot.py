"""All that a module holds, so that what a call changes can be found, named and put back."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

# Names of attributes, from the module down.
Path = tuple[str, ...]

ATTRIBUTE_DICTS = ("_parameters", "_buffers", "_modules", "_attributes")
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {*ATTRIBUTE_DICTS, "training"}
_LARGEST_STATE = 2**20
_LONGEST_CONTAINER = 10_000
_DEEPEST_HELPER = 3


@dataclass(frozen=True, eq=False)
class Attribute:
    path: Path
    holder: dict[str, Any]

    @property
    def value(self) -> Any:
        return self.holder.get(self.path[-1])


class Snapshot:
    """Weights and containers that are too large to be state are not copied."""

    def __init__(self, root: Any) -> None:
        self._holders: list[tuple[Path, dict[str, Any], dict[str, Any]]] = []
        self._contents: list[tuple[Attribute, Any, Any, Any]] = []
        self._seen: set[int] = set()
        self._add_object((), root, 0)

    def changed(self) -> list[Attribute]:
        found = [
            Attribute((*path, name), holder)
            for path, holder, before in self._holders
            for name, value in holder.items()
            if name not in before or not _is_same(value, before[name])
        ]
        found += [attribute for attribute, value, _, before in self._contents if not _is_unchanged(value, before)]
        return list({attribute.path: attribute for attribute in found}.values())

    def restore(self) -> None:
        for _, holder, before in self._holders:
            if not _is_unchanged(holder, before):
                _refill(holder, before)
        for _, value, data, before in self._contents:
            if data is not None and value.data_ptr() != data.data_ptr():
                value.data = data
            if not _is_unchanged(value, before):
                _refill(value, before)

    def _add_object(self, path: Path, thing: Any, depth: int) -> None:
        own = vars(thing)
        for holder in [own, *(own[name] for name in ATTRIBUTE_DICTS if isinstance(own.get(name), dict))]:
            self._holders.append((path, holder, dict(holder)))
            for name, value in holder.items():
                if holder is not own or (name not in _OF_EVERY_MODULE and name not in ATTRIBUTE_DICTS):
                    self._add(Attribute((*path, name), holder), (*path, name), value, depth)

    def _add(self, attribute: Attribute, path: Path, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, str | int | float | None):
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not torch.nn.parameter.is_lazy(value) and not value.is_sparse and value.numel() <= _LARGEST_STATE:
                self._contents.append((attribute, value, value.data, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGEST_STATE and not value.dtype.hasobject:
                self._contents.append((attribute, value, None, value.copy()))
        elif isinstance(value, list | dict | deque | set | tuple):
            if len(value) <= _LONGEST_CONTAINER:
                self._contents += [] if isinstance(value, tuple) else [(attribute, value, None, _shallow(value))]
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self._add(attribute, (*path, str(key)), item, depth)
        elif isinstance(value, torch.nn.Module):
            self._add_object(path, value, 0)
        elif isinstance(value, ModuleType):
            return
        elif depth < _DEEPEST_HELPER and isinstance(getattr(value, "__dict__", None), dict):
            self._add_object(path, value, depth + 1)


def outside_values(root: Any) -> dict[str, str]:
    """The global variables and class attributes that the module's own code names, each as text."""
    return {name: repr(value) for name, value in _outside(root) if not callable(value)}


def _outside(root: Any) -> Iterator[tuple[str, Any]]:
    for kind in {type(module) for module in root.modules() if not type(module).__module__.startswith("torch.")}:
        for name, member in vars(kind).items():
            yield f"{kind.__name__}.{name}", member
            for used in getattr(getattr(member, "__code__", None), "co_names", ()):
                yield used, member.__globals__.get(used)


def _shallow(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else copy(container)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, str | int | float) and one == other)


def _is_unchanged(value: Any, before: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_alike = value.shape == before.shape and value.dtype == before.dtype
        return bool(is_alike and (torch.equal(value, before) or torch.allclose(value, before, 0, 0, equal_nan=True)))
    if isinstance(value, np.ndarray):
        return bool(value.tobytes() == before.tobytes())
    if isinstance(value, dict):
        return value.keys() == before.keys() and all(_is_same(item, before[key]) for key, item in value.items())
    return len(value) == len(before) and all(map(_is_same, value, before))


def _refill(value: Any, before: Any) -> None:
    if isinstance(value, torch.Tensor):
        value.data.copy_(before)
    elif isinstance(value, np.ndarray):
        value[...] = before
    else:
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(before)
