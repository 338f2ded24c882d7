"""The nodes of a foreign ONNX graph as ops: islands that work on each frame alone, and what feeds them across calls."""

from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto

from gruserve.conversion.graph.core import StreamingOp
from gruserve.conversion.graph.frames import progress, require_frames_second, with_history
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Length, TensorType, windowed
from gruserve.conversion.onnx import edit

# An axis that is free, but neither the rows nor the frames alone.
FREE = Length((), recipe="free")


class Island(StreamingOp):
    """One node as it is. `takes` are its names for the operands; whatever else it reads is an initializer."""

    node: NodeProto
    takes: tuple[str, ...]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        return list(self._placed(b, operands, self.node.name and b.name(self.node.name)).output)

    def _placed(self, b: Lowering, operands: tuple[Wire, ...], name: str) -> NodeProto:
        graph = GraphProto(node=[self.node])
        names = {own: operand.name for own, operand in zip(self.takes, operands, strict=False)}
        edit.rename(graph, names | {own: b.name(own) for own in self.node.output if own})
        graph.node[0].name = name
        b.graph.node.extend(graph.node)
        placed: NodeProto = b.graph.node[-1]
        return placed


class Movement(Island):
    keeps_values = True


class Measurement(Island):
    """Its results don't depend on the inputs' values, or only their shapes matter."""

    reads_values = False


class Regroup(StreamingOp):
    """A Reshape, whose own target may be worked out from the length of a whole sequence.

    sizes: -1 for the axis with the frames. `batch_axis` has that size for each row.
    """

    keeps_values = True
    sizes: tuple[int, ...]
    batch_axis: int | None

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        sizes = (b.op("Mul", b.rows(), b.ints(n)) if at == self.batch_axis else n for at, n in enumerate(self.sizes))
        return [b.op("Reshape", x.name, b.shape(*sizes))]


class Bands(StreamingOp):
    """Splits the first axis into the batch and so many bands, or with None joins the two again."""

    count: int | None

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x.reshaped([BATCH, self.count, *x.shape[1:]] if self.count else [FREE, *x.shape[2:]])]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        rest = b.slice(b.op("Shape", x.name), 0, 1 if self.count else 2)
        return [b.op("Reshape", x.name, b.shape(-1, *filter(None, [self.count]), rest))]


class Context(StreamingOp):
    """The frames on which a sliding node gives this call's results. Its type counts those results, not the frames."""

    span: int
    stride: int = 1
    padding: int = 0
    state: str | None = None

    def infer(self, x: TensorType) -> list[TensorType]:
        (axis,) = x.time_axes
        return [x.with_dim(axis, windowed(x.shape[axis], self.span - self.padding, self.stride))]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        result = b.result_types[0].shape[x.type.time_axes[0]]
        assert isinstance(result, Length)
        return [with_history(b, x, result, self.span, self.stride, self.padding, self.state)]


class Framing(StreamingOp):
    """Puts each window of a context side by side."""

    axis: int
    span: int
    stride: int

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [b.windows(x.name, self.axis, self.span, self.stride)]


class FrameCount(StreamingOp):
    """How many frames each row has had so far, and at least 1, in a shape that broadcasts with its operand."""

    length: Length

    def lower(self, b: Lowering, like: Wire) -> list[str]:
        frames = progress(b, self.length)
        count = b.op("Max", b.op("Add", frames.before, frames.count), b.ints(1))
        shape = b.ints(*(-1 if dim is BATCH else 1 for dim in like.type.shape))
        return [b.cast(b.op("Reshape", count, shape), like.type.dtype)]


class FramesLeft(StreamingOp):
    """Each row's length, less the frames of its earlier steps."""

    length: Length

    def lower(self, b: Lowering, lengths: Wire) -> list[str]:
        shape = b.ints(*(-1 if dim is BATCH else 1 for dim in lengths.type.shape))
        return [b.op("Sub", lengths.name, b.op("Reshape", progress(b, self.length).before, shape))]


class Chosen(StreamingOp):
    """From x [batch, time, ...], the elements at `places` [batch, 1, ...], which count from the start of the stream."""

    def infer(self, x: TensorType, places: TensorType) -> list[TensorType]:
        return [x.with_dim(1, 1)]

    def lower(self, b: Lowering, x: Wire, places: Wire) -> list[str]:
        require_frames_second(x)
        length = x.type.shape[1]
        assert isinstance(length, Length)
        frames, held = progress(b, length), b.state("chosen", x.type.dtype, (1, *x.type.shape[2:]))
        before, count = (b.unsqueeze(each, *range(2, x.type.rank)) for each in (frames.before, frames.count))
        index = b.op("Sub", b.cast(places.name, np.int64), before)
        arrives = b.op("And", b.op("GreaterOrEqual", index, b.ints(0)), b.op("Less", index, count))
        found = b.op("GatherElements", x.name, b.op("Where", arrives, index, b.ints(0)), axis=1)
        return [b.carry(held, b.where(arrives, found, held, x.type.dtype))]


