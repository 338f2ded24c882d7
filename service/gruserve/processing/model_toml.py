"""Finds and reads the `model.toml` of a checkpoint."""

import codecs
import difflib
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from gruserve.arguments import window_length
from gruserve.bundle.processing import Generate, Length, Side
from gruserve.checkpoints.discovery import MLFLOW_FILE, TRITON_CONFIG, home_of, is_one_model
from gruserve.errors import BadInput, Refusal
from gruserve.processing.triton_config import read_config

FILE_NAME = "model.toml"
MAX_BYTES = 256 * 2**20
# Of a SavedModel, and of an unzipped .keras file.
_OWN_PARTS = ("saved_model.pb", "metadata.json")

Numbers: TypeAlias = float | list[float]
Names: TypeAlias = Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
# Characters, a list, or a table: of ids by token, or {file = NAME}.
Entries: TypeAlias = str | list[Any] | dict[str, Any]


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ScalerTable(_Table, frozen=True):
    file: str | None = None
    input: str | None = None
    columns: Annotated[list[str | int], Meta(min_length=1)] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    min: Numbers | None = None
    max: Numbers | None = None
    range: tuple[float, float] | None = None


class TokenizerTable(_Table, frozen=True):
    file: str
    length: Length | Literal["any"]
    padding: Side = "pre"
    truncating: Side = "pre"


class InputTable(_Table, frozen=True):
    features: Names | None = None
    scaler: str | ScalerTable | None = None
    tokenizer: TokenizerTable | None = None
    vocabulary: Entries | None = None
    missing: Literal["previous"] | Numbers | None = None
    other_keys: bool | Names | None = None


class OutputTable(_Table, frozen=True):
    features: Names | None = None
    labels: Entries | None = None
    threshold: float | None = None
    scaler: str | ScalerTable | None = None


class ConvertTable(_Table, frozen=True):
    architecture: str | None = None
    custom_objects: str | None = None
    inputs: str | tuple[str, ...] = ()
    outputs: str | tuple[str, ...] = ()
    state: dict[str, Any] = {}


class _Document(_Table, frozen=True):
    format_version: Literal[1] = 1
    checkpoint: str = "*"
    window: Any = None
    default: bool = False
    generate: Generate | None = None
    convert: ConvertTable = msgspec.field(default_factory=ConvertTable)
    input: InputTable | None = None
    output: OutputTable | None = None
    inputs: dict[str, Any] = {}
    outputs: dict[str, Any] = {}


_TABLES: dict[str, type[Struct]] = {
    "": _Document,
    "convert": ConvertTable,
    "generate": Generate,
    "scaler": ScalerTable,
    "tokenizer": TokenizerTable,
    "input": InputTable,
    "output": OutputTable,
}


@dataclass(frozen=True)
class ModelToml:
    """`inputs` and `outputs` are by tensor name; None stands for `[input]` or `[output]`, the only one.

    convert: its files have absolute paths.
    is_blank: the file is there, but sets nothing.
    title: what messages call it, if not by its path.
    """

    path: Path = Path(FILE_NAME)
    convert: ConvertTable = field(default_factory=ConvertTable)
    window: int | None = None
    inputs: dict[str | None, InputTable] = field(default_factory=dict)
    outputs: dict[str | None, OutputTable] = field(default_factory=dict)
    is_blank: bool = False
    title: str = ""
    generate: Generate | None = None
    default: bool = False
    warnings: tuple[str, ...] = ()

    def mistake(self, key: str, problem: str) -> Refusal:
        return Refusal(f"{self.title or self.path}: {key}: {problem}")

    def locate(self, key: str, name: str) -> Path:
        file = _beside(self.path, name)
        if file is not None and not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name too long)
            raise self.mistake(key, f"there is no file {name!r} beside {self.path.name}")
        # In a download cache every file is a link, this one too, and all lead to one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if file is None or not any(map(file.resolve().is_relative_to, folders)):
            raise self.mistake(key, f"{name!r} is outside the folder; put the file beside {self.path.name}")
        return file

    def read(self, key: str, name: str) -> bytes:
        try:
            return _read_bytes(self.locate(key, name))
        except OSError as error:
            raise self.mistake(key, f"{name!r} can't be read ({error})") from error


