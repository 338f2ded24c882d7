"""Weights as `.weights.h5` keeps them: under attribute paths, where layers in a list are named for their class."""

import re
from collections import Counter
from dataclasses import dataclass, field

from gruserve.bundle import Array
from gruserve.conversion.graph.saved import Era, Network, SavedLayer
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.draft import by_layer
from gruserve.conversion.importers.keras.hdf5 import Hdf5
from gruserve.conversion.importers.keras.stock import RECURRENT, is_container, may_have_weights, weight_names
from gruserve.conversion.importers.keras.vocabularies import from_asset

_OLD_LAYERS = "_layer_checkpoint_dependencies"
_TRAINING_ONLY = re.compile(
    r"(^|/)_?(optimizer|metrics|compile_metrics|compiled_metrics|loss_tracker|seed_generator|random_generator)s?/"
)


@dataclass
class Tree:
    """arrays: by paths such as `layers/gru/cell/vars/0`. assets: likewise. by_keras_3: whether the file shows that."""

    arrays: dict[str, Array] = field(default_factory=dict)
    assets: dict[str, bytes] = field(default_factory=dict)
    by_keras_3: bool = False
    _renumbered: dict[str, str] = field(default_factory=dict)

    def read(self, file: Hdf5) -> None:
        self._renumbered |= _closing_gaps(file.paths)
        for stored in file.paths:
            path = self.normal_path(stored)
            if re.search(r"(^|/)vars/[^/]+$", path) and not _TRAINING_ONLY.search(path) and file.is_array(stored):
                self.arrays[path] = file.array(stored)
        self.by_keras_3 |= file.has("vars") and file.text("vars", "name") is not None

    def normal_path(self, stored: str) -> str:
        """Windows writes backslashes, and Keras 2.12 and 2.13 reach a model's layers by another attribute."""
        steps = stored.replace("\\", "/").split("/")
        steps = [self._renumbered.get("/".join(steps[: place + 1]), step) for place, step in enumerate(steps)]
        return "/".join("layers" if step in (_OLD_LAYERS, "_layers") else step for step in steps)

    def place(self, network: Network, era: Era) -> None:
        placer = _Placer(dict(self.arrays), self.assets, era)
        placer.place_list(network.layers, "layers")
        if left := ", ".join(list(placer.left)[:6]):
            raise Unreadable(f"holds weights that belong to no layer of the architecture ({left})")

    def place_whole(self, model: SavedLayer, era: Era) -> None:
        model.weight_paths, model.weights = list(self.arrays), list(self.arrays.values())

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """The file doesn't record the order of layers, so this is the usual one: embeddings, recurrent, dense."""

        def usual_place(path: str) -> tuple[bool, ...]:
            return "embedding" not in path, "conv" not in path, "cell" not in path

        paths = sorted(sorted(self.arrays, key=natural_order), key=usual_place)
        return by_layer({path: self.arrays[path].shape for path in paths})


def _closing_gaps(stored: list[str]) -> dict[str, str]:
    """The name that later versions give to each layer's group in a file of Keras 2.12 or 2.13.

    Those count a layer twice if it has weights (dense, dense_2, dense_4), and count a shared one that they don't store
    here. Every layer that they do store has a group, even an empty one, so the order of the numbers tells which it is.
    """
    steps = (path.replace("\\", "/").split("/") for path in stored)
    groups = {
        "/".join(path[: place + 2]) for path in steps for place, step in enumerate(path[:-1]) if step == _OLD_LAYERS
    }
    seen: Counter[str] = Counter()
    names = {}
    for group in sorted(groups, key=natural_order):
        stem = re.sub(r"_\d+$", "", group)
        names[group] = _numbered(stem.rpartition("/")[2], seen[stem])
        seen[stem] += 1
    return names


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number else name


def snake_case(class_name: str) -> str:
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", class_name.rpartition(">")[2]))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def natural_order(path: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", path)]


@dataclass
class _Placer:
    left: dict[str, Array]
    assets: dict[str, bytes]
    era: Era
    placed: list[SavedLayer] = field(default_factory=list)

    def place_list(self, layers: list[SavedLayer], path: str) -> None:
        """A layer that two models share is stored where it is first met. Only Keras 3 still numbers it later."""
        seen: Counter[str] = Counter()
        layers = [layer for layer in layers if not layer.operation]
        for position, layer in enumerate(layers):
            name = snake_case(layer.class_name)
            stored = {key[len(path) + 1 :].partition("/")[0] for key in self.left if key.startswith(f"{path}/")}
            stored_count = sum(bool(re.fullmatch(rf"{name}(_\d+)?", group)) for group in stored)
            wanted_count = sum(other.class_name == layer.class_name for other in layers[position:])
            if self.era.major < 3 and stored_count < wanted_count and self._share(layer):
                continue
            self.place(layer, f"{path}/{_numbered(name, seen[name])}")
            seen[name] += 1

    def place(self, layer: SavedLayer, path: str) -> None:
        if layer.network is not None:
            self.place_list(layer.network.layers, f"{path}/layers")
        elif layer.class_name == "StackedRNNCells" and layer.inner:
            self.place_list(layer.inner, f"{path}/cells")
        elif layer.class_name == "Bidirectional" and layer.inner:
            self.place(layer.inner[1], f"{path}/backward_layer")
            self.place(layer.inner[0], f"{path}/forward_layer")
        elif layer.inner:
            self.place(layer.inner[0], f"{path}/{'cell' if layer.class_name == 'RNN' else 'layer'}")
        else:
            self._place_leaf(layer, path)

    def _place_leaf(self, layer: SavedLayer, path: str) -> None:
        paths = sorted((key for key in self.left if key.startswith(f"{path}/")), key=natural_order)
        if layer.class_name in RECURRENT and not layer.custom:
            # Beside its cell's weights, a stateful layer may store the state that training left.
            cell = [key for key in paths if key.startswith(f"{path}/cell/")]
            for key in set(paths) - set(cell or paths):
                del self.left[key]
            paths = cell or paths
        if not paths and self._share(layer):
            return
        layer.weights = [self.left.pop(key) for key in paths]
        names = weight_names(layer)
        if names is None:
            layer.weight_paths = [key.removeprefix(f"{path}/") for key in paths]
        elif len(paths) != len(names[0] + names[1]) and not (paths and layer.class_name in RECURRENT):
            raise Unreadable(
                f"holds {len(paths)} weights at {path!r} for layer {layer.name!r}, "
                f"a {layer.class_name} that has {len(names[0] + names[1])}"
            )
        if words := self.assets.get(f"{path}/vocabulary.txt") or self.assets.get(
            f"{path}/_lookup_layer/vocabulary.txt"
        ):
            layer.vocabulary = from_asset(layer, words)
        self.placed.append(layer)

    def _share(self, layer: SavedLayer) -> bool:
        if is_container(layer) or may_have_weights(layer) is False:
            return False
        for other in self.placed:
            if (other.class_name, other.name) == (layer.class_name, layer.name) and other.weights:
                layer.weights, layer.weight_paths = other.weights, other.weight_paths
                return True
        return False
