"""Reads what PyTorch saves as data, with no PyTorch: zip and legacy checkpoints, and safetensors."""

import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gruserve.bundle import Array
from gruserve.checkpoints.pickles import Name, PickledObject, Unpickler, Unreadable, bytes_of, parsing
from gruserve.errors import Refusal

MAX_BYTES = 2**31
MAX_MEMBERS = 100_000
MAX_TEXT_BYTES = 64 * 2**20
QUANTIZED = (
    "is quantized, and only floating-point weights can be converted exactly; give the model from before quantization"
)
_MAGIC = 0x1950A86A20F9469CFC6C
_QUANTIZED_NAME = re.compile(r"(__torch__\.)?torch\.(.*\.quantiz(ed|ation)\.|QU?Int|_utils\._rebuild_qtensor)")
_BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
# As NumPy and PyTorch call each type, as a storage's class does, as safetensors does, and its number in a .pt2.
_TYPES = [
    ("uint8", "Byte", "U8", 1), ("int8", "Char", "I8", 2), ("int16", "Short", "I16", 3), ("int32", "Int", "I32", 4),
    ("int64", "Long", "I64", 5), ("float16", "Half", "F16", 6), ("float32", "Float", "F32", 7),
    ("float64", "Double", "F64", 8), ("complex64", "ComplexFloat", "C64", 10), ("complex128", "ComplexDouble", 11),
    ("bool", "Bool", "BOOL", 12), (_BFLOAT16.name, "BFloat16", "BF16", 13), ("uint8", "Untyped"),
    ("uint16", "U16", 28), ("uint32", "U32"), ("uint64", "U64"),
]  # fmt: skip
DTYPES: dict[Any, np.dtype[Any]] = {alias: np.dtype(str(aliases[0])) for aliases in _TYPES for alias in aliases}


class Form(Enum):
    PICKLE = "PyTorch state dict"
    SAFETENSORS = "safetensors"
    SCRIPT = "TorchScript"
    EXPORT = "torch.export archive"


@dataclass(eq=False)
class Storage:
    """In the legacy format, the data follows the pickle. start: where this view of another storage begins."""

    dtype: np.dtype[Any]
    read: Callable[[], Any]
    start: int = 0


@dataclass(eq=False, repr=False)
class StoredTensor(PickledObject):
    """Offset and strides count elements."""

    storage: Storage | None = None
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_parameter: bool = False

    def __post_init__(self) -> None:
        numbers = [self.offset, *self.shape, *self.strides]
        if len(numbers) > 65 or not all(type(number) is int and 0 <= number < 2**62 for number in numbers):
            raise ValueError("a tensor has an impossible shape")
        if not isinstance(self.storage, Storage | None):
            raise ValueError("a tensor has no storage")

    def array(self) -> Array:
        """A view, which NumPy checks against the storage's bounds."""
        if self.storage is None:
            raise Unreadable("holds a tensor without values, as on the meta device; save the trained model")
        with parsing("PyTorch checkpoint"):
            dtype, size = self.storage.dtype, self.storage.dtype.itemsize
            if not math.prod(self.shape):
                return np.zeros(self.shape, dtype)
            strides = [stride * size for stride in self.strides]
            return np.ndarray(
                self.shape, dtype, self.storage.read(), (self.storage.start + self.offset) * size, strides
            )


def stored_tensor(storage: Storage | None, offset: int, shape: Any, strides: Any = None) -> StoredTensor:
    if strides is None:
        strides = np.empty(shape, np.dtype([])).ndim * [1]
        for axis in reversed(range(len(strides) - 1)):
            strides[axis] = strides[axis + 1] * shape[axis + 1]
    return StoredTensor("torch.Tensor", (), storage=storage, offset=offset, shape=tuple(shape), strides=tuple(strides))


