"""How each ONNX operator moves the axes of its inputs. Every rule has the shapes of a real run to go by."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, NodeProto

from gruserve.conversion.importers.onnx.flow import MEASURES, Factor, Flow, Place, Track, Tracks, Use
from gruserve.conversion.importers.onnx.recurrences import Recurrence, recurrence_of
from gruserve.conversion.importers.onnx.regroup import regroup
from gruserve.conversion.importers.onnx.runtime import Trace
from gruserve.conversion.onnx.edit import attributes, reads, slot

_TO_THE_END = 2**30


@dataclass(frozen=True)
class NodeRun:
    """One output of a node, with the shapes that it had in a run."""

    flow: Flow
    node: NodeProto
    settings: dict[str, Any]
    output: str

    @property
    def first(self) -> list[Track]:
        return list(self.flow.of(self.node.input[0]))

    @property
    def before(self) -> tuple[int, ...]:
        return self.flow.shape(self.node.input[0])

    @property
    def after(self) -> tuple[int, ...]:
        return self.flow.shape(self.output)

    def axis(self, default: int) -> int:
        return int(self.settings.get("axis", default) % len(self.before))

    def numbers(self, setting: str, index: int) -> list[int]:
        """A list that is an attribute in older opsets, and an input in newer ones."""
        seen = self.flow.trace.get(slot(self.node.input, index))
        return list(
            self.settings.get(setting, [] if seen is None or seen.value is None else seen.value.ravel().tolist())
        )

    @property
    def slices(self) -> dict[int, tuple[int, int, int]]:
        """A Slice's start, end and step on each axis that it names."""
        starts, ends = self.numbers("starts", 1), self.numbers("ends", 2)
        axes, steps = self.numbers("axes", 3) or range(len(starts)), self.numbers("steps", 4) or [1] * len(starts)
        bounds = zip(starts, ends, steps, strict=True)
        return {axis % len(self.before): each for axis, each in zip(axes, bounds, strict=True)}

    @property
    def reduced_axes(self) -> list[int]:
        op, rank = self.node.op_type, len(self.before)
        axes = [self.axis(0)] if op.startswith("Arg") else self.numbers("axes", 1)
        everything = () if self.settings.get("noop_with_empty_axes") else range(2 * op.startswith("Global"), rank)
        return sorted({axis % rank for axis in axes or everything})

    @property
    def subscripts(self) -> tuple[list[str], str]:
        """An Einsum's letters for each operand and for the result."""
        taken, result = self.settings["equation"].replace(" ", "").split("->")
        dots = "".join(map(str, range(len(self.after) - len(result.replace("...", "")))))
        terms = taken.replace("...", dots).split(",")
        if any(len(set(term)) != len(self.flow.shape(x)) for term, x in zip(terms, self.node.input, strict=True)):
            raise ValueError("it takes a diagonal, or broadcasts")
        return terms, result.replace("...", dots)

    def note(self, use: Use, *tracks: Track) -> None:
        self.flow.note(self.node, use, *tracks)

    def resized(self, axis: int, use: Use) -> Track:
        track = self.first[axis]
        self.note(use, track)
        roots = [factor.root for factor in track if factor.root]
        return (Factor(self.after[axis], roots[0], Place(self.output, axis)),) if roots else ()


def follow(graph: GraphProto, trace: Trace, carried: frozenset[str] = frozenset()) -> Flow:
    flow = Flow(graph, trace, carried)
    for name in (value.name for value in graph.input):
        places = [Place(name, axis) for axis in range(len(flow.shape(name)))]
        flow.tracks[name] = tuple((Factor(flow.shape(name)[place.axis], place, place),) for place in places)
    for node in graph.node:
        if node.op_type in MEASURES or flow.data.isdisjoint(node.output):
            continue
        if recurrence := recurrence_of(node, trace):
            _recur(flow, node, recurrence)
            continue
        rule = _RULES.get(node.op_type, _unknown) if node.domain in ("", "ai.onnx") else _unknown
        for output in (name for name in node.output if name in trace):
            run = NodeRun(flow, node, attributes(node), output)
            try:
                tracks = rule(run)
            except (LookupError, ValueError, ZeroDivisionError):
                # A form that the rule doesn't foresee, such as a scalar or an empty tensor.
                tracks = _unknown(run)
            flow.tracks[output] = tuple(tracks if len(tracks) == len(run.after) else _unknown(run))
    return flow


