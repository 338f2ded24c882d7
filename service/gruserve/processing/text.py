"""Text to token ids, with the quirks of the Keras code that a model was trained behind."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from gruserve.bundle.processing import InputProcessing, Side, StringLookup, TextVectorizer, Tokenizer
from gruserve.errors import BadInput, Refusal
from gruserve.processing.farmhash import fingerprint
from gruserve.processing.vocabularies import separator_of

_STANDARDIZE = {
    None: (False, False),
    "lower": (True, False),
    "strip_punctuation": (False, True),
    "lower_and_strip_punctuation": (True, True),
}
_SPLIT = {None: "none", "whitespace": "whitespace", "character": "character"}
# TensorFlow works on bytes, so only ASCII has a case or counts as a space.
_ASCII_WORD = re.compile(r"[^ \t\n\v\f\r]+")
_PADDING_ID, _UNKNOWN_ID = 0, 1
_MAX_NGRAM = 100


class _TokenizerConfig(msgspec.Struct):
    word_index: str | dict[str, Any]
    filters: str | list[str] = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n'
    split: str = " "
    lower: bool = True
    char_level: bool = False
    num_words: int | None = None
    oov_token: str | int | float | bool | None = None


class _TokenizerFile(msgspec.Struct):
    class_name: Literal["Tokenizer"]
    config: _TokenizerConfig


def keras_tokenizer(text: str, length: int | None, padding: Side, truncating: Side) -> Tokenizer:
    """Reads what `Tokenizer.to_json()` gave, also if `json.dump` wrapped it once more. Raises ValueError."""
    try:
        saved = msgspec.json.decode(text, type=_TokenizerFile | str)
        config = (msgspec.json.decode(saved, type=_TokenizerFile) if isinstance(saved, str) else saved).config
        index = msgspec.json.decode(config.word_index) if isinstance(config.word_index, str) else config.word_index
        ids = msgspec.convert(index, dict[str, int])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"is not what Keras's Tokenizer.to_json() writes ({error})") from error
    unknown_id = None
    if config.oov_token is not None:
        # JSON turned the key of a token such as True or 0 into its spelling.
        token = config.oov_token
        unknown_id = ids.get(token if isinstance(token, str) else msgspec.json.encode(token).decode())
        if unknown_id is None:
            raise ValueError(f"has no id for its oov_token {token!r}")
        if not isinstance(token, str):
            del ids[msgspec.json.encode(token).decode()]
    if not ids or min(ids.values()) < 0 or not (config.split or config.char_level):
        raise ValueError("holds a tokenizer that was never fitted, or has a negative id or an empty split")
    kept = [(word, i) for word, i in ids.items() if not config.num_words or i < config.num_words]
    return Tokenizer(
        words=tuple(sorted(kept, key=lambda pair: (pair[1], pair[0]))),
        filters="".join(config.filters),
        split=config.split,
        lower=config.lower,
        char_level=config.char_level,
        unknown_id=unknown_id,
        length=length,
        padding=padding,
        truncating=truncating,
    )


def text_vectorizer(
    config: Mapping[str, Any],
    vocabulary: Sequence[str],
    *,
    name: str = "text_vectorization",
    input_shape: Sequence[int | None] | None = (None, 1),
) -> TextVectorizer:
    """`vocabulary` is what `get_vocabulary()` gives; `input_shape` includes the batch axis."""

    def refuse(problem: str) -> Refusal:
        return Refusal(f"TextVectorization layer {name!r} {problem}; save the model without it, and send token ids")

    standardize, split = config.get("standardize", "lower_and_strip_punctuation"), config.get("split", "whitespace")
    for key, value, known in (("standardize", standardize, _STANDARDIZE), ("split", split, _SPLIT)):
        if not isinstance(value, str | None) or value not in known:
            function = value.get("config", value) if isinstance(value, dict) else value
            raise refuse(f"has the custom {key} function {function!r}, which is code that gruserve does not run")
    if config.get("output_mode", "int") != "int":
        raise refuse(f"has output_mode {config['output_mode']!r}, which gives no sequence")
    if config.get("ragged") or config.get("sparse"):
        raise refuse("gives ragged or sparse tensors")
    if str(config.get("encoding", "utf-8")).lower().replace("-", "") != "utf8":
        raise refuse(f"has the encoding {config['encoding']!r}, not UTF-8")
    if list(vocabulary[:2]) != ["", "[UNK]"]:
        raise refuse("was saved without its vocabulary")
    rank = len(input_shape or (None, 1))
    if rank > 2 or (split is None and rank != 2):
        raise refuse(f"takes strings of shape {input_shape}, which give no [batch, time] ids")
    fields = {
        "vocabulary": [str(token) for token in vocabulary],
        "lower": _STANDARDIZE[standardize][0],
        "strip_punctuation": _STANDARDIZE[standardize][1],
        "split": _SPLIT[split],
        "ngrams": _ngram_widths(config.get("ngrams")),
        "length": config.get("output_sequence_length"),
        "column": rank == 2,
    }
    try:
        return msgspec.convert(fields, TextVectorizer)
    except msgspec.ValidationError as error:
        raise refuse(f"has a setting that makes no sense ({error})") from error


def _ngram_widths(ngrams: Any) -> Any:
    if isinstance(ngrams, dict):
        return ngrams.get("config", ngrams.get("items"))
    if isinstance(ngrams, int) and 0 < ngrams <= _MAX_NGRAM:
        return list(range(1, ngrams + 1))
    return [1] if ngrams is None else ngrams


def spelling_of(spec: InputProcessing) -> tuple[tuple[str, ...], str]:
    """The token of each id, with "" for none, and what stands between tokens in a text."""
    if tokenizer := spec.tokenizer:
        by_id = {place: word for word, place in tokenizer.words}
        count = min(max(by_id, default=0) + 1, len(by_id) + 1000)
        return tuple(by_id.get(place, "") for place in range(count)), "" if tokenizer.char_level else tokenizer.split
    if vectorizer := spec.vectorizer:
        return vectorizer.vocabulary, "" if vectorizer.split == "character" else " "
    if lookup := spec.lookup:
        marks = ("",) * (lookup.mask_token is not None) + ("[UNK]",) * min(lookup.buckets, 2**20)
        return marks + lookup.tokens, separator_of(lookup.tokens)
    return spec.vocabulary, separator_of(spec.vocabulary)


class TokenizerEncoder:
    def __init__(self, spec: Tokenizer) -> None:
        self._spec = spec
        self._ids = dict(spec.words)
        self._filters = str.maketrans(dict.fromkeys(spec.filters, spec.split))

    def __call__(self, text: str) -> list[int]:
        spec = self._spec
        text = text.lower() if spec.lower else text
        words = text if spec.char_level else filter(None, text.translate(self._filters).split(spec.split))
        ids = [i for word in words if (i := self._ids.get(word, spec.unknown_id)) is not None]
        if spec.length is None:
            return ids
        ids = ids[-spec.length :] if spec.truncating == "pre" else ids[: spec.length]
        padding = [_PADDING_ID] * (spec.length - len(ids))
        return padding + ids if spec.padding == "pre" else ids + padding


class VectorizerEncoder:
    def __init__(self, spec: TextVectorizer) -> None:
        self._spec, self.length = spec, spec.length
        self._ids = {token: i for i, token in enumerate(spec.vocabulary)} | {"": _PADDING_ID}
        upper, lower = (string.ascii_uppercase, string.ascii_lowercase) if spec.lower else ("", "")
        self._standardize = str.maketrans(upper, lower, string.punctuation if spec.strip_punctuation else "")

    def __call__(self, row: str | Sequence[str]) -> list[int]:
        """Unpadded ids. A row is a list of strings only for a layer that does not split."""
        if isinstance(row, str):
            text = row.translate(self._standardize)
            tokens = _ASCII_WORD.findall(text) if self._spec.split == "whitespace" else list(text)
        else:
            tokens = [token.translate(self._standardize) for token in row]
        if self._spec.ngrams != (1,):
            widths = self._spec.ngrams
            tokens = [" ".join(tokens[i : i + width]) for width in widths for i in range(len(tokens) - width + 1)]
        return [self._ids.get(token, _UNKNOWN_ID) for token in tokens[: self._spec.length]]


class LookupEncoder:
    def __init__(self, name: str, spec: StringLookup) -> None:
        self._name, self._buckets, self._first_bucket = name, spec.buckets, int(spec.mask_token is not None)
        self._ids = {token: i for i, token in enumerate(spec.tokens, self._first_bucket + spec.buckets)}
        if spec.mask_token is not None:
            self._ids[spec.mask_token] = 0

    def __call__(self, value: Any, depth: int) -> Any:
        """Puts an id in the place of each string, within `depth` lists. Their lengths are left for validation."""
        if depth and isinstance(value, list):
            return [self(item, depth - 1) for item in value]
        if not isinstance(value, str):
            problem = "is nested too deeply" if isinstance(value, list) else f"has {value!r:.40}"
            raise BadInput(f"input {self._name!r} takes one string for each token, but {problem}", tensor=self._name)
        if value in self._ids:
            return self._ids[value]
        if not self._buckets:
            raise BadInput(f"input {self._name!r} has {value!r:.80}, which is not in its vocabulary", tensor=self._name)
        bucket = fingerprint(value.encode(errors="surrogatepass")) % self._buckets if self._buckets > 1 else 0
        return self._first_bucket + bucket