def read_model_toml(checkpoint: Path, *, allow_code: bool = False) -> ModelToml:
    """Gives an empty one for a checkpoint that has none. Pairs of state may come from Triton's file instead."""
    toml = _own_model_toml(checkpoint, allow_code)
    if (config := _triton_config(checkpoint)) is None or not config.exists():
        return toml
    try:
        pairs, warnings = read_config(config, decode_text(_read_bytes(config)))
    except (OSError, ValueError) as error:
        raise Refusal(f"{config} can't be read ({error}); mend it, or remove it") from error
    return replace(
        toml, convert=msgspec.structs.replace(toml.convert, state=toml.convert.state or pairs), warnings=warnings
    )


def _triton_config(checkpoint: Path) -> Path | None:
    home = home_of(checkpoint.absolute())
    return home and home / TRITON_CONFIG


def _own_model_toml(checkpoint: Path, allow_code: bool) -> ModelToml:
    for path in _candidates(checkpoint):
        toml, parsed = ModelToml(path), _parse(path)
        document = _table(toml, "", parsed, _Document)
        if _is_for(checkpoint, path, document.checkpoint):
            return from_document(toml, parsed, allow_code)
        if not any(_is_for(other, path, document.checkpoint) for other in path.parent.iterdir() if other != path):
            raise toml.mistake("checkpoint", f"{document.checkpoint!r} matches nothing in this folder")
    return ModelToml()


def from_document(toml: ModelToml, parsed: dict[str, Any], allow_code: bool = False) -> ModelToml:
    document = _table(toml, "", parsed, _Document)
    inputs = _by_tensor(toml, "input", document.input, document.inputs, InputTable)
    outputs = _by_tensor(toml, "output", document.output, document.outputs, OutputTable)
    convert, is_blank = _located(toml, document.convert, allow_code), not _sets_anything(parsed)
    window, defaults = _window(toml, document.window), (document.generate, document.default)
    return ModelToml(toml.path, convert, window, inputs, outputs, is_blank, toml.title, *defaults)


def processing_files(checkpoint: Path) -> list[Path]:
    """The files beside a checkpoint that decide its answers, whether or not they exist yet. Never raises."""
    files = list(filter(None, [_triton_config(checkpoint)]))
    with suppress(Refusal, OSError, RecursionError):
        for path in _candidates(checkpoint):
            files.append(path)
            document = _parse(path)
            if _is_for(checkpoint, path, str(document.get("checkpoint", "*"))):
                return files + [file for name in _file_names(document) if (file := _beside(path, name))]
    return files


def names_a_file(entries: str) -> bool:
    """And is no string of characters."""
    return re.fullmatch(r"[^\n]*\w\.(json|txt|csv|tsv|vocab)", entries, re.IGNORECASE) is not None


