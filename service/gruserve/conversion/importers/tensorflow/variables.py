"""The variables of a TensorFlow checkpoint, reached through the graph of objects that owned them."""

import math
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from gruserve.bundle import Array
from gruserve.checkpoints.discovery import files_of
from gruserve.conversion.graph.saved import Era, Network, SavedLayer, every_layer
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.draft import by_layer
from gruserve.conversion.importers.keras.hdf5 import Allowance
from gruserve.conversion.importers.keras.stock import RECURRENT, may_have_weights, weight_names
from gruserve.conversion.importers.keras.tree_weights import natural_order
from gruserve.conversion.importers.keras.vocabularies import as_word, has_vocabulary
from gruserve.conversion.importers.tensorflow.word_tables import WordTables

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Edges to what only training uses, and the lists through which Keras reaches every weight a second time.
_NOT_A_WEIGHT = re.compile(
    r"_?(\w*optimizer|\w*metrics|\w*_tracker|loss|states|\w*_generator|\w*regularization_losses|\w*_nodes\w*)"
    r"|(non_)?(trainable_)?variables|keras_api|signatures|save_counter|root|_?(train|test|predict)\w*_(function|counter)"
)


@dataclass(frozen=True)
class _Object:
    children: dict[str, int]
    keys: dict[str, str]


class Reader:
    def __init__(self, prefix: Path) -> None:
        for file in files_of(prefix):
            if not file.is_file():
                raise Unreadable(f"has a part, {file.name}, that is not a regular file")
        # An absolute path, so that TensorFlow can't take its start for the scheme of a remote file system.
        self.raw = tf.compat.v1.train.NewCheckpointReader(str(prefix.absolute()))
        self.shapes = {str(key): tuple(shape) for key, shape in self.raw.get_variable_to_shape_map().items()}
        self._allowance = Allowance(sum(file.stat().st_size for file in files_of(prefix)))

    def array(self, key: str) -> Array:
        dtype = self.raw.get_variable_to_dtype_map()[key]
        self._allowance.spend(math.prod(self.shapes[key]) * dtype.size)
        return np.asarray(self.raw.get_tensor(key), np.float32 if dtype == tf.bfloat16 else None)


class Variables:
    def __init__(self, reader: Reader, tables: WordTables | None) -> None:
        self._reader, self._tables = reader, tables
        graph = TrackableObjectGraph.FromString(self._reader.raw.get_tensor(GRAPH_KEY))
        self._objects = [
            _Object(
                {child.local_name: child.node_id for child in node.children},
                {attribute.name: attribute.checkpoint_key for attribute in node.attributes},
            )
            for node in graph.nodes
        ]
        self.by_keras_3 = any("_inbound_nodes" in item.children or "_kernel" in item.children for item in self._objects)

    def place(self, network: Network, era: Era) -> None:
        """A `tf.train.Checkpoint` holds the model under a name of the user's choice, maybe beside other models."""
        fitting, problems = [], []
        for name, model in self._models().items():
            try:
                _Placer(self).place_model(network.layers, model, name or "the model")
                fitting.append(name)
            except Unreadable as problem:
                problems.append(problem)
        if not fitting:
            raise problems[0]
        if len(fitting) > 1 and "model" not in fitting:
            raise Unreadable(f"holds several models that fit the architecture ({', '.join(fitting)}); save one alone")
        model = self._models()["model" if "model" in fitting else fitting[0]]
        _Placer(self).place_model(network.layers, model, "the model")

    def place_whole(self, model: SavedLayer, era: Era) -> None:
        """Unless the top object is the model, that is the one child of it which has weights below it."""
        top = self._objects[0].children
        holders = [node for name, node in top.items() if not _NOT_A_WEIGHT.fullmatch(name) and self.below(node)]
        holders = [top["model"]] if "model" in top else [node for node in holders if not self._objects[node].keys]
        is_wrapped = "save_counter" in top and "root" not in top and len(holders) == 1
        is_named = len(holders) == 1 and not any(hasattr(model.live, name) for name in top if top[name] == holders[0])
        self.give_all(model, holders[0] if is_wrapped or is_named else 0)

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        found = self.below(0)
        order = sorted(found, key=lambda path: natural_order(path.rpartition("/")[0]))
        return by_layer({path: self._reader.shapes[self._key(found[path])] for path in order})

    def child(self, node: int, *names: str) -> int | None:
        return next(
            (self._objects[node].children[name] for name in names if name in self._objects[node].children), None
        )

    def items(self, node: int) -> list[int]:
        children = self._objects[node].children
        return [children[name] for name in sorted(filter(str.isdecimal, children), key=int)]

    def layers_of(self, model: int) -> list[int]:
        children = self._objects[model].children
        if numbered := [name for name in sorted(children, key=natural_order) if re.fullmatch(r"layer-\d+", name)]:
            return [children[name] for name in numbered]
        inner = self.child(model, "_functional")
        listed = self.child(model if inner is None else inner, "_operations", "_layers")
        return [] if listed is None else self.items(listed)

    def below(self, top: int) -> dict[str, int]:
        """Each variable under an object, by its shortest path."""
        found, seen, waiting = {}, {top}, deque([("", top)])
        while waiting:
            path, node = waiting.popleft()
            if "VARIABLE_VALUE" in self._objects[node].keys:
                found[path.lstrip("/")] = node
            for name, child in self._objects[node].children.items():
                if child not in seen and not _NOT_A_WEIGHT.fullmatch(name):
                    seen.add(child)
                    waiting.append((f"{path}/{name}", child))
        return found

    def value(self, node: int) -> Array:
        return self._reader.array(self._key(node))

    def give_all(self, layer: SavedLayer, node: int) -> None:
        found = self.below(node)
        layer.weight_paths, layer.weights = list(found), [self.value(variable) for variable in found.values()]

    def words(self, node: int) -> list[str] | None:
        """The vocabulary of a TextVectorization or a lookup."""
        lookup = self.child(node, "_lookup_layer", "_index_lookup_layer")
        table = self.child(node if lookup is None else lookup, "lookup_table", "_table")
        ids = None if table is None else self._ids_in(table)
        if not ids:
            return None
        if lookup is None:
            return sorted(ids, key=ids.__getitem__)
        by_id = {index: word for word, index in ids.items()}
        return [by_id.get(index, "[UNK]" if index else "") for index in range(len(by_id) + min(min(by_id), 2))]

    def _key(self, variable: int) -> str:
        return self._objects[variable].keys["VARIABLE_VALUE"]

    def _ids_in(self, table: int) -> dict[str, int] | None:
        """Before TensorFlow 2.6 a table was saved with the variables."""
        key = self._objects[table].keys.get("table")
        if key is None:
            return None if self._tables is None else self._tables.ids_in(table)
        words = map(as_word, self._reader.raw.get_tensor(f"{key}-keys"))
        return dict(zip(words, self._reader.raw.get_tensor(f"{key}-values").tolist(), strict=True))

    def _models(self) -> dict[str, int]:
        found: dict[str, int] = {}
        level = {"": 0}
        for _ in range(3):
            found |= {name: node for name, node in level.items() if self.layers_of(node)}
            level = {
                f"{path}/{name}".lstrip("/"): child
                for path, node in level.items()
                for name, child in self._objects[node].children.items()
                if path not in found and child not in found.values() and not _NOT_A_WEIGHT.fullmatch(name)
            }
        if not found:
            raise Unreadable("holds no Sequential or functional Keras model (a subclassed one needs FILE.py:FUNCTION)")
        return found