def _recur(flow: Flow, node: NodeProto, recurrence: Recurrence) -> None:
    sequences = [flow.of(name) for name in recurrence.sequences]
    time = flow.align(tracks[0] for tracks in sequences)
    axis = recurrence.state_batch_axis
    starts = [flow.of(slot(node.input, index))[axis : axis + 1] for index, _ in recurrence.carried]
    lengths = [flow.of(slot(node.input, 4))] if recurrence.fused else []
    rows = flow.align(tracks[0] for tracks in [each[1:2] for each in sequences] + starts + lengths if tracks)
    row_count = math.prod(factor.size for factor in rows)

    def assign(index: int, placed: dict[int, Track]) -> None:
        name = slot(node.output, index)
        sizes = enumerate(flow.shape(name))
        flow.tracks[name] = tuple(
            track if (track := placed.get(at, ())) is not rows or size == row_count else () for at, size in sizes
        )

    for index in recurrence.stacked:
        assign(index, {0: time, axis + 1: rows})
    for _, index in recurrence.carried:
        assign(index, {axis: rows})
    if not recurrence.reads_every_frame:
        flow.note(node, Use.TIES, time)
    if flow.is_live(node):
        flow.recurrences.append((node, recurrence))


def _broadcast(flow: Flow, operands: list[tuple[Tracks, tuple[int, ...]]], shape: tuple[int, ...]) -> list[Track]:
    return [
        flow.align(tracks[axis] for tracks, sizes in operands if len(sizes) >= -axis and sizes[axis] == shape[axis])
        for axis in range(-len(shape), 0)
    ]


def _elementwise(run: NodeRun) -> list[Track]:
    return _broadcast(run.flow, [(run.flow.of(name), run.flow.shape(name)) for name in run.node.input], run.after)


def _scale(run: NodeRun) -> list[Track]:
    """A mean over frames may have been folded into a sum and a constant."""
    flow = run.flow
    for seen in (flow.trace[name] for name in run.node.input if name not in flow.sized):
        if seen.dtype.kind == "f" and seen.fill and seen.fill != 1:
            for node, root, _ in list(flow.uses):
                length = flow.shape(root.tensor)[root.axis]
                folded = any(math.isclose(seen.fill, length**power, rel_tol=1e-5) for power in (1, -1, 0.5, -0.5))
                if folded and node.op_type in ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2"):
                    run.note(Use.TIES, (Factor(length, root),))
    return _elementwise(run)


def _first_only(run: NodeRun) -> list[Track]:
    return _broadcast(run.flow, [(tuple(run.first), run.before)], run.after)


def _mixing(axes: Callable[[NodeRun], slice]) -> Callable[[NodeRun], list[Track]]:
    def rule(run: NodeRun) -> list[Track]:
        run.note(Use.MIXES, *run.first[axes(run)])
        return _first_only(run)

    return rule


def _one_axis(axis: int) -> slice:
    return slice(axis, axis + 1 or None)


def _transpose(run: NodeRun) -> list[Track]:
    return [run.first[axis] for axis in run.settings.get("perm", reversed(range(len(run.before))))]


def _reshape(run: NodeRun) -> list[Track]:
    tracks, lost = regroup(tuple(run.first), run.before, run.after)
    run.note(Use.TIES, lost)
    return tracks


def _squeeze(run: NodeRun) -> list[Track]:
    named = {axis % len(run.before) for axis in run.numbers("axes", 1)}
    gone = named or {axis for axis, size in enumerate(run.before) if size == 1}
    run.note(Use.TIES, *(run.first[axis] for axis in gone))
    return [track for axis, track in enumerate(run.first) if axis not in gone]


def _unsqueeze(run: NodeRun) -> list[Track]:
    tracks = run.first
    for axis in sorted(axis % len(run.after) for axis in run.numbers("axes", 1)):
        tracks.insert(axis, ())
    return tracks


