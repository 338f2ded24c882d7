"""Attention pooling: sums over time whose weights are normalised over all the frames.

Each new frame changes every weight, so the weights can't stream. Their sums can, once the normalising is put off:

    sum(softmax(scores) * x) = sum(exp(scores - peak) * x) / sum(exp(scores - peak)),  where peak = max(scores)
"""

from dataclasses import dataclass

import numpy as np

from gruserve.conversion.graph.core import Graph, Node, Op, StreamingOp, Value, nodes_behind
from gruserve.conversion.graph.frames import present, progress
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Length, TensorType
from gruserve.conversion.ops.activation import Activation, Softmax
from gruserve.conversion.ops.dense import MatMul
from gruserve.conversion.ops.elementwise import Constant, Elementwise, Where, apply, where
from gruserve.conversion.ops.reduction import Reduce
from gruserve.conversion.ops.reshaping import ExpandDims, expand_dims, frames_second


class ExponentialSum(StreamingOp):
    """sum(exp(scores - max(scores)) * x) over the frames of two tensors [batch, time, ...] of one shape."""

    def infer(self, scores: TensorType, x: TensorType) -> list[TensorType]:
        return [x.reshaped(x.shape[:1] + x.shape[2:])]

    def lower(self, b: Lowering, scores: Wire, x: Wire) -> list[str]:
        dtype, (_, length, *shape) = x.type.dtype, x.type.shape
        assert isinstance(length, Length)
        # A mask may be minus infinity, and the difference of two such is NaN.
        lowest = b.constant(np.finfo(dtype).min, dtype)
        logits, frames = b.op("Max", scores.name, lowest), x.name
        if real := present(b, length):
            real = b.unsqueeze(real, *range(2, x.type.rank))
            logits, frames = b.op("Where", real, logits, lowest), b.op("Where", real, frames, b.constant(0, dtype))
        peak, total = b.state("peak", dtype, shape), b.state("weighted_sum", "float64", shape)
        has_begun = b.op("Reshape", b.cast(progress(b, length).before, bool), b.ints(0, *[1] * len(shape)))
        old = b.op("Where", has_begun, peak, lowest)
        new = b.carry(peak, b.op("Max", old, b.reduce("ReduceMax", logits, 1)))
        weighted = b.op("Mul", b.op("Exp", b.op("Sub", logits, b.unsqueeze(new, 1))), frames)
        kept = b.op("Mul", total, b.cast(b.op("Exp", b.op("Sub", old, new)), "float64"))
        return [b.cast(b.carry(total, b.op("Add", kept, b.reduce("ReduceSum", b.cast(weighted, "float64"), 1))), dtype)]


class Spread(StreamingOp):
    """Broadcasts to the shape of the second operand."""

    reads_values = False

    def infer(self, x: TensorType, like: TensorType) -> list[TensorType]:
        return [like]

    def lower(self, b: Lowering, x: Wire, like: Wire) -> list[str]:
        return [b.op("Expand", x.name, b.op("Shape", like.name))]


class AnyFrame(StreamingOp):
    """Of a tensor whose frames are all alike."""

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x.reshaped(x.shape[:1] + x.shape[2:])]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [b.pick(x.name, 0, 1)]


@dataclass(frozen=True)
class _Weighted:
    """Stands for `frames * exp(scores - max(scores)) / divisor`. All three have one shape."""

    frames: Value
    scores: Value | None = None
    divisor: Value | None = None

    def with_frames(self, frames: Value) -> "_Weighted":
        return _Weighted(frames, *(part and Spread()(part, frames) for part in (self.scores, self.divisor)))

    def sum(self) -> Value:
        if self.scores:
            total = frames_second(ExponentialSum(), self.scores, self.frames)
        else:
            total = frames_second(Reduce("sum", 1), self.frames)
        return _over(total, frames_second(AnyFrame(), self.divisor)) if self.divisor else total


def _over(total: Value, divisor: Value) -> Value:
    """Both are 0 before the first frame, and then so is the result."""
    return apply("divide", total, where(apply("equal", divisor, 0), 1, divisor))


def _ones_like(x: Value) -> Value:
    return Spread()(Constant(np.ones((), x.dtype))(), x)


def with_running_weights(graph: Graph) -> Graph:
    """Where weights go anywhere but into such a sum, the op that normalises them stays, and refuses to stream."""
    outputs = graph.run(list(graph.inputs.values()), _Rewriter().visit)
    return Graph(graph.inputs, dict(zip(graph.outputs, outputs, strict=True)))


