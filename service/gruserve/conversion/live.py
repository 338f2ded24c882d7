"""Converts a model that is in memory, from the script that trained it."""

import inspect
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from gruserve.conversion.convert import Report, StrPath, check_format_names, write_bundle
from gruserve.conversion.frameworks import Framework, NeedsFramework, in_this_process
from gruserve.conversion.importers.detect import import_checkpoint
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow.user_objects import is_keras_3, is_users, keras_of
from gruserve.conversion.importers.user_code import module_name
from gruserve.conversion.output_folder import staged
from gruserve.errors import Refusal
from gruserve.processing.model_toml import FILE_NAME, ModelToml, from_document


def export(
    model: Any,
    example: Any,
    output: StrPath,
    *,
    features: Sequence[str] | None = None,
    scaler: Any = None,
    tokenizer: Mapping[str, Any] | None = None,
    vocabulary: Any = None,
    missing: str | float | Sequence[float] | None = None,
    output_features: Sequence[str] | None = None,
    output_scaler: Any = None,
    labels: Sequence[str] | None = None,
    threshold: float | None = None,
    window: int | None = None,
    inputs: Mapping[str, Mapping[str, Any]] | None = None,
    outputs: Mapping[str, Mapping[str, Any]] | None = None,
    generate: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    formats: Sequence[str] = (),
) -> Report:
    """Converts a PyTorch module or a Keras model to a bundle in the folder `output`, and leaves the model as it was.

    example: one argument of the model, or a tuple of them. A Keras model that has been built needs none.
    The keywords are those of `model.toml`. Where that names a file, a fitted scaler or tokenizer will do as well.
    inputs, outputs: a table for each tensor, by its name, where the model has several.
    state: for each input that holds state, the output that feeds it next time.
    """
    check_format_names(formats)
    document = {
        "window": window,
        "input": {
            "features": features,
            "scaler": scaler,
            "tokenizer": tokenizer,
            "vocabulary": vocabulary,
            "missing": missing,
        },
        "output": {"features": output_features, "scaler": output_scaler, "labels": labels, "threshold": threshold},
        "generate": generate,
        "inputs": inputs,
        "outputs": outputs,
        "convert": {"state": state},
    }
    with tempfile.TemporaryDirectory(prefix="gruserve-") as name:
        scratch = Path(name)
        tables = {key: table for key, table in _as_toml(document, scratch).items() if table != {}}
        toml = replace(from_document(ModelToml(scratch / FILE_NAME, title="export"), tables), is_blank=False)
        request = Request(Path("the model"), state_pairs=tuple(toml.convert.state.items()))
        with _importer(model, example, scratch) as importer, staged(Path(output), scratch, []) as (folder, notes):
            try:
                manifest, checks = write_bundle(request, toml, tuple(formats), folder, importer)
            except NeedsFramework:
                raise Refusal("the model needs Keras 2 and Keras 3 at once; build it with one of them") from None
            except Refusal as refusal:
                raise type(refusal)(str(refusal).replace(f"{scratch}{os.sep}", "")) from refusal
    return Report(Path(output), manifest.version, tuple(checks), (*manifest.warnings, *notes))


def _as_toml(value: Any, scratch: Path, key: str = "") -> Any:
    """What a `model.toml` in `scratch` would hold."""
    if key == "vocabulary" and isinstance(value, Mapping):
        return {str(token): item.item() if hasattr(item, "item") else item for token, item in value.items()}
    if isinstance(value, Mapping):
        return {name: _as_toml(item, scratch, name) for name, item in value.items() if item is not None}
    if key in ("scaler", "file"):
        file = scratch / f"{key}{len(list(scratch.iterdir()))}"
        try:
            if isinstance(value, str | os.PathLike):
                shutil.copyfile(value, file)
            else:
                file.write_bytes(value.to_json().encode() if hasattr(value, "to_json") else pickle.dumps(value))
        except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
            raise Refusal(f"export: the {key} can't be read ({error})") from error
        return file.name
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        return [str(item) if key == "labels" else _as_toml(item, scratch) for item in value]
    return value


@contextmanager
def _importer(model: Any, example: Any, scratch: Path) -> Iterator[Callable[[Request], Imported]]:
    if keras := keras_of(model):
        with in_this_process(Framework.KERAS3 if is_keras_3(keras) else Framework.KERAS2):
            yield partial(_import_keras, model, example, scratch)
    elif "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from gruserve.conversion.importers.torch.converting import borrowed

        with in_this_process(Framework.TORCH), borrowed(model, example) as importer:
            yield importer
    else:
        kind = type(model).__name__
        raise Refusal(
            f"export takes a torch.nn.Module or a Keras model, not a {kind}; for a file, use convert_checkpoint"
        )


def _import_keras(model: Any, example: Any, scratch: Path, request: Request) -> Imported:
    """It is saved, and read as any checkpoint is. Its own classes and functions stand in for a file of code."""
    if not model.built:
        raise Refusal("the Keras model has no weights yet; train it, or load them, before export")
    objects: dict[str, Any] = {}
    for layer in model._flatten_layers():
        objects |= {type(layer).__name__: type(layer)} if is_users(layer) else {}
        objects |= {layer.name: layer.function} if type(layer).__name__ == "Lambda" else {}
        for name, value in vars(layer).items():
            if (
                name.endswith("activation")
                and inspect.isfunction(value)
                and "keras" not in value.__module__.partition(".")[0]
            ):
                objects[value.__name__] = value
    with _standing_in(
        scratch / "code.py", objects, build=lambda: model if example is None else (model, example)
    ) as code:
        if is_users(model):
            model.save_weights(file := scratch / ("model.weights.h5" if is_keras_3(keras_of(model)) else "model.h5"))
            return import_checkpoint(replace(request, source=file, architecture=code, function="build"))
        model.save(file := scratch / "model.keras")
        return import_checkpoint(replace(request, source=file, custom_objects=code if objects else None))


@contextmanager
def _standing_in(file: Path, objects: dict[str, Any], build: Callable[[], Any]) -> Iterator[Path]:
    """The file is never run. It holds the objects' source, since that is part of a version."""
    with file.open("w", encoding="utf-8") as stream:
        for name, thing in sorted(objects.items()):
            with suppress(OSError, TypeError):
                name = inspect.getsource(thing)
            stream.write(f"{name}\n")
    module = sys.modules[module_name(file)] = ModuleType(module_name(file))
    vars(module).update(CUSTOM_OBJECTS=objects, build=build)
    try:
        yield file
    finally:
        del sys.modules[module.__name__]
