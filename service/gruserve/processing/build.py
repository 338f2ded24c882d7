"""Checks a `model.toml` against a model, and reads the files that it names."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec
import numpy as np

from gruserve.bundle import Signature, Tensor
from gruserve.bundle.axes import feature_count, frame_axis
from gruserve.bundle.processing import (
    InputProcessing,
    OutputProcessing,
    Processing,
    StringLookup,
    TextVectorizer,
    Tokenizer,
)
from gruserve.checkpoints.pickles import Unreadable
from gruserve.processing.model_toml import (
    Entries,
    InputTable,
    ModelToml,
    Numbers,
    OutputTable,
    ScalerTable,
    TokenizerTable,
    closest,
    decode_text,
    names_a_file,
)
from gruserve.processing.pipelines import from_sklearn
from gruserve.processing.scalers import Fitted, affine, from_range
from gruserve.processing.text import keras_tokenizer
from gruserve.processing.vocabularies import read_vocabulary, tokens_of

Table = TypeVar("Table", InputTable, OutputTable)


def build_processing(
    toml: ModelToml,
    signature: Signature,
    vectorizers: Mapping[str, TextVectorizer | StringLookup] = MappingProxyType({}),
) -> Processing:
    """`vectorizers` are the model's own TextVectorization and StringLookup layers, by input name."""
    builder = _Builder(toml)
    inputs = {
        name: InputProcessing(name, lookup=own)
        if isinstance(own, StringLookup)
        else InputProcessing(name, vectorizer=own)
        for name, own in vectorizers.items()
    }
    for key, tensor, table in _tables(toml, "input", toml.inputs, signature.inputs):
        if tensor.name in vectorizers:
            raise toml.mistake(key, f"{tensor.name!r} takes text through the model's own layer; remove this table")
        inputs[tensor.name] = builder.input(key, tensor, table)
    outputs = {
        tensor.name: builder.output(key, tensor, table)
        for key, tensor, table in _tables(toml, "output", toml.outputs, signature.outputs)
    }
    if toml.window is not None:
        _check_window(toml, toml.window, signature, any(spec.vectorizer for spec in inputs.values()))
    for role, tensors in ("input", signature.inputs), ("output", signature.outputs):
        names = [tensor.name for tensor in tensors]
        if (name := getattr(toml.generate, role, None)) not in (None, *names):
            raise toml.mistake(f"generate.{role}", f"the model has no such {role}; {closest(str(name), names)}")
    takes = [inputs.get(tensor.name) for tensor in signature.inputs]
    gives = [outputs.get(tensor.name) for tensor in signature.outputs]
    return Processing(
        toml.window,
        tuple(spec for spec in takes if spec and spec != InputProcessing(spec.name)),
        tuple(spec for spec in gives if spec and spec != OutputProcessing(spec.name)),
        toml.generate,
        toml.default,
    )


def _tables(
    toml: ModelToml, key: str, tables: Mapping[str | None, Table], tensors: Sequence[Tensor]
) -> Iterator[tuple[str, Tensor, Table]]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for name, table in tables.items():
        if name is None and len(tensors) != 1:
            raise toml.mistake(key, f"the model has the {key}s {', '.join(by_name)}; write [{key}s.NAME]")
        if name is not None and name not in by_name:
            raise toml.mistake(f"{key}s.{name}", f"the model has no such {key}; {closest(name, list(by_name))}")
        yield (key, tensors[0], table) if name is None else (f"{key}s.{name}", by_name[name], table)


def _check_window(toml: ModelToml, window: int, signature: Signature, takes_text: bool) -> None:
    framed = [tensor for tensor in signature.inputs if tensor.time_axis is not None or tensor.frame_axis is not None]
    if not framed or takes_text:
        raise toml.mistake("window", "the model has no input made of frames; remove this key")
    for tensor in framed:
        if tensor.frame_axis is not None and tensor.shape[tensor.frame_axis] != window:
            fixed = tensor.shape[tensor.frame_axis]
            raise toml.mistake("window", f"{tensor.name!r} takes exactly {fixed} frames, not {window}")
        if window < tensor.min_frames:
            raise toml.mistake("window", f"{tensor.name!r} needs at least {tensor.min_frames} frames, not {window}")


