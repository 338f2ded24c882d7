"""Operators that compute: element by element, along axes, and by matrix products."""

import math
from collections.abc import Callable
from functools import reduce

import tensorflow as tf
from onnx import helper

from gruserve.conversion.exporters.savedmodel.node import Node, Operator, Value

_DIRECT = {
    "Abs": tf.abs, "Acos": tf.acos, "Acosh": tf.acosh, "Add": tf.add, "And": tf.logical_and, "Asin": tf.asin,
    "Asinh": tf.asinh, "Atan": tf.atan, "Atanh": tf.atanh, "Ceil": tf.math.ceil, "Cos": tf.cos, "Cosh": tf.cosh,
    "Equal": tf.equal, "Erf": tf.math.erf, "Exp": tf.exp, "Floor": tf.floor, "Greater": tf.greater,
    "GreaterOrEqual": tf.greater_equal, "Identity": tf.identity, "IsNaN": tf.math.is_nan, "Less": tf.less,
    "LessOrEqual": tf.less_equal, "Log": tf.math.log, "Mul": tf.multiply, "Neg": tf.negative, "Not": tf.logical_not,
    "Or": tf.logical_or, "Reciprocal": tf.math.reciprocal, "Relu": tf.nn.relu, "Round": tf.round,
    "Sigmoid": tf.sigmoid, "Sign": tf.sign, "Sin": tf.sin, "Sinh": tf.sinh, "Softplus": tf.nn.softplus,
    "Softsign": tf.nn.softsign, "Sqrt": tf.sqrt, "Sub": tf.subtract, "Tan": tf.tan, "Tanh": tf.tanh,
    "Where": tf.where, "Xor": tf.math.logical_xor,
}  # fmt: skip


def _direct(function: Callable[..., Value]) -> Operator:
    return lambda node: function(*node.inputs)


def _elu(value: Value, alpha: float) -> Value:
    return tf.nn.relu(value) + alpha * tf.math.expm1(-tf.nn.relu(-value))


def _hard_sigmoid(node: Node, alpha: float, beta: float) -> Value:
    return tf.clip_by_value(node[0] * alpha + beta, node.number(0), node.number(1))


def _gelu(node: Node) -> Value:
    x = node[0]
    if node.get("approximate") == "tanh":
        return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + tf.math.erf(x / math.sqrt(2)))


def _clip(node: Node) -> Value:
    value = node[0] if node[1] is None else tf.maximum(node[0], node[1])
    return value if node[2] is None else tf.minimum(value, node[2])


def _is_infinite(node: Node) -> Value:
    wanted = tf.where(node[0] > 0, bool(node.get("detect_positive", 1)), bool(node.get("detect_negative", 1)))
    return tf.math.is_inf(node[0]) & wanted


def _power(node: Node) -> Value:
    dtype = node[1].dtype if node[1].dtype.is_floating and node[0].dtype.is_integer else node[0].dtype
    return tf.cast(tf.pow(tf.cast(node[0], dtype), tf.cast(node[1], dtype)), node[0].dtype)


def _softmax(function: Callable[..., Value]) -> Operator:
    def operator(node: Node) -> Value:
        if node.opset >= 13 or node.axis(1) == node.rank - 1:
            return function(node[0], axis=node.axis(-1))
        shape = tf.shape(node[0])
        return tf.reshape(function(tf.reshape(node[0], [-1, tf.reduce_prod(shape[node.axis(1) :])])), shape)

    return operator


def _reduction(function: Callable[..., Value]) -> Operator:
    def operator(node: Node) -> Value:
        axes = node.constants("axes", 1)
        if not axes and not node.get("noop_with_empty_axes"):
            axes = list(range(node.rank))
        value = tf.cast(node[0], tf.int32) if node[0].dtype == tf.bool else node[0]
        return tf.cast(function(value, axes, bool(node.get("keepdims", 1))), node[0].dtype)

    return operator


def _extreme_index(function: Callable[..., Value]) -> Operator:
    def operator(node: Node) -> Value:
        axis = node.axis(0)
        index = function(node[0], axis)
        if node.get("select_last_index"):
            index = tf.shape(node[0], out_type=tf.int64)[axis] - 1 - function(tf.reverse(node[0], [axis]), axis)
        return tf.expand_dims(index, axis) if node.get("keepdims", 1) else index

    return operator


def _matmul(node: Node) -> Value:
    left, right = node[0], node[1]
    if right.shape.rank == 1:
        return tf.reduce_sum(left * right, -1)
    if left.shape.rank == 1:
        return tf.squeeze(tf.matmul(left[None], right), -2)
    return tf.matmul(left, right)


def _gemm(node: Node) -> Value:
    product = tf.matmul(node[0], node[1], bool(node.get("transA")), bool(node.get("transB"))) * node.get("alpha", 1)
    return product if node[2] is None else product + node[2] * node.get("beta", 1)


def _by_channel(node: Node, index: int) -> Value:
    return tf.reshape(tf.cast(node[index], node[0].dtype), [-1] + [1] * (node.rank - 2))


