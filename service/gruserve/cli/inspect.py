"""`gruserve inspect`."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from gruserve.bundle import Layer, Manifest, is_bundle, open_bundle
from gruserve.cli.options import add_reading_options, reading_options
from gruserve.conversion.convert import convert_checkpoint
from gruserve.errors import Incomplete
from gruserve.processing.processor import Processor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a checkpoint or a bundle")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.source
        try:
            if not is_bundle(folder):
                folder = convert_checkpoint(folder, Path(scratch, "bundle"), **reading_options(arguments)).folder
            facts = _facts(open_bundle(folder).manifest)
        except Incomplete as missing:
            if not missing.details:
                raise
            facts = missing.details | {"needs": str(missing)}
    print(json.dumps(facts, indent=2) if arguments.json else _as_text(facts))


def _facts(manifest: Manifest) -> dict[str, Any]:
    signature = manifest.signature
    described = Processor(signature, manifest.processing).describe

    def layer_facts(layer: Layer) -> dict[str, Any]:
        cudnn = {"cudnn": layer.why_not_cudnn is None, "why_not_cudnn": layer.why_not_cudnn}
        return {"name": layer.name, "kind": layer.kind} | (cudnn if layer.recurrent else {})

    return {
        "format": manifest.origin.format,
        "saved_with": manifest.origin.saved_with,
        "version": manifest.version,
        "weights": manifest.weight_count,
        "streams": signature.streams,
        "why_not_streaming": signature.why_not_streaming,
        "inputs": list(map(described, signature.inputs)),
        "outputs": list(map(described, signature.outputs)),
        "state": list(map(described, signature.state)),
        "layers": list(map(layer_facts, manifest.layers)),
        "warnings": list(manifest.warnings),
    }


def _as_text(facts: dict[str, Any]) -> str:
    lines = [f"format:   {facts['format']}, saved with {facts['saved_with']}", f"weights:  {facts['weights']:,}"]
    if "needs" not in facts:
        lines.insert(1, f"version:  {facts['version']}")
        lines.append(f"streams:  {'yes' if facts['streams'] else 'no: ' + facts['why_not_streaming']}")
    for group in ("tensors",) if "needs" in facts else ("inputs", "outputs", "state"):
        rows = [(t["name"], t["dtype"], f"[{', '.join(map(str, t['shape']))}]") for t in facts[group]]
        lines += _table(group, rows)
    if "needs" in facts:
        return "\n".join([*lines, facts["needs"]])
    lines += _table("layers", [(layer["name"], layer["kind"], _cudnn(layer)) for layer in facts["layers"]])
    return "\n".join(lines + [f"warning: {warning}" for warning in facts["warnings"]])


def _cudnn(layer: dict[str, Any]) -> str:
    if "cudnn" not in layer:
        return ""
    return "can run on cuDNN" if layer["cudnn"] else f"can't run on cuDNN: {layer['why_not_cudnn']}"


def _table(title: str, rows: list[tuple[str, str, str]]) -> list[str]:
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return [
        f"{title}:{'' if rows else ' none'}",
        *(f"  {a:{widths[0]}}  {b:{widths[1]}}  {c}".rstrip() for a, b, c in rows),
    ]