class _Builder:
    def __init__(self, toml: ModelToml) -> None:
        self.toml = toml
        self.input_scalers: dict[str, Fitted] = {}

    def input(self, key: str, tensor: Tensor, table: InputTable) -> InputProcessing:
        if (table.vocabulary is not None or table.tokenizer) and (table.missing is not None or table.other_keys):
            raise self.toml.mistake(key, "an input of text has no gaps and no other keys")
        if table.vocabulary is not None:
            if table.features or table.scaler or table.tokenizer:
                raise self.toml.mistake(f"{key}.vocabulary", "an input of tokens has no features, scaler or tokenizer")
            return InputProcessing(
                tensor.name, vocabulary=self._vocabulary(f"{key}.vocabulary", tensor, table.vocabulary)
            )
        if table.tokenizer is not None:
            if table.features or table.scaler:
                raise self.toml.mistake(f"{key}.tokenizer", "an input of text has no features and no scaler")
            return InputProcessing(tensor.name, tokenizer=self._tokenizer(f"{key}.tokenizer", tensor, table.tokenizer))
        features = self._names(f"{key}.features", tensor, table.features)
        scaler, others = None, list(table.other_keys) if isinstance(table.other_keys, list) else []
        if table.scaler is not None:
            fitted = self._scaler(f"{key}.scaler", tensor, table.scaler, features)
            features, scaler = features or _column_names(fitted, tensor), fitted.scaler
            self.input_scalers[tensor.name] = Fitted(scaler, features if len(features) == fitted.width else ())
            others += fitted.dropped
        if (table.other_keys and not features) or set(features) & set(others):
            raise self.toml.mistake(
                f"{key}.other_keys", "expected keys beside the input's features, which must have names"
            )
        missing = self._missing(f"{key}.missing", tensor, table.missing)
        return InputProcessing(
            tensor.name, features, scaler, missing=missing, other_keys=table.other_keys is True or tuple(others)
        )

    def _missing(self, key: str, tensor: Tensor, given: Any) -> Any:
        if given is None:
            return ()
        if np.dtype(tensor.dtype).kind != "f" or tensor.vocabulary is not None:
            raise self.toml.mistake(key, f"{tensor.name!r} does not hold real values, so it can have no gaps")
        if given == "previous":
            if frame_axis(tensor) is None or "any" in tensor.shape:
                raise self.toml.mistake(key, f"{tensor.name!r} has no frames of one size; give a number")
            return given
        if len(numbers := _listed(given)) not in (1, feature_count(tensor)) or not all(map(math.isfinite, numbers)):
            raise self.toml.mistake(
                key, f"expected one finite number, or one for each of {feature_count(tensor)} features"
            )
        return tuple(numbers)

    def output(self, key: str, tensor: Tensor, table: OutputTable) -> OutputProcessing:
        labels = None if table.labels is None else self._entries(f"{key}.labels", table.labels)
        if labels and (table.features or table.scaler):
            raise self.toml.mistake(f"{key}.labels", "an output of classes has no features and no scaler")
        binary = labels is not None and len(labels) == 2 and feature_count(tensor) == 1
        if table.threshold is not None and not (binary and math.isfinite(table.threshold)):
            raise self.toml.mistake(f"{key}.threshold", "expected a number, for an output of one value with two labels")
        if labels:
            self._check_labels(f"{key}.labels", tensor, labels, binary)
            threshold = 0.5 if table.threshold is None else table.threshold
            return OutputProcessing(tensor.name, labels=labels, threshold=threshold)
        features = self._names(f"{key}.features", tensor, table.features)
        if table.scaler is None:
            return OutputProcessing(tensor.name, features)
        fitted = self._scaler(f"{key}.scaler", tensor, table.scaler, features)
        fitted = fitted.select(fitted.scaler.order) if fitted.scaler.order else fitted
        features = features or _column_names(fitted, tensor)
        # An inverse transform does not clip.
        return OutputProcessing(tensor.name, features, scaler=msgspec.structs.replace(fitted.scaler, clip=None))

    def _entries(self, key: str, given: Entries) -> tuple[str, ...]:
        file = (
            given.get("file")
            if isinstance(given, dict)
            else given
            if isinstance(given, str) and names_a_file(given)
            else None
        )
        try:
            return tokens_of(
                read_vocabulary(decode_text(self.toml.read(key, file))) if isinstance(file, str) else given
            )
        except ValueError as error:
            problem = "is not UTF-8 text; save it as that" if isinstance(error, UnicodeError) else error
            raise self.toml.mistake(key, f"{repr(file) if isinstance(file, str) else 'it'} {problem}") from error

    def _vocabulary(self, key: str, tensor: Tensor, given: Entries) -> tuple[str, ...]:
        tokens, ids = self._entries(key, given), tensor.vocabulary or feature_count(tensor)
        if tensor.batch_axis is None or frame_axis(tensor) not in (0, 1) or len(tensor.shape) > 3:
            raise self.toml.mistake(key, f"{tensor.name!r} has shape {list(tensor.shape)}, not one token per frame")
        if ids > 1 and len(tokens) != ids:
            problem = f"it has {len(tokens)} entries, but {tensor.name!r} takes {ids} ids"
            raise self.toml.mistake(key, f"{problem}; give one for each, padding included")
        return tokens

    def _check_labels(self, key: str, tensor: Tensor, labels: tuple[str, ...], binary: bool) -> None:
        if np.dtype(tensor.dtype).kind != "f":
            raise self.toml.mistake(key, f"{tensor.name!r} holds {tensor.dtype}, not the scores of classes")
        if not binary and len(labels) != feature_count(tensor):
            self._names(key, tensor, list(labels))

    def _names(self, key: str, tensor: Tensor, names: list[str] | None) -> tuple[str, ...]:
        if names is None:
            return ()
        if len(names) != feature_count(tensor):
            shape = list(tensor.shape)
            problem = f"{len(names)} names, but {tensor.name!r} of shape {shape} needs {feature_count(tensor)}"
            raise self.toml.mistake(key, problem)
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise self.toml.mistake(key, f"{name!r} appears {count} times")
        return tuple(names)

    def _scaler(self, key: str, tensor: Tensor, given: str | ScalerTable, features: tuple[str, ...]) -> Fitted:
        if np.dtype(tensor.dtype).kind != "f" or tensor.vocabulary is not None:
            raise self.toml.mistake(key, f"{tensor.name!r} does not hold real values, so it can't be scaled")
        table = ScalerTable(file=given) if isinstance(given, str) else given
        fitted = self._source(key, table)
        if table.columns is not None:
            fitted = fitted.select([self._column(f"{key}.columns", fitted, column) for column in table.columns])
        elif features and fitted.arranges and fitted.columns and key.startswith("input"):
            if set(features) != set(fitted.columns):
                raise self.toml.mistake(key, f"it takes {', '.join(fitted.columns[:20])}, which are not the features")
            fitted = fitted.select([fitted.columns.index(name) for name in features], keeps_order=True)
        elif features and set(features) <= set(fitted.columns):
            fitted = fitted.select([fitted.columns.index(name) for name in features])
        elif any(name in features and features.index(name) != i for i, name in enumerate(fitted.columns)):
            problem = f"it was fitted on {', '.join(fitted.columns[:20])}, which disagrees with the features"
            raise self.toml.mistake(key, f"{problem}; say which is which with columns = [...]")
        if fitted.width not in (1, feature_count(tensor)):
            problem = f"it has {fitted.width} columns, but {tensor.name!r} has {feature_count(tensor)} features"
            raise self.toml.mistake(key, f"{problem}; choose among them with columns = [...]")
        return fitted

    def _source(self, key: str, table: ScalerTable) -> Fitted:
        given = {name for name, value in msgspec.structs.asdict(table).items() if value is not None} - {"columns"}
        try:
            if table.file is not None and given == {"file"}:
                return from_sklearn(self.toml.read(key, table.file))
            if table.mean is not None and table.std is not None and given == {"mean", "std"}:
                return Fitted(affine(_listed(table.mean), _listed(table.std)))
            if table.min is not None and table.max is not None and given <= {"min", "max", "range"}:
                return Fitted(from_range(_listed(table.min), _listed(table.max), table.range or (0.0, 1.0)))
        except Unreadable as error:
            raise self.toml.mistake(key, f"{table.file!r} {error}; or give mean and std, or min and max") from error
        except ValueError as error:
            raise self.toml.mistake(key, str(error)) from error
        if given - {"input"} or not key.startswith("output"):
            found = ", ".join(sorted(given)) or "nothing"
            raise self.toml.mistake(key, f"expected a file, or mean and std, or min and max, but found {found}")
        if table.input is None and len(self.input_scalers) == 1:
            return next(iter(self.input_scalers.values()))
        if table.input not in self.input_scalers:
            scaled = ", ".join(self.input_scalers) or "none"
            raise self.toml.mistake(f"{key}.input", f"name an input that has a scaler (those are: {scaled})")
        return self.input_scalers[table.input]

    def _column(self, key: str, fitted: Fitted, column: str | int) -> int:
        if isinstance(column, int):
            if not -fitted.width <= column < fitted.width:
                raise self.toml.mistake(key, f"the scaler has the columns 0 to {fitted.width - 1}, not {column}")
            return column
        if column not in fitted.columns:
            hint = closest(column, list(fitted.columns)) if fitted.columns else "they have no names, so count from 0"
            raise self.toml.mistake(key, f"{column!r} is not among the scaler's columns; {hint}")
        return fitted.columns.index(column)

    def _tokenizer(self, key: str, tensor: Tensor, table: TokenizerTable) -> Tokenizer:
        if len(tensor.shape) != 2 or tensor.batch_axis is None:
            raise self.toml.mistake(key, f"{tensor.name!r} has shape {list(tensor.shape)}, not one id per frame")
        length = None if table.length == "any" else table.length
        fixed = tensor.shape[1 - tensor.batch_axis]
        if isinstance(fixed, int) and fixed != length:
            raise self.toml.mistake(f"{key}.length", f"{tensor.name!r} takes exactly {fixed} ids, not {table.length}")
        try:
            text = decode_text(self.toml.read(f"{key}.file", table.file))
            tokenizer = keras_tokenizer(text, length, table.padding, table.truncating)
        except ValueError as error:
            raise self.toml.mistake(f"{key}.file", f"{table.file!r} {error}") from error
        highest = max([i for _, i in tokenizer.words] + [tokenizer.unknown_id or 0])
        if tensor.vocabulary is not None and highest >= tensor.vocabulary:
            problem = f"{table.file!r} gives ids up to {highest}, but the model knows {tensor.vocabulary} ids"
            raise self.toml.mistake(f"{key}.file", f"{problem}; use the tokenizer of training, with its num_words")
        return tokenizer


def _column_names(fitted: Fitted, tensor: Tensor) -> tuple[str, ...]:
    return fitted.columns if fitted.width == feature_count(tensor) else ()


def _listed(numbers: Numbers) -> list[float]:
    return numbers if isinstance(numbers, list) else [numbers]
