"""Keras itself is the oracle. Set GRUSERVE_TEST_MODELS to try more models."""

import os
from importlib import import_module

import numpy as np
import pytest

from tests.conversion.ops.random_models import FRAMES, ROWS, RandomModel
from tests.support.running import Converted, assert_close, random_plans

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
SEEDS = range(int(os.environ.get("GRUSERVE_TEST_MODELS", "12")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_random_model_gives_what_keras_gives(package, seed, tmp_path, in_this_process):
    made = RandomModel(import_module(package), seed)
    expected = made.expected()
    file = tmp_path / ("model.keras" if made.is_keras_3 or seed % 3 == 0 else "model.h5")
    made.model.save(file)

    converted = Converted(file, tmp_path / "bundle", formats=["keras"] if seed % 2 else [])

    assert_close(converted.predict(*made.inputs), expected)
    assert converted.signature.streams or not made.causal
    if converted.signature.streams:
        plans = random_plans(np.random.default_rng(seed), ROWS, FRAMES)
        assert_close(converted.stream(made.inputs, plans), expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_gru_equals_an_rnn_of_its_cell(package, seed, tmp_path):
    keras, rng = import_module(package), np.random.default_rng(seed)
    cell = {"units": 4, "reset_after": seed % 2 == 0, "recurrent_activation": ["sigmoid", "hard_sigmoid"][seed // 2]}
    x = rng.normal(size=(3, 7, 2)).astype("float32")
    x[0, :2] = x[1, 3] = 0
    layers = [
        keras.layers.GRU(**cell, return_sequences=True, name="gru"),
        keras.layers.RNN(keras.layers.GRUCell(**cell), return_sequences=True, name="gru"),
    ]
    models = [
        keras.Sequential([keras.Input((None, 2), name="x"), keras.layers.Masking(name="pad"), layer])
        for layer in layers
    ]
    weights = [rng.normal(size=weight.shape) for weight in models[0].get_weights()]
    converted = []
    for number, model in enumerate(models):
        model.set_weights(weights)
        model.save(tmp_path / f"{number}.keras")
        converted.append(Converted(tmp_path / f"{number}.keras", tmp_path / str(number)))

    assert_close(converted[0].predict(x), [models[1](x)])
    assert_close(converted[1].predict(x), [models[0](x)])
    assert converted[0].manifest.version == converted[1].manifest.version
