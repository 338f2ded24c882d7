"""Runs a graph that has just been written, to check it."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from gruserve.bundle import Array

Trial: TypeAlias = Callable[[dict[str, Array]], dict[str, Array]]


def open_trial(graph: Path) -> Trial:
    """`graph` is an ONNX file or a SavedModel's folder."""
    if graph.is_dir():
        from gruserve.conversion.exporters.savedmodel.writer import open_saved_model

        return open_saved_model(graph)

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))
