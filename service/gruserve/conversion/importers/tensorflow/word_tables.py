"""The vocabularies of a SavedModel. They are constants or assets of its graph, and are read without running it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.vocabularies import as_word


@dataclass(frozen=True)
class WordTables:
    folder: Path

    def ids_in(self, table: int) -> dict[str, int] | None:
        """table: its number in the graph of objects, which is the same in the variables' checkpoint."""
        objects = self._graph.object_graph_def
        children = {child.local_name: objects.nodes[child.node_id] for child in objects.nodes[table].children}
        if "_initialize" not in children:
            return None
        function = objects.concrete_functions[children["_initialize"].function.concrete_functions[0]]
        captured = [objects.nodes[node] for node in function.bound_inputs]
        if assets := [node.asset.asset_file_def_index for node in captured if node.HasField("asset")]:
            words = self._lines(self._graph.asset_file_def[assets[0]].filename)
            return {word: index for index, word in enumerate(words, start=2)}
        constants = [self._constant(node.constant.operation) for node in captured if node.HasField("constant")]
        columns = [array for array in constants if array.ndim == 1]
        if len(columns) != 2:
            return None
        tokens, ids = columns if columns[1].dtype.kind == "i" else columns[::-1]
        return {as_word(token): int(index) for token, index in zip(tokens, ids, strict=True)}

    @cached_property
    def _graph(self) -> Any:
        return SavedModel.FromString((self.folder / "saved_model.pb").read_bytes()).meta_graphs[0]

    def _constant(self, name: str) -> Any:
        tensor = next(node for node in self._graph.graph_def.node if node.name == name).attr["value"].tensor
        if tf.TensorShape(tensor.tensor_shape).num_elements() > tensor.ByteSize():
            raise Unreadable(f"declares more values in {name!r} than it holds")
        return tf.make_ndarray(tensor)

    def _lines(self, name: str) -> list[str]:
        file = self.folder / "assets" / name
        if not file.resolve().is_relative_to(self.folder.resolve()) or not file.is_file():
            raise Unreadable(f"takes a vocabulary from {name!r}, which is not a file inside it")
        return file.read_bytes().decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
