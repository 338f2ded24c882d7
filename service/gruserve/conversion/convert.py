"""Checkpoint in, checked bundle out."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from gruserve.bundle import (
    CUDA_GRAPH,
    FORMAT_VERSION,
    KERAS_MODEL,
    ONNX_GRAPH,
    PROBES,
    SAVED_MODEL,
    STEP_GRAPH,
    Manifest,
    Tensor,
    is_bundle,
    write_manifest,
)
from gruserve.bundle.axes import feature_count
from gruserve.bundle.processing import Processing
from gruserve.bundle.scores import scores_in
from gruserve.conversion.exporters.keras import open_keras, write_keras
from gruserve.conversion.frameworks import Framework, require, require_installed, run_with_frameworks
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.program import Program
from gruserve.conversion.importers.detect import import_checkpoint
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.state_pairs import likely_flags
from gruserve.conversion.importers.tensorflow.fallback import saved_model_fallback
from gruserve.conversion.keras_program import keras_program
from gruserve.conversion.onnx.one_frame import write_one_frame_graph
from gruserve.conversion.output_folder import staged
from gruserve.conversion.verify.checks import Check, Verification
from gruserve.errors import NotOnnx, Refusal
from gruserve.processing.build import build_processing
from gruserve.processing.model_toml import ModelToml, processing_files, read_model_toml

FORMATS = ("onnx", "savedmodel", "keras")
VERSION_LENGTH = 16

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    """What a conversion wrote, what it compared, and what the caller should know about the model."""

    folder: Path
    version: str
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]


def convert_checkpoint(
    source: StrPath,
    output: StrPath,
    *,
    architecture: StrPath | None = None,
    custom_objects: StrPath | None = None,
    formats: Sequence[str] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state_pairs: Sequence[tuple[str, str]] = (),
    allow_code: bool = False,
) -> Report:
    """Converts a checkpoint to a bundle in the folder `output`, or raises Refusal and leaves nothing behind.

    The arguments are those of `gruserve convert`, and win over a `model.toml` beside the checkpoint.
    """
    source, output = Path(source), Path(output)
    check_format_names(formats)
    if is_bundle(source):
        raise Refusal(f"{source} is a bundle already; give the checkpoint that it was made from")
    toml = read_model_toml(source, allow_code=allow_code)
    table = toml.convert
    file, function = _split_architecture(architecture or table.architecture)
    code = Path(given) if (given := custom_objects or table.custom_objects) else None
    cuts = tuple(inputs) or _listed(table.inputs), tuple(outputs) or _listed(table.outputs)
    request = Request(source, file, function, code, *cuts, tuple(state_pairs or table.state.items()))
    named = [*filter(None, [file, code]), *processing_files(source)]
    with staged(output, source, named) as (folder, notes):
        manifest, checks = run_with_frameworks(partial(write_bundle, request, toml, tuple(formats), folder))
    return Report(output, manifest.version, tuple(checks), (*manifest.warnings, *notes))


def check_format_names(formats: Sequence[str]) -> None:
    for name in formats:
        if name not in FORMATS:
            raise Refusal(f"{name!r} is not a format; choose from {', '.join(FORMATS)}")
        if name != "onnx":
            require_installed(Framework.TENSORFLOW, f"--format {name}")


def _listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _split_architecture(given: StrPath | None) -> tuple[Path | None, str | None]:
    if given is None:
        return None, None
    file, _, function = os.fspath(given).rpartition(":")
    if file.endswith(".py"):
        return Path(file), function
    if os.fspath(given).endswith(".py"):
        raise Refusal(f"name the function that makes the model, as in --architecture {given}:build")
    return Path(given), None


def write_bundle(
    request: Request,
    toml: ModelToml,
    formats: tuple[str, ...],
    folder: Path,
    importer: Callable[[Request], Imported] = import_checkpoint,
) -> tuple[Manifest, list[Check]]:
    imported = importer(request)
    model, keras = imported.model, None
    if isinstance(model, Program):
        program = model
    else:
        try:
            keras = keras_program(request, imported, model)
            program = keras.program
            imported = replace(imported, references=keras.references, warnings=imported.warnings + keras.model.warnings)
        except NotOnnx as reason:
            request.refuse(("state",), f"can't be written as ONNX ({reason}), where state is paired")
            note = f"{reason}, so the bundle holds a SavedModel, and serving it needs the tensorflow extra"
            program, references = saved_model_fallback(request, model)
            references = imported.references or references
            imported = replace(imported, references=references, warnings=(*imported.warnings, note))
    graph = keras.graph if keras else None
    _check_formats(formats, program, graph)
    processing = build_processing(toml, program.signature, keras.model.vectorizers if keras else {})

    program.write(folder)
    main = folder / (ONNX_GRAPH if program.runtime == "onnx" else SAVED_MODEL)
    verified = Verification(program, graph, imported.references, main)
    if (folder / CUDA_GRAPH).exists():
        verified.check_export(folder / CUDA_GRAPH)
    if program.runtime == "onnx":
        write_one_frame_graph(main, program.signature, folder / STEP_GRAPH)
    if "savedmodel" in formats and program.runtime == "onnx":
        from gruserve.conversion.exporters.savedmodel.writer import write_saved_model

        write_saved_model(main, program.signature, folder / SAVED_MODEL)
        verified.check_export(folder / SAVED_MODEL)
    if "keras" in formats and graph:
        write_keras(folder / KERAS_MODEL, graph)
        verified.check_function(KERAS_MODEL, open_keras(folder / KERAS_MODEL))

    probes = {f"in{i}": x for i, x in enumerate(verified.inputs)}
    for i, (tensor, y) in enumerate(zip(program.signature.outputs, verified.expected, strict=True)):
        probes[f"out{i}"] = y.astype(tensor.dtype)
    np.savez(folder / PROBES, allow_pickle=False, **probes)
    blank = (f"{toml.path.name} sets nothing, so values are not scaled; is it complete?",) if toml.is_blank else ()
    flags = likely_flags(program.signature.inputs, program.signature.outputs, keras.likely_pairs if keras else ())
    hint = (f"if the model carries its own state from call to call, convert it with {flags}",) if flags else ()
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        version=_version(program, processing),
        origin=imported.origin,
        signature=program.signature,
        layers=program.layers,
        weight_count=program.weight_count,
        lookup_weight_count=program.lookup_weight_count,
        tolerance=verified.bound,
        runtime=program.runtime,
        cuda_graph=(folder / CUDA_GRAPH).exists(),
        processing=processing,
        warnings=tuple(
            dict.fromkeys(
                imported.warnings
                + hint
                + blank
                + toml.warnings
                + _doubts(toml, processing, program.signature.outputs, main)
            )
        ),
    )
    write_manifest(folder, manifest)
    return manifest, verified.checks


def _doubts(toml: ModelToml, processing: Processing, outputs: Sequence[Tensor], graph: Path) -> tuple[str, ...]:
    found = [
        f"{x.name!r} has a vocabulary of numbers; send those as strings, since a number in JSON is a place in it"
        for x in processing.inputs
        if any(len(token) > 1 and token.isdecimal() for token in x.vocabulary[-2:])
    ]
    for y in processing.outputs:
        table = toml.outputs.get(y.name) or toml.outputs[None]
        is_one_value = len(y.labels) == 2 and feature_count(next(t for t in outputs if t.name == y.name)) == 1
        if is_one_value and table.threshold is None and graph.is_file() and scores_in(graph, y.name) == "logits":
            found.append(
                f"{y.name!r} is a logit, and gets its second label above 0.5; for even odds, set threshold = 0"
            )
    return tuple(found)


def _check_formats(formats: tuple[str, ...], program: Program, graph: Graph | None) -> None:
    if "onnx" in formats and program.runtime != "onnx":
        raise Refusal("--format onnx is not possible: ONNX can't express this model's complex numbers; use savedmodel")
    if "keras" in formats and graph is None:
        raise Refusal(
            "--format keras is not possible: this model is served as a graph, not as layers; use onnx or savedmodel"
        )
    if set(formats) - {"onnx"}:
        require(Framework.TENSORFLOW, "exporting a SavedModel or a Keras model")


def _version(program: Program, processing: Processing) -> str:
    """Defaults only choose among a version's answers."""
    encoded = msgspec.json.encode(Processing(None, processing.inputs, processing.outputs))
    return hashlib.sha256(program.digest.encode() + encoded).hexdigest()[:VERSION_LENGTH]
