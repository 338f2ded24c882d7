"""A digest of what decides a traced layer's answers: the user's source files, its config and its weights.

Released versions rest on this encoding, and so on the fields of the classes in `graph/saved.py`, not on class names.
"""

import json
from dataclasses import fields, is_dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from gruserve.conversion.graph.calls import Signal
from gruserve.conversion.graph.saved import SavedLayer

_NEVER_DECIDES = {"shared_object_id", "module", "registered_name", "entry", "live", "layers"}


def fingerprint(code_digest: str, *parts: Any) -> str:
    return sha256(json.dumps([code_digest, _plain(parts)], sort_keys=True).encode()).hexdigest()


def _plain(item: Any) -> Any:
    if isinstance(item, Signal):
        return "tensor" if item.mask is None else "masked tensor"
    if isinstance(item, np.ndarray):
        values = np.ascontiguousarray(item, item.dtype.newbyteorder("<"))
        return [item.dtype.name, item.shape, sha256(values.data).hexdigest()]
    if isinstance(item, SavedLayer):
        return _plain([item.class_name, item.config, item.weights, item.inner, item.network])
    if is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in fields(item)}
    if isinstance(item, dict):
        is_bytecode = item.get("class_name") == "__lambda__"
        return {str(key): _plain(value) for key, value in item.items() if key not in _NEVER_DECIDES and not is_bytecode}
    if isinstance(item, slice):
        return ["slice", _plain([item.start, item.stop, item.step])]
    if isinstance(item, list | tuple):
        return [_plain(member) for member in item]
    return item if item is None or isinstance(item, bool | int | float | str) else type(item).__name__
