"""Makes inputs and outputs of the variables that a SavedModel's function writes to."""

import re
from dataclasses import replace
from typing import Any

from gruserve.conversion.importers.tensorflow_graphs.saved_model import Served


def state_names(served: Served) -> list[str]:
    names: list[str] = []
    for variable in served.states:
        name = re.sub(r"\W+", "_", variable.name.removesuffix(":0")).lower()
        while {name, f"{name}_out"} & {*served.inputs, *served.outputs, *names}:
            name += "_state"
        names.append(name)
    return names


def exposed(served: Served, names: list[str]) -> Served:
    """A function that also takes each NAME and gives each NAME_out."""
    import tensorflow as tf

    def call(**given: Any) -> dict[str, Any]:
        for name, variable in zip(names, served.states, strict=True):
            variable.assign(given.pop(name))
        results: dict[str, Any] = served.function(**given)
        return results | {f"{name}_out": state.read_value() for name, state in zip(names, served.states, strict=True)}

    like = {name: served.function.graph.get_tensor_by_name(tensor) for name, tensor in served.inputs.items()}
    like |= dict(zip(names, served.states, strict=True))
    specs = {name: tf.TensorSpec(each.shape, each.dtype) for name, each in like.items()}
    function = tf.function(call, autograph=False).get_concrete_function(**specs)
    taken = dict(zip(sorted(specs), (tensor.name for tensor in function.inputs), strict=False))
    given = {
        name: tensor.name for name, tensor in zip(sorted(function.structured_outputs), function.outputs, strict=True)
    }
    inputs = {name: taken[name] for name in specs}
    outputs = {name: given[name] for name in (*served.outputs, *(f"{name}_out" for name in names))}
    return replace(served, function=function, inputs=inputs, outputs=outputs)
