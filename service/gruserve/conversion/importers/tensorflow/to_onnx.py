"""Turns a Python function of TensorFlow tensors into a Trace."""

import logging
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

from gruserve.bundle.closeness import difference
from gruserve.conversion.graph.lowering import OPSET
from gruserve.conversion.importers.tensorflow.probing import Prober
from gruserve.conversion.onnx.edit import all_nodes
from gruserve.conversion.onnx.runtime import open_session
from gruserve.conversion.ops.traced import Trace
from gruserve.errors import NotOnnx

_TOLERANCES = {"float64": 1e-9, "float16": 2e-2}


@tf_op("Erfc")
class _Erfc:
    """The exact gelu of Keras 3 uses it, and tf2onnx lacks it."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **unused: Any) -> None:
        dtype = tf2onnx.utils.map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
        one = graph.make_const(tf2onnx.utils.make_name("one"), np.ones((), dtype))
        erf = graph.make_node("Erf", [node.input[0]])
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def as_graph_function(prober: Prober) -> Any:
    """Raises whatever the function does when the free axes have no lengths."""
    function, types = prober.function, prober.types
    shapes = [[dim if isinstance(dim, int) else None for dim in kind.shape] for kind in types]
    specs = [tf.TensorSpec(shapes[index], kind.dtype, f"operand_{index}") for index, kind in enumerate(types)]
    traced = tf.function(lambda *tensors: [tf.identity(result) for result in function(*tensors)], input_signature=specs)
    traced.get_concrete_function()
    return traced


def to_trace(what: str, traced: Any, prober: Prober) -> Trace:
    """Only a graph that onnxruntime runs, with the answers of Keras, will do."""
    probe = prober.operands()
    wanted = prober.run(probe)
    if any(array.dtype.kind not in "biuf" for array in probe + wanted):
        raise NotOnnx(f"{what} takes or gives complex numbers, which ONNX can't compute with")
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    try:
        model, _ = tf2onnx.convert.from_function(traced, traced.input_signature, opset=OPSET)
        if unknown := {
            node.op_type for node in all_nodes(model.graph) if node.domain or not onnx.defs.has(node.op_type)
        }:
            raise ValueError(f"it has no op for {', '.join(sorted(unknown))}")
        feeds = {value.name: array for value, array in zip(model.graph.input, probe, strict=True)}
        got = open_session(model.SerializeToString()).run(None, feeds)
    except Exception as error:
        raise NotOnnx(f"{what} can't be expressed in ONNX ({str(error).strip()[:200]})") from error
    for one, other in zip(got, wanted, strict=True):
        if difference([one], [other]) > _TOLERANCES.get(other.dtype.name, 1e-3):
            raise NotOnnx(f"{what} gives other answers in ONNX than in Keras")
    return Trace(prober.run, model.graph)