class _Rewriter:
    def __init__(self) -> None:
        self._weighted: dict[Value, _Weighted] = {}
        self._summaries: set[Value] = set()
        self._seen: set[Node] = set()

    def visit(self, node: Node, operands: list[Value]) -> list[Value]:
        results = self._apply(node.op, [value.type for value in node.outputs], operands)
        found = self._weighted.get(results[0])
        parts = filter(None, [found.frames, found.scores, found.divisor] if found else [])
        for new in nodes_behind([*results, *parts], self._seen.__contains__):
            new.layer = node.layer
            self._seen.add(new)
            self._summaries.update(new.summaries(self._summaries))
        return results

    def _apply(self, op: Op, types: list[TensorType], operands: list[Value]) -> list[Value]:
        weighted = [self._weighted.get(operand) for operand in operands]
        if not op.reads_values:
            operands = [each.frames if each else operand for each, operand in zip(weighted, operands, strict=True)]
        elif isinstance(op, MatMul) and operands[0].type.time_axes == [operands[0].rank - 1]:
            left, right = operands
            if right.type.time_axes == [right.rank - 2] and (any(weighted) or 1 in (left.shape[-2], right.shape[-1])):
                factors = [
                    self._inferred(ExpandDims(left.rank), left),
                    self._inferred(ExpandDims(right.rank - 2), right),
                ]
                product = self._inferred(Elementwise("multiply"), *factors)
                return [self._inferred(Reduce("sum", product.rank - 2), product)]
        elif (
            isinstance(op, Reduce)
            and (x := weighted[0])
            and x.frames.type.time_axes == [op.axis]
            and BATCH in x.frames.shape
        ):
            if op.function == "sum":
                return [x.sum()]
            if op.function == "mean":
                return [_over(x.sum(), _Weighted(_ones_like(x.frames)).sum())]
        results = op.giving(types, *operands)
        y = results[0].type
        is_frames = len(types) == len(y.time_axes) == 1 and y.dtype.startswith("float") and op.reads_values
        if is_frames and (found := self._weights(op, y, operands) or self._carried_on(op, y, operands, weighted)):
            self._weighted[results[0]] = found
        return results

    def _inferred(self, op: Op, *operands: Value) -> Value:
        return self._apply(op, op.infer(*(operand.type for operand in operands)), list(operands))[0]

    def _weights(self, op: Op, y: TensorType, operands: list[Value]) -> _Weighted | None:
        """A softmax over time, or either half of one that is written out."""
        if BATCH not in y.shape or not operands:
            return None
        x, (axis,) = operands[0], y.time_axes
        if isinstance(op, Softmax) and op.axis == axis and not op.log:
            total = _Weighted(_ones_like(x), x).sum()
            return _Weighted(_ones_like(x), x, Spread()(expand_dims(total, axis), x))
        if isinstance(op, Activation) and op.function == "exponential" and (scores := _less_their_peak(x, axis)):
            return _Weighted(_ones_like(scores), scores)
        if _is(op, "divide") and x.type == y and operands[1] in self._summaries:
            found = self._weighted.get(x, _Weighted(x))
            divisor = Spread()(operands[1], found.frames)
            divisor = apply("multiply", found.divisor, divisor) if found.divisor else divisor
            return _Weighted(found.frames, found.scores, divisor)
        return None

    def _carried_on(
        self, op: Op, y: TensorType, operands: list[Value], weighted: list[_Weighted | None]
    ) -> _Weighted | None:
        places = [(at, each) for at, each in enumerate(weighted) if each]
        if len(places) != 1:
            return None
        ((at, found),) = places

        def on(part: Value) -> Value:
            return op.giving([y], *operands[:at], part, *operands[at + 1 :])[0]

        if op.keeps_values and at == 0:
            return _Weighted(on(found.frames), *(part and on(part) for part in (found.scores, found.divisor)))
        masks = isinstance(op, Where) and at > 0 and _is_zero(operands[3 - at])
        if masks or _is(op, "multiply") or (_is(op, "divide") and at == 0):
            return found.with_frames(on(found.frames))
        return None


def _is(op: Op, function: str) -> bool:
    return isinstance(op, Elementwise) and op.function == function


def _is_zero(x: Value) -> bool:
    return x.node is not None and isinstance(x.node.op, Constant) and not x.node.op.array.any()


def _less_their_peak(difference: Value, axis: int) -> Value | None:
    """The scores, if it is `scores - max(scores, axis, keepdims=True)`."""
    match difference.node:
        case Node(Elementwise("subtract"), (scores, Value(_, Node(ExpandDims(put), (Value(_, peak),))))) if put == axis:
            match peak:
                case Node(Reduce("max", over), (taken,)) if over == axis and taken is scores:
                    return scores
    return None
