"""Opens a graph that has just been written, to check it."""

from functools import partial
from pathlib import Path

from gruserve.bundle import Array, Signature
from gruserve.bundle.laws import Run
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.onnx.runtime import open_session


def open_written(graph: Path, signature: Signature) -> Run:
    """`graph` is an ONNX file or a SavedModel's folder."""
    if not graph.is_dir():
        return partial(open_session(graph).run, signature.gives)
    require(Framework.TENSORFLOW, "checking a SavedModel")
    import tensorflow as tf

    loaded = tf.saved_model.load(str(graph))

    def run(feeds: dict[str, Array]) -> list[Array]:
        results = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in feeds.items()})
        return [results[name].numpy() for name in signature.gives]

    return run