def _matmul(run: NodeRun) -> list[Track]:
    flow, (left, right) = run.flow, (list(run.flow.of(name)) for name in run.node.input[:2])
    left = left[::-1] if run.settings.get("transA") else left
    right = right[::-1] if run.settings.get("transB") else right
    run.note(Use.MIXES, flow.align([left[-1], right[-2:][0]]))
    inner = left[-2:-1] + right[-2:][1:]
    stacks = [(flow.of(name)[:-2], flow.shape(name)[:-2]) for name in run.node.input[:2]]
    return _broadcast(flow, stacks, run.after[: len(run.after) - len(inner)]) + inner


def _einsum(run: NodeRun) -> list[Track]:
    terms, result = run.subscripts
    met: dict[str, list[Track]] = {}
    for term, name in zip(terms, run.node.input, strict=True):
        for letter, track in zip(term, run.flow.of(name), strict=True):
            met.setdefault(letter, []).append(track)
    tracks = {letter: run.flow.align(each) for letter, each in met.items()}
    run.note(Use.MIXES, *(track for letter, track in tracks.items() if letter not in result))
    return [tracks[letter] for letter in result]


def _reduce(run: NodeRun) -> list[Track]:
    gone = run.reduced_axes
    run.note(Use.MIXES, *(run.first[axis] for axis in gone))
    kept = run.settings.get("keepdims", 1)
    return [() if axis in gone else track for axis, track in enumerate(run.first) if kept or axis not in gone]


def _concat(run: NodeRun) -> list[Track]:
    parts, joined = [run.flow.of(name) for name in run.node.input], run.axis(0)
    tracks = [run.flow.align(part[axis] for part in parts if axis != joined) for axis in range(len(run.after))]
    if len(parts) == 1:
        return list(parts[0])
    run.note(Use.MIXES, *(part[joined] for part in parts))
    if roots := run.flow.groups(*(part[joined] for part in parts)):
        root = min(roots, key=lambda each: each.tensor in run.flow.carried)
        tracks[joined] = (Factor(run.after[joined], root, Place(run.output, joined)),)
    return tracks


def _one_element(index: int, length: int, constant: bool) -> Use:
    if index == -1 or (index == length - 1 and not constant):
        return Use.LAST
    return Use.MIXES if index <= 0 or not constant else Use.TIES


def _gather(run: NodeRun) -> list[Track]:
    flow, axis, indices = run.flow, run.axis(0), run.node.input[1]
    constant, picked = indices not in flow.sized, list(flow.of(indices))
    if indices in flow.data:
        run.note(Use.MIXES, run.first[axis])
        if len(picked) == 1 and flow.shape(indices)[0] == run.before[axis] and run.node.input[0] in flow.data:
            picked = [flow.align([run.first[axis], picked[0]])]
    elif math.prod(flow.shape(indices)) == 1:
        run.note(_one_element(flow.trace[indices].fill, run.before[axis], constant), run.first[axis])
    elif flow.trace[indices].hop and not constant:
        picked = [run.resized(axis, Use.MIXES), ()]
    else:
        run.note(Use.TIES if constant else Use.MIXES, run.first[axis])
        if len(picked) == 1:
            picked = [run.resized(axis, Use.MIXES)]
    return run.first[:axis] + picked + run.first[axis + 1 :]


def _gather_elements(run: NodeRun) -> list[Track]:
    axis, places = run.axis(0), run.flow.of(run.node.input[1])
    run.note(Use.MIXES if run.node.input[1] in run.flow.sized else Use.TIES, run.first[axis])
    return [
        run.flow.align([track, *[run.first[at]] * (at != axis and run.before[at] == run.after[at])])
        for at, track in enumerate(places)
    ]


def _slice(run: NodeRun) -> list[Track]:
    tracks, constant = run.first, run.flow.sized.isdisjoint(run.node.input[1:])
    by_data = not run.flow.data.isdisjoint(run.node.input[1:])
    for axis, (start, end, step) in run.slices.items():
        length, open_end = run.before[axis], abs(end) >= _TO_THE_END or not constant
        if run.after[axis] == length and open_end and not by_data and (start == 0 or step < 0 or not constant):
            if step < 0:
                run.note(Use.MIXES, tracks[axis])
        elif run.after[axis] == 1 and not by_data and (open_end or end <= 1):
            run.note(_one_element(start, length, constant), tracks[axis])
            tracks[axis] = ()
        else:
            tracks[axis] = run.resized(axis, Use.MIXES if open_end or end < 0 else Use.TIES)
    return tracks