def _batch_normalization(node: Node) -> Value:
    if node.get("training_mode"):
        raise ValueError("it is in training mode")
    scale, shift, mean, variance = (_by_channel(node, index) for index in range(1, 5))
    return (node[0] - mean) * (scale / tf.sqrt(variance + node.get("epsilon", 1e-5))) + shift


def _standardised(node: Node, first_axis: int, centre: bool = True) -> Value:
    axes = list(range(first_axis, node.rank))
    centred = node[0] - tf.reduce_mean(node[0], axes, True) if centre else node[0]
    return centred / tf.sqrt(tf.reduce_mean(tf.square(centred), axes, True) + node.get("epsilon", 1e-5))


def _layer_normalization(node: Node) -> Value:
    scaled = _standardised(node, node.axis(-1)) * node[1]
    return scaled if node[2] is None else scaled + node[2]


def _lp_normalization(node: Node) -> Value:
    return tf.math.divide_no_nan(node[0], tf.norm(node[0], node.get("p", 2), node.axis(-1), keepdims=True))


def _dropout(node: Node) -> list[Value]:
    if any(node.constants("training_mode", 2)):
        raise ValueError("it is in training mode")
    return [node[0], tf.ones_like(node[0], tf.bool)]


OPERATORS: dict[str, Operator] = {name: _direct(function) for name, function in _DIRECT.items()} | {
    "ArgMax": _extreme_index(tf.argmax),
    "ArgMin": _extreme_index(tf.argmin),
    "BatchNormalization": _batch_normalization,
    "Cast": lambda n: tf.cast(n[0], helper.tensor_dtype_to_np_dtype(n.get("to"))),
    "CastLike": lambda n: tf.cast(n[0], n[1].dtype),
    "Celu": lambda n: _elu(n[0] / n.get("alpha", 1.0), 1.0) * n.get("alpha", 1.0),
    "Clip": _clip,
    "CumSum": lambda n: tf.cumsum(n[0], n.constants("axis", 1)[0], bool(n.get("exclusive")), bool(n.get("reverse"))),
    "Div": lambda n: tf.truncatediv(n[0], n[1]) if n[0].dtype.is_integer else n[0] / n[1],
    "Dropout": _dropout,
    "Einsum": lambda n: tf.einsum(n.get("equation"), *n.inputs),
    "Elu": lambda n: _elu(n[0], n.get("alpha", 1.0)),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "HardSigmoid": lambda n: _hard_sigmoid(n, n.get("alpha", 0.2), n.get("beta", 0.5)),
    "HardSwish": lambda n: n[0] * _hard_sigmoid(n, 1 / 6, 0.5),
    "InstanceNormalization": lambda n: _standardised(n, 2) * _by_channel(n, 1) + _by_channel(n, 2),
    "IsInf": _is_infinite,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": lambda n: tf.where(n[0] < 0, n[0] * n.get("alpha", 0.01), n[0]),
    "LogSoftmax": _softmax(tf.nn.log_softmax),
    "LpNormalization": _lp_normalization,
    "MatMul": _matmul,
    "Max": lambda n: reduce(tf.maximum, n.inputs),
    "Mean": lambda n: reduce(tf.add, n.inputs) / len(n.inputs),
    "Min": lambda n: reduce(tf.minimum, n.inputs),
    "Mish": lambda n: n[0] * tf.tanh(tf.nn.softplus(n[0])),
    "Mod": lambda n: (tf.truncatemod if n.get("fmod") else tf.math.floormod)(n[0], n[1]),
    "PRelu": lambda n: tf.where(n[0] < 0, n[0] * n[1], n[0]),
    "Pow": _power,
    "RMSNormalization": lambda n: _standardised(n, n.axis(-1), centre=False) * n[1],
    "ReduceL1": _reduction(lambda x, *rest: tf.reduce_sum(tf.abs(x), *rest)),
    "ReduceL2": _reduction(lambda x, *rest: tf.sqrt(tf.reduce_sum(tf.square(x), *rest))),
    "ReduceLogSum": _reduction(lambda x, *rest: tf.math.log(tf.reduce_sum(x, *rest))),
    "ReduceLogSumExp": _reduction(tf.reduce_logsumexp),
    "ReduceMax": _reduction(tf.reduce_max),
    "ReduceMean": _reduction(tf.reduce_mean),
    "ReduceMin": _reduction(tf.reduce_min),
    "ReduceProd": _reduction(tf.reduce_prod),
    "ReduceSum": _reduction(tf.reduce_sum),
    "ReduceSumSquare": _reduction(lambda x, *rest: tf.reduce_sum(tf.square(x), *rest)),
    "Selu": lambda n: _elu(n[0], n.get("alpha", 1.67326319217681884765625)) * n.get("gamma", 1.05070102214813232421875),
    "Softmax": _softmax(tf.nn.softmax),
    "Sum": lambda n: reduce(tf.add, n.inputs),
    "Swish": lambda n: n[0] * tf.sigmoid(n[0] * n.get("alpha", 1.0)),
    "ThresholdedRelu": lambda n: tf.where(n[0] > n.get("alpha", 1.0), n[0], n.number(0)),
}
