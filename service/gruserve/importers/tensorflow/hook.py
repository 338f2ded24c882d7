"""Where reading a Keras model turns to TensorFlow. Importing this module loads no framework."""

from typing import Any

from gruserve.frameworks import require
from gruserve.graph.calls import Reading, Signal
from gruserve.graph.program import Program
from gruserve.graph.saved import SavedKeras, SavedLayer
from gruserve.importers.keras.assembly import framework_for
from gruserve.importers.request import Request


def trace(
    request: Request, reading: Reading, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any], why: str
) -> list[Signal]:
    """The outputs of a call that no op of ours can make. `why` says why not, if the layer is a stock one."""
    if layer.live is None:
        problem = f"has no built-in conversion ({why})" if why else "has no built-in conversion"
        require(framework_for(reading.era), f"layer {layer.name!r} ({layer.class_name}) {problem}; tracing it")
    from gruserve.importers.tensorflow.tracing import trace_call
    from gruserve.importers.tensorflow.workshop import workshop_for

    return trace_call(workshop_for(request, reading.era), reading, layer, args, kwargs)


def saved_model_fallback(request: Request, model: SavedKeras) -> Program:
    """For a model in which `trace` has met something that ONNX can't express."""
    from gruserve.importers.tensorflow.program import saved_model_program
    from gruserve.importers.tensorflow.workshop import workshop_for

    return saved_model_program(model.network, workshop_for(request, model.era))
