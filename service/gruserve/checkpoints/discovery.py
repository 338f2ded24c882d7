"""Finds the models under a path, and the files that make up each. Light enough for the server to import."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from gruserve.bundle import is_bundle
from gruserve.checkpoints.content import CHECKPOINTS, SAVED_MODEL_FILES, Kind, index_of, kind_of
from gruserve.errors import Refusal

MAX_DEPTH = 3
TRITON_CONFIG = "config.pbtxt"
MLFLOW_FILE = "MLmodel"
# What servers write is never a model, wherever it lies. Every bundle directory holds this folder.
BUNDLE_DIR_MARK = ".served"
STATE_FILE_PREFIX = "sessions.sqlite"
# A damaged file's content says nothing, so only its name can show that it was meant as a model.
MODEL_SUFFIXES = frozenset(
    {".h5", ".hdf5", ".hdf", ".keras", ".onnx", ".pb", ".pt", ".pth", ".safetensors", ".tflite", ".index", ".ckpt"}
)
_TEMPORARY = re.compile(r"^[.~#]|^__(pycache__|MACOSX)$|(~|\.(tmp|temp|part|partial|crdownload|swp|bak))$", re.I)
_TF_COMPANION = re.compile(r"\.(data-\d+-of-\d+|meta)$")
_KERAS_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5")


def find_models(path: Path) -> dict[str, Path]:
    """Each model's checkpoint or bundle, by the model's name. A folder without models gives none."""
    if _kind(path) is Kind.MISSING:
        raise Refusal(f"{path} does not exist; give a checkpoint, a bundle or a folder of them")
    if is_bundle(path) or _kind(path) is not Kind.FOLDER or _latest_tf_checkpoint(path) or _is_half_a_saved_model(path):
        return {name_of(path): path}
    if whole := _mlflow_checkpoint(path):
        return {name_of(path): whole}
    if (numbered := numbered_in(path)) and is_one_model(path):
        return {name_of(path): numbered[max(numbered)]}
    named: defaultdict[str, list[Path]] = defaultdict(list)
    for name, checkpoint in _models_in(path, MAX_DEPTH):
        named[name].append(checkpoint)
    named.update({name: _originals(rivals) for name, rivals in named.items()})
    return {
        name if len(rivals) == 1 else "-".join(checkpoint.relative_to(path).parts): checkpoint
        for name, rivals in sorted(named.items())
        for checkpoint in rivals
    }


def is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal() and len(name) < 20


def numbered_in(folder: Path) -> dict[int, Path]:
    """The versions of a model, as Triton and TF Serving lay them out. A folder of several stands for itself."""
    found = {}
    for entry in _entries(folder):
        if is_number(entry.name) and entry.is_dir():
            inside = [checkpoint for _, checkpoint in _as_one(entry) or _models_in(entry, MAX_DEPTH - 1)]
            if originals := _originals(inside):
                found[int(entry.name)] = originals[0] if len(originals) == 1 else entry
    return dict(sorted(found.items()))


def is_one_model(home: Path) -> bool:
    """Whether a folder with numbered ones holds no other model."""
    return (home / TRITON_CONFIG).exists() or not _models_in(home, MAX_DEPTH, with_numbered=False)


def home_of(checkpoint: Path) -> Path | None:
    """The folder of the model, if the checkpoint lies in one of its numbered ones."""
    places = [checkpoint, *checkpoint.parents][: MAX_DEPTH + 1]
    return next((place.parent for place in places if is_number(place.name) and place.is_dir()), None)


def name_of(checkpoint: Path) -> str:
    if checkpoint.is_dir():
        return checkpoint.resolve().name if checkpoint.name in ("", "..") else checkpoint.name
    return checkpoint.stem.removesuffix(".weights").removesuffix(".ckpt") or checkpoint.name


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints that `folder` stands for: itself if it is one, else those that it holds."""
    if _kind(folder) is not Kind.FOLDER:
        return [folder]
    if latest := _latest_tf_checkpoint(folder) or _mlflow_checkpoint(folder):
        return [latest]
    return _originals([checkpoint for _, checkpoint in _models_in(folder, MAX_DEPTH)])


