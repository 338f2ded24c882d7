"""The path from an ONNX file to a program, which PyTorch and TensorFlow graphs take as well."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from gruserve.bundle import ONNX_GRAPH, Array, Origin, Signature, next_name
from gruserve.bundle.closeness import HALF_BOUND
from gruserve.bundle.laws import Predict
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.importers.onnx import runtime
from gruserve.conversion.importers.onnx.fit import Fitted, fit
from gruserve.conversion.importers.onnx.fusing.fuse import Fused, fuse_cells
from gruserve.conversion.importers.onnx.fusing.masked import fuse_masked
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner, Source
from gruserve.conversion.importers.onnx.guards import guard_lookups, guard_recurrent_nodes
from gruserve.conversion.importers.onnx.layers import name_nodes_after_layers
from gruserve.conversion.importers.onnx.pairs import likely_pairs, pair_state
from gruserve.conversion.importers.onnx.ports import (
    ANY,
    BATCH,
    TIME,
    count_lookup_weights,
    declare_ports,
    declared_inputs,
    draw,
    tensors,
)
from gruserve.conversion.importers.onnx.repairs import Opened, open_graph
from gruserve.conversion.importers.onnx.sandbox import Failed, NeverEnds, Sandbox
from gruserve.conversion.importers.onnx.streams import DoesNotStream, Stateful, with_state
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.files import WEIGHTS, write_model
from gruserve.conversion.onnx.runtime import open_session
from gruserve.errors import Refusal


@dataclass(frozen=True)
class Export:
    """A graph that a framework wrote for us. `digest` is of the framework's own files, and it has been cut already."""

    file: Path
    origin: Origin
    digest: str
    source: Source
    warnings: tuple[str, ...] = ()


class _Scratch:
    """A folder that lasts for as long as a program or a reference needs the weights in it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="gruserve-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def adapt(request: Request, export: Export | None = None, sandbox: Sandbox | None = None) -> Imported:
    """Without an export, the request's source is itself the ONNX file."""
    own = sandbox or Sandbox()
    try:
        with _naming(request.source):
            return _adapt(request, export, own)
    finally:
        if sandbox is None:
            own.close()


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{file}: {error}") from error
    except NeverEnds as error:
        raise Refusal(f"{file}: the graph seems never to end ({error}); check the conditions of its loops") from error
    except Failed as error:
        raise Refusal(f"{file}: onnxruntime can't run the graph ({error}); export it again") from error


def _adapt(request: Request, export: Export | None, sandbox: Sandbox) -> Imported:
    scratch, file = _Scratch(), export.file if export else request.source
    cuts = ((), ()) if export else (request.inputs, request.outputs)
    sandbox.weight_bytes = file.stat().st_size
    opened = sandbox.call(open_graph, file, scratch.path, *cuts)
    sandbox.weight_bytes = max(sandbox.weight_bytes, (scratch.path / WEIGHTS).stat().st_size)
    sandbox.call(runtime.check_loads, opened.repaired, scratch.path)
    fused = fuse_cells(sandbox, scratch.path, opened, is_judged=bool(export and export.source.any_size))
    opened = fused.opened
    model = ModelProto.FromString(opened.repaired)
    declared = declared_inputs(model.graph)
    guard_lookups(model, declared)
    runner = GraphRunner(sandbox, scratch.path, export.source if export and export.source.any_size else None)

    if request.state_pairs:
        paired = pair_state(runner, model, declared, request.state_pairs, request.keeps_replies)
        fitted, stateful, why_not_streaming = paired.fitted, paired.stateful, None
    else:
        fitted, stateful, why_not_streaming = _with_lifted_state(runner, fit(runner, model, declared))
    source = export.source if export else _on_onnxruntime(runner, opened, scratch, fitted)
    run = partial(paired.from_zeros, source.run) if request.state_pairs else source.run

    inputs = tuple(
        port.tensor(
            max((fitted.min_frames.get(str(dim), 1) for dim in port.dims), default=1), fitted.frame_axes.get(port.name)
        )
        for port in fitted.inputs
    )
    final, values = _finished(fitted, stateful, fused), runner.values
    if why_not_streaming:
        guard_recurrent_nodes(final, refuse_empty_rows=runner.judge is not None)

    def draw_inputs(rows: int, frames: int) -> list[Array]:
        sizes = fitted.sizes | {BATCH: rows} | dict.fromkeys(fitted.clocks if fitted.any_length else (), frames)
        return list(draw(fitted.inputs, sizes, values, seed=rows * 1000 + frames).values())

    choices = repr((export.digest if export else opened.digest, request.inputs, request.outputs, request.state_pairs))
    program = Program(
        Signature(inputs, tensors(fitted.outputs), tensors(stateful.states), why_not_streaming),
        opened.layers,
        hashlib.sha256(choices.encode()).hexdigest(),
        opened.weight_count,
        write=lambda folder: write_model(final, scratch.path, folder / ONNX_GRAPH),
        draw=draw_inputs,
        lookup_weight_count=min(count_lookup_weights(model.graph), opened.weight_count),
    )
    warnings = (export.warnings if export else ()) + opened.warnings
    if fitted.why_not_batching:
        warnings += (f"requests can't be batched, and each runs alone: {fitted.why_not_batching}",)
    warnings += tuple(_freed_warning(fitted, clock, frames) for clock, frames in fitted.freed_lengths.items())
    origin = export.origin if export else Origin("ONNX", opened.producer)
    return Imported(origin, program, [_reference(source.name, run, fitted, opened)], warnings)


