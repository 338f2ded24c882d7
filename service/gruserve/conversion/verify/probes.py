"""Seeded inputs for a model, with padding in every position."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np

from gruserve.bundle import Array, Signature, Tensor
from gruserve.bundle.axes import frame_axis
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.shapes import Dim, Length
from gruserve.conversion.ops.elementwise import Constant, Elementwise
from gruserve.errors import Refusal

ROWS = 4
FRAMES = 12
OTHER_LENGTH = 24
MAX_VALUES = 2**24
MAX_INNER_VALUES = 2**27
MAX_FRAMES = 100_000


def padding_values(graph: Graph) -> list[float]:
    """The numbers that the graph compares with, which are what its masks look for."""
    compared = (
        x
        for node in graph.nodes
        if isinstance(node.op, Elementwise) and node.op.function == "equal"
        for x in node.operands
    )
    constants = (x.node.op.array for x in compared if x.node and isinstance(x.node.op, Constant))
    return [array.item() for array in constants if array.size == 1 and np.isfinite(array).all()]


def frames_for(signature: Signature) -> int:
    """Enough to put out several frames, however far the outputs fall behind."""
    return max(tensor.min_frames for tensor in signature.inputs) * 2 + FRAMES - 2


def check_size(graph: Graph, rows: int, frames: int) -> None:
    """A few numbers in a config can ask for any amount of memory and time."""

    def size(dim: Dim) -> int:
        if not isinstance(dim, Length):
            return dim if isinstance(dim, int) else rows
        return max(1, ((frames if dim.timed else OTHER_LENGTH) - dim.first) // dim.stride + 1)

    for node in graph.nodes:
        values = max(math.prod(map(size, value.shape)) for value in node.outputs)
        steps = size(node.op.sequence_length(*(operand.type for operand in node.operands)) or 1)
        if values > MAX_INNER_VALUES or steps > MAX_FRAMES:
            raise Refusal(
                f"layer {node.layer!r} is past the limit of {MAX_INNER_VALUES // rows:,} values or {MAX_FRAMES:,} "
                "frames for its shortest row; give an --architecture with shorter fixed lengths"
            )


def candidates(
    signature: Signature, rows: int, frames: int, paddings: Sequence[float], tokens: Mapping[str, Array]
) -> Iterator[list[Array]]:
    """Ever milder inputs, since a model may take a logarithm of a column, or look it up in a table.

    tokens: by input, the only values to draw.
    """
    # Another free axis may have to be as long as some input's time axis.
    for other, style in product((OTHER_LENGTH, frames), ("normal", "positive", "binary")):
        rng, sizes = np.random.default_rng(0), {"batch": rows, "time": frames, "any": other}
        drawn = {tensor.name: _draw(rng, tensor, style, sizes, paddings) for tensor in signature.inputs}
        yield [rng.choice(tokens[name], x.shape).astype(x.dtype) if name in tokens else x for name, x in drawn.items()]


def _draw(
    rng: np.random.Generator, tensor: Tensor, style: str, sizes: dict[str, int], paddings: Sequence[float]
) -> Array:
    shape = [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
    if not 0 < np.prod(shape, dtype=float) <= MAX_VALUES:
        raise Refusal(f"input {tensor.name!r} of shape {shape} is empty, or past the limit of {MAX_VALUES} values")
    x: Array
    if tensor.vocabulary or style == "binary" or np.dtype(tensor.dtype).kind in "biu":
        x = rng.integers(0, tensor.vocabulary or 2, shape).astype(tensor.dtype)
    else:
        x = (rng.standard_normal(shape) if style == "normal" else rng.uniform(0.1, 1, shape)).astype(tensor.dtype)
    axis = frame_axis(tensor)
    usable = [value for value in paddings if not tensor.vocabulary or 0 <= value < tensor.vocabulary]
    if usable and axis is not None and tensor.batch_axis is not None:
        by_row = np.moveaxis(x, (tensor.batch_axis, axis), (0, 1))
        for row, part in zip(by_row[1:], (np.s_[:3], np.s_[-3:], np.s_[1::3]), strict=False):
            row[part] = rng.choice(usable)
    return x
