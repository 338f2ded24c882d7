"""Hands a checkpoint to the importer of its format. Those of foreign graphs load only when they are needed."""

from dataclasses import replace
from pathlib import Path

from gruserve.checkpoints.content import SAVED_MODEL_FILES, Kind, index_of, kind_of
from gruserve.checkpoints.discovery import checkpoints_in, tf_prefix
from gruserve.conversion.importers.assembly import assemble
from gruserve.conversion.importers.keras.documents import reading
from gruserve.conversion.importers.keras.files import read_keras_file
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow.checkpoint import read_tf_checkpoint
from gruserve.conversion.importers.tensorflow.saved_model import read_saved_model
from gruserve.errors import Refusal

_FORMATS = "give a Keras, TensorFlow, ONNX or PyTorch checkpoint"
_COPY_AGAIN = "copy or download the checkpoint again"
_WAYS_OUT = {
    Kind.EMPTY: _COPY_AGAIN,
    Kind.ZEROS: _COPY_AGAIN,
    Kind.BROKEN_ZIP: _COPY_AGAIN,
    Kind.LFS_POINTER: "fetch the real file with `git lfs pull`",
    Kind.HTML: "download the raw file instead of the page that shows it",
    Kind.PICKLE: "opening one can run code, so save the model with model.save(), or with torch.save(state_dict)",
    Kind.NUMPY: "put the arrays into their model, and save that",
    Kind.ARCHITECTURE: "give the weights file as the source, and this file as --architecture",
    Kind.ZIP: "unpack it, and give the checkpoint inside",
    Kind.COMPRESSED: "unpack it, and give the checkpoint inside",
}


def import_checkpoint(request: Request) -> Imported:
    try:
        source = _locate(request.source)
        kind = kind_of(source)
    except OSError as error:
        raise Refusal(
            f"{request.source} can't be read ({error.strerror}); check the path and its permissions"
        ) from error
    request = replace(request, source=source)
    match kind:
        case Kind.HDF5 | Kind.KERAS_ZIP | Kind.KERAS_FOLDER | Kind.KERAS_SHARDS:
            with reading(source):
                stored = read_keras_file(source, kind)
            return assemble(request, stored)
        case Kind.SAVED_MODEL:
            found = read_saved_model(request)
            return found if isinstance(found, Imported) else assemble(request, found)
        case Kind.TF_CHECKPOINT:
            return assemble(request, read_tf_checkpoint(source))
        case Kind.FROZEN_GRAPH:
            from gruserve.conversion.importers.tensorflow_graphs.importer import import_frozen_graph

            return import_frozen_graph(request)
        case Kind.TFLITE:
            from gruserve.conversion.importers.tensorflow_graphs.tflite import import_tflite

            return import_tflite(request)
        case Kind.ONNX:
            from gruserve.conversion.importers.onnx.importer import import_onnx

            return import_onnx(request)
        case _ if kind in (Kind.TORCH, Kind.TORCH_EXPORT, Kind.SAFETENSORS) or _is_pickled_torch(source, kind):
            from gruserve.conversion.importers.torch.importer import import_torch

            return import_torch(request)
        case Kind.MISSING:
            raise Refusal(f"{source} does not exist; {_FORMATS}")
    raise Refusal(f"{source} is {kind.value}, not a checkpoint that can be read; {_WAYS_OUT.get(kind, _FORMATS)}")


def _is_pickled_torch(source: Path, kind: Kind) -> bool:
    """Made by pickle.dump, not torch.save. Such files are read only when named, and are not looked for in folders."""
    if kind is not Kind.PICKLE:
        return False
    with source.open("rb") as stream:
        return b"_rebuild_tensor" in stream.read(2**20)


def _locate(source: Path) -> Path:
    """The checkpoint that `source` means: the only one in a folder, or the one that a file is a part of."""
    if source.name in SAVED_MODEL_FILES and source.is_file() and kind_of(source) is not Kind.FROZEN_GRAPH:
        return source.parent
    if not source.is_dir():
        prefix = tf_prefix(source)
        is_part = index_of(prefix).is_file() and kind_of(index_of(prefix)) is Kind.TF_CHECKPOINT
        return prefix if is_part and not prefix.exists() else source
    if kind_of(source) is Kind.FOLDER and index_of(source / "variables" / "variables").is_file():
        raise Refusal(f"{source} is a SavedModel that lacks its saved_model.pb; {_COPY_AGAIN}")
    found = checkpoints_in(source)
    if not found:
        raise Refusal(f"{source} is a folder that holds no checkpoint; {_FORMATS}")
    if len(found) > 1:
        names = ", ".join(str(checkpoint.relative_to(source)) for checkpoint in found[:8])
        raise Refusal(f"{source} is a folder of {len(found)} checkpoints ({names}); give one of them")
    return source if found == [source] else _locate(found[0])