@dataclass(frozen=True)
class _Placer:
    variables: Variables

    def place_model(self, layers: list[SavedLayer], model: int, owner: str) -> None:
        self._place_list(layers, self.variables.layers_of(model), owner)

    def _place_list(self, layers: list[SavedLayer], nodes: list[int], owner: str) -> None:
        """Like TensorFlow, this pairs the layers that have weights, so others may differ (dropout, say)."""
        stored = [node for node in nodes if self.variables.below(node) or self.variables.words(node)]
        has_words = any(self.variables.words(node) for node in stored)
        certain = [layer for layer in layers if may_have_weights(layer) or (has_words and _has_text(layer))]
        possible = [layer for layer in layers if layer in certain or may_have_weights(layer) is None]
        aligned = zip(reversed(layers), reversed(nodes), strict=False)
        in_place = [layer for layer, node in aligned if layer in possible and node in stored][::-1]
        for weighted in (certain, possible, in_place):
            if len(weighted) == len(stored) and set(certain) <= set(weighted):
                for layer, node in zip(weighted, stored, strict=True):
                    self._place(layer, node)
                return
        raise Unreadable(f"holds weights for {len(stored)} layers of {owner}, but the architecture has {len(certain)}")

    def _place(self, layer: SavedLayer, node: int) -> None:
        if layer.network is not None:
            self.place_model(layer.network.layers, node, repr(layer.name))
        elif layer.class_name == "StackedRNNCells" and layer.inner:
            cells = self.variables.items(self._child(layer, node, "cells"))
            self._place_list(layer.inner, cells, repr(layer.name))
        elif layer.inner:
            names = {"Bidirectional": ["forward_layer", "backward_layer"], "RNN": ["cell"]}.get(layer.class_name)
            for inner, name in zip(layer.inner, names or ["layer"], strict=True):
                self._place(inner, self._child(layer, node, name))
        else:
            self._place_leaf(layer, node)

    def _place_leaf(self, layer: SavedLayer, node: int) -> None:
        names = weight_names(layer)
        if has_vocabulary(layer) and not layer.config.get("invert"):
            layer.vocabulary = self.variables.words(node)
        if names is None:
            self.variables.give_all(layer, node)
            return
        wanted = names[0] + names[1]
        if layer.class_name in RECURRENT and (cell := self.variables.child(node, "cell")) is not None:
            node = cell
        own = [self._child(layer, node, name) for name in wanted]
        left = [path for path, variable in self.variables.below(node).items() if variable not in own]
        if left and layer.vocabulary is None:
            raise Unreadable(
                f"holds weights that layer {layer.name!r}, a {layer.class_name}, lacks ({', '.join(left[:6])})"
            )
        layer.weights = [self.variables.value(variable) for variable in own]

    def _child(self, layer: SavedLayer, node: int, name: str) -> int:
        child = self.variables.child(node, name, f"_{name}", f"adapt_{name}")
        if child is None:
            raise Unreadable(f"holds no {name} for layer {layer.name!r}, a {layer.class_name}")
        return child


def _has_text(layer: SavedLayer) -> bool:
    return any(map(has_vocabulary, every_layer([layer])))
