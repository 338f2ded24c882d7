"""The stored form of a model's processing, as it stands in a manifest.

Its encoding goes into a model's version, so defaults are left out and nothing here has an order of its own.
"""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

Count: TypeAlias = Annotated[int, Meta(ge=1)]
Length: TypeAlias = Annotated[int, Meta(ge=1, le=1_000_000)]
Side: TypeAlias = Literal["pre", "post"]
Scores: TypeAlias = Literal["logits", "probabilities"]


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Stage(Record, frozen=True, array_like=True):
    """One thing that a pipeline does to one feature. `processing/scaling.py` says what the numbers mean."""

    kind: Literal["affine", "clip", "fill", "replace", "box-cox", "yeo-johnson"]
    first: float
    second: float = 0.0


class Scaler(Record, frozen=True):
    """The graph works on `(raw - center) / spread`. Each holds one number for each feature, or one for all.

    stages: for each feature, what is done to it before that.
    order: for each of the graph's features, its place among the caller's, if they differ.
    """

    center: tuple[float, ...]
    spread: tuple[float, ...]
    clip: tuple[float, float] | None = None
    stages: tuple[tuple[Stage, ...], ...] = ()
    order: tuple[int, ...] = ()


class Tokenizer(Record, frozen=True):
    """A Keras `Tokenizer` followed by `pad_sequences`.

    words: only those that keep their own id under `num_words`. Any other gets `unknown_id`, or is dropped without one.
    length: None where training did not pad.
    """

    words: tuple[tuple[str, int], ...]
    filters: str
    split: str
    lower: bool
    char_level: bool
    unknown_id: int | None = None
    length: Length | None = None
    padding: Side = "pre"
    truncating: Side = "pre"


class TextVectorizer(Record, frozen=True):
    """A Keras `TextVectorization` layer. A token's id is its place in `vocabulary`: 0 pads, and 1 is unknown.

    column: whether the source took strings as [batch, 1] rather than [batch].
    """

    vocabulary: tuple[str, ...]
    lower: bool
    strip_punctuation: bool
    split: Literal["whitespace", "character", "none"]
    ngrams: tuple[Count, ...] = (1,)
    length: Length | None = None
    column: bool = True


class StringLookup(Record, frozen=True):
    """A Keras `StringLookup` layer. The ids run: `mask_token` if there is one, the buckets, then `tokens`.

    buckets: how many ids the unknown strings share, by their hash. With none, such a string is refused.
    """

    tokens: tuple[str, ...]
    buckets: Annotated[int, Meta(ge=0)]
    mask_token: str | None = None


class Generate(Record, frozen=True):
    """Feeds the output back in, for so many `frames`. What is left out is as in `model.toml`."""

    frames: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    stop: Annotated[tuple[int | str, ...], Meta(max_length=1024)] | None = None
    known: Any = None
    keep: bool | None = None
    input: str | None = None
    output: str | None = None
    feedback: Literal["one_hot"] | None = None
    scores: Scores | None = None


class InputProcessing(Record, frozen=True):
    """vocabulary: each token at its id, or at its place in a one-hot row.

    missing: what fills a gap: the previous value, or a number for each feature or for all.
    other_keys: those that a frame by name may have beside its features; true for any.
    """

    name: str
    features: tuple[str, ...] = ()
    scaler: Scaler | None = None
    tokenizer: Tokenizer | None = None
    vectorizer: TextVectorizer | None = None
    lookup: StringLookup | None = None
    vocabulary: tuple[str, ...] = ()
    missing: Literal["previous"] | tuple[float, ...] = ()
    other_keys: bool | tuple[str, ...] = ()


class OutputProcessing(Record, frozen=True):
    """threshold: above it, an output of one number gets the second of its two labels."""

    name: str
    features: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    threshold: float = 0.5
    scaler: Scaler | None = None


class Processing(Record, frozen=True):
    """Inputs and outputs stand in the signature's order; those that need no processing are left out.

    default: whether it is the model for requests that name none.
    """

    window: Length | None = None
    inputs: tuple[InputProcessing, ...] = ()
    outputs: tuple[OutputProcessing, ...] = ()
    generate: Generate | None = None
    default: bool = False