class Archive:
    """A zip file whose members lie in one folder, or at its top. Each is read once."""

    def __init__(self, data: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(data))
        members = self._zip.infolist()
        if len(members) > MAX_MEMBERS:
            raise Unreadable(f"holds more files than the limit of {MAX_MEMBERS:,}")
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise Unreadable(f"unpacks to more than the limit of {MAX_BYTES} bytes")
        if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise Unreadable("packs its files by another method than deflate")
        # PyTorch can be told to write zeros in place of checksums.
        for member in members if not any(member.CRC for member in members) else ():
            del member.CRC
        is_in_folder = all("/" in member.filename for member in members)
        self.members = {m.filename.partition("/")[2] if is_in_folder else m.filename: m for m in members}
        self._read: dict[str, bytes] = {}
        if "byteorder" in self.members and self.read("byteorder") != b"little":
            raise Unreadable("was saved on a big-endian machine; load and save it on a little-endian one")

    def read(self, name: str) -> bytes:
        if name not in self._read:
            if name not in self.members:
                raise Unreadable(f"is damaged: it lacks {name[:100]!r}")
            try:
                with self._zip.open(self.members[name]) as member:
                    self._read[name] = member.read(self.members[name].file_size + 1)
            except (zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
                raise Unreadable(f"is damaged: {name!r} doesn't match its checksum or header ({error})") from error
        return self._read[name]

    def text(self, name: str) -> str:
        if name in self.members and self.members[name].file_size > MAX_TEXT_BYTES:
            raise Unreadable(f"holds a {name} larger than the limit of {MAX_TEXT_BYTES} bytes")
        return self.read(name).decode()

    def unpickle(self, stem: str) -> Any:
        return _Reader(io.BytesIO(self.read(f"{stem}.pkl")), lambda key: self.read(f"{stem}/{key}")).run()


@dataclass(frozen=True)
class Checkpoint:
    """content: plain containers of StoredTensors and PickledObjects."""

    form: Form
    content: Any
    archive: Archive | None = field(default=None, repr=False)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        with parsing("PyTorch checkpoint"):
            yield
    except zipfile.BadZipFile as error:
        raise Refusal(f"{file} is damaged ({error}); copy or save it again") from error
    except Unreadable as error:
        raise Refusal(f"{file} {error}{'' if '; ' in str(error) else '; copy or save it again'}") from error


def read_checkpoint(file: Path) -> Checkpoint:
    with reading(file):
        if file.stat().st_size > MAX_BYTES:
            raise Unreadable(f"is larger than the limit of {MAX_BYTES} bytes; save the weights alone")
        data = file.read_bytes()
        if not data.startswith(b"PK\x03\x04"):
            is_safetensors = data[8:9] == b"{"
            return Checkpoint(
                *((Form.SAFETENSORS, _safetensors(data)) if is_safetensors else (Form.PICKLE, load(data)))
            )
        archive = Archive(data)
        if "data.pkl" not in archive.members:
            return Checkpoint(Form.EXPORT, _exported_weights(archive), archive)
        return Checkpoint(
            Form.SCRIPT if "constants.pkl" in archive.members else Form.PICKLE, archive.unpickle("data"), archive
        )


def load(data: bytes) -> Any:
    """What torch.save or pickle.dump wrote."""
    if data.startswith(b"PK\x03\x04"):
        return Archive(data).unpickle("data")
    stream, stored = io.BytesIO(data), dict[str, memoryview]()
    reader = _Reader(stream, stored.__getitem__)
    if (first := reader.run()) != _MAGIC:
        return first
    _, _, content, keys = (reader.run() for _ in range(4))
    at = stream.tell()
    for key in map(_text, keys):
        end = at + 8 + int.from_bytes(data[at : at + 8], "little") * reader.item_sizes[key]
        if end > len(data):
            raise ValueError("its tensors are cut short")
        stored[key], at = memoryview(data)[at + 8 : end], end
    return content


def _text(key: Any) -> str:
    return "".join([key])


class _Reader(Unpickler):
    def __init__(self, stream: io.BytesIO, read_storage: Callable[[str], Any]) -> None:
        super().__init__(stream)
        self._read_storage = read_storage
        self.item_sizes: dict[str, int] = {}

    def named(self, path: str) -> Name:
        if _QUANTIZED_NAME.match(path):
            raise Unreadable(QUANTIZED)
        return Name(path)

    def persistent(self, key: Any) -> Any:
        if isinstance(key, str):  # Protocol 0 writes the tuple as text.
            kind, name = re.findall(r"<class '([\w.]+)'>, '(\w+)'", key[:1000])[0]
            key = "storage", self.named(kind), name
        if key[0] == "module":
            return key[1]
        dtype, name = DTYPES[key[1].path.rpartition(".")[2].removesuffix("Storage")], _text(key[2])
        self.item_sizes[name] = dtype.itemsize
        return Storage(dtype, lambda: self._read_storage(name), int(key[5][1]) if key[5:] and key[5] else 0)

    def called(self, path: str, args: tuple[Any, ...]) -> Any:
        match path.removeprefix("torch.") if path.startswith("torch.") else "":
            case "_utils._rebuild_tensor" | "_utils._rebuild_tensor_v2" if not args[6:7] or not args[6]:
                return stored_tensor(*args[:4])
            case "_utils._rebuild_tensor_v3" if (dtype := DTYPES.get(args[6].path.removeprefix("torch."))) is not None:
                return stored_tensor(Storage(dtype, args[0].read), *args[1:4])
            case "_utils._rebuild_meta_tensor_no_storage":
                return stored_tensor(None, 0, args[1])
            case "_utils._rebuild_parameter" | "_utils._rebuild_parameter_with_state" | "nn.parameter.Parameter" if (
                args and isinstance(args[0], StoredTensor)
            ):
                args[0].is_parameter = True
                return args[0]
            case "_tensor._rebuild_from_type_v2":
                return self._call(args[0], args[2])
            case "storage._load_from_bytes":
                return load(bytes_of(args[0]))
            case name if name.startswith("jit._pickle."):  # These only tell TorchScript the type of a container.
                return args[0]
        return super().called(path, args)


def _safetensors(data: bytes) -> dict[str, StoredTensor]:
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), MAX_TEXT_BYTES):
        raise ValueError("its header is cut short, or too large")

    def tensor(entry: dict[str, Any]) -> StoredTensor:
        begin, end = (start + int(offset) for offset in entry["data_offsets"])
        dtype, found = DTYPES[entry["dtype"]], stored_tensor(None, 0, entry["shape"])
        if not start <= begin <= end <= len(data) or end - begin != math.prod(found.shape) * dtype.itemsize:
            raise ValueError("its tensors are cut short")
        found.storage = Storage(dtype, lambda: memoryview(data)[begin:end])
        return found

    return {name: tensor(entry) for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}


def _exported_weights(archive: Archive) -> dict[str, Any]:
    """Weights and constants: one checkpoint of each until PyTorch 2.8, and then a file for each tensor."""
    if any(name.startswith("data/aotinductor/") for name in archive.members):
        raise Unreadable("holds a compiled library, which is never loaded; give the file that torch.export.save wrote")
    found: dict[str, Any] = {}
    for name in archive.members:
        if re.fullmatch(r"serialized_(state_dict|constants)\.(pt|json)|data/(weights|constants)/model\.pt", name):
            found |= load(archive.read(name)) if archive.read(name) else {}
        elif re.fullmatch(r"data/\w+/model_\w+_config\.json", name):
            for key, entry in json.loads(archive.text(name))["config"].items():
                data, meta = archive.read(f"{name.rpartition('/')[0]}/{entry['path_name']}"), entry["tensor_meta"]
                if entry["use_pickle"]:
                    found[key] = load(data)
                    continue
                shape, strides = ([size["as_int"] for size in meta[part]] for part in ("sizes", "strides"))
                storage = Storage(DTYPES[meta["dtype"]], data.__bytes__)
                found[key] = stored_tensor(storage, meta["storage_offset"]["as_int"], shape, strides)
    return found
