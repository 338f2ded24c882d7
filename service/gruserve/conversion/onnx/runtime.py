"""Opens a graph on onnxruntime's CPU provider, to try it."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from gruserve.conversion.onnx.edit import declare


def open_session(model: bytes | Path, scratch: Path | None = None, optimise: bool = True) -> Any:
    """scratch: the folder of its external data."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if scratch:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(scratch))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


@cache
def newest_versions() -> tuple[int, int]:
    """The newest IR version and opset that the installed onnxruntime loads."""

    def loads(ir_version: int, opset: int) -> bool:
        node = helper.make_node("Neg", ["x"], ["y"])
        graph = helper.make_graph([node], "g", [declare("x", np.float32)], [declare("y", np.float32)])
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
        try:
            open_session(model.SerializeToString())
        except Exception:
            return False
        return True

    return (
        next(version for version in range(onnx.IR_VERSION, 0, -1) if loads(version, 13)),
        next(opset for opset in range(onnx.defs.onnx_opset_version(), 0, -1) if loads(8, opset)),
    )
