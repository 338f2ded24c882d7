"""Operators that make, move or pick elements without computing on them."""

import numpy as np
import tensorflow as tf
from onnx import numpy_helper

from gruserve.conversion.exporters.savedmodel.node import Node, Operator, Value, move_axis, shape_of

_LARGEST_INDEX = 2**31 - 1


def _constant(node: Node) -> Value:
    ((kind, value),) = node.settings.items()
    if kind == "value":
        return tf.constant(numpy_helper.to_array(value))
    return tf.constant(value, tf.float32 if "float" in kind else tf.int64)


def _constant_of_shape(node: Node) -> Value:
    value = numpy_helper.to_array(node.get("value")) if "value" in node.settings else np.zeros(1, np.float32)
    return tf.fill(node[0], tf.constant(value.reshape(())))


def _reshape(node: Node) -> Value:
    target, known = node[1], tf.get_static_value(node[1])
    if not node.get("allowzero") and (known is None or 0 in known):
        count = target.shape[0]
        if count is None:
            raise ValueError("the rank of its output is known only when it runs")
        copied = tf.concat([shape_of(node[0]), tf.zeros([count], tf.int64)], 0)[:count]
        target = tf.ensure_shape(tf.where(tf.equal(target, 0), copied, target), [count])
    return tf.reshape(node[0], target)


def _flatten(node: Node) -> Value:
    shape, axis = shape_of(node[0]), node.get("axis", 1)
    return tf.reshape(node[0], [tf.reduce_prod(shape[:axis]), tf.reduce_prod(shape[axis:])])


def _unsqueeze(node: Node) -> Value:
    value, axes = node[0], node.constants("axes", 1)
    for axis in sorted(axis % (node.rank + len(axes)) for axis in axes):
        value = tf.expand_dims(value, axis)
    return value


def _expand(node: Node) -> Value:
    expanded = tf.broadcast_to(node[0], tf.broadcast_dynamic_shape(shape_of(node[0]), node[1]))
    if node[1].shape[0] is not None:
        expanded.set_shape([None] * max(node.rank, node[1].shape[0]))
    return expanded


def _slice(node: Node) -> Value:
    def bounds(value: Value) -> list[Value]:
        if (known := tf.get_static_value(value)) is not None:
            return list(np.clip(known, -_LARGEST_INDEX, _LARGEST_INDEX).tolist())
        clipped = tf.cast(tf.clip_by_value(value, -_LARGEST_INDEX, _LARGEST_INDEX), tf.int32)
        return list(tf.unstack(clipped, len(node.constants("axes", 3)) or None))

    starts, ends = bounds(node[1]), bounds(node[2])
    steps = [1] * len(starts) if node[4] is None else bounds(node[4])
    index = [slice(None)] * node.rank
    for axis, *limits in zip(node.constants("axes", 3) or range(len(starts)), starts, ends, steps, strict=True):
        index[axis] = slice(*limits)
    return node[0][tuple(index)]


