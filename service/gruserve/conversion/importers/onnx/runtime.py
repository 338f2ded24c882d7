"""Runs graphs on onnxruntime, in whichever process calls it."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, helper, numpy_helper

from gruserve.bundle import Array
from gruserve.conversion.onnx.edit import declare

_SMALL = 64


@dataclass(frozen=True)
class Seen:
    """What one tensor held in one run. value: if it is small. fill: if all its elements are equal."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    value: Array | None = None
    fill: Any = None

    @classmethod
    def of(cls, array: Array) -> "Seen":
        uniform = array.size and (array == array.flat[0]).all()
        return cls(
            array.shape, array.dtype, array if array.size <= _SMALL else None, array.flat[0] if uniform else None
        )


Trace = dict[str, Seen]


def open_session(model: bytes, scratch: Path | None, optimise: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if scratch:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(scratch))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


_recent_session = lru_cache(maxsize=2)(open_session)


def check_loads(model: bytes, scratch: Path) -> None:
    _recent_session(model, scratch)


def run(model: bytes, scratch: Path, feeds: dict[str, Array]) -> list[Array]:
    outputs = _recent_session(model, scratch).run(None, feeds)
    if not all(isinstance(output, np.ndarray) for output in outputs):
        raise TypeError("an output is not a tensor; cut the graph before it with --outputs")
    return list(outputs)


def trace(serialised: bytes, scratch: Path, feeds: dict[str, Array]) -> Trace:
    """Every tensor of the outermost graph."""
    model = ModelProto.FromString(serialised)
    graph = model.graph
    listed = {value.name for value in graph.output}
    for name in (name for node in graph.node for name in node.output if name and name not in listed):
        graph.output.add(name=name)
    results = open_session(model.SerializeToString(), scratch, optimise=False).run(None, feeds)
    arrays = feeds | dict(zip((value.name for value in graph.output), results, strict=True))
    seen = {name: Seen.of(array) for name, array in arrays.items() if isinstance(array, np.ndarray)}
    for tensor in graph.initializer:
        seen[tensor.name] = Seen.of(numpy_helper.to_array(tensor, str(scratch)))
    return seen


@cache
def newest_versions() -> tuple[int, int]:
    """The newest IR version and opset that the installed onnxruntime loads."""

    def loads(ir_version: int, opset: int) -> bool:
        node = helper.make_node("Neg", ["x"], ["y"])
        graph = helper.make_graph([node], "g", [declare("x", np.float32)], [declare("y", np.float32)])
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
        try:
            open_session(model.SerializeToString(), None)
        except Exception:
            return False
        return True

    return (
        next(version for version in range(onnx.IR_VERSION, 0, -1) if loads(version, 13)),
        next(opset for opset in range(onnx.defs.onnx_opset_version(), 0, -1) if loads(8, opset)),
    )
