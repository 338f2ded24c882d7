"""Keras's own answers for a saved network, where today's Keras follows the rules of the one that wrote it."""

import numpy as np
import tensorflow as tf

from gruserve.bundle import Array
from gruserve.errors import Refusal
from gruserve.graph.program import Reference
from gruserve.graph.saved import Network, SavedInput
from gruserve.importers.keras.stock import every_layer
from gruserve.importers.tensorflow.workshop import Workshop

TRIAL_FRAMES = 32


def references_for(network: Network, workshop: Workshop) -> list[Reference]:
    """There is none if Keras can't run the network on a CPU, as with CuDNN layers."""
    layers = every_layer(network.layers)
    if not workshop.keeps_the_rules or any(item.shape is None for item in network.inputs):
        return []
    if any(layer.class_name.startswith("CuDNN") for layer in layers):
        return []

    def run(inputs: list[Array]) -> list[Array]:
        return [np.asarray(output) for output in workshop.run(network, [tf.constant(array) for array in inputs])]

    try:
        run([zeros_for(item) for item in network.inputs])
    except Refusal:
        return []
    return [Reference(title_of(workshop), run)]


def title_of(workshop: Workshop) -> str:
    return f"{workshop.keras.__name__.replace('_', '-')} {workshop.keras.__version__}"


def zeros_for(item: SavedInput) -> Array:
    if item.dtype == "string":
        return np.zeros((2, TRIAL_FRAMES), np.int64)
    return np.zeros([2, *(TRIAL_FRAMES if size is None else size for size in (item.shape or ())[1:])], item.dtype)