class Started(StreamingOp):
    """Whether each row has had a step."""

    def infer(self) -> list[TensorType]:
        return [TensorType("bool", (BATCH, 1))]

    def lower(self, b: Lowering) -> list[str]:
        flag = b.state("started", "float32", [1], owner="")
        b.carry(flag, b.op("Max", flag, b.constant(1, np.float32)))
        return [b.op("Greater", flag, b.constant(0, np.float32))]


@dataclass(frozen=True)
class Carried:
    """A state in the node's input slot `taken` and output slot `given`, where its shape is `inner`, with -1 for rows.

    kept: its shape for one row of the batch. has_start: whether the node's own input serves until a row has started.
    """

    name: str
    taken: int
    given: int
    dtype: str
    inner: tuple[int, ...]
    kept: tuple[int, ...]
    has_start: bool


class RecurrentNode(Island):
    """A fused node, a Scan or a Loop. A last operand from `Started` follows, if a state has a start.

    A last result that nothing reads has frames, so that a summary is refused as a start even if none are stacked.

    bands: how many of the node's rows belong to one of the batch, as when it runs once for each frequency.
    has_lengths: whether its `sequence_lens` tell how many frames of the stream count.
    """

    length: Length
    carried: tuple[Carried, ...]
    bands: int
    has_lengths: bool = False

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        node = self._placed(b, operands, self.node.name)
        states = [b.state(each.name, each.dtype, each.kept, owner="") for each in self.carried]
        for state, each in zip(states, self.carried, strict=True):
            if each.has_start:
                started = b.op("Reshape", operands[-1].name, b.ints(-1, *[1] * len(each.kept)))
                start = b.op("Reshape", node.input[each.taken], b.ints(-1, *each.kept))
                state = b.where(started, state, start, each.dtype)
            edit.set_slot(node.input, each.taken, b.op("Reshape", state, b.ints(*each.inner)))
        results = list(node.output)
        if self.has_lengths or not self.length.is_whole:
            frames = progress(b, self.length)
            counts = b.op("Expand", b.op("Min", frames.count, frames.size), b.ints(1, self.bands))
            if self.has_lengths:
                lengths = b.op("Reshape", b.cast(node.input[4], np.int64), b.ints(-1, self.bands))
                counts = b.op("Min", counts, b.op("Max", b.op("Sub", lengths, frames.before), b.ints(0)))
            counts = b.op("Reshape", counts, b.ints(-1))
            if node.op_type in edit.FUSED:
                self._run_for(b, node, counts, results)
            else:
                self._skip_padding(b, node, counts, frames.size)
        for state, each in zip(states, self.carried, strict=True):
            b.carry(state, b.op("Reshape", results[each.given], b.ints(-1, *each.kept)))
        return [*results, ""]

    def _run_for(self, b: Lowering, node: NodeProto, counts: str, results: list[str]) -> None:
        """The fused node zeroes the state of an empty row, so such a row runs one frame and gets its state put back."""
        node.input[4] = b.cast(b.op("Max", counts, b.ints(1)), np.int32)
        has_frames = b.unsqueeze(b.cast(counts, bool), 0, 2)
        for each in self.carried:
            results[each.given] = b.op("Where", has_frames, results[each.given], node.input[each.taken])
        if self.has_lengths and results[0]:
            results[0] = b.op("Where", has_frames, results[0], b.constant(0, self.carried[0].dtype))

    def _skip_padding(self, b: Lowering, node: NodeProto, counts: str, size: str) -> None:
        body, is_loop = b.at(edit.subgraphs(node)[0]), node.op_type == "Loop"
        if is_loop:
            is_real = body.op("Less", body.graph.input[0].name, counts)
        else:
            is_real = body.takes(bool)
            node.input.append(b.op("Less", b.unsqueeze(b.arange(size), 1), counts))
            for entry in node.attribute:
                if entry.name == "num_scan_inputs":
                    entry.i += 1
                elif entry.name in ("scan_input_axes", "scan_input_directions"):
                    entry.ints.append(0)
        for each in self.carried:
            old, new = body.graph.input[each.taken], body.graph.output[each.given + is_loop]
            new.name = body.where(body.unsqueeze(is_real, *range(1, len(each.inner))), new.name, old.name, each.dtype)
