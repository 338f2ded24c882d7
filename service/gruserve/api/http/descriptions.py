"""What /models says."""

from typing import Any

import msgspec

from gruserve.api.context import Context
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.errors import BadInput
from gruserve.generation.feedback import Feedback
from gruserve.generation.generator import with_defaults


def describe_model(context: Context, model: Model) -> dict[str, Any]:
    codec = context.service.versions.codec(model)
    signature, manifest, describe = model.signature, model.manifest, codec.describe
    layers = [
        {"name": layer.name, "kind": layer.kind, "recurrent": layer.recurrent}
        | {"device": model.placement.get(layer.name, model.device)}
        for layer in manifest.layers
    ]
    optional = {
        "why_not_streaming": signature.why_not_streaming,
        "window": manifest.processing.window,
        "generates": _how_it_generates(codec),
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


def _how_it_generates(codec: Codec) -> dict[str, Any] | None:
    """If `frames` and values for named features are all that a request needs."""
    defaults = with_defaults(None, codec)
    try:
        feedback = Feedback(codec, defaults.input, defaults.output, defaults.feedback)
    except BadInput:
        return None
    names = codec.describe(feedback.input).get("features")
    if feedback.beside or (feedback.others and not names):
        return None
    tensors = {"input": feedback.input.name, "output": feedback.output.name}
    after = feedback.fixed_length or feedback.input.min_frames
    return tensors | {
        "after": after,
        "predicted": feedback.predicted,
        "known": [(names or [])[at] for at in feedback.others],
    }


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
