"""Convolutions and pools. TensorFlow has them on a CPU only with the channels last."""

from collections.abc import Sequence

import tensorflow as tf

from gruserve.conversion.exporters.savedmodel.node import Node, Operator, Value, move_axis


def _per_axis(node: Node, setting: str, default: int) -> list[int]:
    return list(node.get(setting, [default] * (node.rank - 2)))


def _stated_pads(node: Node) -> list[list[int]]:
    pads = node.get("pads", [0] * 2 * (node.rank - 2))
    return [list(pair) for pair in zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)]


def _pads(node: Node, widths: Sequence[int]) -> list[list[Value]]:
    if not (mode := node.get("auto_pad", "")).startswith("SAME"):
        return _stated_pads(node)
    pads = []
    for axis, (width, stride) in enumerate(zip(widths, _per_axis(node, "strides", 1), strict=True), 2):
        length = tf.shape(node[0])[axis]
        total = tf.maximum((length - 1) // stride * stride + width - length, 0)
        pads.append([total // 2, total - total // 2][:: 1 if mode == "SAME_UPPER" else -1])
    return pads


def _padded(value: Value, pads: list[list[Value]], filler: float = 0) -> Value:
    return tf.pad(value, [[0, 0], *pads, [0, 0]], constant_values=filler)


def _spread(value: Value, gaps: Sequence[int], first_axis: int) -> Value:
    """Puts zeros between the elements, so that they lie `gaps` apart."""
    for axis, gap in enumerate(gaps, first_axis):
        if gap > 1:
            length = value.shape[axis] or tf.shape(value)[axis]
            at = tf.range((length - 1) * gap + 1)
            value = tf.pad(value, [[0, int(other == axis)] for other in range(value.shape.rank)])
            value = tf.gather(value, tf.where(tf.equal(at % gap, 0), at // gap, length), axis=axis)
    return value


def _convolve(node: Node, value: Value, kernel: Value, strides: list[int]) -> Value:
    """kernel: [*window, inputs of a group, outputs]."""
    value = tf.ensure_shape(value, [None] * (node.rank - 1) + [kernel.shape[-2] * node.get("group", 1)])
    result = tf.nn.convolution(value, kernel, strides, "VALID")
    return move_axis(result if node[2] is None else result + node[2], -1, 1)


def _widths(node: Node) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(node[1].shape[2:], _per_axis(node, "dilations", 1), strict=True)]


def _conv(node: Node) -> Value:
    kernel = _spread(tf.transpose(node[1], [*range(2, node.rank), 1, 0]), _per_axis(node, "dilations", 1), 0)
    value = _padded(move_axis(node[0], 1, -1), _pads(node, _widths(node)))
    return _convolve(node, value, kernel, _per_axis(node, "strides", 1))


def _conv_transpose(node: Node) -> Value:
    if "output_shape" in node.settings or node.get("auto_pad", "").startswith("SAME"):
        raise ValueError("it has output_shape or auto_pad")
    spatial, widths = node.rank - 2, _widths(node)
    kernel = tf.concat(tf.split(node[1], node.get("group", 1), 0), 1)
    kernel = tf.reverse(tf.transpose(kernel, [*range(2, node.rank), 0, 1]), list(range(spatial)))
    value = _spread(move_axis(node[0], 1, -1), _per_axis(node, "strides", 1), 1)
    extras = _per_axis(node, "output_padding", 0)
    value = _padded(value, [[width - 1, width - 1 + extra] for width, extra in zip(widths, extras, strict=True)])
    full = _convolve(node, value, _spread(kernel, _per_axis(node, "dilations", 1), 0), [1] * spatial)
    return full[(..., *(slice(before, -after or None) for before, after in _stated_pads(node)))]


def _pool(node: Node, is_max: bool) -> Value:
    if node.get("ceil_mode") or set(_per_axis(node, "dilations", 1)) != {1} or node.output_count > 1:
        raise ValueError("it has ceil_mode, dilations or an output of indices")
    widths, strides = node.get("kernel_shape"), _per_axis(node, "strides", 1)
    value, pads = move_axis(node[0], 1, -1), _pads(node, widths)
    if is_max:
        return move_axis(tf.nn.max_pool(_padded(value, pads, float("-inf")), widths, strides, "VALID"), -1, 1)
    mean = tf.nn.avg_pool(_padded(value, pads), widths, strides, "VALID")
    if not node.get("count_include_pad"):
        mean /= tf.nn.avg_pool(_padded(tf.ones_like(value), pads), widths, strides, "VALID")
    return move_axis(mean, -1, 1)


OPERATORS: dict[str, Operator] = {
    "AveragePool": lambda n: _pool(n, is_max=False),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda n: tf.reduce_mean(n[0], list(range(2, n.rank)), True),
    "GlobalMaxPool": lambda n: tf.reduce_max(n[0], list(range(2, n.rank)), True),
    "MaxPool": lambda n: _pool(n, is_max=True),
}
