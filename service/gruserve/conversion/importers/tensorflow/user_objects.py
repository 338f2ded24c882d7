"""The user's classes and functions, and the Keras that they were written for."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from gruserve.conversion.graph.saved import Era
from gruserve.conversion.importers.user_code import load_module
from gruserve.errors import Refusal

_KERAS_3_ONLY = re.compile(r"keras\.(ops|src|random)\b|from keras import .*\bops\b")


def load_custom_objects(file: Path | None, era: Era) -> dict[str, Any]:
    if file is None:
        return {}
    with written_for(era, file):
        objects = getattr(load_module(file), "CUSTOM_OBJECTS", None)
    if not isinstance(objects, dict) or not all(isinstance(key, str) for key in objects):
        raise Refusal(
            f"{file} defines no CUSTOM_OBJECTS; make it a dict keyed by class name, function name or Lambda layer name"
        )
    return objects


@contextmanager
def written_for(era: Era | None, file: Path) -> Iterator[None]:
    """Code from the time of Keras 2 means that by `import keras`, so it gets tf-keras under that name."""
    if era is None or era.major == 3 or not file.is_file() or _KERAS_3_ONLY.search(file.read_text(errors="replace")):
        yield
        return
    import_module("tf_keras")
    real = _take_modules("keras")
    old = {name.removeprefix("tf_"): module for name, module in sys.modules.items() if _is_in("tf_keras", name)}
    sys.modules.update({name.replace("keras.src.", "keras."): module for name, module in old.items()})
    sys.modules.update({name.replace("keras.api._v2.keras", "keras"): module for name, module in old.items()})
    sys.modules["keras"] = old["keras"]
    try:
        yield
    finally:
        _take_modules("keras")
        sys.modules.update(real)


def keras_of(thing: Any) -> Any | None:
    """The Keras package that a layer, or its class, belongs to."""
    packages = {
        base.__module__.partition(".")[0] for base in (thing if isinstance(thing, type) else type(thing)).__mro__
    }
    return next((import_module(name) for name in ("keras", "tf_keras") if name in packages), None)


def is_keras_3(keras: Any) -> bool:
    return bool(keras.__name__ == "keras")


def is_users(thing: Any) -> bool:
    return type(thing).__module__.partition(".")[0] not in ("keras", "tf_keras")


def _is_in(package: str, module: str) -> bool:
    return module.partition(".")[0] == package


def _take_modules(package: str) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_in(package, name)}
