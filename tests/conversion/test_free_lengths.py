"""A length that is fixed only by habit is free, and the work of finding that out grows with the model."""

import json

import h5py
import numpy as np
import pytest

from gruserve.conversion.importers.keras import build
from gruserve.errors import Refusal
from tests.support.running import Converted, assert_close, random_plans


def one_frame_model(keras, *layers):
    stateful = keras.layers.GRU(3, stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input(batch_shape=(2, 1, 4)), stateful, *layers, keras.layers.Dense(2)])
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.5, weight.shape) for weight in model.get_weights()])
    return model


def converted(model, folder):
    model.save(folder / "model.keras")
    return Converted(folder / "model.keras", folder / "bundle")


@pytest.mark.tensorflow
@pytest.mark.filterwarnings("ignore")
class TestAgainstKeras:
    @pytest.mark.parametrize("layer", ["Flatten", "Reshape"])
    def test_a_stateful_model_of_one_frame_streams_as_keras_does_call_by_call(self, layer, tmp_path):
        import keras

        model = one_frame_model(keras, keras.layers.Flatten() if layer == "Flatten" else keras.layers.Reshape((3,)))
        ours = converted(model, tmp_path)
        x = np.random.default_rng(1).normal(size=(2, 5, 4)).astype("float32")
        expected = [model(x[:, t : t + 1]) for t in range(5)]
        assert_close(ours.stream([x], [[1] * 5, [2, 3]]), expected[-1:])
        assert_close(ours.predict(x[:, :2]), expected[1:2])

    def test_a_later_stateful_layer_gets_every_frame(self, tmp_path):
        import keras

        later = [keras.layers.Flatten(), keras.layers.RepeatVector(1), keras.layers.GRU(2, stateful=True)]
        model = one_frame_model(keras, *later)
        ours = converted(model, tmp_path)
        x = np.random.default_rng(1).normal(size=(2, 5, 4)).astype("float32")
        assert_close(ours.stream([x], [[1] * 5, [2, 3]]), [model(x[:, t : t + 1]) for t in range(5)][-1:])

    def test_a_stateful_layer_within_time_distributed_is_refused(self, tmp_path):
        import keras

        inner = keras.layers.TimeDistributed(keras.layers.GRU(2, stateful=True))
        with pytest.raises(Refusal, match="wraps a stateful layer"):
            converted(keras.Sequential([keras.Input(batch_shape=(2, 3, 4, 5)), inner]), tmp_path)

    def test_features_that_are_repeated_over_time_come_once(self, tmp_path):
        import keras

        frames, static = keras.Input((6, 2)), keras.Input((3,))
        joined = keras.layers.Concatenate()([frames, keras.layers.RepeatVector(6)(static)])
        model = keras.Model([frames, static], keras.layers.GRU(3, return_sequences=True)(joined))
        rng = np.random.default_rng(0)
        model.set_weights([rng.normal(0, 0.5, weight.shape) for weight in model.get_weights()])
        inputs = [rng.normal(size=shape).astype("float32") for shape in ((2, 6, 2), (2, 3))]
        assert_close(converted(model, tmp_path).stream(inputs, random_plans(rng, 2, 6)), [model(inputs)])


def write_many_inputs(file, count):
    """Each input has a Dense layer, which fixes one of its axes, and joins a sum, which ties its other to the rest."""

    def layer(kind, name, *sources, **config):
        nodes = [[[source, 0, 0, {}] for source in sources]] if sources else []
        return {"class_name": kind, "name": name, "config": {"name": name, **config}, "inbound_nodes": nodes}

    layers = []
    for i in range(count):
        layers.append(layer("InputLayer", f"x{i}", batch_input_shape=[None, 5, 2]))
        layers.append(layer("Dense", f"dense{i}", f"x{i}", units=2, use_bias=False))
        layers.append(layer("Add", f"sum{i}", f"dense{i}", f"sum{i - 1}" if i else "x0"))
    ends = {"input_layers": [[f"x{i}", 0, 0] for i in range(count)], "output_layers": [[f"sum{count - 1}", 0, 0]]}
    with h5py.File(file, "w") as saved:
        saved.attrs["keras_version"] = "2.2.4"
        saved.attrs["model_config"] = json.dumps({"class_name": "Model", "config": {"layers": layers, **ends}})
        weights = saved.create_group("model_weights")
        weights.attrs["layer_names"] = [f"dense{i}".encode() for i in range(count)]
        for i in range(count):
            weights[f"dense{i}/kernel:0"] = np.eye(2, dtype="float32")
            weights[f"dense{i}"].attrs["weight_names"] = [b"kernel:0"]
    return file


def test_ten_times_the_inputs_take_ten_times_the_reading(tmp_path, monkeypatch):
    calls, invoke = [], build._Reading.invoke
    monkeypatch.setattr(build._Reading, "invoke", lambda *arguments: calls.append(1) or invoke(*arguments))
    counts = []
    for inputs in (4, 40):
        calls.clear()
        assert Converted(write_many_inputs(tmp_path / f"{inputs}.h5", inputs), tmp_path / str(inputs)).signature.streams
        counts.append(len(calls))
    assert counts[1] <= 11 * counts[0]
