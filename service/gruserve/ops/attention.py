"""Keras's Attention and AdditiveAttention, as products, a softmax and masks."""

from gruserve.errors import Unsupported
from gruserve.graph.calls import Call, Signal, reads
from gruserve.graph.core import Value
from gruserve.graph.shapes import fixed
from gruserve.ops.activation import MASKED_SCORE, Activation, Softmax
from gruserve.ops.dense import MatMul
from gruserve.ops.elementwise import apply, cast, fold, true_like, where
from gruserve.ops.layout import expand_dims, move_axis
from gruserve.ops.reduction import CumulativeSum, reduce


def _scores(call: Call, query: Value, key: Value) -> Value:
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
def read_attention(call: Call) -> list[Signal]:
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