def _changed_axes(use: Use) -> Callable[[NodeRun], list[Track]]:
    def rule(run: NodeRun) -> list[Track]:
        changed = [old != new for old, new in zip(run.before, run.after, strict=True)]
        return [run.resized(axis, use) if changed[axis] else track for axis, track in enumerate(run.first)]

    return rule


def _window(run: NodeRun) -> list[Track]:
    op, tracks = run.node.op_type, run.first
    weights = run.flow.shape(slot(run.node.input, 1))[2:]
    kernel = run.settings.get("kernel_shape") or weights
    if op.startswith("Conv"):
        run.note(Use.MIXES, tracks[1])
        tracks[1] = ()
    for axis, width in enumerate(kernel, 2):
        if width > 1 or run.before[axis] != run.after[axis]:
            resized = run.resized(axis, Use.TIES if run.after[axis] == 1 else Use.MIXES)
            tracks[axis] = resized if run.after[axis] > 1 else ()
    return tracks


def _stft(run: NodeRun) -> list[Track]:
    return [run.first[0], run.resized(1, Use.MIXES if run.after[1] > 1 else Use.TIES), (), ()]


def _dft(run: NodeRun) -> list[Track]:
    """Its axis is 1 by default until it becomes an input, and then the last but the complex one."""
    rank = len(run.before)
    axes = [run.settings["axis"] % rank] if "axis" in run.settings else [at % rank for at in run.numbers("", 2)]
    mixed = {*(axes or (1, rank - 2)), rank - 1}
    run.note(Use.MIXES, *(run.first[axis] for axis in mixed))
    return [() if axis in mixed else track for axis, track in enumerate(run.first)]


def _unknown(run: NodeRun) -> list[Track]:
    """Guesses by size. Nothing is freed on such a guess, and probes check the rest."""
    flow = run.flow
    found = [
        (axis, size, track)
        for name in reads(run.node)
        for axis, (size, track) in enumerate(zip(flow.shape(name), flow.of(name), strict=True))
        if track
    ]
    run.note(Use.UNKNOWN, *(track for _, _, track in found))
    tracks: list[Track] = []
    for axis, size in enumerate(run.after):
        fitting = [(at != axis, track) for at, length, track in found if length == size and track not in tracks]
        tracks.append(min(fitting, key=lambda each: each[0])[1] if fitting else ())
    return tracks


_BY_RULE: dict[Callable[[NodeRun], list[Track]], str] = {
    _elementwise: (
        "Add Sub Pow Mod Min Max Sum Mean Where Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor PRelu"
    ),
    _scale: "Mul Div",
    _first_only: (
        "Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization Cast CastLike Ceil Celu Clip Cos Cosh "
        "DequantizeLinear Dropout Elu Erf Exp Expand Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu "
        "Log Mish Neg Not QuantizeLinear Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign "
        "Sqrt Swish Tan Tanh ThresholdedRelu"
    ),
    _mixing(lambda run: _one_axis(run.axis(-1))): "Softmax LogSoftmax Hardmax LpNormalization TopK",
    _mixing(lambda run: slice(run.axis(-1), None)): "LayerNormalization RMSNormalization",
    _mixing(lambda run: slice(1, None)): "InstanceNormalization GroupNormalization",
    _mixing(lambda run: _one_axis(run.numbers("axis", 1)[0])): "CumSum",
    _mixing(lambda run: _one_axis(run.settings.get("time_axis", 0))): "ReverseSequence",
    _mixing(lambda run: slice(None)): "DynamicQuantizeLinear",
    _transpose: "Transpose",
    _reshape: "Reshape Flatten",
    _squeeze: "Squeeze",
    _unsqueeze: "Unsqueeze",
    _matmul: "MatMul Gemm MatMulInteger",
    _reduce: (
        "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare GlobalAveragePool GlobalMaxPool GlobalLpPool"
    ),
    _concat: "Concat",
    _gather: "Gather",
    _gather_elements: "GatherElements",
    _slice: "Slice",
    _changed_axes(Use.MIXES): "Pad Tile",
    _changed_axes(Use.TIES): "Split",
    _window: "Conv ConvInteger ConvTranspose MaxPool AveragePool LpPool",
    _einsum: "Einsum",
    _stft: "STFT",
    _dft: "DFT",
}
_RULES = {op: rule for rule, ops in _BY_RULE.items() for op in ops.split()}
