"""The inputs and outputs of a graph, and values to try it with."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, cast, get_args

import numpy as np
from onnx import GraphProto, NodeProto, helper

from gruserve.bundle import Array, Axis, Dtype, Pace, Tensor
from gruserve.conversion.onnx.edit import FUSED, all_nodes, attributes, declare, replace_all, slot
from gruserve.errors import Refusal

BATCH = "batch"
TIME = "time"
ANY = "any"
MAX_PROBE_ELEMENTS = 2**26
# A free axis has a name: BATCH, or TIME or ANY with a number. Axes of one name are equally long.
Sizes = dict[str, int]

KEEP_ALL_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile")
KEEP_SOME_VALUES = (*KEEP_ALL_VALUES, "Slice", "Gather", "Split")


class Values(Enum):
    """From the most telling to the most likely to be accepted."""

    SIGNED = auto()
    POSITIVE = auto()
    ZERO_OR_ONE = auto()
    ONES = auto()


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...]
    vocabulary: int | None = None
    counts_frames: bool = False
    pace: Pace | None = None
    added_axes: tuple[int, ...] = ()

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in self.dims)

    def axis(self, kind: str) -> int | None:
        return next((at for at, dim in enumerate(self.dims) if isinstance(dim, str) and dim.startswith(kind)), None)

    def tensor(self, min_frames: int = 1, frame_axis: int | None = None) -> Tensor:
        time_axis = self.axis(TIME)
        return Tensor(
            self.name,
            cast(Dtype, self.dtype.name),
            tuple(cast(Axis, dim.rstrip("0123456789") if isinstance(dim, str) else dim) for dim in self.dims),
            clock=0 if time_axis is None else int(str(self.dims[time_axis]).removeprefix(TIME)),
            min_frames=min_frames,
            vocabulary=self.vocabulary,
            frame_axis=frame_axis,
            pace=self.pace,
            added_axes=self.added_axes,
        )


def tensors(ports: Sequence[Port]) -> tuple[Tensor, ...]:
    return tuple(port.tensor() for port in ports)


def with_sizes(ports: Sequence[Port], shapes: dict[str, tuple[int, ...]]) -> list[Port]:
    """Each free axis gets the size that it has in `shapes`."""
    pairs = (zip(port.dims, shapes[port.name], strict=True) for port in ports)
    dims = (tuple(dim if isinstance(dim, int) else size for dim, size in each) for each in pairs)
    return [replace(port, dims=each) for port, each in zip(ports, dims, strict=True)]


def refuse_dtype(name: str, dtype: str, option: str) -> None:
    if dtype not in get_args(Dtype):
        raise Refusal(f"{name!r} is of type {dtype}, not a tensor of numbers; cut the graph at one with {option}")


def declared_inputs(graph: GraphProto) -> list[Port]:
    """A free axis has the exporter's name for it here, or "" if it has none."""
    ports = []
    for value in graph.input:
        kind = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else np.dtype(object)
        refuse_dtype(value.name, "string or sequence" if dtype.kind == "O" else dtype.name, "--inputs")
        if not kind.HasField("shape"):
            raise Refusal(f"the input {value.name!r} has no shape; export the model with one")
        dims = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in kind.shape.dim)
        reached = holding_values_of(graph, {value.name}, KEEP_ALL_VALUES)
        vocabulary = min((size for node, size in lookups(graph) if node.input[1] in reached), default=None)
        sorted_too = holding_values_of(graph, {value.name}, (*KEEP_ALL_VALUES, "TopK", "Min"))
        counts = any(node.op_type in FUSED and slot(node.input, 4) in sorted_too for node in all_nodes(graph))
        ports.append(Port(value.name, dtype, dims, vocabulary, counts))
    if not ports:
        raise Refusal("it has no inputs; name them with --inputs")
    return ports


def holding_values_of(graph: GraphProto, names: set[str], through: tuple[str, ...]) -> set[str]:
    names = set(names)
    for node in all_nodes(graph):
        if node.op_type in through and node.input[0] in names:
            names.update(node.output if node.op_type == "Split" else node.output[:1])
    return names


def lookups(graph: GraphProto) -> Iterator[tuple[NodeProto, int]]:
    tables = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Identity", "Cast", "DequantizeLinear") and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        if node.op_type == "Gather" and tables.get(node.input[0]):
            yield node, tables[node.input[0]][attributes(node).get("axis", 0)]


def count_lookup_weights(graph: GraphProto) -> int:
    tables = {node.input[0] for node, _ in lookups(graph)}
    return sum(math.prod(t.dims) for t in graph.initializer if t.name in tables and len(t.dims) > 1)


def declare_ports(field: Any, ports: Sequence[Port]) -> None:
    def named(port: Port, dim: int | str) -> int | str | None:
        """Axes of one name are promised to be equally long."""
        if dim == ANY or (port.pace and str(dim).startswith(TIME)):
            return None
        return TIME if dim == f"{TIME}0" else dim

    replace_all(field, [declare(port.name, port.dtype, [named(port, dim) for dim in port.dims]) for port in ports])


def draw(ports: Sequence[Port], sizes: Sizes, values: Values, seed: int = 0) -> dict[str, Array]:
    """Rows differ in scale, and some have frames of zeros at the start, inside and at the end, as masks look for."""
    rng, feeds = np.random.default_rng(seed), {}
    frames = min((size for name, size in sizes.items() if name.startswith(TIME)), default=1)
    for port in ports:
        shape = port.shape(sizes)
        if np.prod(shape, dtype=float) > MAX_PROBE_ELEMENTS:
            raise Refusal(f"the input {port.name!r} of shape {shape} passes the limit of {MAX_PROBE_ELEMENTS} elements")
        array: Array
        if values is Values.ONES:
            array = np.ones(shape)
        elif port.counts_frames or (
            port.dtype.kind in "iu" and len(shape) == 1 and port.axis(TIME) is None and not port.vocabulary
        ):
            array = rng.integers(1, frames + 1 if port.counts_frames or values is Values.SIGNED else 2, shape)
            # Longest first, which is all that some code for packed sequences accepts.
            array = -np.sort(-array, None).reshape(shape)
        elif port.vocabulary or port.dtype.kind != "f" or values is Values.ZERO_OR_ONE:
            array = rng.integers(0, port.vocabulary or 2, shape)
        else:
            array = rng.standard_normal(shape) if values is Values.SIGNED else rng.uniform(0.05, 1, shape)
        array = np.array(array, port.dtype)
        batch_axis, time_axis = port.axis(BATCH), port.axis(TIME)
        if values is Values.SIGNED and batch_axis is not None and time_axis is not None:
            _vary_rows(np.moveaxis(array, (batch_axis, time_axis), (0, 1)), port)
        feeds[port.name] = array
    return feeds


def _vary_rows(rows: Array, port: Port) -> None:
    if port.dtype.kind == "f" and not port.vocabulary:
        rows[1::2] *= 0.3
    if rows.shape[1] > 4:
        rows[1::3, :2] = 0
        rows[2::3, 3:5] = 0
        rows[2::3, -2:] = 0