def _split(node: Node) -> list[Value]:
    axis, count, sizes = node.axis(0), node.output_count, node.either("split", 1)
    if sizes is None:
        sizes = [-(-(node[0].shape[axis] or shape_of(node[0])[axis]) // count)] * (count - 1) + [-1]
    return list(tf.split(node[0], tf.convert_to_tensor(sizes, tf.int64), axis, count))


def _from_the_start(indices: Value, lengths: Value) -> Value:
    indices = tf.cast(indices, tf.int64)
    return tf.where(indices < 0, indices + lengths, indices)


def _gather(node: Node) -> Value:
    axis = node.axis(0)
    return tf.gather(node[0], _from_the_start(node[1], shape_of(node[0])[axis]), axis=axis)


def _element_indices(node: Node) -> Value:
    axis, shape = node.axis(0), shape_of(node[1])
    grid = list(tf.meshgrid(*(tf.range(shape[at]) for at in range(node.rank)), indexing="ij"))
    grid[axis] = _from_the_start(node[1], shape_of(node[0])[axis])
    return tf.stack(grid, -1)


def _nd_indices(node: Node, skipped: int = 0) -> Value:
    depth = node[1].shape[-1] or shape_of(node[1])[-1]
    return _from_the_start(node[1], shape_of(node[0])[skipped : skipped + depth])


def _gather_nd(node: Node) -> Value:
    skipped = node.get("batch_dims", 0)
    return tf.gather_nd(node[0], _nd_indices(node, skipped), batch_dims=skipped)


def _scatter(node: Node, indices: Value) -> Value:
    ways = {"none": "update", "add": "add", "max": "max", "min": "min"}
    if node.get("reduction", "none") not in ways:
        raise ValueError(f"its reduction is {node.get('reduction')!r}")
    return getattr(tf, f"tensor_scatter_nd_{ways[node.get('reduction', 'none')]}")(node[0], indices, node[2])


def _pad(node: Node) -> Value:
    value, mode = node[0], node.get("mode", "constant")
    axes = [axis % node.rank for axis in node.constants("axes", 3)] or list(range(node.rank))
    known = tf.get_static_value(node[1])
    for index, axis in enumerate(axes):
        before, after = ((node[1] if known is None else known)[at] for at in (index, index + len(axes)))
        if known is not None and not before and not after:
            continue
        length = shape_of(value)[axis]
        at = tf.range(-before, length + after, dtype=tf.int64)
        if mode == "constant":
            filler = node.number(0) if node[2] is None else tf.reshape(node[2], [])
            value = tf.pad(value, [[0, int(other == axis)] for other in range(node.rank)], constant_values=filler)
            at = tf.where((at < 0) | (at >= length), length, at)
        elif mode == "edge":
            at = tf.clip_by_value(at, 0, length - 1)
        else:
            at = at % length if mode == "wrap" else length - 1 - tf.abs(length - 1 - tf.abs(at))
        value = tf.gather(value, at, axis=axis)
    return value


def _top_k(node: Node) -> list[Value]:
    axis, sign = node.axis(-1), 1 if node.get("largest", 1) else -1
    values, indices = tf.math.top_k(move_axis(node[0], axis, -1) * sign, tf.cast(node[1][0], tf.int32))
    return [move_axis(values * sign, -1, axis), move_axis(tf.cast(indices, tf.int64), -1, axis)]


def _one_hot(node: Node) -> Value:
    depth = tf.cast(tf.reshape(node[1], []), tf.int64)
    axis = node.get("axis", -1) % (node.rank + 1)
    return tf.one_hot(_from_the_start(node[0], depth), tf.cast(depth, tf.int32), node[2][1], node[2][0], axis)


def _triangle(node: Node) -> Value:
    shape = shape_of(node[0])
    diagonal = tf.range(shape[-1])[None] - tf.range(shape[-2])[:, None] - (0 if node[1] is None else node[1])
    return tf.where(diagonal >= 0 if node.get("upper", 1) else diagonal <= 0, node[0], tf.zeros([], node[0].dtype))


OPERATORS: dict[str, Operator] = {
    "Concat": lambda n: tf.concat(n.inputs, n.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda n: tf.gather_nd(n[0], _element_indices(n)),
    "GatherND": _gather_nd,
    "NonZero": lambda n: tf.transpose(tf.where(tf.cast(n[0], tf.bool))),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": lambda n: tf.range(*(tf.reshape(value, []) for value in n.inputs)),
    "Reshape": _reshape,
    "ReverseSequence": lambda n: tf.reverse_sequence(n[0], n[1], n.get("time_axis", 0), n.get("batch_axis", 1)),
    "ScatterElements": lambda n: _scatter(n, _element_indices(n)),
    "ScatterND": lambda n: _scatter(n, _nd_indices(n)),
    "Shape": lambda n: shape_of(n[0])[n.get("start", 0) : n.get("end")],
    "Size": lambda n: tf.size(n[0], tf.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda n: tf.squeeze(n[0], n.constants("axes", 1) or None),
    "Tile": lambda n: tf.tile(n[0], n[1]),
    "TopK": _top_k,
    "Transpose": lambda n: tf.transpose(n[0], n.get("perm")),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
