"""From the arrays in a file to a cell. Where they contradict the config, the arrays are right."""

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import Config, LayerCall, WrongWeights, as_weight
from gruserve.conversion.graph.saved import SavedLayer
from gruserve.conversion.ops.activation import cell_function_named
from gruserve.conversion.ops.recurrent.cell import GATES, Cell, Kind

# Keras 1 kept three arrays for each gate, and an LSTM's gates in the order i, c, f, o.
_KERAS_1_GATES = {"GRU": (0, 1, 2), "LSTM": (0, 2, 1, 3)}


def kind_of(layer: SavedLayer) -> Kind | None:
    name = layer.class_name.removeprefix("CuDNN").removesuffix("Cell")
    return name if name in GATES and not layer.custom else None


def read_cell(call: LayerCall, layer: SavedLayer, config: Config, kind: Kind) -> Cell:
    config.ignore("dropout", "recurrent_dropout", "dropout_W", "dropout_U", "implementation", "consume_less")
    config.ignore("unit_forget_bias", "use_cudnn", "enable_caching_device")
    units, names_cudnn = config.size("units", "output_dim"), layer.class_name.startswith("CuDNN")
    width = GATES[kind] * units
    kernel, recurrent_kernel, bias = _arrays(layer, kind, units, call.dtype)

    def activation(*keys: str, default: str) -> str:
        return cell_function_named(config.get(*keys, default=default), call.era)

    if config.flag("use_bias", default=True) != (bias is not None):
        call.reading.warn("has a config and weights that disagree on whether it has a bias; the weights were followed")
    reset_after = config.flag("reset_after") or names_cudnn
    if bias is not None and bias.shape == (2 * width,) and kind != "SimpleRNN":
        config.ignore("activation", "recurrent_activation")
        if not names_cudnn:
            call.reading.warn(
                f"is a plain {kind} in the architecture, but its bias shows that it was trained on cuDNN; it was read "
                f"with the cuDNN layout, sigmoid gates{' and reset_after' if kind == 'GRU' else ''}"
            )
        return _from_cudnn(kind, kernel, recurrent_kernel, bias)

    if bias is None:
        bias = np.zeros((2, width) if kind == "GRU" and reset_after else width, call.dtype)
    if bias.shape not in ([(width,), (2, width)] if kind == "GRU" else [(width,)]):
        raise WrongWeights(f"its bias has shape {bias.shape}, which no {kind} of {units} units has")
    if kind == "GRU" and reset_after != (bias.ndim == 2):
        if names_cudnn:
            raise WrongWeights("its weights are those of a GRU with reset_after=False, whose gates it doesn't name")
        call.reading.warn(
            f"has reset_after={reset_after} in the architecture; its bias shows otherwise, and was followed"
        )
    elif names_cudnn:
        call.reading.warn(
            f"is a {layer.class_name} in the architecture, but has a plain {kind}'s weights; they were followed"
        )
    default_gate = "sigmoid" if names_cudnn or kind == "SimpleRNN" or call.era.version >= (2, 3) else "hard_sigmoid"
    gate = activation("recurrent_activation", "inner_activation", default=default_gate)
    first, second = (bias[0], bias[1]) if bias.ndim == 2 else (bias, None)
    return Cell(kind, kernel, recurrent_kernel, first, second, activation("activation", default="tanh"), gate)


def _arrays(layer: SavedLayer, kind: Kind, units: int, dtype: str) -> tuple[Array, Array, Array | None]:
    arrays = [as_weight(weight, dtype) for weight in layer.weights]
    if kind in _KERAS_1_GATES and len(arrays) == 3 * GATES[kind]:
        arrays = [np.concatenate([arrays[3 * gate + i] for gate in _KERAS_1_GATES[kind]], -1) for i in range(3)]
    width = GATES[kind] * units
    if len(arrays) not in (2, 3) or arrays[0].shape[1:] != (width,) or arrays[1].shape != (units, width):
        shapes = [weight.shape for weight in layer.weights]
        raise WrongWeights(f"it is a {kind} of {units} units, but the file holds weights of shapes {shapes}")
    return arrays[0], arrays[1], arrays[2] if arrays[2:] else None


def _from_cudnn(kind: Kind, kernel: Array, recurrent_kernel: Array, bias: Array) -> Cell:
    """cuDNN takes each gate's block of memory as a [units, inputs] matrix, whatever shape Keras gave it."""

    def transposed(weight: Array) -> Array:
        return np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(weight, GATES[kind])])

    first, second = np.split(bias, 2)
    biases = (first, second) if kind == "GRU" else (first + second, None)
    return Cell(kind, transposed(kernel), transposed(recurrent_kernel), *biases)
