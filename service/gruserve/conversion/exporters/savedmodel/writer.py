from pathlib import Path

import onnx

from gruserve.bundle import Signature, Tensor
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.onnx.edit import opset_of


def write_saved_model(onnx_file: Path, signature: Signature, folder: Path) -> None:
    require(Framework.TENSORFLOW, "writing a SavedModel")
    import tensorflow as tf

    from gruserve.conversion.exporters.savedmodel.translate import translate

    model = onnx.load(onnx_file)
    # A tf.function would rewrite names such as "Input.1" or "Mfcc:0". This builder keeps them.
    builder = tf.compat.v1.saved_model
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        takes = {
            t.name: tf.compat.v1.placeholder(t.dtype, _shape(t), "input") for t in signature.inputs + signature.state
        }
        results = translate(model.graph, opset_of(model), [takes[value.name] for value in model.graph.input], {})
        by_name = dict(zip((value.name for value in model.graph.output), results, strict=True))
        gives = {}
        for name, tensor in zip(signature.gives, signature.outputs + signature.state, strict=True):
            gives[name] = tf.identity(by_name[name], "output")
            if gives[name].shape.is_compatible_with(_shape(tensor)):
                gives[name].set_shape(_shape(tensor))
        tf.get_logger().setLevel("ERROR")
        saved = builder.Builder(str(folder))
        definition = builder.predict_signature_def(takes, gives)
        saved.add_meta_graph_and_variables(
            session, [builder.SERVING], {"serving_default": definition}, clear_devices=True, strip_default_attrs=True
        )
        saved.save()


def _shape(tensor: Tensor) -> list[int | None]:
    return [axis if isinstance(axis, int) else None for axis in tensor.shape]