def _freed_warning(fitted: Fitted, clock: str, frames: int) -> str:
    name = next(port.name for port in fitted.inputs if clock in port.dims)
    way_out = f"send {frames} frames to /predict"
    if len(fitted.clocks) == 1 and not any(ANY in port.tensor().shape for port in fitted.inputs):
        way_out += f", and put `window = {frames}` in model.toml for sessions"
    return (
        f"the input {name!r} was exported at {frames} frames, and now takes any number. An exporter may have folded "
        f"away what relied on that length, such as x[:, -{frames}:]; if the model has such a step, {way_out}"
    )


def _with_lifted_state(runner: GraphRunner, fitted: Fitted) -> tuple[Fitted, Stateful, str | None]:
    try:
        return *with_state(runner, fitted), None
    except DoesNotStream as error:
        why = str(error)
    if likely := likely_pairs(fitted):
        fitted = replace(fitted, frame_axes={})
        why = f"it seems to carry its own state: convert it with {likely}. As it is, {why}"
    return fitted, Stateful(fitted.model), why


def _finished(fitted: Fitted, stateful: Stateful, fused: Fused) -> ModelProto:
    model = edit.copy_of(stateful.model)
    fuse_masked(model, fused.masked)
    next_states = [replace(port, name=next_name(port.name)) for port in stateful.states]
    declare_ports(model.graph.input, fitted.inputs + stateful.states)
    declare_ports(model.graph.output, fitted.outputs + next_states)
    name_nodes_after_layers(model.graph, fused.opened.layers)
    return model


def _on_onnxruntime(runner: GraphRunner, opened: Opened, scratch: _Scratch, fitted: Fitted) -> Source:
    graph, name = opened.original, "the original graph on onnxruntime"
    try:
        runner.sandbox.call(runtime.check_loads, graph, scratch.path, not opened.widened)
        runs = not any(port.dtype == np.float64 for port in fitted.inputs + fitted.outputs)
    except Failed:
        runs = False
    if not runs:
        graph, name = opened.repaired, "the original graph, repaired so that onnxruntime runs it"

    @cache
    def session() -> Any:
        return open_session(graph, scratch.path, not opened.widened)

    def run(arrays: list[Array]) -> list[Array]:
        feeds = {value.name: array for value, array in zip(session().get_inputs(), arrays, strict=True)}
        return list(session().run(None, feeds))

    return Source(name, run)


def _reference(name: str, run: Predict, fitted: Fitted, opened: Opened) -> Reference:
    def with_batch_axis(arrays: list[Array]) -> list[Array]:
        """A source that squeezes its outputs drops the axis of a lone row."""
        with blamed_on(f"checking the conversion against {name}"):
            return [_unsqueezed(array, port.dims) for port, array in zip(fitted.outputs, run(arrays), strict=True)]

    frames = [size for axis, size in fitted.sizes.items() if axis.startswith(TIME) and axis in fitted.by_habit]
    rows = fitted.sizes.get(BATCH) if BATCH in fitted.by_habit else None
    return Reference(name, with_batch_axis, rows, frames[0] if frames else None, HALF_BOUND if opened.widened else None)


def _unsqueezed(array: Array, dims: Sequence[int | str]) -> Array:
    if array.ndim + 1 == len(dims) and BATCH in dims:
        return np.expand_dims(array, dims.index(BATCH))
    return array
