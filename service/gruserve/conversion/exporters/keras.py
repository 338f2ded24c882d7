"""Writes a canonical model for stock Keras 3."""

from pathlib import Path

import numpy as np

from gruserve.bundle import Array
from gruserve.bundle.laws import Predict
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.keras_form import keras_model


def write_keras(file: Path, graph: Graph) -> None:
    import keras

    keras_model(keras, graph).save(file)


def open_keras(file: Path) -> Predict:
    import keras

    model = keras.saving.load_model(file)

    def run(inputs: list[Array]) -> list[Array]:
        return [np.asarray(y) for y in keras.tree.flatten(model(inputs if inputs[1:] else inputs[0]))]

    return run
