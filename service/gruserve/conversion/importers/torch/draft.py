"""Drafts an architecture file from the names and shapes of a state dict, for the user to finish."""

import keyword
import re

Shapes = dict[str, tuple[int, ...]]

_BY_GATES = {1: "RNN", 3: "GRU", 4: "LSTM"}
_TEMPLATE = """import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, x):
        # The weights don't record this: check the order, the activations, batch_first and which frames are used.
{steps}
        return x


def build():
    return Net(), {example}
"""
_BARE = """import torch
from torch import nn


def build():
    # The weights don't record batch_first.
    return {layer}, {example}
"""


def draft_architecture(shapes: Shapes) -> str:
    owners: dict[str, Shapes] = {}
    for name, shape in shapes.items():
        owner, _, leaf = name.rpartition(".")
        owners.setdefault(owner, {})[leaf] = shape
    calls = {owner: _layer(owner, weights) for owner, weights in owners.items()}
    known = {owner: call for owner, call in calls.items() if call}
    example = _example(next(iter(known.values()), ""))
    if list(calls) == list(known) == [""]:
        return _BARE.format(layer=known[""], example=example)

    layers: list[str] = []
    for owner, weights in owners.items():
        parts = owner.split(".") if owner else []
        for depth in range(1, len(parts) + (owner not in known or not owner)):
            if (line := _assign(parts[:depth], "nn.Module()")) not in layers:
                layers.append(line)
        if owner and owner in known:
            layers.append(_assign(parts, known[owner]))
        else:
            layers += [
                _assign([*parts, leaf], f"nn.Parameter(torch.zeros({shape}))") for leaf, shape in weights.items()
            ]
    steps = []
    for owner, call in known.items():
        if owner:
            results = "x, _" if call.startswith(("nn.GRU(", "nn.LSTM(", "nn.RNN(")) else "x"
            steps.append(f"{results} = {_path(owner.split('.'))}(x)")
    indented = {
        name: "\n".join(" " * 8 + line for line in lines) for name, lines in [("layers", layers), ("steps", steps)]
    }
    return _TEMPLATE.format(example=example, **indented)


def _is_plain(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _path(parts: list[str]) -> str:
    path = "self"
    for part in parts:
        path = f"{path}.{part}" if _is_plain(part) else f"getattr({path}, {part!r})"
    return path


def _assign(parts: list[str], value: str) -> str:
    return (
        f"{_path(parts)} = {value}" if _is_plain(parts[-1]) else f"setattr({_path(parts[:-1])}, {parts[-1]!r}, {value})"
    )


def _layer(owner: str, weights: Shapes) -> str | None:
    if "weight_ih_l0" in weights or "weight_ih" in weights:
        return _recurrent(weights)
    shape = weights.get("weight", ())
    if len(weights.get("running_mean", ())) == 1:
        return f"nn.BatchNorm1d({weights['running_mean'][0]}{'' if shape else ', affine=False'})"
    if not shape or set(weights) - {"weight", "bias"} or len(shape) > 5:
        return None
    bias = "" if "bias" in weights else ", bias=False"
    if len(shape) == 1:
        return f"nn.PReLU({shape[0]})" if bias else f"nn.LayerNorm({shape[0]})"
    if len(shape) > 2:
        return f"nn.Conv{len(shape) - 2}d({shape[1]}, {shape[0]}, {shape[2:]}{bias})"
    if bias and re.search("emb|token|word|encoder", owner, re.IGNORECASE):
        return f"nn.Embedding({shape[0]}, {shape[1]})"
    return f"nn.Linear({shape[1]}, {shape[0]}{bias})"


def _recurrent(weights: Shapes) -> str | None:
    suffix = "" if "weight_ih" in weights else "_l0"
    entering, recurring = weights[f"weight_ih{suffix}"], weights.get(f"weight_hh{suffix}", ())
    projection = weights.get("weight_hr_l0", ())
    if len(entering) != 2 or len(recurring) != 2 or not (units := (projection or recurring)[-1]):
        return None
    if not (kind := _BY_GATES.get(entering[0] // units)):
        return None
    arguments = [str(entering[1]), str(units)]
    if (count := sum(bool(re.fullmatch(r"weight_ih_l\d+", name)) for name in weights)) > 1:
        arguments.append(f"num_layers={count}")
    arguments += ["bias=False"] * (f"bias_ih{suffix}" not in weights) + ["batch_first=True"] * bool(suffix)
    arguments += ["bidirectional=True"] * ("weight_ih_l0_reverse" in weights)
    arguments += [f"proj_size={size}" for size in projection[:1]]
    return f"nn.{kind}{'' if suffix else 'Cell'}({', '.join(arguments)})"


def _example(first_layer: str) -> str:
    if first_layer.startswith("nn.Embedding"):
        return "torch.zeros(2, 5, dtype=torch.int64)"
    width = found[1] if (found := re.search(r"\((\d+)", first_layer)) else "1"
    return f"torch.zeros(2, {width}, 16)" if first_layer.startswith("nn.Conv") else f"torch.zeros(2, 5, {width})"
