"""From a canonical model to its ONNX graphs and their signature."""

from pathlib import Path

from msgspec import structs

from gruserve.bundle import CUDA_GRAPH, ONNX_GRAPH, Axis, Layer, Signature, Tensor
from gruserve.bundle.processing import TextVectorizer
from gruserve.conversion.exporters.onnx_file import write_onnx
from gruserve.conversion.graph.canonical import CanonicalModel
from gruserve.conversion.graph.core import Graph, Node, Value
from gruserve.conversion.graph.digest import arrays_in, digest
from gruserve.conversion.graph.lowering import LooksAhead, Lowering
from gruserve.conversion.graph.program import Program
from gruserve.conversion.graph.shapes import BATCH, Length, is_timed
from gruserve.conversion.ops.distributed import Distributed
from gruserve.conversion.ops.embedding import Embedding
from gruserve.conversion.ops.recurrent.cell import Cell
from gruserve.conversion.ops.recurrent.op import Recurrent
from gruserve.conversion.ops.streaming import lower, pace_of, with_traces_raised


def to_program(model: CanonicalModel, why_not_streaming: str | None = None) -> Program:
    why_not = why_not_streaming or _why_not_streaming(model)
    try:
        graph = model.graph if why_not else with_traces_raised(model.graph, _title)
        lowered = _lower(model, graph, streams=why_not is None)
    except LooksAhead as reason:
        why_not, graph, lowered = str(reason), model.graph, _lower(model, model.graph, streams=False)
    nodes = _all_nodes(graph)
    lengths = {dim for _, node in nodes for value in node.outputs for dim in value.shape if isinstance(dim, Length)}
    signature = Signature(
        tuple(_input(model, name, value, lengths) for name, value in graph.inputs.items()),
        tuple(_output(lowered, name, value) for name, value in graph.outputs.items()),
        tuple(lowered.states),
        why_not,
    )
    cells = [(layer, node.op.cell) for layer, node in nodes if isinstance(node.op, Recurrent)]

    def write(folder: Path) -> None:
        write_onnx(folder / ONNX_GRAPH, lowered, signature)
        if any(cell.fuses and cell.why_not_cudnn for _, cell in cells):
            write_onnx(folder / CUDA_GRAPH, _lower(model, graph, streams=signature.streams, for_cuda=True), signature)

    tables = {id(node.op.table): node.op.table.size for _, node in nodes if isinstance(node.op, Embedding)}
    others = sum(array.size for array in arrays_in(model.graph) if id(array) not in tables)
    lookups = sum(tables.values())
    return Program(
        signature, _layers(model, cells), digest(model.graph), others + lookups, write, lookup_weight_count=lookups
    )


def _all_nodes(graph: Graph, outer: str = "") -> list[tuple[str, Node]]:
    found = []
    for node in graph.nodes:
        found.append((outer or node.layer, node))
        found += _all_nodes(node.op.graph, outer or node.layer) if isinstance(node.op, Distributed) else []
    return found


def _layers(model: CanonicalModel, cells: list[tuple[str, Cell]]) -> tuple[Layer, ...]:
    reasons: dict[str, str | None] = {}
    for layer, cell in cells:
        reasons[layer] = reasons.get(layer) or cell.why_not_cudnn
    return tuple(Layer(name, kind, name in reasons, reasons.get(name)) for name, kind in model.layers.items())


def _why_not_streaming(model: CanonicalModel) -> str | None:
    """The reasons that no single op can see."""
    graph = model.graph
    if any(isinstance(each, TextVectorizer) for each in model.vectorizers.values()):
        return "its text is split and padded as a whole"
    if not any(value.type.time_axes for value in graph.inputs.values()):
        for name, (axis, layer) in model.fixed_frames.items():
            return f"layer {layer!r} needs exactly {graph.inputs[name].shape[axis]} frames at once"
        return "none of its inputs has a time axis of free length"
    return None


def _title(layer: str) -> str:
    return f"layer {layer!r}"


def _lower(model: CanonicalModel, graph: Graph, *, streams: bool, for_cuda: bool = False) -> Lowering:
    b = Lowering([*graph.inputs, *graph.outputs], streams=streams, for_cuda=for_cuda)
    b.state_names = {layer: list(names) for layer, names in model.state_names.items()}
    lower(graph, b, _title)
    return b


def _tensor(name: str, value: Value) -> Tensor:
    shape: list[Axis] = []
    clock = 0
    for dim in value.shape:
        if isinstance(dim, Length) and is_timed(dim) and "time" not in shape:
            shape.append("time")
            clock = dim.sources[0][0]
        else:
            shape.append("batch" if dim is BATCH else dim if isinstance(dim, int) else "any")
    return Tensor(name, value.dtype, tuple(shape), clock)  # type: ignore[arg-type]


def _input(model: CanonicalModel, name: str, value: Value, lengths: set[Length]) -> Tensor:
    graph = model.graph
    own = [dim.sources for dim in value.shape if isinstance(dim, Length) and is_timed(dim)]
    needed = [length.first for length in lengths if length.sources in own]
    vocabulary = graph.vocabulary(value)
    frame_axis = model.fixed_frames[name][0] if name in model.fixed_frames else None
    no_time = not model.fixed_frames and not any(each.type.time_axes for each in graph.inputs.values())
    if no_time and value.shape[0] is BATCH and value.rank >= (2 if vocabulary else 3):
        frame_axis = 1
    return structs.replace(
        _tensor(name, value), min_frames=max([1, *needed]), vocabulary=vocabulary, frame_axis=frame_axis
    )


def _output(b: Lowering, name: str, value: Value) -> Tensor:
    return structs.replace(_tensor(name, value), pace=pace_of(b, value))
