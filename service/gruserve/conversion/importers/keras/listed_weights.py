"""Weights as the old HDF5 layout keeps them: one flat list for each top-level layer."""

import re
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from gruserve.bundle import Array
from gruserve.conversion.graph.saved import Era, Network, SavedLayer, every_layer, parts_of
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.hdf5 import Hdf5
from gruserve.conversion.importers.keras.stock import RECURRENT, is_container, may_have_weights, weight_names

_OWN = "top_level_model_weights"
_RANDOM = re.compile(r"seed_generator_state|StateVar")


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    value: Array

    @property
    def scope(self) -> str:
        return self.name.rpartition("/")[0]


# A layer, and how many weights it has at one place in the list. None: as many as its name claims.
Slot = tuple[SavedLayer, int | None]


@dataclass(frozen=True)
class Listed:
    """layers: those that have weights, in the order of the model that wrote them. own: the model's own weights."""

    layers: dict[str, list[Weight]]
    own: list[Weight]

    @classmethod
    def read(cls, file: Hdf5, root: str) -> "Listed":
        def weights_of(layer: str) -> list[Weight]:
            names = file.names(f"{root}/{layer}", "weight_names") or []
            return [Weight(name, file.array(f"{root}/{layer}/{name}")) for name in names if not _RANDOM.search(name)]

        layers = {layer: weights for layer in file.names(root, "layer_names") or [] if (weights := weights_of(layer))}
        return cls(layers, weights_of(_OWN) if file.has(f"{root}/{_OWN}") else [])

    def place(self, network: Network, era: Era) -> None:
        for layer, weights in _pair(network.layers, self.layers):
            _spread(layer, weights, era)

    def place_whole(self, model: SavedLayer, era: Era) -> None:
        model.weights = [weight.value for weight in self.own]
        for layer, weights in _pair(model.inner, self.layers):
            _spread(layer, weights, era)

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        return {name: {item.name: item.value.shape for item in weights} for name, weights in self.layers.items()}


def _spread(layer: SavedLayer, weights: list[Weight], era: Era) -> None:
    shares = {layer: weights}
    if is_container(layer):
        is_split = any(re.search(r"_[WUb]_[zrhifco](_\d+)?(:0)?$", weight.name) for weight in weights)
        shares = _shares_by_name(layer, weights, is_split) or _shares_by_position(layer, weights, era, is_split)
    for leaf, share in shares.items():
        _give(leaf, share)


def _pair(layers: list[SavedLayer], listed: dict[str, list[Weight]]) -> list[tuple[SavedLayer, list[Weight]]]:
    """Keras pairs by position. Where a graph's names all agree they are safer: versions order branches differently."""
    certain = [layer for layer in layers if may_have_weights(layer)]
    possible = [layer for layer in layers if may_have_weights(layer) is not False]
    named = [layer for layer in possible if layer in certain or layer.name in listed]
    is_chain = all("inbound_nodes" not in layer.entry for layer in layers)
    if not is_chain and sorted(layer.name for layer in named) == sorted(listed):
        return [(layer, listed[layer.name]) for layer in named]
    for weighted in (named, certain, possible):
        if len(weighted) == len(listed):
            return list(zip(weighted, listed.values(), strict=True))
    raise Unreadable(
        f"holds weights for {len(listed)} layers ({_names(list(listed))}), but the architecture has "
        f"{len(certain)} layers with weights ({_names([layer.name for layer in certain])})"
    )


def _give(layer: SavedLayer, weights: list[Weight]) -> None:
    names = weight_names(layer)
    if names is not None and layer.class_name not in RECURRENT and len(weights) != len(names[0] + names[1]):
        raise Unreadable(
            f"holds {len(weights)} weights ({_names([weight.name for weight in weights])}) for layer {layer.name!r}, "
            f"a {layer.class_name} that has {len(names[0] + names[1])}"
        )
    layer.weights = [weight.value for weight in weights]


