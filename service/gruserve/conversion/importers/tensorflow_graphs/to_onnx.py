"""Hands a frozen TensorFlow graph to tf2onnx, and the result to the ONNX importer."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx

from gruserve.bundle import Origin
from gruserve.conversion.importers.onnx.adapt import Export, adapt
from gruserve.conversion.importers.onnx.graph_runner import Source
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.onnx.edit import all_nodes, rename
from gruserve.errors import Refusal

OPSET = 17


def translated(translate: Callable[[], onnx.ModelProto], what: str, way_out: str) -> onnx.ModelProto:
    """`what` starts a refusal."""
    silence_converters()
    try:
        model = translate()
    except Exception as error:
        raise Refusal(f"{what} can't be translated to ONNX ({first_line(error)}); {way_out}") from error
    for node in all_nodes(model.graph):
        if node.op_type == "ComplexAbs":  # tf2onnx leaves it at a free length, with the two parts on axis 0.
            node.CopyFrom(onnx.helper.make_node("ReduceL2", node.input, node.output, node.name, axes=[0], keepdims=0))
        if not onnx.defs.has(node.op_type, node.domain):
            raise Refusal(f"{what} has a node {node.name!r} ({node.op_type}) that ONNX can't express; {way_out}")
    return model


def silence_converters() -> None:
    for name in ("tensorflow", "tf2onnx", "absl"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def digest_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def import_graph(
    request: Request,
    graph_def: Any,
    inputs: dict[str, str],
    outputs: dict[str, str],
    origin: Origin,
    digest: str,
    source: Source,
    warnings: tuple[str, ...] = (),
    sandbox: Sandbox | None = None,
) -> Imported:
    """`inputs` and `outputs` give the graph's tensor for each name that the bundle is to have."""
    import tf2onnx

    tensors = list(inputs.values()), list(dict.fromkeys(outputs.values()))
    model = translated(
        lambda: tf2onnx.convert.from_graph_def(graph_def, "graph", *tensors, opset=OPSET)[0],
        str(request.source),
        "give --architecture, or cut the graph with --inputs and --outputs",
    )
    return import_model(request, model, inputs, outputs, origin, digest, source, warnings, sandbox)


def import_model(
    request: Request,
    model: onnx.ModelProto,
    inputs: dict[str, str],
    outputs: dict[str, str],
    origin: Origin,
    digest: str,
    source: Source,
    warnings: tuple[str, ...] = (),
    sandbox: Sandbox | None = None,
) -> Imported:
    """As `import_graph`, for a graph that is translated already."""
    graph = model.graph
    public = inputs.keys() | outputs.keys()
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    values = [[declared[tensor] for tensor in side.values()] for side in (inputs, outputs)]
    inside = {name: f"{name}/inner" for name in public}
    rename(graph, inside)
    for field, side, originals in zip((graph.input, graph.output), (inputs, outputs), values, strict=True):
        del field[:]
        for name, original in zip(side, originals, strict=True):
            field.add(name=f"{name}_out" if side is outputs and name in inputs else name, type=original.type)
            ends = [field[-1].name, original.name][:: 1 if side is inputs else -1]
            graph.node.append(onnx.helper.make_node("Identity", ends[:1], ends[1:]))
    with tempfile.TemporaryDirectory(prefix="gruserve-") as folder:
        file = Path(folder, "exported.onnx")
        file.write_bytes(model.SerializeToString())
        return adapt(request, Export(file, origin, digest, source, warnings), sandbox)
