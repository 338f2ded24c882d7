"""Where reading a Keras model turns to TensorFlow. Importing this module loads no framework."""

from typing import Any

from gruserve.conversion.frameworks import require
from gruserve.conversion.graph.calls import LayerCall, Signal
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.graph.saved import SavedKeras, every_layer
from gruserve.conversion.importers.keras.stock import is_code
from gruserve.conversion.importers.keras.stored import framework_for
from gruserve.conversion.importers.request import Request
from gruserve.errors import NotOnnx, Refusal, Unsupported


def trace(request: Request, call: LayerCall, kwargs: dict[str, Any], why: str) -> list[Signal]:
    """The outputs of a call that no op of ours can make, for the reason `why`."""
    is_stock = not any(map(is_code, every_layer([call.layer])))
    try:
        if call.layer.live is None:
            require(framework_for(call.era), "tracing it instead")
        from gruserve.conversion.importers.tensorflow.keras_runner import runner_for
        from gruserve.conversion.importers.tensorflow.tracing import trace_call

        return trace_call(runner_for(request, call.era), call, kwargs)
    except NotOnnx:
        raise
    except Refusal as error:
        message = f"{why}; {error}" if is_stock and why not in str(error) else str(error)
        if "activation" in why and request.custom_objects is None and "--custom-objects" not in message:
            message += " (a function of your own also needs --custom-objects)"
        raise Unsupported(message) from error


def saved_model_fallback(request: Request, model: SavedKeras) -> tuple[Program, list[Reference]]:
    """For a model in which `trace` has met something that ONNX can't express."""
    from gruserve.conversion.importers.tensorflow.keras_runner import runner_for
    from gruserve.conversion.importers.tensorflow.program import saved_model_program
    from gruserve.conversion.importers.tensorflow.reference import references_for

    runner = runner_for(request, model.era)
    return saved_model_program(model.network, runner), references_for(model.network, runner)
