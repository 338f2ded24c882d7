"""Runs the Python files that the user names. No other code is ever run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from gruserve.errors import GruserveError, Refusal


@contextmanager
def blamed_on(what: str, unless: type[Exception] = GruserveError) -> Iterator[None]:
    """Turns a failure of the user's code into a refusal that starts with `what`."""
    try:
        yield
    except (GruserveError, unless):
        raise
    except (Exception, SystemExit) as error:
        raise Refusal(f"{what} failed with {type(error).__name__}: {error}") from error


def module_name(file: Path) -> str:
    return f"gruserve_user_{sha256(bytes(file.absolute())).hexdigest()[:12]}"


def load_module(file: Path) -> ModuleType:
    """Runs `file` once. It may import its neighbours, and nothing is written beside it."""
    file = file.absolute()
    name = module_name(file)
    if name in sys.modules:
        return sys.modules[name]
    if not file.is_file():
        raise Refusal(f"{file} is not a file; name the Python file that defines the model")
    module = ModuleType(name)
    module.__file__ = str(file)
    sys.dont_write_bytecode = True
    # Last, so that a neighbour named like a library doesn't hide it.
    sys.path.append(str(file.parent))
    sys.modules[name] = module
    try:
        with blamed_on(f"running {file}"):
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except Refusal:
        del sys.modules[name]
        raise
    return module


def call_architecture(file: Path, function: str) -> tuple[Any, Any]:
    """The model that FILE.py:FUNCTION builds, and its example input or None."""
    build = getattr(load_module(file), function, None)
    if not callable(build):
        raise Refusal(f"{file} defines no function {function!r}; give --architecture FILE.py:FUNCTION")
    with blamed_on(f"calling {file}:{function} with no arguments"):
        built = build()
    if not isinstance(built, tuple):
        return built, None
    if len(built) != 2:
        raise Refusal(f"{file}:{function} returned {len(built)} values; return the model, or (model, example_input)")
    return built[0], built[1]


def source_digests(*files: Path) -> bytes:
    """Of each file that decides the answers, whatever its line endings."""
    sources = dict.fromkeys(source for file in files for source in _source_files(file))
    return b"".join(sha256(source.read_bytes().replace(b"\r\n", b"\n")).digest() for source in sources)


def _source_files(file: Path) -> list[Path]:
    """`file`, then the modules beside or below it that have been imported."""
    file = file.absolute()
    found = set()
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        stem = file.parent.joinpath(*name.split("."))
        if path in (f"{stem}.py", str(stem / "__init__.py")) and name.split(".")[0] != "gruserve":
            found.add(Path(path))
    return [file, *sorted(found - {file})]
