"""IntegerLookup and StringLookup: raw tokens to ids. Strings are looked up before the graph, which takes their ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.bundle.processing import StringLookup
from gruserve.conversion.graph.calls import LayerCall, reads
from gruserve.conversion.graph.core import Graph, Op, Value
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import Length, TensorType, fixed
from gruserve.conversion.ops.elementwise import apply, cast
from gruserve.conversion.ops.reshaping import Squeeze, expand_dims
from gruserve.errors import Refusal


class IntegerLookup(Op, digest_name="IntegerLookup"):
    """The ids run: `mask_token` if there is one, then the buckets that unknown values share, then `tokens`.

    Without buckets, an unknown value is an error. inverse: if set, ids become tokens, and any other id becomes this.
    """

    tokens: Array
    buckets: int
    mask_token: int | None = None
    inverse: int | None = None

    @property
    def _first_bucket(self) -> int:
        return int(self.mask_token is not None)

    def table(self) -> tuple[Array, Array]:
        """The values that it knows, in ascending order, and what each becomes."""
        tokens, ids = self.tokens, np.arange(len(self.tokens)) + self._first_bucket + self.buckets
        if self.mask_token is not None:
            tokens, ids = np.append(tokens, self.mask_token), np.append(ids, 0)
        keys, results = (tokens, ids) if self.inverse is None else (ids, tokens)
        return np.sort(keys), results[np.argsort(keys)]

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType("int64", x.shape)]

    def evaluate(self, x: Array) -> list[Array]:
        keys, results = self.table()
        places = np.searchsorted(keys, x).clip(max=len(keys) - 1)
        known = keys[places] == x
        if self.inverse is None and not self.buckets and not known.all():
            raise IndexError(f"{x[~known][0]} is not in the vocabulary")
        unknown = self._first_bucket + x % max(1, self.buckets) if self.inverse is None else self.inverse
        return [np.where(known, results[places], unknown)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        """A binary search, since ONNX's own maps are outside the operators that every runtime has."""

        def number(value: int) -> str:
            return b.constant(value, np.int64)

        keys, results = map(b.constant, self.table())
        count = len(self.tokens) + self._first_bucket
        place = b.op("Mul", x.name, number(0))
        for bit in reversed(range(count.bit_length())):
            further = b.op("Min", b.op("Add", place, number(2**bit)), number(count - 1))
            place = b.op("Where", b.op("Greater", b.op("Gather", keys, further), x.name), place, further)
        known = b.op("Equal", b.op("Gather", keys, place), x.name)
        if self.inverse is None and not self.buckets:
            # Sent past the end of the table, an unknown value is refused.
            return [b.op("Gather", results, b.op("Where", known, place, number(count)))]
        if self.inverse is None:
            unknown = b.op("Add", b.op("Mod", x.name, number(self.buckets)), number(self._first_bucket))
        else:
            unknown = number(self.inverse)
        return [b.op("Where", known, b.op("Gather", results, place), unknown)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        settings = {"num_oov_indices": self.buckets, "mask_token": self.mask_token}
        # Keras would drop leading tokens that equal its name for the buckets.
        unknown = int(self.tokens.min()) - 1 if self.inverse is None else self.inverse
        layer = keras.layers.IntegerLookup(
            vocabulary=self.tokens.tolist(), oov_token=unknown, invert=self.inverse is not None, **settings
        )
        return [layer(x)]


def tokens_by_input(graph: Graph) -> dict[str, Array]:
    """Values to try each input with that goes to a lookup: those that it knows, and others if it takes any."""
    origins, found = {value: name for name, value in graph.inputs.items()}, {}
    for node in graph.nodes:
        if len(node.operands) == 1 and (name := origins.get(node.operands[0])):
            if isinstance(node.op, IntegerLookup):
                keys = node.op.table()[0]
                found[name] = np.concatenate([keys, keys + 1]) if node.op.buckets else keys
            elif node.op.keeps_values:
                origins.update(dict.fromkeys(node.outputs, name))
    return found


@dataclass(frozen=True)
class _Settings:
    tokens: list[str]
    buckets: int
    mask_token: Any
    is_one_hot: bool


def _refusal(call: LayerCall, problem: str) -> Refusal:
    title = f"layer {call.layer.name!r} ({call.layer.class_name})"
    return Refusal(f"{title} {problem}; save the model without it, and send what it would give")


def _settings(call: LayerCall) -> _Settings:
    config = call.config
    config.ignore("max_tokens", "vocabulary", "vocabulary_size", "vocabulary_dtype", "has_input_vocabulary")
    config.ignore("oov_token", "encoding", "sparse", "pad_to_max_tokens", "idf_weights")
    mode, buckets = config.get("output_mode", default="int"), config.sizes("num_oov_indices", count=1, least=0)[0]
    if mode not in ("int", "one_hot"):
        raise _refusal(call, f"has output_mode {mode!r}, which gives no sequence")
    if config.get("salt", default=None) is not None and buckets > 1:
        raise _refusal(call, "hashes unknown tokens with a salt")
    if not call.layer.vocabulary:
        raise _refusal(call, "has no vocabulary")
    return _Settings(call.layer.vocabulary, buckets, config.get("mask_token", default=None), mode == "one_hot")


def _encoded(call: LayerCall, settings: _Settings, ids: Value) -> Value:
    """One-hot rows have no place for the mask token, and take that of a last axis of length 1."""
    if not settings.is_one_hot:
        return ids
    last = ids.shape[-1]
    if ids.rank > 1 and (last.habitual if isinstance(last, Length) else last) == 1:
        ids = Squeeze(ids.rank - fixed(last))(ids)
    is_padded = call.config.flag("pad_to_max_tokens")
    depth = call.config.size("max_tokens") if is_padded else settings.buckets + len(settings.tokens)
    return cast(apply("equal", expand_dims(ids, -1), np.arange(depth) + (settings.mask_token is not None)), "float32")


@reads("IntegerLookup")
def read_integer_lookup(call: LayerCall) -> Value:
    settings = _settings(call)
    if call.config.get("oov_method", default="floormod") != "floormod" and settings.buckets > 1:
        raise _refusal(call, f"hashes unknown values with oov_method {call.config.get('oov_method')!r}")
    inverse = int(call.config.get("oov_token")) if call.config.flag("invert") else None
    tokens = np.array(list(map(int, settings.tokens)), np.int64)
    op = IntegerLookup(tokens, settings.buckets, settings.mask_token, inverse)
    return _encoded(call, settings, op(cast(call.input.value, "int64")))


def read_string_lookup(call: LayerCall, ids: Value | None) -> tuple[StringLookup, Value]:
    """What turns the strings into `ids`, and what the layer gives. None: it does not take an input of the model."""
    if call.config.flag("invert"):
        raise _refusal(call, "has invert=True, and a model can't give strings (labels in model.toml can name classes)")
    if ids is None:
        raise _refusal(call, "takes strings that do not come straight from an input")
    settings = _settings(call)
    call.config.ignore("oov_method", "mask")
    call.config.check_all_read()
    return StringLookup(tuple(settings.tokens), settings.buckets, settings.mask_token), _encoded(call, settings, ids)