def files_of(checkpoint: Path) -> list[Path]:
    """Every file whose change could change the model."""
    if checkpoint.is_dir():
        return _model_files_under(checkpoint, depth=8)
    kind = _kind(checkpoint)
    if kind is Kind.TF_CHECKPOINT or checkpoint.suffix == ".index":
        prefix = tf_prefix(checkpoint).name
        pattern = re.escape(prefix) + r"\.(index|data-\d+-of-\d+)"
    elif kind is Kind.KERAS_SHARDS:
        pattern = re.escape(name_of(checkpoint)) + r"_\d{5}\.weights\.h5"
    elif kind is Kind.ONNX:
        pattern = f"({re.escape(checkpoint.name)}|{re.escape(checkpoint.stem)})[._]data"
    else:
        return [checkpoint]
    companions = [entry for entry in _entries(checkpoint.parent) if re.fullmatch(pattern, entry.name)]
    return sorted({*companions, *([checkpoint] if checkpoint.exists() else [])})


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def digest_of(files: Iterable[Path], base: Path, salt: str = "") -> str:
    """Of the files' content and their names below `base`, so that it is the same wherever they are mounted."""
    digest = hashlib.sha256(salt.encode())
    for file in files:
        name = file.relative_to(base).as_posix() if file.is_relative_to(base) else file.name
        digest.update(name.encode(errors="surrogatepass") + b"\0")
        if file.is_file():
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def tf_prefix(checkpoint: Path) -> Path:
    """A TensorFlow checkpoint's prefix, given that or one of its files."""
    if index_of(checkpoint).is_file():
        return checkpoint
    return checkpoint.with_name(_TF_COMPANION.sub("", checkpoint.name).removesuffix(".index"))


def _models_in(folder: Path, depth: int, with_numbered: bool = True) -> list[tuple[str, Path]]:
    found: list[tuple[str, Path]] = []
    for entry in _entries(folder):
        if not entry.is_dir():
            if _is_model_file(entry):
                found.append((name_of(entry), entry))
        elif is_number(entry.name) and not with_numbered:
            continue
        elif whole := _as_one(entry):
            found += whole
        elif depth > 1 and (numbered := numbered_in(entry)):
            found += [(entry.name, numbered[max(numbered)]), *_models_in(entry, depth - 1, with_numbered=False)]
        elif depth > 1:
            inner = _models_in(entry, depth - 1)
            originals = _originals([checkpoint for _, checkpoint in inner])
            found.extend([(entry.name, originals[0])] if len(originals) == 1 else inner)
    return found


def _as_one(folder: Path) -> list[tuple[str, Path]]:
    """Nothing, unless the folder as a whole is one model."""
    if is_bundle(folder) or _kind(folder) is not Kind.FOLDER or _is_half_a_saved_model(folder):
        return [(folder.name, folder)]
    inside = _latest_tf_checkpoint(folder) or _mlflow_checkpoint(folder)
    return [(folder.name, inside)] if inside else []


def _mlflow_checkpoint(folder: Path) -> Path | None:
    """Where MLflow's Keras, TensorFlow, PyTorch and ONNX flavours put theirs. Other files there are no models."""
    if not os.path.isfile(folder / MLFLOW_FILE):  # noqa: PTH113 (Path.is_file raises if the folder can't be read)
        return None
    places = [*_entries(folder / "data"), *(folder / name for name in ("model.onnx", "tf2model", "tfmodel"))]
    return next(
        (each for each in places if each.exists() and (_kind(each) in CHECKPOINTS or _is_model_file(each))), None
    )


def _originals(rivals: list[Path]) -> list[Path]:
    """A `.pt2` beside another checkpoint is taken for its export, and changes no model's name."""
    return [each for each in rivals if len(rivals) == 1 or _kind(each) is not Kind.TORCH_EXPORT] or rivals


def _is_model_file(file: Path) -> bool:
    shard = _KERAS_SHARD.fullmatch(file.name)
    if _TF_COMPANION.search(file.name) or (shard and file.with_name(f"{shard[1]}.weights.json").is_file()):
        return False
    return file.suffix.lower() in MODEL_SUFFIXES or _kind(file) in CHECKPOINTS


def _is_half_a_saved_model(folder: Path) -> bool:
    has_variables = index_of(folder / "variables" / "variables").is_file()
    return has_variables and not any((folder / name).exists() for name in SAVED_MODEL_FILES)


def _latest_tf_checkpoint(folder: Path) -> Path | None:
    """The one that TensorFlow's `checkpoint` file names, if the folder holds nothing but such checkpoints."""
    try:
        if not (folder / "checkpoint").is_file():
            return None
        with (folder / "checkpoint").open("rb") as file:
            latest = re.match(rb'model_checkpoint_path: *"(?:.*[/\\])?(.+)"', file.read(4096))
    except OSError:
        return None
    others = [entry for entry in _entries(folder) if entry.suffix != ".index" and _is_model_file(entry)]
    if latest is None or others:
        return None
    index = index_of(folder / latest[1].decode("unicode_escape", "replace").encode("latin-1").decode(errors="replace"))
    return index if index.is_file() else None


def _model_files_under(folder: Path, depth: int) -> list[Path]:
    files = []
    for entry in _entries(folder):
        if entry.is_file():
            files.append(entry)
        elif depth:
            files.extend(_model_files_under(entry, depth - 1))
    return files


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not _is_passed_over(entry))
    except OSError:
        return []


def _is_passed_over(entry: Path) -> bool:
    name = entry.name
    return (
        bool(_TEMPORARY.search(name)) or name.startswith(STATE_FILE_PREFIX) or os.path.lexists(entry / BUNDLE_DIR_MARK)
    )


def _kind(path: Path) -> Kind:
    try:
        return kind_of(path)
    except OSError:
        return Kind.UNKNOWN
