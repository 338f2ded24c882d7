"""Applies a model's processing: what callers send becomes what the graph takes, and the reverse for outputs."""

from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from gruserve.bundle import Array, Signature, Tensor
from gruserve.bundle.axes import axis_in, feature_axis, feature_count
from gruserve.bundle.processing import Processing
from gruserve.errors import BadInput, TooLarge
from gruserve.processing.scaling import Scaling
from gruserve.processing.text import LookupEncoder, TokenizerEncoder, VectorizerEncoder, spelling_of
from gruserve.processing.vocabularies import VocabularyEncoder

# A short string grows to the training's length, so the size of a request alone does not bound its ids.
MAX_PADDED_IDS = 2**24
SENTENCE = "The Light of the "


class Processor:
    """Each method is only for the names in the set that goes with it, and takes tensors with or without a batch."""

    def __init__(self, signature: Signature, processing: Processing) -> None:
        self._tensors = {tensor.name: tensor for tensor in signature.inputs + signature.outputs}
        self._state = signature.state
        self.inputs = {spec.name: spec for spec in processing.inputs}
        self.outputs = {spec.name: spec for spec in processing.outputs}
        self._tokenizers = {x.name: TokenizerEncoder(x.tokenizer) for x in processing.inputs if x.tokenizer}
        self._vectorizers = {x.name: VectorizerEncoder(x.vectorizer) for x in processing.inputs if x.vectorizer}
        self.lookups = {x.name: LookupEncoder(x.name, x.lookup) for x in processing.inputs if x.lookup}
        self.scalings = {y.name: Scaling(self._tensors[y.name], y.scaler) for y in processing.outputs if y.scaler}
        self.scalings |= {
            x.name: Scaling(self._tensors[x.name], x.scaler, x.missing)
            for x in processing.inputs
            if x.scaler or x.missing
        }
        self._vocabularies = {
            x.name: VocabularyEncoder(x.name, x.vocabulary) for x in processing.inputs if x.vocabulary
        }
        self.one_hot = frozenset(name for name in self._vocabularies if feature_count(self._tensors[name]) > 1)
        self.texts = frozenset([*self._tokenizers, *self._vectorizers, *self.lookups, *self._vocabularies])
        spelt = {spec.name: spelling_of(spec) for spec in processing.inputs if spec.name in self.texts}
        self.tokens = {name: tokens for name, (tokens, _) in spelt.items()}
        self._separators = {name: separator for name, (_, separator) in spelt.items()}
        self.decoded = self.texts | {spec.name for spec in processing.inputs if spec.features}
        self.scaled = frozenset(self.inputs.keys() & self.scalings.keys())
        self.unscaled = frozenset(spec.name for spec in processing.outputs if spec.scaler)
        self._labels = {spec.name: np.array(spec.labels, object) for spec in processing.outputs if spec.labels}
        self.labelled = frozenset(self._labels)

    def describe(self, tensor: Tensor) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape)}
        if tensor in self._state:
            return entry
        given, gives = self.inputs.get(tensor.name), self.outputs.get(tensor.name)
        spec = given or gives
        if spec and spec.features:
            entry["features"] = list(spec.features)
        if spec and spec.scaler:
            center, spread = list(spec.scaler.center), list(spec.scaler.spread)
            if spec.scaler.stages:  # Where the graph's 0 lies, and how far from there a little more.
                with np.errstate(all="ignore"):
                    at = self.scalings[tensor.name].in_raw_units(
                        np.array([[0], [0.25]]).repeat(feature_count(tensor), 1)
                    )
                center, spread = np.nan_to_num([at[0], 4 * (at[1] - at[0])]).tolist()
            entry["scaler"] = {"center": center, "spread": spread}
        if tensor.name in self.scaled and self.scalings[tensor.name].fills:
            entry["gaps"] = True
        if tensor.vocabulary is not None:
            entry["ids"] = tensor.vocabulary
        if given and given.tokenizer and given.tokenizer.length:
            entry["pads_to"] = given.tokenizer.length
        if gives and gives.labels:
            entry["labels"] = list(gives.labels)
        if tensor.counts:
            entry["optional"] = True
        if tensor.name in self.texts:
            entry |= {"text": True, "example": self._example(tensor.name)}
        if given and given.vocabulary:
            entry["tokens"] = "words" if self._separators[tensor.name] else "characters"
        if tensor.name in self.lookups:
            entry["dtype"] = "str"
        if given and (vectorizer := given.vectorizer):
            row = ["time"] if vectorizer.split == "none" else [1] if vectorizer.column else []
            entry |= {"dtype": "str", "shape": ["batch", *row]}
        return entry

    def decode(self, name: str, value: Any, batched: bool) -> Any:
        """Frames given by name become lists, and text becomes ids. Anything else is left for validation."""
        if name in self.texts:
            return self._decode_text(name, value, batched)
        tensor = self._tensors[name]
        rank = len(tensor.shape) - (not batched and tensor.batch_axis is not None)
        axis = feature_axis(tensor)
        if axis is not None and axis_in(tensor, axis, rank) != rank - 1:
            return value
        return self._decode_frames(name, value, rank if axis is None else rank - 1, bare=axis is None)

    def scale(self, name: str, array: Array) -> Array:
        scaled = self.scalings[name].forward(array)
        if 0 in np.isfinite(scaled).tobytes():
            if np.isinf(scaled).any():
                problem = f"is too large for {scaled.dtype} once it is scaled, or that its scaler is not defined for"
                raise BadInput(f"input {name!r} has a value that {problem}")
            if not self.scalings[name].keeps_gaps:
                raise BadInput(
                    f"input {name!r} has a gap in a feature that no imputer fills; set input.missing in model.toml"
                )
        return scaled

    def unscale(self, name: str, array: Array) -> Array:
        return self.scalings[name].inverse(array)

    def labels(self, name: str, array: Array) -> Any:
        """The label of each frame or row: a string, or nested lists of them."""
        spec, axis = self.outputs[name], feature_axis(self._tensors[name])
        if axis is not None:
            axis = axis_in(self._tensors[name], axis, array.ndim)
        if axis is None or array.shape[axis] == 1:
            chosen = ((array if axis is None else array.squeeze(axis)) > spec.threshold).astype(np.intp)
        else:
            chosen = array.argmax(axis)
        return self._labels[name][chosen, ...].tolist()

    def names_of(self, name: str, indices: Array) -> Any:
        """Of an output's classes: their labels, or else the tokens of the one vocabulary of their number. Or None."""
        tensor = self._tensors[name]
        alike = [spec.name for spec in self.inputs.values() if len(spec.vocabulary) == tensor.shape[-1]]
        if name in self._labels and len(self._labels[name]) == tensor.shape[-1]:
            return self._labels[name][indices, ...].tolist()
        return self._token_arrays[alike[0]][indices, ...].tolist() if len(alike) == 1 else None

    def text_of(self, name: str, ids: Array) -> Any:
        """A string for each row. Ids that stand for no token, such as that of padding, are left out."""
        if ids.ndim > 1:
            return [self.text_of(name, row) for row in ids]
        tokens = self.tokens[name]
        return self._separators[name].join(filter(None, (tokens[i] for i in ids.tolist() if i < len(tokens))))

    def _example(self, name: str) -> str:
        """A text of known tokens."""
        tokens = self.tokens[name]
        if not self._separators[name] and set(SENTENCE) <= set(tokens):
            return SENTENCE
        plain = (token for token in tokens if token.strip() and token[0] not in "[<")
        return self._separators[name].join(islice(plain, 4)) or "word"

    @cached_property
    def _token_arrays(self) -> dict[str, Array]:
        return {name: np.array(self.tokens[name], object) for name in self._vocabularies}

    def _decode_frames(self, name: str, value: Any, depth: int, bare: bool) -> Any:
        """`depth` lists lie around a frame. A bare frame is one value, in no list of its own."""
        if depth and isinstance(value, list):
            if depth == 1 and dict not in map(type, value):
                return value
            return [self._decode_frames(name, item, depth - 1, bare) for item in value]
        if not isinstance(value, dict):
            return value
        if depth:
            raise BadInput(f"input {name!r} has a frame where a list is expected; it needs {depth} more [ ] around it")
        features, others = self.inputs[name].features, self.inputs[name].other_keys
        if (lacking := next((each for each in features if each not in value), None)) is not None:
            raise BadInput(f"a frame of input {name!r} lacks {lacking!r}; it needs {_some(features)}")
        if (
            others is not True
            and len(value) > len(features)
            and (unknown := [*value.keys() - {*features, *(others or ())}])
        ):
            problem = f"a frame of input {name!r} has the unknown feature {unknown[0]!r:.80}"
            raise BadInput(f"{problem}; it needs {_some(features)}, and input.other_keys in model.toml allows more")
        frame = [value[feature] for feature in features]
        return frame[0] if bare else frame

    def _decode_text(self, name: str, value: Any, batched: bool) -> Any:
        spec = self.inputs[name]
        if isinstance(value, np.ndarray) and value.dtype.kind in "UOT":
            value = value.tolist()
        if name in self.lookups:
            return self.lookups[name](value, len(self._tensors[name].shape))
        rows = value if batched and isinstance(value, list) else [value]
        if name in self._vocabularies:
            return self._decode_tokens(name, value, rows, batched)
        if spec.vectorizer is None and not (rows and _as_text(rows[0]) is not None):
            return value
        if spec.tokenizer and spec.tokenizer.length and not batched:
            raise BadInput(f"input {name!r} pads each text as a whole; send text to /predict, or ids to a session")
        unsplit = spec.vectorizer is not None and spec.vectorizer.split == "none"
        texts = [_as_tokens(row) if unsplit else _as_text(row) for row in rows]
        if None in texts:
            expected = "a list of strings" if unsplit else "one string"
            raise BadInput(f"input {name!r} takes text: row {texts.index(None)} must be {expected}")
        return self._laid_out(name, self._encode(name, texts), batched)

    def _decode_tokens(self, name: str, value: Any, rows: list[Any], batched: bool) -> Any:
        encode, tensor = self._vocabularies[name], self._tensors[name]
        if not rows or encode(rows[0]) is None:
            return value
        ids: list[Any] = list(map(encode, rows))
        for number, row in enumerate(ids):
            if not row:
                raise BadInput(
                    f"row {number} of input {name!r} must hold a text or tokens, as it has none", tensor=name
                )
        if name in self.one_hot:
            _check_size(name, sum(map(len, ids)), width := feature_count(tensor))
            ids = [(np.array(row)[:, None] == np.arange(width)).astype(tensor.dtype).tolist() for row in ids]
        elif len(tensor.shape) == 3:
            ids = [[[each] for each in row] for row in ids]
        return self._laid_out(name, ids, batched)

    def _laid_out(self, name: str, ids: list[Any], batched: bool) -> Any:
        if not batched:
            return ids[0]
        if self._tensors[name].batch_axis == 0:
            return ids
        if len(set(map(len, ids))) > 1:
            raise BadInput(f"input {name!r} has time as its first axis, so its texts must be equally long")
        return [list(frame) for frame in zip(*ids, strict=True)]

    def _encode(self, name: str, texts: list[Any]) -> list[list[int]]:
        if tokenizer := self.inputs[name].tokenizer:
            _check_size(name, len(texts), tokenizer.length or 0)
            rows = [self._tokenizers[name](text) for text in texts]
        else:
            rows = [self._vectorizers[name](text) for text in texts]
            # Without a fixed length, Keras pads to the longest row of the call.
            length = self._vectorizers[name].length or max(map(len, rows), default=0)
            _check_size(name, len(rows), length)
            rows = [row + [0] * (length - len(row)) for row in rows]
        if [] in rows:
            raise BadInput(
                f"text {rows.index([])} of input {name!r} gives no tokens: it is empty, or all unknown words"
            )
        return rows


def _as_text(row: Any) -> str | None:
    row = row[0] if isinstance(row, list) and len(row) == 1 else row
    return row if isinstance(row, str) else None


def _as_tokens(row: Any) -> list[str] | None:
    return row if isinstance(row, list) and all(isinstance(token, str) for token in row) else None


def _check_size(name: str, rows: int, length: int) -> None:
    if rows * length > MAX_PADDED_IDS:
        raise TooLarge(f"input {name!r} pads to {rows * length} ids, over the limit of {MAX_PADDED_IDS}; send fewer")


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
