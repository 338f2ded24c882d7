"""Reads the layer configs and variables of a SavedModel. Its graph is imported only if those aren't enough."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.graph.saved import SavedLayer, every_layer
from gruserve.conversion.importers.keras.documents import Unreadable, parse_json, reading
from gruserve.conversion.importers.keras.era import parse_stamp
from gruserve.conversion.importers.keras.stock import is_code
from gruserve.conversion.importers.keras.stored import Stored
from gruserve.conversion.importers.keras.topology import is_subclassed, read_network
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow.checkpoint import read_variables
from gruserve.errors import Refusal

MAX_PROTO_BYTES = 2**31 - 1


def read_saved_model(request: Request) -> Stored | Imported:
    folder = request.source
    has_configs = (folder / "keras_metadata.pb").exists()
    require(Framework.KERAS2 if has_configs else Framework.TENSORFLOW, f"{folder} is a SavedModel; reading it")
    with reading(folder):
        _check_files_are_inside(folder)
        metadata = _model_metadata(folder)
        entry = None if metadata is None else _entry(metadata)
        lacking = None if entry is None or request.custom_objects else _code_in(entry)
    needs_graph = entry is None or lacking or request.inputs or request.outputs
    if request.architecture is None and needs_graph:
        return _import_graph(request, lacking)
    if request.architecture is None and request.state_pairs:
        # The pairs may name the tensors of its signature, or its layers.
        with suppress(Refusal):
            return _import_graph(request, None)
    with reading(folder):
        weights, stamp = read_variables(folder / "variables" / "variables", folder)
        if metadata is not None and metadata.get("keras_version"):
            stamp = parse_stamp(metadata["keras_version"])
    return Stored("SavedModel", entry, weights, stamp, needs_tensorflow=True)


def _import_graph(request: Request, lacking: str | None) -> Imported:
    from gruserve.conversion.importers.tensorflow_graphs.importer import import_bare_saved_model

    try:
        return import_bare_saved_model(request)
    except Refusal as refusal:
        if lacking is None:
            raise
        raise Refusal(f"{refusal}. Or give --custom-objects FILE.py, with {lacking} in its CUSTOM_OBJECTS") from refusal


def _check_files_are_inside(folder: Path) -> None:
    for file in [*folder.glob("*.pb"), *folder.glob("variables/*")]:
        if not file.resolve().is_relative_to(folder.resolve()):
            raise Unreadable(f"holds {file.name} as a link to a file outside it, which is never read")
        if file.suffix == ".pb" and (not file.is_file() or file.stat().st_size > MAX_PROTO_BYTES):
            raise Unreadable(f"holds a {file.name} that is not a file of at most 2 GiB")


def _model_metadata(folder: Path) -> dict[str, Any] | None:
    """What Keras recorded about the top object. Before TensorFlow 2.5 that is inside saved_model.pb."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

    texts = []
    if (file := folder / "keras_metadata.pb").exists():
        texts = [
            node.metadata for node in SavedMetadata.FromString(file.read_bytes()).nodes if node.node_path == "root"
        ]
    elif (file := folder / "saved_model.pb").exists():
        graphs = SavedModel.FromString(file.read_bytes()).meta_graphs
        roots = [node.user_object for graph in graphs for node in graph.object_graph_def.nodes[:1]]
        texts = [root.metadata for root in roots if root.identifier.startswith("_tf_keras")]
    return parse_json(texts[0]) if texts and texts[0] else None


def _entry(metadata: dict[str, Any]) -> dict[str, Any]:
    """A subclass of a functional model is recorded under its own name, with the graph that it was given."""
    model = metadata.get("model_config") or metadata
    config = model.get("config") or metadata.get("config") or {}
    shapes = {"input_shape": metadata.get("build_input_shape")}
    entry = {"class_name": model["class_name"], "config": config, "build_config": shapes}
    return entry | {key: metadata[key] for key in ("keras_version", "save_spec") if key in metadata}


def _code_in(entry: dict[str, Any]) -> str | None:
    """What the layer configs name, but don't define."""
    if is_subclassed(entry):
        return repr(entry["class_name"])
    layers = [layer for layer in every_layer(read_network(entry).layers) if is_code(layer) or _has_own_function(layer)]
    return ", ".join(f"{layer.name!r} ({layer.class_name})" for layer in layers) or None


def _has_own_function(layer: SavedLayer) -> bool:
    import tensorflow as tf
    from tf_keras import activations

    names = [name for key, name in layer.config.items() if key.endswith("activation") and isinstance(name, str)]
    return not all(hasattr(activations, name) or hasattr(tf.nn, name.removesuffix("_v2")) for name in names)
