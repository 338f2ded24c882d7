"""Tries each loop and each run of unrolled frames in turn, and keeps a rewrite only if it gives the same answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, version_converter

from gruserve.bundle import Array
from gruserve.conversion.importers.onnx.fusing.loops import fuse_loop
from gruserve.conversion.importers.onnx.fusing.masked import MaskedCell, fuse_masked
from gruserve.conversion.importers.onnx.fusing.picks import FEWEST_FRAMES, Timeline, find_picks
from gruserve.conversion.importers.onnx.fusing.traced import Traced, Values, downstream
from gruserve.conversion.importers.onnx.fusing.unrolled import roll_up
from gruserve.conversion.importers.onnx.fusing.writing import Written
from gruserve.conversion.importers.onnx.graph_runner import agree
from gruserve.conversion.importers.onnx.ports import Port, declared_inputs, draw
from gruserve.conversion.importers.onnx.ports import Values as Drawn
from gruserve.conversion.importers.onnx.repairs import Opened, layers_of
from gruserve.conversion.importers.onnx.sandbox import Failed, NeverEnds, Sandbox
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.files import set_weights_aside
from gruserve.conversion.onnx.runtime import open_session

_OLDEST_OPSET_FOR_MASKS = 12
# The size of a free first axis, and of any other.
_Sizes = tuple[int, int]
_USUAL_SIZES = ((3, 5), (1, 5), (5, 1), (5, 5), (2, 23), (23, 2))


@dataclass(frozen=True)
class Fused:
    """masked: the Scan nodes that `fuse_masked` has yet to replace. tried: the loops that need no other look."""

    opened: Opened
    masked: dict[str, MaskedCell] = field(default_factory=dict)
    tried: frozenset[str] = frozenset()


def fuse_cells(sandbox: Sandbox, scratch: Path, opened: Opened, is_judged: bool) -> Fused:
    """Whatever goes wrong, the graph is left as it was before that step. Each call has the sandbox's whole time.

    is_judged: whether the model's own code, and not the graph, will say what is right at other lengths.
    """
    fused = Fused(opened)
    with suppress(Failed, NeverEnds):
        while following := sandbox.call(_advance, fused, scratch, is_judged):
            fused = following
    return fused


def _advance(fused: Fused, scratch: Path, is_judged: bool) -> Fused | None:
    model = ModelProto.FromString(fused.opened.repaired)
    loops = [node.name for node in model.graph.node if node.op_type in ("Loop", "Scan")]
    loop = next((name for name in loops if name not in fused.tried), None)
    lengths = _unrolled_lengths(model.graph)
    if not loop and not lengths:
        return None
    unrolled = [sizes for length in lengths[:2] for sizes in ((3, length), (1, length), (length, 3), (length, 1))]
    trials = _Trials(model, scratch, unrolled if is_judged and not loop else [*_USUAL_SIZES, *unrolled])
    for candidate, written in _fused_loop(trials, loop) if loop else _rolled_up(trials):
        with suppress(Exception):
            edit.tidy(candidate.graph)
            set_weights_aside(candidate, scratch)
            masked = fused.masked | written.masked
            if masked and edit.opset_of(candidate) < _OLDEST_OPSET_FOR_MASKS:
                candidate = version_converter.convert_version(candidate, _OLDEST_OPSET_FOR_MASKS)
            fuse_masked(finished := edit.copy_of(candidate), masked)
            if trials.are_passed_by(finished):
                opened = replace(fused.opened, repaired=candidate.SerializeToString(), layers=layers_of(finished))
                added = {node.name for node in candidate.graph.node if node.op_type == "Scan"} - set(loops)
                return Fused(opened, masked, fused.tried | added | written.masked.keys())
    return replace(fused, tried=fused.tried | {loop}) if loop else None


def _unrolled_lengths(graph: GraphProto) -> list[int]:
    """How many pieces its tensors are taken apart into, the most first."""
    pieces: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type in ("Gather", "Slice", "Split"):
            pieces[node.input[0]] += len(node.output)
    data = downstream(graph.node, (value.name for value in graph.input))
    return sorted({count for name, count in pieces.items() if count >= FEWEST_FRAMES and name in data}, reverse=True)


class _Trials:
    """Inputs of several sizes, with the graph's answers to those that it takes."""

    def __init__(self, model: ModelProto, scratch: Path, sizes: list[_Sizes]) -> None:
        self.model, self._scratch = model, scratch
        session, ports = open_session(model.SerializeToString(), scratch, optimise=False), declared_inputs(model.graph)
        self._answered: list[tuple[Values, list[Array]]] = []
        for values in Drawn:
            for seed, each in enumerate(sizes):
                with suppress(Exception):
                    feeds = _draw(ports, each, values, seed)
                    answers = session.run(None, feeds)
                    if all(np.isfinite(answer).all() for answer in answers):
                        self._answered.append((feeds, answers))
            if self._answered:
                break

    def trace(self, model: ModelProto) -> Traced:
        return Traced(model, self._scratch, self._answered[0][0])

    def fix_length(self, model: ModelProto, length: int) -> None:
        """An axis that is declared free, but works only with the frames that were unrolled, is declared so."""
        for value in model.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if {feeds[value.name].shape[axis] for feeds, _ in self._answered} == {length}:
                    dim.dim_value = length

    def are_passed_by(self, model: ModelProto) -> bool:
        session = open_session(model.SerializeToString(), self._scratch, optimise=False)
        return all(agree(session.run(None, feeds), answers) for feeds, answers in self._answered)


