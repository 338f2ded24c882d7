"""Keras's own answers for a saved network, where today's Keras follows the rules of the one that wrote it."""

import numpy as np
import tensorflow as tf

from gruserve.bundle import Array
from gruserve.bundle.laws import Predict
from gruserve.conversion.graph.program import Reference
from gruserve.conversion.graph.saved import Network, SavedInput, every_layer
from gruserve.conversion.importers.keras.values import leaves
from gruserve.conversion.importers.tensorflow.keras_runner import KerasRunner
from gruserve.errors import Refusal

TRIAL_FRAMES = 32
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}


def references_for(network: Network, runner: KerasRunner) -> list[Reference]:
    """There is none if Keras can't run the network on a CPU, as with CuDNN layers."""
    has_cudnn = any(layer.class_name.startswith("CuDNN") for layer in every_layer(network.layers))
    if has_cudnn or any(item.shape is None for item in network.inputs):
        return []

    def run(inputs: list[Array]) -> list[Array]:
        return [np.asarray(output) for output in runner.run(network, [tf.constant(array) for array in inputs])]

    try:
        run([zeros_for(item) for item in network.inputs])
    except Refusal:
        return []
    return if_comparable(network, runner, run)


def if_comparable(network: Network, runner: KerasRunner, run: Predict) -> list[Reference]:
    if not runner.keeps_the_rules(has_masks(network)):
        return []
    dtypes = {str(getattr(layer.live, "compute_dtype", "")) for layer in every_layer(network.layers)}
    tolerance = next((_TOLERANCES[dtype] for dtype in _TOLERANCES if dtype in dtypes), None)
    return [
        Reference(f"{runner.keras.__name__.replace('_', '-')} {runner.keras.__version__}", run, tolerance=tolerance)
    ]


def has_masks(network: Network) -> bool:
    layers = every_layer(network.layers)
    networks = [network, *(layer.network for layer in layers if layer.network)]
    is_given = any(any(leaves(call.kwargs.get("mask"))) for each in networks for call in each.calls)
    return is_given or any(layer.class_name == "Masking" or layer.config.get("mask_zero") for layer in layers)


def zeros_for(item: SavedInput) -> Array:
    if item.dtype == "string":
        return np.zeros((2, TRIAL_FRAMES), np.int64)
    return np.zeros([2, *(TRIAL_FRAMES if size is None else size for size in (item.shape or ())[1:])], item.dtype)
