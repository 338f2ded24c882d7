"""Puts a checkpoint's weights into a module: every one of them, or none."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gruserve.conversion.importers.torch.files import StoredTensor, reading
from gruserve.conversion.importers.torch.weights import Contents, Place, StateDict, unwrapped, written
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.errors import Refusal

USUAL_PLACES: list[Place] = [("state_dict",), ("model_state_dict",), ("model",), ("model_state",), ("net",)]
_OF_TRAINING = re.compile(r"^[^.]*(loss|criterion|metric)[^.]*\.", re.IGNORECASE)
_MOST_NAMED = 6


def to_torch(stored: StoredTensor) -> Any:
    array = np.array(stored.array(), order="C")
    dtype = getattr(torch, array.dtype.name)
    return (
        torch.frombuffer(array.reshape(-1).view(np.uint8), dtype=dtype).view(array.shape).detach()
        if array.size
        else torch.zeros(array.shape, dtype=dtype)
    )


@dataclass(frozen=True)
class _Choice:
    """passed_over: the other tensors of the same state dict."""

    title: str
    weights: StateDict
    is_usual: bool = False
    passed_over: tuple[str, ...] = ()


class _Wanted:
    def __init__(self, module: Any) -> None:
        self.tensors = module.state_dict()
        # safetensors stores tied weights under one of their names.
        tied: dict[object, list[str]] = {}
        keys = {
            name: (t.data_ptr(), t.shape, t.stride()) if _has_values(t) else name for name, t in self.tensors.items()
        }
        for name, key in keys.items():
            tied.setdefault(key, []).append(name)
        self.aliases = {name: [name, *tied[key]] for name, key in keys.items()}

    def mismatches(self, weights: StateDict) -> list[str]:
        # Before PyTorch 0.4.1, a BatchNorm did not count its batches.
        needed = [name for name in self.tensors if not name.endswith("num_batches_tracked")]
        problems = [f"it lacks {name!r}" for name in needed if weights.keys().isdisjoint(self.aliases[name])]
        for name, tensor in weights.items():
            if name not in self.tensors:
                problems.append(f"the module has no {name!r}")
            elif _has_values(own := self.tensors[name]) and own.shape != tensor.shape:
                problems.append(f"{name!r} is {list(tensor.shape)} in the file but {list(own.shape)} in the module")
        return problems

    def choices(self, place: Place, weights: StateDict) -> list[_Choice]:
        """The ways in which one state dict fits: the plainest, or each of its parts that does."""
        for spelling in _spellings(weights):
            kept = {name: x for name, x in spelling.items() if name in self.tensors or not _OF_TRAINING.match(name)}
            if not self.mismatches(kept):
                return [_Choice(written(place), kept, place in USUAL_PLACES)]
        weights, found = unwrapped(weights), []
        for owner in dict.fromkeys(name.partition(".")[0] for name in weights if "." in name):
            inside = {name.partition(".")[2]: x for name, x in weights.items() if name.startswith(f"{owner}.")}
            others = tuple(
                name for name in weights if not name.startswith(f"{owner}.") and not _OF_TRAINING.match(name)
            )
            if fitting := next((each for each in _spellings(inside) if not self.mismatches(each)), None):
                is_usual = place in USUAL_PLACES and (owner,) in USUAL_PLACES
                found.append(_Choice(f"{written(place)} as {owner}.*", fitting, is_usual, others))
        return found


def load_weights(module: Any, contents: Contents, file: Path) -> list[str]:
    """Returns warnings."""
    wanted = _Wanted(module)
    choice, warnings = _choose(_choices(module, contents), contents, wanted, file)
    with reading(file):
        found = {
            name: [choice.weights[x] for x in names if x in choice.weights] for name, names in wanted.aliases.items()
        }
        weights = {name: to_torch(stored[0]) if stored else wanted.tensors[name] for name, stored in found.items()}
    stored, built = (
        {str(t.dtype) for t in each.values() if t.is_floating_point()} for each in (weights, wanted.tensors)
    )
    if "torch.float64" in stored - built:
        raise Refusal(f"{file} holds float64 weights, which the module would round; return model.double() instead")
    if stored - built:
        warnings.append(f"the weights are stored as {', '.join(sorted(stored))}, and run as {', '.join(sorted(built))}")
    with blamed_on(f"loading {file} into the module"):
        module.load_state_dict(weights, strict=True)
    return warnings


def _choose(choices: list[_Choice], contents: Contents, wanted: _Wanted, file: Path) -> tuple[_Choice, list[str]]:
    if not choices:
        problems = min(map(wanted.mismatches, _spellings(contents.largest())), key=len)
        raise Refusal(
            f"{file} doesn't fit the module that --architecture builds: {_some(problems, '; ')}. "
            "Build the module as it was in training"
        )
    usual = [choice for choice in choices if choice.is_usual]
    if len(choices) > 1 and len(usual) != 1:
        titles = _some([choice.title for choice in choices])
        raise Refusal(f"{file} holds several state dicts that fit: {titles}; save the one to serve alone")
    chosen = (usual or choices)[0]
    warnings = [
        f"the weights are those under {chosen.title}, not {other.title}" for other in choices if other is not chosen
    ]
    if chosen.passed_over:
        warnings.append(f"the weights are those under {chosen.title}; left out are {_some(list(chosen.passed_over))}")
    return chosen, warnings


def _choices(module: Any, contents: Contents) -> list[_Choice]:
    """A whole module beside a state dict that fits may be an untrained one, saved only for its form."""
    wanted = _Wanted(module)
    fitting = {place: wanted.choices(place, weights) for place, weights in contents.state_dicts.items()}
    plain = [choice for place, found in fitting.items() if place not in contents.modules for choice in found]
    found = plain or [choice for found in fitting.values() for choice in found]
    return [choice for choice in found if not choice.passed_over] or found or _from_parts(module, contents, wanted)


def _from_parts(module: Any, contents: Contents, wanted: _Wanted) -> list[_Choice]:
    """A state dict for each attribute: the one whose key has its name, or else the only one that fits."""
    weights: StateDict = {}
    taken: list[Place] = []
    for name, child in module.named_children():
        if not (own := _Wanted(child)).tensors:
            continue
        fitting = {at: found[0] for at, each in contents.state_dicts.items() if at and (found := own.choices(at, each))}
        named = [at for at in fitting if re.fullmatch(rf"{re.escape(name)}(_model|_state|_dict|_weights|_sd)*", at[-1])]
        if len(places := named or list(fitting)) == 1 and places[0] not in taken:
            taken += places
            weights |= {f"{name}.{key}": tensor for key, tensor in fitting[places[0]].weights.items()}
    beside = contents.state_dicts.get(taken[0][:-1], {}) if taken else {}
    weights |= {name: tensor for name, tensor in beside.items() if name in wanted.tensors}
    return [] if wanted.mismatches(weights) else [_Choice(", ".join(map(written, taken)), weights)]


def _spellings(weights: StateDict) -> Iterator[StateDict]:
    yield weights
    yield (weights := unwrapped(weights))
    # A training wrapper, such as a LightningModule, keeps the model under one attribute.
    while len({name.partition(".")[0] for name in weights}) == 1 and all("." in name for name in weights):
        yield (weights := {name.partition(".")[2]: tensor for name, tensor in weights.items()})


def _has_values(tensor: Any) -> bool:
    return bool(isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and tensor.numel())


def _some(texts: list[str], separator: str = ", ") -> str:
    more = [f"and {len(texts) - _MOST_NAMED} more"] * (len(texts) > _MOST_NAMED)
    return separator.join(texts[:_MOST_NAMED] + more)


def fits_another(module: Any, contents: Contents) -> bool:
    """Whether a plain state dict lies beside a whole module."""
    plain = [(place, weights) for place, weights in contents.state_dicts.items() if place not in contents.modules]
    return any(_Wanted(module).choices(*each) for each in plain)
