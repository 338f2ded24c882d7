"""Builds the TensorFlow operations for an ONNX graph, its loops and branches included."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from onnx import GraphProto, NodeProto, helper, numpy_helper

from gruserve.conversion.exporters.savedmodel import arithmetic, indexing, windows
from gruserve.conversion.exporters.savedmodel.node import Node, Value, move_axis
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.unfuse import unfuse
from gruserve.errors import Unsupported

OPERATORS = arithmetic.OPERATORS | indexing.OPERATORS | windows.OPERATORS
Scope = dict[str, Value]
# Takes the iteration's number and the carried values. Gives whether to go on, their next values, and those to stack.
_Step = Callable[[Value, list[Value]], tuple[Value, list[Value], list[Value]]]


def translate(graph: GraphProto, opset: int, inputs: Sequence[Value], outer: Scope) -> list[Value]:
    scope = outer | {tensor.name: tf.constant(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    scope |= {value.name: given for value, given in zip(graph.input, inputs, strict=True)}
    for proto in graph.node:
        node = Node(
            [scope[name] if name else None for name in proto.input], edit.attributes(proto), opset, len(proto.output)
        )
        try:
            results = _translate_node(proto, node, scope)
            results = results if isinstance(results, list) else [results]
            if any(proto.output[len(results) :]):
                raise ValueError("one of its optional outputs has no translation")
        except (ValueError, TypeError) as error:
            why = str(error).partition("\n")[0]
            problem = f"{edit.title(proto)} can't be written to a SavedModel: {why}"
            raise Unsupported(f"{problem}; use --format onnx instead") from error
        scope |= {name: value for name, value in zip(proto.output, results, strict=False) if name}
    return [scope[value.name] for value in graph.output]


def _translate_node(proto: NodeProto, node: Node, scope: Scope) -> Any:
    op = proto.op_type if proto.domain in ("", "ai.onnx") else ""
    if op in edit.FUSED:
        return _recurrent(proto, node, scope)
    if control := {"If": _branch, "Loop": _loop, "Scan": _scan}.get(op):
        return control(node, scope)
    if op not in OPERATORS:
        raise ValueError("gruserve has no TensorFlow form of this operator")
    return OPERATORS[op](node)


def _recurrent(proto: NodeProto, node: Node, scope: Scope) -> list[Value]:
    graph = GraphProto(node=[proto])
    b = Builder(graph, node.opset, {*scope, *proto.output})
    graph.node[0].output[:] = [name or b.name("unused") for name in proto.output]
    for name in graph.node[0].output:
        graph.output.add(name=name)
    unfuse(b, graph.node[0], node[0].dtype.as_numpy_dtype)
    edit.tidy(graph)
    return translate(graph, node.opset, [], scope)


def _branch(node: Node, scope: Scope) -> list[Value]:
    def branch(name: str) -> Callable[[], list[Value]]:
        return lambda: translate(node.get(name), node.opset, [], scope)

    condition = tf.reshape(node[0], [])
    if (known := tf.get_static_value(condition)) is not None:
        return branch("then_branch" if known else "else_branch")()
    return list(tf.nest.flatten(tf.cond(condition, branch("then_branch"), branch("else_branch"))))


def _iterate(
    step: _Step, count: Value, going: Value, carried: list[Value], body: GraphProto, stacked: int
) -> list[Value]:
    """The last carried values, then the stacked ones."""
    declared = body.output[len(body.output) - stacked :]
    dtypes = [helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in declared]
    arrays = [tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False) for dtype in dtypes]
    frame_shapes: list[Any] = []

    def once(index: Value, going: Value, carried: list[Value], arrays: list[Any]) -> tuple[Any, ...]:
        going, after, frames = step(index, list(carried))
        frame_shapes[:] = [frame.shape for frame in frames]
        for old, new in zip(carried, after, strict=True):
            new.set_shape(old.shape)
        written = [array.write(tf.cast(index, tf.int32), frame) for array, frame in zip(arrays, frames, strict=True)]
        return index + 1, tf.reshape(going, []), after, written

    any_size = [tf.TensorShape([None] * value.shape.rank) for value in carried]
    _, _, carried, arrays = tf.while_loop(
        lambda index, going, *_: going & (index < count),
        once,
        (tf.constant(0, tf.int64), going, carried, arrays),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([]), any_size, [tf.TensorShape(None)] * stacked),
    )
    sequences = [array.stack() for array in arrays]
    for sequence, shape in zip(sequences, frame_shapes, strict=True):
        sequence.set_shape(tf.TensorShape([None]).concatenate(shape))
    return [*carried, *sequences]


def _loop(node: Node, scope: Scope) -> list[Value]:
    body, carried = node.get("body"), node.inputs[2:]

    def step(index: Value, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        going, *results = translate(body, node.opset, [index, tf.constant(True), *values], scope)
        return going, results[: len(carried)], results[len(carried) :]

    count = tf.constant(edit.END, tf.int64) if node[0] is None else tf.reshape(node[0], [])
    going = tf.constant(True) if node[1] is None else tf.reshape(node[1], [])
    return _iterate(step, count, going, carried, body, len(body.output) - 1 - len(carried))


def _scan(node: Node, scope: Scope) -> list[Value]:
    body, states = node.get("body"), len(node.inputs) - node.get("num_scan_inputs")
    stacked = len(body.output) - states

    def walks(side: str, count: int) -> list[tuple[int, int]]:
        settings = (node.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
        return list(zip(*settings, strict=True))

    sequences = []
    for value, (axis, backward) in zip(node.inputs[states:], walks("input", len(node.inputs) - states), strict=True):
        value = move_axis(value, axis, 0)
        sequences.append(tf.reverse(value, [0]) if backward else value)

    def step(index: Value, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        for value, start in zip(values, node.inputs, strict=False):
            value.set_shape(start.shape)
        results = translate(body, node.opset, [*values, *(tf.gather(each, index) for each in sequences)], scope)
        return tf.constant(True), results[:states], results[states:]

    count = tf.shape(sequences[0], out_type=tf.int64)[0]
    results = _iterate(step, count, tf.constant(True), node.inputs[:states], body, stacked)
    for index, (axis, backward) in enumerate(walks("output", stacked), states):
        results[index] = move_axis(tf.reverse(results[index], [0]) if backward else results[index], 0, axis)
    return results
