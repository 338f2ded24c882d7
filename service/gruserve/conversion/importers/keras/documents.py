"""JSON from a checkpoint, read within limits, and the one way in which a file that fails is reported."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gruserve.checkpoints.content import MAX_JSON_BYTES, Kind, kind_of
from gruserve.errors import Refusal

MAX_JSON_DEPTH = 100
# Only a failed checksum, or a container that breaks its own rules, shows damage. TensorFlow and h5py say so in words.
_SIGNS_OF_DAMAGE = re.compile(
    r"^(BadZipFile|EOFError|DecodeError|DataLossError):|while decompressing"
    r"|truncated file|(wrong|bad|file) [\w -]*signature|checksum|addr overflow"
)


class Unreadable(Exception):
    """Why the file being read can't be used, as the end of a sentence about it. The file may well be whole."""


class Damaged(Unreadable):
    """The same, where it is established that the file is not as it was written."""


@contextmanager
def reading(file: Path, way_out: str = "save the model again, as a whole") -> Iterator[None]:
    """A parser can fail in any way at all; each becomes a refusal that names the file."""
    try:
        yield
    except Refusal:
        raise
    except Damaged as error:
        raise Refusal(f"{file} {error}; copy it again, or {way_out}") from error
    except Unreadable as error:
        raise Refusal(f"{file} {error}; {way_out}") from error
    except Exception as error:
        problem = f"it lacks {error}" if type(error) is KeyError and len(str(error)) < 40 else str(error)[:300]
        problem = problem or type(error).__name__
        if _SIGNS_OF_DAMAGE.search(f"{type(error).__name__}: {error}"):
            raise Refusal(f"{file} is damaged or truncated ({problem}); copy it again, or {way_out}") from error
        raise Refusal(f"{file} is not in a form that gruserve can read ({problem}); {way_out}") from error


def parse_json(text: bytes | str) -> Any:
    if len(text) > MAX_JSON_BYTES:
        raise Unreadable(f"holds JSON larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")
    too_deep = Unreadable(f"holds JSON nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Damaged(f"holds broken JSON ({error})") from error
    level = [document]
    for _ in range(MAX_JSON_DEPTH):
        level = [child for item in level for child in _children(item) if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return document


def read_architecture(file: Path) -> dict[str, Any]:
    with reading(file, "give --architecture the output of model.to_json(), or FILE.py:FUNCTION"):
        kind = kind_of(file)
        if kind not in (Kind.ARCHITECTURE, Kind.JSON, Kind.TEXT):
            raise Unreadable(f"is {kind.value}, not an architecture in JSON")
        with file.open("rb") as stream:
            document = parse_json(stream.read(MAX_JSON_BYTES + 1))
        # json.dump(model.to_json(), file) encodes it twice.
        return as_model_entry(parse_json(document) if isinstance(document, str) else document)


def as_model_entry(document: Any) -> dict[str, Any]:
    """Accepts the bare result of `get_config()` too."""
    if isinstance(document, dict) and isinstance(document.get("class_name"), str) and "config" in document:
        if document["class_name"] != "Tokenizer":
            return document
    elif isinstance(document, dict) and "layers" in document:
        return {"class_name": "Functional" if "input_layers" in document else "Sequential", "config": document}
    elif isinstance(document, list) and document and all(isinstance(item, dict) for item in document):
        return {"class_name": "Sequential", "config": document}
    raise Unreadable("holds JSON that is not a Keras architecture")


def _children(item: Any) -> Any:
    return item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
