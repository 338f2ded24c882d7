"""Keras's attention layers, as products, a softmax and masks."""

import math
from dataclasses import replace

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, reads
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.saved import Era, Ref, SavedCall
from gruserve.conversion.graph.shapes import fixed
from gruserve.conversion.ops.activation import MASKED_SCORE, Activation, Softmax
from gruserve.conversion.ops.dense import Dense, MatMul
from gruserve.conversion.ops.elementwise import apply, cast, fold, true_like, where
from gruserve.conversion.ops.reduction import CumulativeSum, reduce
from gruserve.conversion.ops.reshaping import Reshape, expand_dims, move_axis
from gruserve.errors import Unsupported

_PROJECTIONS = ("query", "key", "value", "output")


def _scores(call: LayerCall, query: Value, key: Value) -> Value:
    """[batch, queries, keys]"""
    additive = call.layer.class_name == "AdditiveAttention"
    scaled = call.config.flag("use_scale", default=additive)
    if not additive and call.config.choice("score_mode", of=("dot", "concat")) == "dot":
        scores = MatMul()(query, move_axis(key, -1, -2))
        weights = call.weights([] if scaled else None)
        return apply("multiply", scores, weights[0]) if scaled else scores
    sums = apply("add", expand_dims(query, -2), expand_dims(key, -3))
    if additive:
        weights = call.weights([fixed(key.shape[-1])] if scaled else None)
        squashed = Activation("tanh")(sums)
        return reduce("sum", apply("multiply", squashed, weights[0]) if scaled else squashed, -1)
    weights = call.weights([] if scaled else None, [])
    squashed = Activation("tanh")(apply("multiply", sums, weights[0]) if scaled else sums)
    return apply("multiply", reduce("sum", squashed, -1), weights[-1])


def _causal_mask(scores: Value) -> Value:
    ones = cast(true_like(scores), "int32")
    return apply("greater_equal", CumulativeSum(scores.rank - 2)(ones), CumulativeSum(scores.rank - 1)(ones))


@reads("Attention", "AdditiveAttention")
def read_attention(call: LayerCall) -> list[Signal]:
    call.config.ignore("dropout")
    if len(call.inputs) not in (2, 3):
        raise Unsupported(f"it takes a query, a value and perhaps a key, but is given {len(call.inputs)} tensors")
    query, value, key = (cast(call.inputs[i].value, call.dtype) for i in (0, 1, -1))
    query_mask, value_mask = [*call.masks, None][:2]
    scores = _scores(call, query, key)
    allowed = [expand_dims(value_mask, -2)] if value_mask else []
    if call.config.flag("causal") | call.config.flag("use_causal_mask"):
        allowed.append(_causal_mask(scores))
    mask = fold("logical_and", allowed) if allowed else None
    weights = Softmax(scores.rank - 1)(where(mask, scores, MASKED_SCORE) if mask else scores)
    if mask and call.era.version >= (3, 16):
        weights = where(mask, weights, 0)
    y = MatMul()(weights, value)
    attended = Signal(where(expand_dims(query_mask, -1), y, 0) if query_mask else y, query_mask)
    return [attended, Signal(weights)] if call.config.flag("return_attention_scores") else [attended]


def _projections(call: LayerCall, heads: int, key_size: int, value_size: int) -> list[Dense]:
    """Of the query, the key, the value and the output, with all heads side by side."""
    layer, biased = call.layer, call.config.flag("use_bias", default=True)
    if layer.weight_paths is not None:

        def place(entry: tuple[str, Array]) -> tuple[int, bool]:
            return _PROJECTIONS.index(entry[0].lstrip("_").partition("_")[0]), entry[0].endswith(("bias", "/1"))

        ordered = sorted(zip(layer.weight_paths, layer.weights, strict=True), key=place)
        call = replace(call, layer=replace(layer, weights=[weight for _, weight in ordered]))
    shapes: list[list[int | None] | None] = []
    for size in (key_size, key_size, value_size):
        shapes += [[None, heads, size], [heads, size] if biased else None]
    weights = call.weights(*shapes, [heads, value_size, None], [None] if biased else None)
    *inward, outward = weights[:: 1 + biased]
    kernels = [*(kernel.reshape(len(kernel), -1) for kernel in inward), outward.reshape(heads * value_size, -1)]
    return list(map(Dense, kernels, [bias.ravel() for bias in weights[1::2]] if biased else [None] * 4))