def decode_text(data: bytes) -> str:
    """Windows editors and shells write a byte order mark, or UTF-16."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def closest(word: str, known: list[str]) -> str:
    """The end of a message about an unknown name."""
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known[:20])}"


def _candidates(checkpoint: Path) -> list[Path]:
    checkpoint = checkpoint.absolute()
    paths = [checkpoint.parent / f"{name}.{FILE_NAME}" for name in (checkpoint.name, checkpoint.stem)]
    if checkpoint.is_dir():
        inside = [entry for entry in sorted(checkpoint.glob("*")) if not entry.name.endswith(".toml")]
        paths += [checkpoint / f"{name}.{FILE_NAME}" for entry in inside for name in (entry.name, entry.stem)]
        paths.append(checkpoint / FILE_NAME)
    # A folder that only holds a checkpoint is a model of its own: its parent's file is about other models.
    if not checkpoint.is_dir() or any((checkpoint / part).exists() for part in _OWN_PARTS):
        paths.append(checkpoint.parent / FILE_NAME)
    if (checkpoint.parent.parent / MLFLOW_FILE).exists():
        paths.append(checkpoint.parent.parent / FILE_NAME)
    # One beside the numbered folders is for all of them.
    if (home := home_of(checkpoint)) and (home / FILE_NAME).exists() and is_one_model(home):
        paths.append(home / FILE_NAME)
    # A link whose file is gone must not pass for the absence of one.
    return [path for path in dict.fromkeys(paths) if path.is_file() or (path.is_symlink() and not path.exists())]


def _is_for(checkpoint: Path, path: Path, pattern: str) -> bool:
    if checkpoint.absolute() == path.parent:
        return True
    return any(fnmatchcase(name, pattern) for name in (checkpoint.name, checkpoint.stem))


def _beside(path: Path, name: str) -> Path | None:
    relative = Path(name.replace("\\", "/"))
    outside = relative.is_absolute() or ".." in relative.parts or "\0" in name or re.match(r"[A-Za-z]:", name)
    return None if outside else path.parent / relative


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise OSError(f"it is larger than {MAX_BYTES} bytes")
    return path.read_bytes()


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", decode_text(_read_bytes(path))))
    except UnicodeError as error:
        raise Refusal(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    except OSError as error:
        raise Refusal(f"{path} can't be read ({error.strerror or error})") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid TOML: {error}") from error


def _sets_anything(table: dict[str, Any]) -> bool:
    return any(
        _sets_anything(value) if isinstance(value, dict) else key != "checkpoint" for key, value in table.items()
    )


def _window(toml: ModelToml, value: Any) -> int | None:
    try:
        frames = 0 if value is None else window_length(value)
    except BadInput:
        raise toml.mistake("window", "expected a whole number of frames, or 0 or false for none") from None
    length: int | None = _table(toml, "window", frames or None, Length | None)
    return length


def _file_names(table: dict[str, Any]) -> list[str]:
    names = []
    for key, value in table.items():
        if isinstance(value, dict):
            names += _file_names(value)
        elif isinstance(value, str) and key in ("file", "scaler", "custom_objects", "architecture"):
            names.append(_split_function(value)[0])
        elif isinstance(value, str) and key in ("vocabulary", "labels") and names_a_file(value):
            names.append(value)
    return names


def _split_function(architecture: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.+):(\w+)", architecture)
    return (match[1], match[2]) if match else (architecture, None)


def _table(toml: ModelToml, prefix: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        key = (prefix + place.rstrip("`")).lstrip(".")
        if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
            table = _TABLES[place.rstrip("`").rpartition(".")[2]] if place else kind
            hint = closest(named[2], list(table.__struct_fields__))
            problem = f"unknown key; {hint}" if "unknown" in named[1] else "this key is required"
            key = f"{key}.{named[2]}".lstrip(".")
        elif key.endswith("tokenizer"):
            problem = 'expected a table, such as {file = "tokenizer.json", length = 100}'
        problem = problem.replace(" | null", "").replace("object", "table").replace("Invalid enum", "invalid")
        raise toml.mistake(key, problem[0].lower() + problem[1:]) from error


def _by_tensor(toml: ModelToml, key: str, only: Any, named: dict[str, Any], kind: type[Any]) -> dict[str | None, Any]:
    if only is not None and named:
        raise toml.mistake(key, f"give either [{key}] or [{key}s.NAME], not both")
    for name, value in named.items():
        if not isinstance(value, dict):
            raise toml.mistake(f"{key}s.{name}", f"expected a table; write [{key}] or [{key}s.NAME] above this key")
    tables: dict[str | None, Any] = {name: _table(toml, f"{key}s.{name}", value, kind) for name, value in named.items()}
    return tables if only is None else {None: only}


def _located(toml: ModelToml, table: ConvertTable, allow_code: bool) -> ConvertTable:
    def locate(key: str, name: str, is_code: bool) -> Path:
        if is_code and not allow_code:
            raise toml.mistake(key, f"{name!r} is code, and converting would run it; pass --allow-code if you trust it")
        return toml.locate(key, name)

    architecture = custom_objects = None
    if table.architecture is not None:
        name, function = _split_function(table.architecture)
        file = locate("convert.architecture", name, function is not None or name.lower().endswith(".py"))
        architecture = f"{file}:{function}" if function else str(file)
    if table.custom_objects is not None:
        custom_objects = str(locate("convert.custom_objects", table.custom_objects, is_code=True))
    for name, output in table.state.items():
        if not isinstance(output, str):
            raise toml.mistake(f"convert.state.{name}", "expected the name of the output that holds the next state")
    return msgspec.structs.replace(table, architecture=architecture, custom_objects=custom_objects)
