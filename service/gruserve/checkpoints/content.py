"""Tells what a file or folder is from its content, never from its name. Imports no reader."""

import json
import re
import zipfile
from enum import Enum
from pathlib import Path

HEAD_BYTES = 8192
MAX_JSON_BYTES = 64 * 2**20
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
TORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


class Kind(Enum):
    """The value ends the sentence "FILE is ..."."""

    HDF5 = "an HDF5 file"
    KERAS_ZIP = "a Keras archive"
    KERAS_FOLDER = "an unzipped Keras archive"
    KERAS_SHARDS = "an index of sharded Keras weights"
    SAVED_MODEL = "a TensorFlow SavedModel"
    TF_CHECKPOINT = "a TensorFlow checkpoint"
    FROZEN_GRAPH = "a TensorFlow graph"
    TFLITE = "a TensorFlow Lite model"
    ONNX = "an ONNX model"
    TORCH = "a PyTorch checkpoint"
    TORCH_EXPORT = "a torch.export archive"
    SAFETENSORS = "a safetensors file"

    EMPTY = "empty"
    ZEROS = "filled with zeros, like a download that never arrived"
    LFS_POINTER = "a Git LFS pointer"
    BROKEN_ZIP = "a truncated or damaged zip archive"
    PICKLE = "a Python pickle"
    NUMPY = "a NumPy array file"
    ARCHITECTURE = "a Keras architecture in JSON, without weights"
    ZIP = "a zip archive that holds no model at its top"
    COMPRESSED = "a compressed or tar archive"
    HTML = "an HTML page"
    IMAGE = "an image"
    AUDIO = "an audio or video file"
    PDF = "a PDF document"
    PROGRAM = "a program or library"
    JSON = "a JSON file"
    TEXT = "a text file"
    UNKNOWN = "a file of no known format"
    SPECIAL = "not a regular file"
    FOLDER = "a folder"
    MISSING = "missing"


CHECKPOINTS = frozenset(
    {
        *(Kind.HDF5, Kind.KERAS_ZIP, Kind.KERAS_FOLDER, Kind.KERAS_SHARDS),
        *(Kind.SAVED_MODEL, Kind.TF_CHECKPOINT, Kind.FROZEN_GRAPH, Kind.TFLITE),
        *(Kind.ONNX, Kind.TORCH, Kind.TORCH_EXPORT, Kind.SAFETENSORS),
    }
)

_MAGIC = [
    (re.compile(pattern, re.DOTALL), kind)
    for pattern, kind in [
        (rb"version https://(git-lfs|hawser)", Kind.LFS_POINTER),
        (rb"....TFL3", Kind.TFLITE),
        (rb"L119547037146038801333356L\n", Kind.TORCH),
        (rb"\x93NUMPY", Kind.NUMPY),
        (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\x00|MM\x00\*|BM....\x00{4}", Kind.IMAGE),
        (rb"RIFF|fLaC|OggS|ID3[\x02-\x04]|....ftyp", Kind.AUDIO),
        (rb"\([dl]p\d+\n|c[a-z_][\w.]*\n\w+\n[p(]|\}q\x00", Kind.PICKLE),
        (rb"%PDF-", Kind.PDF),
        (rb"\x7fELF|MZ\x90\x00|\xcf\xfa\xed\xfe", Kind.PROGRAM),
        (rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar", Kind.COMPRESSED),
        (rb"....\x00{4}\{\s*\"", Kind.SAFETENSORS),
        # ir_version, then the tag of another field of ModelProto.
        (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42\x72]", Kind.ONNX),
        # A NodeDef: its name, and soon afterwards its op.
        (rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x01-\x7f][\w./>-]+\x12[\x01-\x40][A-Z_]", Kind.FROZEN_GRAPH),
    ]
]


def kind_of(path: Path) -> Kind:
    """Raises OSError for a file that can't be read."""
    if path.is_dir():
        return _kind_of_folder(path)
    if not path.exists():
        return Kind.TF_CHECKPOINT if index_of(path).is_file() else Kind.MISSING
    if not path.is_file():
        return Kind.SPECIAL
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        file.seek(max(0, path.stat().st_size - len(TABLE_MAGIC)))
        tail = file.read()
    if not head:
        return Kind.EMPTY
    if any(head[start:].startswith(HDF5_MAGIC) for start in (0, 512, 1024, 2048, 4096)):
        return Kind.HDF5
    if tail == TABLE_MAGIC:
        return Kind.TF_CHECKPOINT
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _kind_of_zip(path)
    if re.match(rb"\x80[\x02-\x05]", head) and head[8:9] != b"{":
        return Kind.TORCH if TORCH_MAGIC in head[:32] else Kind.PICKLE
    if not head.strip(b"\x00"):
        return Kind.ZEROS
    return next((kind for pattern, kind in _MAGIC if pattern.match(head)), None) or _kind_of_text(path, head)


def index_of(prefix: Path) -> Path:
    """The file that makes `prefix` a TensorFlow checkpoint."""
    return prefix.parent / f"{prefix.name}.index"


def _kind_of_folder(folder: Path) -> Kind:
    if any((folder / name).is_file() for name in SAVED_MODEL_FILES):
        return Kind.SAVED_MODEL
    if (folder / "config.json").is_file() and (folder / "metadata.json").is_file():
        return Kind.KERAS_FOLDER
    return Kind.FOLDER


def _kind_of_zip(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return Kind.BROKEN_ZIP
    if "config.json" in names or "model.weights.h5" in names:
        return Kind.KERAS_ZIP
    if any(name.rpartition("/")[2] == "data.pkl" for name in names):
        return Kind.TORCH
    if any(name.rpartition("/")[2] in ("archive_format", "serialized_exported_program.json") for name in names):
        return Kind.TORCH_EXPORT
    return Kind.NUMPY if names and all(name.endswith(".npy") for name in names) else Kind.ZIP


def _kind_of_text(path: Path, head: bytes) -> Kind:
    is_wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = head.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").lstrip()
    if re.search(r"[\x00-\x08\x0e-\x1a]", text):
        return Kind.UNKNOWN
    if re.match(r"<(!doctype html|html|head|body|!--|\?xml.*<html)", text, re.IGNORECASE | re.DOTALL):
        return Kind.HTML
    if re.match(r"node\s*:?\s*\{\s*name\s*:", text):
        return Kind.FROZEN_GRAPH
    if not text.startswith(("{", "[", '"{')):
        return Kind.TEXT
    if '"weight_map"' in text and ".weights.h5" in text:
        return Kind.KERAS_SHARDS
    return Kind.ARCHITECTURE if _is_architecture(path) else Kind.JSON


def _is_architecture(path: Path) -> bool:
    if path.stat().st_size > MAX_JSON_BYTES:
        return False
    try:
        document = json.loads(path.read_bytes())
        return bool(document["class_name"] != "Tokenizer" and document["config"])
    except (ValueError, RecursionError, TypeError, KeyError):
        return False