def _masks(call: LayerCall, signals: list[Signal], scores: Value) -> tuple[Value | None, list[Value]]:
    """The query's mask, and all that limit the scores [batch, heads, queries, keys]. Inputs' count from Keras 2.10."""
    masks = []
    for name, signal in zip(("query", "value", "key"), signals, strict=True):
        given = call.config.get(f"{name}_mask", default=None)
        masks.append(given.value if given else signal.mask if call.era.version >= (2, 10) else None)
    allowed = [expand_dims(expand_dims(mask, 1 if i else 2), 1) for i, mask in enumerate(masks) if mask]
    if given := call.config.get("attention_mask", default=None):
        allowed.append(given.value if given.value.rank == 4 else expand_dims(given.value, -3))
    if call.config.flag("use_causal_mask"):
        allowed.append(_causal_mask(scores))
    return masks[0], allowed


def refs_that_lose_masks(call: SavedCall, era: Era) -> list[Ref]:
    """From Keras 3.8, MultiHeadAttention takes the masks off its inputs, so later layers find none on them."""
    if call.layer.class_name != "MultiHeadAttention" or call.layer.custom or era.version < (3, 8):
        return []
    given = (*call.args, *(call.kwargs.get(name) for name in ("query", "value", "key")))
    return [item for item in given if isinstance(item, Ref)]


@reads("MultiHeadAttention")
def read_multi_head_attention(call: LayerCall) -> list[Signal]:
    config = call.config
    config.ignore("query_shape", "key_shape", "value_shape", "flash_attention", "query", "value", "key")
    given = [*call.args, *(config.get(name, default=None) for name in ("query", "value", "key")[len(call.args) :])]
    signals = [given[0], given[1], given[2] or given[1]]
    if len(given) > 3:
        raise Unsupported("it is given a mask by position")
    query, value, key = (cast(signal.value, call.dtype) for signal in signals)
    config.sizes("output_shape", count=1, default=1)
    if {query.rank, value.rank} != {3} or config.get("attention_axes", default=1) not in (1, [1]):
        raise Unsupported("it attends over other axes than time")
    heads, key_size = config.size("num_heads"), config.size("key_dim")
    (value_size,) = config.sizes("value_dim", count=1, default=key_size)
    *inward, outward = _projections(call, heads, key_size, value_size)
    query, key, value = (
        move_axis(Reshape(2, (heads, size))(project(x)), 2, 1)
        for project, x, size in zip(inward, (query, key, value), (key_size, key_size, value_size), strict=True)
    )
    scores = MatMul()(apply("divide", query, math.sqrt(key_size)), move_axis(key, -1, -2))
    query_mask, allowed = _masks(call, signals, scores)
    mask = fold("logical_and", allowed) if allowed else None
    weights = Softmax(3)(where(mask, scores, MASKED_SCORE) if mask else scores)
    returns_scores = config.flag("return_attention_scores")
    # With either setting, Keras goes through its Softmax layer, which from 3.10 zeroes a row that is all masked.
    if (config.number("dropout", default=0.0) > 0 or returns_scores) and mask and call.era.version >= (3, 10):
        weights = where(mask, weights, 0)
    y = outward(Reshape(2, (heads * value_size,))(move_axis(MatMul()(weights, value), 1, 2)))
    return [Signal(y, query_mask), Signal(weights)][: 1 + returns_scores]
