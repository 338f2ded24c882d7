"""A first guess at an architecture, from the names and shapes of weights. It is shown, and never used."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from gruserve.conversion.graph.saved import Era
from gruserve.errors import Refusal

MAX_DRAFT_LAYERS = 200
UNKNOWN = "?"
Shape = tuple[int, ...]
Entry = dict[str, Any]


def refuse_weights_alone(source: Path, layers: dict[str, dict[str, Shape]], era: Era | None) -> Refusal:
    """layers: the shape of each weight, by layer and by name, in the order in which they are stored."""
    shown = dict(list(layers.items())[:MAX_DRAFT_LAYERS])
    entries = [entry for name, weights in shown.items() for entry in _entries(name, weights)]
    if entries:
        entries[0]["config"]["batch_input_shape"] = _input_shape(entries[0], next(iter(shown.values())))
    stamp = ".".join(map(str, era.version)) + "-tf" * (era.tf_keras and era.version < (2, 4, 0)) if era else UNKNOWN
    lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
    return Refusal(
        f"{source} holds weights alone, which don't say how the layers are connected, what their activations are, or "
        "which layers without weights lie between them; give --architecture FILE.json (from model.to_json()) or "
        f'FILE.py:FUNCTION. Here is a draft made from their names and shapes; put it right, and fill in each "?":\n'
        f'{{"class_name": "Sequential", "keras_version": "{stamp}", "config": {{"layers": [\n{lines}\n]}}}}'
    )


def by_layer(shapes: dict[str, Shape]) -> dict[str, dict[str, Shape]]:
    """Groups weights that are named by attribute paths."""
    layers: defaultdict[str, dict[str, Shape]] = defaultdict(dict)
    for path, shape in shapes.items():
        layer = re.sub(r"/((forward|backward)_layer|cell|vars)(/.*)?$|/[^/]*$", "", path, count=1)
        layers[layer.replace("layers/", "").replace("/", "_")][path] = shape
    return layers


def _entries(name: str, weights: dict[str, Shape]) -> list[Entry]:
    shapes = list(weights.values())
    half = shapes[: len(shapes) // 2]
    if half * 2 == shapes and any("backward" in weight for weight in weights) and (inner := _recurrent(name, half)):
        return [_entry("Bidirectional", name, layer=inner, merge_mode=UNKNOWN)]
    if entry := _recurrent(name, shapes) or _plain(name, weights):
        return [entry]
    scopes: defaultdict[str, dict[str, Shape]] = defaultdict(dict)
    for weight, shape in weights.items():
        scopes[re.sub(r"/(forward|backward)_.*$|/[^/]*$", "", weight, count=1)][weight] = shape
    if not 1 < len(scopes) < len(weights):
        return [_entry(UNKNOWN, name, weights=weights)]
    inner_entries = [entry for scope, own in scopes.items() for entry in _entries(scope.replace("/", "_"), own)]
    return [_entry("Sequential", name, layers=inner_entries)]


def _recurrent(name: str, shapes: list[Shape]) -> Entry | None:
    if len(shapes) not in (2, 3, 9, 12) or len(shapes[0]) != 2 or len(shapes[1]) != 2 or not shapes[1][0]:
        return None
    units, width = shapes[1]
    gates = len(shapes) // 3 if len(shapes) > 3 else width / units
    class_name = {1: "SimpleRNN", 3: "GRU", 4: "LSTM"}.get(gates)  # type: ignore[arg-type]
    if class_name is None or shapes[0][1] != width:
        return None
    if shapes[2:] == [(2 * width,)]:
        return _entry(f"CuDNN{class_name}", name, units=units, return_sequences=UNKNOWN)
    config: Entry = {"units": units, "use_bias": len(shapes) > 2, "return_sequences": UNKNOWN, "activation": UNKNOWN}
    if class_name != "SimpleRNN":
        config["recurrent_activation"] = UNKNOWN
    if class_name == "GRU":
        config["reset_after"] = len(shapes[2]) == 2 if len(shapes) > 2 else UNKNOWN
    return _entry(class_name, name, **config)


def _plain(name: str, weights: dict[str, Shape]) -> Entry | None:
    first, *rest = weights.values()
    words = " ".join([name, *weights]).lower()
    if len(first) == 1 and set(rest) <= {first} and re.search("norm|gamma|moving_mean", words):
        return _entry("BatchNormalization" if len(rest) > 1 else "LayerNormalization", name, axis=-1, epsilon=UNKNOWN)
    if len(first) == 2 and not rest and "embedding" in words:
        return _entry("Embedding", name, input_dim=first[0], output_dim=first[1], mask_zero=UNKNOWN)
    if len(first) not in (2, 3, 4) or rest not in ([], [first[-1:]]):
        return None
    if len(first) == 2:
        return _entry("Dense", name, units=first[1], use_bias=bool(rest), activation=UNKNOWN)
    unknown = dict.fromkeys(["strides", "padding", "dilation_rate", "activation"], UNKNOWN)
    config = {"filters": first[-1], "kernel_size": first[:-2], "use_bias": bool(rest)} | unknown
    return _entry(f"Conv{len(first) - 2}D", name, **config)


def _input_shape(entry: Entry, weights: dict[str, Shape]) -> list[int | None]:
    first = next(iter(weights.values()))
    if entry["class_name"] == "Embedding" or not first:
        return [None, None]
    return [*[None] * max(2, len(first) - 1), first[max(0, len(first) - 2)]]


def _entry(class_name: str, name: str, **config: Any) -> Entry:
    return {"class_name": class_name, "config": {"name": name, **config}}
