"""From a saved Keras model to a program, with the state that its calls hand on."""

import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from gruserve.bundle import ONNX_GRAPH, Array, Signature, Tensor
from gruserve.bundle.laws import Predict
from gruserve.conversion.exporters.onnx import to_program
from gruserve.conversion.graph.canonical import CanonicalModel
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.graph.saved import SavedKeras
from gruserve.conversion.graph.shapes import Length
from gruserve.conversion.importers.keras import frames
from gruserve.conversion.importers.keras.build import build_call, build_model
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.state_pairs import Pairs, check_names, misfit, takes_one_frame
from gruserve.conversion.importers.tensorflow.fallback import trace
from gruserve.errors import Refusal

_PLAIN_CALLS = "a plain evaluation of one call for each frame"


@dataclass(frozen=True)
class KerasProgram:
    """graph: the canonical form of the program, if it has one. likely_pairs: those that --state could name."""

    model: CanonicalModel
    graph: Graph | None
    program: Program
    references: list[Reference]
    likely_pairs: Pairs = ()


def keras_program(request: Request, imported: Imported, saved: SavedKeras) -> KerasProgram:
    pairs, fallback = request.state_pairs, partial(trace, request)
    if pairs:
        check_names([given.name for given in saved.network.inputs], list(saved.network.outputs), pairs)
    model = build_model(saved, fallback, reads_cells=bool(pairs))
    program = to_program(model)
    if pairs:
        _check_pairs(program.signature, pairs)
    in_calls = _is_one_call_a_frame(saved, model, program.signature, pairs)
    if pairs:
        if in_calls:
            found = _by_calls(request, imported, build_call(saved, fallback, reads_cells=True))
        else:
            found = _by_sequences(request, imported, model)
        return _versioned(found, hashlib.sha256(repr((program.digest, sorted(pairs))).encode()).hexdigest())
    why = "runs over a fixed number of frames"
    if in_calls:
        try:
            # A time axis changes no answer, and so no version.
            return _versioned(
                _by_calls(request, imported, build_call(saved, fallback, reads_cells=False)), program.digest
            )
        except Refusal as refusal:
            why = f"its state can't be carried ({refusal})"
    notes = [
        f"layer {layer!r} is stateful, but {why}, so each request starts it from zeros"
        for layer, length in _recurrences(model.graph)
        if layer in model.stateful and (in_calls or isinstance(length, int))
    ]
    owned = [pair for found in frames.owners_of_state(model.graph).values() for pair in found]
    model = replace(model, warnings=(*model.warnings, *notes))
    return KerasProgram(model, model.graph, program, imported.references, owned)


def _versioned(found: KerasProgram, digest: str) -> KerasProgram:
    return replace(found, program=replace(found.program, digest=digest))


def _check_pairs(signature: Signature, pairs: Pairs) -> None:
    tensors = {tensor.name: tensor for tensor in signature.inputs + signature.outputs}
    for taken, given in ((tensors[one], tensors[other]) for one, other in pairs):
        if taken.dtype != given.dtype or len(taken.shape) != len(given.shape):
            raise misfit(taken, given)


def _recurrences(graph: Graph) -> list[tuple[str, object]]:
    """The layer and the length of each."""
    return [(node.layer, node.operands[0].shape[1]) for node in graph.nodes if frames.is_recurrent(node)]


def _is_one_call_a_frame(saved: SavedKeras, model: CanonicalModel, signature: Signature, pairs: Pairs) -> bool:
    if not all(given.shape and None not in given.shape[1:] for given in saved.network.inputs):
        return False
    lengths = [each for _, each in _recurrences(model.graph) if isinstance(each, Length) and not each.recipe]
    if pairs:
        return all(length.habit == 1 for length in lengths)
    # Reshape((-1, features)) leaves the features of a flat frame free, as if they were frames.
    fixed = [tensor for tensor in signature.inputs if tensor.shape != ("batch", "time") or lengths]
    is_flat = takes_one_frame(structs.replace(signature, inputs=tuple(fixed)))
    return is_flat and not signature.streams and bool(model.stateful)


def _by_sequences(request: Request, imported: Imported, model: CanonicalModel) -> KerasProgram:
    graph, pairs = model.graph, request.state_pairs
    owners = frames.owners_of_state(graph, pairs)
    if sum(map(len, owners.values())) == len(pairs):
        found = _fused(model, frames.without_pairs(graph, owners), owners)
    else:
        found = _as_foreign(request, imported, model)
    references = [replace(each, run=partial(_from_zeros, graph, pairs, each.run)) for each in imported.references]
    return replace(found, references=found.references + references)


