"""What /models says."""

from typing import Any

import msgspec

from gruserve.api.context import Context
from gruserve.engine.model import Model


def describe_model(context: Context, model: Model) -> dict[str, Any]:
    signature, manifest, describe = model.signature, model.manifest, context.service.versions.codec(model).describe
    layers = [
        {"name": layer.name, "kind": layer.kind, "recurrent": layer.recurrent}
        | {"device": model.placement.get(layer.name, model.device)}
        for layer in manifest.layers
    ]
    optional = {
        "why_not_streaming": signature.why_not_streaming,
        "window": manifest.processing.window,
        "default": manifest.processing.default,
        "generate": msgspec.to_builtins(manifest.processing.generate),
        "warnings": manifest.warnings,
        "error": context.catalog.problems().get(model.name),
    }
    number, numbers = context.catalog.number_of(model.name, model.version), context.catalog.numbers(model.name)
    numbered = {"number": int(number), "numbers": numbers} if number and numbers else {}
    return (
        {
            "name": model.name,
            "version": model.version,
            "inputs": [describe(tensor) for tensor in signature.inputs],
            "outputs": [describe(tensor) for tensor in signature.outputs],
            "state": [describe(tensor) for tensor in signature.state],
            "streams": signature.streams,
            "device": model.device,
            "layers": layers,
            "old_versions": context.catalog.old_versions(model.name),
        }
        | {name: value for name, value in optional.items() if value}
        | numbered
    )


def describe_models(context: Context) -> list[dict[str, Any]]:
    """Those that are served, then those whose files never could be."""
    served = {model.name: describe_model(context, model) for model in context.catalog.models()}
    nothing: dict[str, Any] = {
        "version": None,
        "inputs": [],
        "outputs": [],
        "state": [],
        "streams": False,
        "device": None,
    }
    problems = sorted(context.catalog.problems().items())
    return [
        *served.values(),
        *({"name": name, **nothing, "error": why} for name, why in problems if name not in served),
    ]
