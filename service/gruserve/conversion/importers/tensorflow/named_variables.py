"""The variables of a TensorFlow 1 checkpoint, which has their names and no graph of objects."""

import re

from gruserve.conversion.graph.saved import Era, Network, SavedLayer, parts_of
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.stock import is_container, may_have_weights, weight_names
from gruserve.conversion.importers.tensorflow.variables import Reader

_USUAL_ORDER = ["embeddings", "depthwise_kernel", "pointwise_kernel", "kernel", "recurrent_kernel", "bias"]
_USUAL_ORDER += ["gamma", "beta", "moving_mean", "moving_variance", "alpha", "scale"]
_OPTIMIZER = re.compile(r"training(_\d+)?/")


class NamedVariables:
    def __init__(self, reader: Reader) -> None:
        self._reader, shapes = reader, reader.shapes
        keys = [key for key in shapes if key.rpartition("/")[2] in _USUAL_ORDER and not _OPTIMIZER.match(key)]
        keys.sort(key=lambda key: (key.rpartition("/")[0], _USUAL_ORDER.index(key.rpartition("/")[2])))
        self._shapes = {key: shapes[key] for key in keys}

    def place(self, network: Network, era: Era) -> None:
        left = set(self._shapes)
        for layer in network.layers:
            self._place(layer, re.escape(layer.name), left)
        if left:
            raise Unreadable(
                f"holds weights that belong to no layer of the architecture ({', '.join(sorted(left)[:6])})"
            )

    def place_whole(self, model: SavedLayer, era: Era) -> None:
        raise Unreadable("is a TensorFlow 1 checkpoint, whose names don't say which attribute of a subclass each fills")

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        layers: dict[str, dict[str, tuple[int, ...]]] = {}
        for key, shape in self._shapes.items():
            layers.setdefault(key.partition("/")[0], {})[key] = shape
        return layers

    def _place(self, layer: SavedLayer, scope: str, left: set[str]) -> None:
        if layer.class_name == "Bidirectional" and layer.inner:
            for inner, direction in zip(layer.inner, ("forward", "backward"), strict=True):
                self._place(inner, f"{scope}/{direction}_[^/]+", left)
        elif is_container(layer):
            for part in parts_of(layer):
                self._place(part, re.escape(part.name) if layer.network else scope, left)
        elif may_have_weights(layer):
            trainable, statistics = weight_names(layer) or ([], [])
            keys = [self._find(layer, scope, name) for name in trainable + statistics]
            layer.weights = list(map(self._reader.array, keys))
            left.difference_update(keys)

    def _find(self, layer: SavedLayer, scope: str, name: str) -> str:
        found = [key for key in self._shapes if re.fullmatch(rf"(.*/)?{scope}/(\w*cell\w*/)?{name}", key)]
        if len(found) != 1:
            raise Unreadable(
                f"holds {len(found)} variables named as the {name} of layer {layer.name!r}, instead of one"
            )
        return found[0]
