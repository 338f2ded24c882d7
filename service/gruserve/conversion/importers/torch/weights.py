"""Finds the state dicts and the whole modules in a checkpoint, and passes over whatever lies beside them."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gruserve.checkpoints.pickles import PickledObject, Unreadable
from gruserve.conversion.importers.torch.files import MAX_BYTES, QUANTIZED, StoredTensor

StateDict = dict[str, StoredTensor]
Place = tuple[str, ...]

MAX_TENSORS = 200_000
_MAX_DEPTH = 4
_MAX_LISTED = 1000
_MAX_NAME = 1000
_OF_OPTIMIZERS = {"exp_avg", "momentum_buffer", "square_avg"}
_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.")


@dataclass
class Contents:
    """Each by the keys that lead to it, such as ("model_state_dict",). A module has a state dict too."""

    state_dicts: dict[Place, StateDict] = field(default_factory=dict)
    modules: dict[Place, PickledObject] = field(default_factory=dict)

    def largest(self) -> StateDict:
        return max(self.state_dicts.values(), key=len)


def find_contents(content: Any) -> Contents:
    found, visited, pending, count = Contents(), set(), deque[tuple[Place, Any]]([((), content)]), 0
    while pending:
        place, value = pending.popleft()
        if len(place) > _MAX_DEPTH or id(value) in visited:
            continue
        visited.add(id(value))
        if is_module(value):
            items, tensors = [], dict(_weights_of(value))
            found.modules |= {place: value} if tensors else {}
        else:
            items = _items(value)
            tensors = {
                key: item
                for key, item in items
                if isinstance(item, StoredTensor) and not isinstance(value, list | tuple)
            }
        if any("_packed_params" in name or "_all_weight_values" in name for name, _ in [*items, *tensors.items()]):
            raise Unreadable(QUANTIZED)
        if tensors and _OF_OPTIMIZERS.isdisjoint(tensors):
            found.state_dicts[place] = tensors
        if (count := count + len(tensors)) > MAX_TENSORS:
            raise Unreadable(f"holds more tensors than the limit of {MAX_TENSORS:,}; save the weights alone")
        pending += [
            ((*place, key), item) for key, item in items if isinstance(item, dict | list | tuple | PickledObject)
        ]
    if not found.state_dicts:
        raise Unreadable(
            "holds no state dict and no module; save the weights with torch.save(model.state_dict(), FILE)"
        )
    for tensors in found.state_dicts.values():
        check_size(set(tensors.values()))
    return found


def check_size(tensors: set[StoredTensor]) -> None:
    """Tensors may repeat a few stored numbers any number of times."""
    if sum(math.prod(x.shape) * (x.storage.dtype.itemsize if x.storage else 0) for x in tensors) > MAX_BYTES:
        raise Unreadable(f"holds tensors of more than the limit of {MAX_BYTES} bytes")


def is_module(value: Any) -> bool:
    is_object = isinstance(value, PickledObject) and isinstance(value.state, dict)
    return is_object and (isinstance(value.state.get("_modules"), dict) or _is_scripted(value))


def written(place: Place) -> str:
    return "".join(f"[{json.dumps(key)}]" for key in place) or "the top"


def unwrapped(weights: StateDict) -> StateDict:
    """Without the prefixes that DataParallel and torch.compile add."""
    while (names := [_WRAPPERS.sub("", name) for name in weights]) != list(weights) and len(set(names)) == len(names):
        weights = dict(zip(names, weights.values(), strict=True))
    return weights


def _is_scripted(value: PickledObject) -> bool:
    return value.path.startswith("__torch__.")


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(str(index), item) for index, item in enumerate(value[:_MAX_LISTED])]
    if isinstance(value, PickledObject):
        value = value.entries or value.state
    items = value.items() if isinstance(value, dict) else ()
    return [(str(key)[:_MAX_NAME], item) for key, item in items if isinstance(key, str | int)]


def _weights_of(module: PickledObject) -> Iterator[tuple[str, StoredTensor]]:
    pending, count = deque([("", module)]), 0
    while pending:
        prefix, state = pending[0][0], pending.popleft()[1].state
        parts = [state[name] for name in ("_parameters", "_buffers", "_modules") if name in state] or [state]
        unsaved = state.get("_non_persistent_buffers_set")
        skipped = [*unsaved.items, *(name for arg in unsaved.args for name in arg)] if unsaved else []
        for name, item in (item for part in parts for item in _items(part)):
            if (count := count + 1) > MAX_TENSORS or len(prefix) > _MAX_NAME:
                raise Unreadable(
                    f"holds a module of more parts than the limit of {MAX_TENSORS:,}, or one inside itself"
                )
            if isinstance(item, StoredTensor) and name not in skipped[:_MAX_LISTED]:
                yield prefix + name, item
            elif is_module(item):
                pending.append((f"{prefix}{name}.", item))


def users_classes(contents: Contents) -> list[str]:
    """The classes from outside PyTorch of the modules that hold weights."""
    pending, found = list(contents.modules.values()), dict[PickledObject, None]()
    while pending:
        module = pending.pop()
        children = [child for child in module.state["_modules"].values() if is_module(child) and child not in found]
        found[module] = None
        pending += children
    return sorted({each.path[:200] for each in found if not each.path.startswith("torch.") and any(_weights_of(each))})
