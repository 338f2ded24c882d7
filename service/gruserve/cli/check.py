"""`gruserve check`: whether each model is right on this machine, and whether its GPU is worth using."""

import argparse
import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any, TypeAlias

from gruserve.bundle import Array
from gruserve.bundle.closeness import difference
from gruserve.bundle.laws import Predict, Runs
from gruserve.catalog.catalog import Catalog
from gruserve.cli.options import add_allow_code
from gruserve.engine.costs import resized
from gruserve.engine.device import Device, choose_device, log
from gruserve.engine.limits import Limits
from gruserve.engine.model import Model, load_model, quicker_of
from gruserve.errors import BadInput, GruserveError, Overloaded, Refusal

FAILED = 1
BATCH_ROWS = (1, 4, 16, 64, 256)
PREDICTION_FRAMES = 100

Facts: TypeAlias = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SOURCE", help="a checkpoint, a bundle, or a folder of them")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="what to compare with the CPU (default: auto)")
    add("--json", action="store_true", help="print one JSON object")
    add_allow_code(parser)


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(format="gruserve: %(message)s")
    log.setLevel(logging.INFO)  # Says why, if there is no GPU.
    device = Device(choose_device(arguments.device).gpu)
    log.setLevel(logging.NOTSET)
    catalog = Catalog(arguments.sources, allow_code=arguments.allow_code)
    try:
        catalog.load()
    except Refusal:
        if not catalog.problems() or not all(source.exists() for source in arguments.sources):
            raise
    finally:
        catalog.close()
    reports = [_report(model, device) for model in catalog.models()]
    reports += [{"name": name, "passed": False, "error": error} for name, error in catalog.problems().items()]
    if not reports:
        raise Refusal("there is nothing to check; name a checkpoint, a bundle or a folder that holds some")
    passed = all(report["passed"] for report in reports)
    if arguments.json:
        print(json.dumps({"device": str(device), "passed": passed, "models": reports}, indent=2))
    else:
        print("\n\n".join("\n".join(_lines(report)) for report in reports))
    return 0 if passed else FAILED


def _report(on_cpu: Model, device: Device) -> Facts:
    report: Facts = {"name": on_cpu.name, "version": on_cpu.version}
    try:
        model = on_cpu if device.gpu is None else load_model(on_cpu.name, on_cpu.folder, device)
        models = list({each.device: each for each in (on_cpu, model)}.values())
        report["layers"] = [
            {"name": layer.name, "kind": layer.kind, "device": model.placement[layer.name]}
            for layer in model.manifest.layers
        ]
        report["checks"] = list(_checks(model, on_cpu))
        frames = {"step": 1} if model.signature.streams else {}
        frames["prediction"] = max(PREDICTION_FRAMES, model.probe.frames) if model.probe.frames > 1 else 1
        report["times"] = {kind: _times(models, count) for kind, count in frames.items()}
        report["auto"] = (quicker_of(model, on_cpu) if len(models) > 1 else on_cpu).device
    except GruserveError as error:
        return report | {"passed": False, "error": str(error)}
    return report | {"passed": all(check["passed"] for check in report["checks"])}


def _checks(model: Model, on_cpu: Model) -> Iterator[Facts]:
    signature, probe, bound = model.signature, model.probe, model.manifest.tolerance
    here, reference = Runs(signature, model.run), Runs(signature, on_cpu.run)

    def compare(name: str, way: Predict, feeds: dict[str, Array], expected: list[Array] | None = None) -> Facts:
        inputs = [feeds[tensor.name] for tensor in signature.inputs]
        found = difference(way(inputs), expected or reference.whole(inputs))
        shown = found if math.isfinite(found) else None
        return {"compared": name, "difference": shown, "bound": bound, "passed": found <= bound}

    yield compare(f"{model.device} against the answers at conversion", here.whole, probe.feeds, probe.outputs)
    for name, way in here.laws().items():
        yield compare(name if model is on_cpu else f"{model.device} {name} on cpu", way, probe.feeds)
    if model.device != on_cpu.device:
        # cuDNN and cuBLAS choose other kernels for a large batch.
        many = resized(probe, signature, BATCH_ROWS[-1] if signature.batches else probe.rows, probe.frames)
        yield compare(f"{model.device} against cpu, on a full batch", here.whole, many)
        if signature.streams:
            in_turn = cycle([model, on_cpu])
            moving = Runs(signature, lambda feeds: next(in_turn).run(feeds))
            yield compare(f"state moved between {model.device} and cpu at each step", moving.chunked, probe.feeds)


def _times(models: list[Model], frames: int) -> Facts:
    """Sizes that a model refuses, or whose reply a server would, are left out."""
    probe = models[0].probe
    sizes: list[Facts] = []
    values_per_frame = sum(output.size for output in probe.outputs) / (probe.rows * probe.frames)
    for rows in BATCH_ROWS if models[0].signature.batches else [probe.rows]:
        if rows * frames * values_per_frame <= Limits().output_values:
            with suppress(BadInput, Overloaded):
                sizes.append({"rows": rows, "ms": {model.device: 1e3 * model.time(rows, frames) for model in models}})
    won = takewhile(lambda size: size["ms"][models[-1].device] < size["ms"]["cpu"], reversed(sizes))
    return {"frames": frames, "sizes": sizes, "gpu_wins_from_rows": min((size["rows"] for size in won), default=None)}


def _lines(report: Facts) -> Iterator[str]:
    yield f"{report['name']}: {'passed' if report['passed'] else 'FAILED'}"
    for layer in report.get("layers", ()):
        yield f"  {layer['device']:8}{layer['name']} ({layer['kind']})"
    for check in report.get("checks", ()):
        found = "shapes or NaNs differ" if check["difference"] is None else f"{check['difference']:.1e}"
        yield f"  {'ok' if check['passed'] else 'FAILED':8}{check['compared']}: {found} (bound {check['bound']:.1e})"
    for kind, times in report.get("times", {}).items():
        sizes, least = times["sizes"], times["gpu_wins_from_rows"]
        title = f"{kind} of {times['frames']} frames" if times["frames"] > 1 else kind
        yield f"  {title + ', by rows':36}{''.join(format(size['rows'], '10') for size in sizes)}"
        for device in (devices := sizes[0]["ms"] if sizes else ()):
            yield f"    {device + ', ms':34}{''.join(format(size['ms'][device], '10.3f') for size in sizes)}"
        if len(devices) > 1:
            yield f"    the GPU wins from {least} row(s)" if least else "    the GPU does not win at the largest size"
    yield f"  {report['error']}" if "error" in report else f"  --device auto runs it on {report['auto']}"
