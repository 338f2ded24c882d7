"""Puts a checkpoint's weights into the user's module: every one of them, or none."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gruserve.conversion.importers.torch.weights import Checkpoint
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.errors import Refusal

_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.")
_USUAL_PLACES = ('["state_dict"]', '["model_state_dict"]', '["model"]', '["model_state"]', '["net"]')
_MOST_NAMED = 6


def unwrapped(weights: dict[str, Any]) -> dict[str, Any]:
    """Without the prefixes that DataParallel and torch.compile add."""
    while (names := [_WRAPPERS.sub("", name) for name in weights]) != list(weights) and len(set(names)) == len(names):
        weights = dict(zip(names, weights.values(), strict=True))
    return weights


def load_weights(module: Any, checkpoint: Checkpoint, file: Path) -> list[str]:
    """Returns warnings."""
    wanted = module.state_dict()
    aliases = _aliases(wanted)
    tried = {
        place: min(
            ((_mismatches(wanted, aliases, each), each) for each in _spellings(weights)), key=lambda x: len(x[0])
        )
        for place, weights in checkpoint.state_dicts.items()
    }
    fitting = {place: weights for place, (problems, weights) in tried.items() if not problems}
    if not fitting:
        largest = max(tried, key=lambda place: len(checkpoint.state_dicts[place]))
        problems = tried[largest][0]
        more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        raise Refusal(
            f"{file} doesn't fit the module that --architecture builds: {'; '.join(problems[:_MOST_NAMED])}{more}. "
            "Build the module as it was in training"
        )
    usual = [place for place in fitting if place in _USUAL_PLACES]
    if len(fitting) > 1 and len(usual) != 1:
        raise Refusal(f"{file} holds several state dicts that fit: {', '.join(fitting)}; save the one to serve alone")
    place = (usual or list(fitting))[0]
    weights = fitting[place]
    weights = {name: next(weights[alias] for alias in aliases[name] if alias in weights) for name in wanted}
    warnings = [f"the weights are those under {place}, not {other}" for other in fitting if other != place]
    stored, built = ({str(t.dtype) for t in each.values() if t.is_floating_point()} for each in (weights, wanted))
    if "torch.float64" in stored - built:
        raise Refusal(f"{file} holds float64 weights, which the module would round; return model.double() instead")
    if stored - built:
        warnings.append(f"the weights are stored as {', '.join(sorted(stored))}, and run as {', '.join(sorted(built))}")
    with blamed_on(f"loading {file} into the module"):
        module.load_state_dict(weights, strict=True)
    return warnings


def _spellings(weights: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield weights
    yield (weights := unwrapped(weights))
    # A training wrapper, such as a LightningModule, keeps the model under one attribute.
    while len({name.partition(".")[0] for name in weights}) == 1 and all("." in name for name in weights):
        yield (weights := {name.partition(".")[2]: tensor for name, tensor in weights.items()})


def _aliases(wanted: dict[str, Any]) -> dict[str, list[str]]:
    """safetensors stores tied weights under one of their names."""
    tied: dict[object, list[str]] = {}
    keys = {name: (t.data_ptr(), t.shape, t.stride()) if _has_values(t) else name for name, t in wanted.items()}
    for name, key in keys.items():
        tied.setdefault(key, []).append(name)
    return {name: [name, *tied[key]] for name, key in keys.items()}


def _has_values(tensor: Any) -> bool:
    import torch

    return bool(isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and tensor.numel())


def _mismatches(wanted: dict[str, Any], aliases: dict[str, list[str]], weights: dict[str, Any]) -> list[str]:
    problems = [f"it lacks {name!r}" for name in wanted if weights.keys().isdisjoint(aliases[name])]
    for name, tensor in weights.items():
        if name not in wanted:
            problems.append(f"the module has no {name!r}")
        elif _has_values(wanted[name]) and wanted[name].shape != tensor.shape:
            problems.append(
                f"{name!r} is {list(tensor.shape)} in the file but {list(wanted[name].shape)} in the module"
            )
    return problems