def _by_calls(request: Request, imported: Imported, call: CanonicalModel) -> KerasProgram:
    if unclear := [layer for layer, rule in call.stateful.items() if rule is None]:
        raise Refusal(
            f"layer {unclear[0]!r} is stateful, and also shared or given a state; save it with stateful=False"
        )
    graph, kept = frames.with_explicit_state(call.graph, {layer: bool(rule) for layer, rule in call.stateful.items()})
    pairs = (*request.state_pairs, *kept)
    owners, keeps_replies = frames.owners_of_state(graph, pairs), not request.state_pairs
    if sum(map(len, owners.values())) == len(pairs) and frames.can_line_up(graph, owners):
        found = _fused(call, frames.lined_up(graph, owners, keeps_replies), owners)
        signature = _with_source_facts(found.program.signature, graph)
        plain = Reference(_PLAIN_CALLS, partial(_call_by_call, graph, pairs, signature, graph.evaluate))
        found = replace(found, program=replace(found.program, signature=signature), references=[plain])
    else:
        paired = replace(request, state_pairs=pairs, keeps_replies=keeps_replies)
        found = _as_foreign(paired, imported, replace(call, graph=graph))
    # Keras itself is run without the state of its stateful layers, and so can only vouch for a first frame.
    in_calls = partial(_call_by_call, call.graph, request.state_pairs, found.program.signature)
    references = [
        replace(each, run=partial(in_calls, each.run), frames=1 if kept else None) for each in imported.references
    ]
    return replace(found, references=found.references + references)


def _fused(model: CanonicalModel, graph: Graph, owners: frames.Owners) -> KerasProgram:
    names: dict[str, list[str]] = {}
    for node, pairs in owners.items():
        names.setdefault(node.layer, []).extend(taken for taken, _ in pairs)
    program = to_program(replace(model, graph=graph, fixed_frames={}, state_names=names))
    if not program.signature.streams:
        raise Refusal(f"it can't stream with --state, as {program.signature.why_not_streaming}; drop --state")
    return KerasProgram(model, graph, program, [])


def _as_foreign(request: Request, imported: Imported, model: CanonicalModel) -> KerasProgram:
    from gruserve.conversion.importers.onnx.adapt import Export, adapt
    from gruserve.conversion.importers.onnx.graph_runner import Source

    program = to_program(model, why_not_streaming="its state is paired")
    source = Source("a plain evaluation of its layers", model.graph.evaluate, any_size=True)
    with tempfile.TemporaryDirectory(prefix="gruserve-") as folder:
        program.write(Path(folder))
        adapted = adapt(request, Export(Path(folder, ONNX_GRAPH), imported.origin, program.digest, source))
    assert isinstance(adapted.model, Program)
    return KerasProgram(model, None, adapted.model, adapted.references)


def _with_source_facts(signature: Signature, call: Graph) -> Signature:
    def marked(tensor: Tensor) -> Tensor:
        value = (call.inputs | call.outputs)[tensor.name]
        vocabulary = call.vocabulary(value) if tensor.name in call.inputs else None
        return structs.replace(tensor, added_axes=(1,) * (len(tensor.shape) - value.rank), vocabulary=vocabulary)

    inputs, outputs = (tuple(map(marked, side)) for side in (signature.inputs, signature.outputs))
    return structs.replace(signature, inputs=inputs, outputs=outputs)


def _call(
    graph: Graph, pairs: Pairs, run: Predict, arrays: Sequence[Array], state: dict[str, Array]
) -> tuple[list[Array], dict[str, Array]]:
    """The outputs that are not state, and the next state. What `state` lacks is zeros."""
    rest, feeds = iter(arrays), []
    for name, value in graph.inputs.items():
        if name in dict(pairs):
            feeds.append(state.get(name, np.zeros((len(arrays[0]), *value.shape[1:]), value.dtype)))  # type: ignore[type-var]
        else:
            feeds.append(next(rest))
    results = dict(zip(graph.outputs, run(feeds), strict=True))
    after = {taken: results.pop(given) for taken, given in pairs}
    return list(results.values()), after


def _from_zeros(graph: Graph, pairs: Pairs, run: Predict, arrays: list[Array]) -> list[Array]:
    return _call(graph, pairs, run, arrays, {})[0]


def _call_by_call(graph: Graph, pairs: Pairs, signature: Signature, run: Predict, arrays: list[Array]) -> list[Array]:
    inputs = list(zip(signature.inputs, arrays, strict=True))
    state: dict[str, Array] = {}
    calls = []
    for frame in range(arrays[0].shape[signature.inputs[0].time_axis or 0]):
        given = [x.take([frame], t.time_axis).squeeze(t.added_axes) for t, x in inputs]
        outputs, state = _call(graph, pairs, run, given, state)
        calls.append([np.expand_dims(y, t.added_axes) for t, y in zip(signature.outputs, outputs, strict=True)])
    columns = zip(signature.outputs, zip(*calls, strict=True), strict=True)
    return [ys[-1] if t.time_axis is None else np.concatenate(ys, t.time_axis) for t, ys in columns]