def _draw(ports: Sequence[Port], sizes: _Sizes, values: Drawn, seed: int) -> Values:
    """Every other draw has frames of zeros, which is what most masks look for."""
    shapes = ([dim if isinstance(dim, int) else sizes[bool(at)] for at, dim in enumerate(port.dims)] for port in ports)
    feeds = draw(
        [replace(port, dims=tuple(shape)) for port, shape in zip(ports, shapes, strict=True)], {}, values, seed
    )
    for array in feeds.values():
        if seed % 2 and values is Drawn.SIGNED and array.ndim > 1:
            array[np.random.default_rng(seed).random(array.shape[:2]) < 0.4] = 0
    return feeds


def _fused_loop(trials: _Trials, name: str) -> Iterator[tuple[ModelProto, Written]]:
    for fuse in (True, False):
        with suppress(Exception):
            candidate = edit.copy_of(trials.model)
            yield candidate, fuse_loop(candidate, name, trials.trace, fuse)


def _rolled_up(trials: _Trials) -> Iterator[tuple[ModelProto, Written]]:
    plain = edit.copy_of(trials.model)
    traced = trials.trace(plain)
    edit.bypass(plain.graph, partial(_passed_on, traced), keep={value.name for value in plain.graph.output})
    for (length, picks), backward in product(find_picks(traced.on(plain)).items(), (False, True)):
        for fuse in (True, False):
            with suppress(Exception):
                candidate = edit.copy_of(plain)
                own = traced.on(candidate)
                written = roll_up(Builder.of(candidate), own, Timeline(own, picks, length, backward), fuse)
                trials.fix_length(candidate, length)
                yield candidate, written


def _passed_on(traced: Traced, node: NodeProto) -> str | None:
    """Tracing leaves casts to the same type, and choices that no value of the inputs decides."""
    is_settled = node.op_type in ("Where", "If") and node.input[0] not in traced.data
    if node.op_type == "Where" and is_settled:
        sources = node.input[1:2] if traced[node.input[0]].all() else []
    elif is_settled and len(node.output) == 1:
        sources = [name for name in edit.reads(node) if name in traced.data]
    else:
        sources = node.input if node.op_type in ("Identity", "Cast") else []
    if len(sources) != 1 or sources[0] not in traced:
        return None
    before, after = traced[sources[0]], traced[node.output[0]]
    return sources[0] if before.dtype == after.dtype and np.array_equal(before, after) else None
