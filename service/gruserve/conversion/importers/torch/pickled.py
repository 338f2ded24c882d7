"""Rebuilds a pickled module from the user's classes and those of torch.nn. The file only chooses among them."""

from collections import deque
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gruserve.checkpoints.pickles import Name, PickledObject, array_of
from gruserve.conversion.importers.torch.files import DTYPES, StoredTensor
from gruserve.conversion.importers.torch.loading import to_torch
from gruserve.conversion.importers.torch.weights import check_size, is_module
from gruserve.conversion.importers.user_code import load_module
from gruserve.errors import Refusal

_ACTIVATIONS = """relu relu6 elu selu celu gelu silu mish tanh sigmoid softmax log_softmax softplus softsign
    leaky_relu hardtanh hardsigmoid hardswish logsigmoid log_sigmoid glu dropout exp log sin cos abs""".split()
_PLAIN: dict[str, Any] = {"set": set, "frozenset": frozenset, "deque": deque}


def classes_in(file: Path | None) -> dict[str, Any]:
    """Its CUSTOM_OBJECTS if it has those, and else all that it defines or imports."""
    found = vars(load_module(file)) if file else {}
    named = found.get("CUSTOM_OBJECTS")
    own = {name: value for name, value in found.items() if isinstance(value, type) and issubclass(value, nn.Module)}
    own |= {name: value for name, value in found.items() if getattr(value, "__module__", 0) == found["__name__"]}
    return own | named if isinstance(named, dict) else own


class _Absent(nn.Module):  # type: ignore[misc]
    """Stands for a class or function that wasn't given. That matters only if the model calls it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._absent = path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Refusal(
            f"the model calls {self._absent[:200]}, and no name in a file is ever imported; "
            "give --custom-objects FILE.py, with that in its CUSTOM_OBJECTS, or --architecture"
        )


class Rebuilder:
    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self._built: dict[int, Any] = {}
        self._tensors: set[StoredTensor] = set()

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Name | PickledObject | list | tuple | dict):
            return value
        if id(value) not in self._built:
            self._built[id(value)] = self._build(value)
        return self._built[id(value)]

    def _build(self, value: Any) -> Any:
        if isinstance(value, StoredTensor):
            self._tensors.add(value)
            if value.storage and 0 in value.strides:
                check_size(self._tensors)
            return nn.Parameter(to_torch(value), requires_grad=False) if value.is_parameter else to_torch(value)
        if isinstance(value, Name):
            return self._named(value.path)
        if isinstance(value, PickledObject):
            return self._object(value)
        if isinstance(value, dict):
            return type(value)((self(key), self(item)) for key, item in value.items())
        return type(value)(map(self, value))

    def _named(self, path: str) -> Any:
        name = path.rpartition(".")[2]
        if not path.startswith("torch."):
            return self._given.get(path) or self._given.get(name) or _Absent(path)
        if path == f"torch.{name}" and name in DTYPES:
            return getattr(torch, name, None)
        return _stock().get(name) or self._given.get(name) or _Absent(path)

    def _object(self, value: PickledObject) -> Any:
        if value.path == "torch.device":
            return torch.device("cpu")
        if value.path == "torch.Size":
            return torch.Size(value.args[0])
        if value.path.startswith("numpy.") and value.name in ("_reconstruct", "_frombuffer", "scalar"):
            try:
                return array_of(value).copy()[()]
            except ValueError:
                return _Absent(value.path)
        if value.name in _PLAIN:
            items = [*(value.args[0] if value.args else ()), *value.items]
            kept = [self(item) for item in items if value.name == "deque" or isinstance(item, str)]
            return _PLAIN[value.name](kept, *value.args[1:2])
        if value.name == "getattr" and isinstance(owner := value.args[0], Name) and owner.path.startswith("torch."):
            return self._named(f"{owner.path}.{value.args[1]:.100}")
        if value.path == "functools.partial":
            function, args, keywords = map(self, value.state[:3])
            return partial(function, *args, **keywords or {})
        return self._instance(value)

    def _instance(self, value: PickledObject) -> Any:
        kind, state = self._named(value.path), value.state if isinstance(value.state, dict) else {}
        made: Any
        if isinstance(kind, type) and issubclass(kind, tuple):
            return kind(*self(value.args))
        if isinstance(kind, type) and not value.args:
            made = kind.__new__(kind)  # type: ignore[call-overload]
        else:
            made = _Absent(value.path) if is_module(value) or not (state or value.entries) else _Settings(value.path)
        self._built[id(value)] = made
        if isinstance(made, dict):
            made.update(self(value.entries))
        fields = {key: self(item) for key, item in state.items() if isinstance(key, str)}
        if not isinstance(made, nn.Module):
            vars(made).update(fields)
            return made
        if not isinstance(made, _Absent):
            nn.Module.__init__(made)
        fields = _as_saved_today(made, fields)
        made.__setstate__(fields)
        return made


class _Settings(dict[Any, Any]):
    """Stands for arguments and configurations of any class, which are read by key or by attribute."""

    def __init__(self, path: str) -> None:
        self._absent = path

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"{self._absent[:200]} has no {name!r} in the file; give its class in --custom-objects"
            )
        return self[name]

    __call__ = _Absent.__call__


def _as_saved_today(module: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Stock layers have gained settings over the years. Those that a file lacks get their defaults."""
    if isinstance(module, nn.RNNBase):
        fields.setdefault("proj_size", 0)
        fields.pop("_flat_weight_refs", None)
        names = [name for layer in fields.get("_all_weights", ()) for name in layer if isinstance(name, str)]
        fields |= {"_flat_weights_names": names, "_flat_weights": [fields["_parameters"].get(x) for x in names]}
    if isinstance(module, nn.modules.batchnorm._NormBase):
        fields.setdefault("track_running_stats", True)
    if isinstance(module, nn.GELU):
        fields.setdefault("approximate", "none")
    if isinstance(module, nn.modules.conv._ConvNd):
        fields.setdefault("padding_mode", "zeros")
    return fields


@cache
def _stock() -> dict[str, Any]:
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    layers = {name: kind for name, kind in vars(nn).items() if isinstance(kind, type) and issubclass(kind, nn.Module)}
    functions = {
        name: getattr(nn.functional, name, None) or getattr(torch, name, nn.functional.logsigmoid)
        for name in _ACTIVATIONS
    }
    hooks = {"WeightNorm": WeightNorm, "SpectralNorm": SpectralNorm}
    return layers | functions | hooks | dict.fromkeys(("NonDynamicallyQuantizableLinear", "_LinearWithBias"), nn.Linear)