def _counts(leaf: SavedLayer, is_split: bool) -> tuple[int, int] | None:
    """Keras 1 kept three arrays for each gate, unless told to favour the GPU."""
    names = weight_names(leaf)
    if names and is_split and leaf.class_name in ("GRU", "LSTM") and leaf.config.get("consume_less") != "gpu":
        return (9 if leaf.class_name == "GRU" else 12), 0
    return None if names is None else (len(names[0]), len(names[1]))


def _leaves(layer: SavedLayer) -> list[SavedLayer]:
    return [part for part in every_layer([layer]) if not is_container(part) and may_have_weights(part) is not False]


def _claims(layer: SavedLayer, weight: Weight) -> bool:
    return layer.name in weight.scope.split("/") if weight.scope else weight.name.startswith(f"{layer.name}_")


def _shares_by_name(layer: SavedLayer, weights: list[Weight], is_split: bool) -> dict[SavedLayer, list[Weight]] | None:
    """Names don't hang on which layers were frozen at the time, which an architecture may not record."""
    if layer.network is None:
        if layer.class_name == "TimeDistributed":
            return _shares_by_name(layer.inner[0], weights, is_split)
        return None
    shares: dict[SavedLayer, list[Weight]] = {}
    claimed = {part: [weight for weight in weights if _claims(part, weight)] for part in layer.network.layers}
    if sorted(id(weight) for share in claimed.values() for weight in share) != sorted(map(id, weights)):
        return None
    for part, share in claimed.items():
        try:
            shares |= _shares_by_name(part, share, is_split) or _shares_by_position(part, share, None, is_split)
        except Unreadable:
            return None
    return shares


def _shares_by_position(
    layer: SavedLayer, weights: list[Weight], era: Era | None, is_split: bool
) -> dict[SavedLayer, list[Weight]]:
    trainable, frozen = _slots(layer, is_split, era is not None and era.major == 3)
    slots = trainable + frozen
    unknown = [leaf for leaf, count in slots if count is None]
    spare = len(weights) - sum(count or 0 for _, count in slots)
    shares: dict[SavedLayer, list[Weight]] = {leaf: [] for leaf in _leaves(layer)}
    position = 0
    for leaf, count in slots:
        if count is None and (len(unknown) == 1 or layer.class_name == "Bidirectional"):
            count = max(0, spare) // len(unknown)
        elif count is None:
            count = len(list(takewhile(partial(_claims, leaf), weights[position:])))
        shares[leaf] += weights[position : position + count]
        position += count
    if position != len(weights):
        raise Unreadable(f"holds {len(weights)} weights for layer {layer.name!r}, whose architecture has {position}")
    for leaf, share in shares.items():
        if weight_names(leaf) is not None and len({weight.scope for weight in share}) > 1:
            raise Unreadable(
                f"stores the weights of {layer.name!r} in another order than its architecture implies: layer "
                f"{leaf.name!r} would get {_names([weight.name for weight in share])}; check which layers are frozen"
            )
    return shares


def _slots(layer: SavedLayer, is_split: bool, is_keras_3: bool) -> tuple[list[Slot], list[Slot]]:
    """The layer's `trainable_weights` and `non_trainable_weights`, which a file lists one after the other."""
    trainable: list[Slot] = []
    frozen: list[Slot] = []
    if is_container(layer):
        for part in parts_of(layer):
            first, second = _slots(part, is_split, is_keras_3)
            trainable, frozen = trainable + first, frozen + second
    elif (counts := _counts(layer, is_split)) is None:
        trainable = [(layer, None)]
    elif any(counts):
        trainable, frozen = [(layer, counts[0])], [(layer, counts[1])]
    if layer.config.get("trainable", True):
        return trainable, frozen
    order = _leaves(layer)
    return [], sorted(trainable + frozen, key=lambda slot: order.index(slot[0]) if is_keras_3 else 0)


def _names(names: list[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
