"""Keras saves a model; what we read back, wired and filled by us, must give the model's own answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gruserve.conversion.importers.detect import import_checkpoint
from gruserve.conversion.importers.keras.values import leaves
from tests.conversion.importers.saving import randomise, save
from tests.support.samples import read, refusal_of, weights_in

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]


def nested_and_partly_frozen(keras):
    layers = keras.layers
    inner = keras.Sequential([keras.Input((None, 3)), layers.BatchNormalization(), layers.Dense(3, trainable=False)])
    x = keras.Input((None, 3))
    y = layers.GRU(3, return_sequences=True)(layers.BatchNormalization()(inner(layers.Dense(3)(x))))
    middle = keras.Model(x, [y, layers.TimeDistributed(layers.Dense(3))(y)])
    left, right = keras.Input((None, 3), name="left"), keras.Input((None, 3), name="right")
    first, second = middle(left), middle(right)
    return keras.Model([left, right], [first[1], layers.Subtract()([second[0], first[0]]), second[1]])


def wrappers_and_states(keras):
    layers = keras.layers
    x, start = keras.Input((None, 3), name="x"), keras.Input((3,), name="start")
    backward = layers.LSTM(3, return_sequences=True, go_backwards=True)
    y = layers.Bidirectional(layers.GRU(3, return_sequences=True), "sum", backward_layer=backward)(x)
    shared = layers.GRU(3, return_sequences=True, return_state=True, use_bias=False)
    y, state = shared(y, initial_state=start)
    y, state = shared(y[:, ::2, :] * 2.0, initial_state=state)
    stacked = layers.RNN([layers.GRUCell(3), layers.GRUCell(3)])(y)
    return keras.Model({"x": x, "start": start}, {"z": stacked, "a": 1.0 - state})


def layer_shared_with_a_nested_model(keras):
    shared = keras.layers.Dense(3)
    inside, x = keras.Input((None, 3)), keras.Input((None, 3))
    nested = keras.Model(inside, keras.layers.Dense(3)(shared(inside)))
    return keras.Model(x, keras.layers.GRU(2)(nested(shared(x))))


def decoder_cut_from_a_larger_model(keras):
    gru = keras.layers.GRU(3, return_state=True)
    gru(keras.Input((None, 3)))
    x, start = keras.Input((None, 3)), keras.Input((3,))
    return keras.Model([x, start], gru(x, initial_state=start))


# Keras 3 leaves stacked cells out of a TensorFlow checkpoint. Keras 2 garbles the shared layer's connections in HDF5.
CONTAINERS = {
    nested_and_partly_frozen: {"keras": ["h5", "shards", "checkpoint"], "tf_keras": ["old_weights", "checkpoint"]},
    wrappers_and_states: {"keras": ["h5", "unzipped"], "tf_keras": ["h5", "keras"]},
    layer_shared_with_a_nested_model: {"keras": ["keras"], "tf_keras": ["weights"]},
    decoder_cut_from_a_larger_model: {"keras": ["weights"], "tf_keras": ["h5"]},
}


@pytest.mark.parametrize("build", CONTAINERS)
def test_each_container_gives_back_the_model(keras, build, tmp_path):
    import tensorflow as tf

    from gruserve.conversion.importers.tensorflow.keras_runner import KerasRunner

    model = randomise(build(keras))
    random = np.random.default_rng(1)
    inputs = [tf.constant(random.normal(size=[size or 4 for size in x.shape]), "float32") for x in model.inputs]
    wanted = leaves(model(dict(zip(("start", "x"), inputs, strict=True)) if build is wrappers_and_states else inputs))
    for container in CONTAINERS[build][keras.__name__]:
        (tmp_path / container).mkdir()
        request = save(model, container, tmp_path / container)
        saved = import_checkpoint(request).model
        assert saved.era.major == (3 if keras.__name__ == "keras" else 2)
        for got, output in zip(KerasRunner(request, saved.era).run(saved.network, inputs), wanted, strict=True):
            assert_allclose(got, output, atol=1e-6, err_msg=container)
        if build is wrappers_and_states:
            assert [item.name for item in saved.network.inputs] == ["start", "x"]
            assert list(saved.network.outputs) == ["a", "z"]


def test_weights_find_their_layers_when_others_were_frozen_than_the_architecture_says(keras, tmp_path):
    inner = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    model = randomise(keras.Sequential([keras.Input((3,)), inner]))
    (tmp_path / "before.json").write_text(model.to_json())
    inner.layers[0].trainable = False
    request = save(model, "h5", tmp_path, architecture=tmp_path / "before.json")
    layers = import_checkpoint(request).model.network.layers[0].network.layers
    for layer, live in zip(layers, inner.layers, strict=True):
        assert_allclose(layer.weights[0], live.kernel.numpy())


@pytest.mark.parametrize(("keras", "given"), [("keras", True), ("tf_keras", False)], indirect=["keras"])
def test_vocabulary_is_read_whether_learnt_or_given(keras, given, tmp_path):
    text = keras.layers.TextVectorization(vocabulary=["café", "tea"] if given else None)
    if not given:
        text.adapt(["tea tea café", "milk tea café"])
    x = keras.Input((1,), dtype="string")
    model = keras.Model(x, keras.layers.GRU(2)(keras.layers.Embedding(9, 2)(text(x))))
    for container in ["keras"] if keras.__name__ == "keras" else ["keras", "saved_model"]:
        network = import_checkpoint(save(model, container, tmp_path)).model.network
        assert network.layers[0].vocabulary == text.get_vocabulary()


@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_a_tensorflow_1_checkpoint_is_matched_by_name(keras, tmp_path):
    import tensorflow as tf

    layers = [keras.layers.Bidirectional(keras.layers.GRU(2)), keras.layers.BatchNormalization()]
    model = randomise(keras.Sequential([keras.Input((None, 3)), *layers]))
    named = {weight.name.removesuffix(":0"): weight for weight in model.weights}
    tf.compat.v1.train.Saver(named).save(None, str(tmp_path / "model.ckpt"))
    (tmp_path / "model.json").write_text(model.to_json())
    saved = read(tmp_path / "model.ckpt", tmp_path / "model.json")
    assert weights_in(saved) == [weight.tolist() for weight in model.get_weights()]
    assert '"Bidirectional"' in refusal_of(tmp_path / "model.ckpt.index")


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_todays_keras_is_recognised_from_its_json(keras, tmp_path):
    x = keras.Input((None, 3))
    layers = [keras.layers.Masking(), keras.layers.GRU(2, return_sequences=True), keras.layers.GRU(2)]
    for model in (keras.Model(x, layers[2](layers[1](layers[0](x)))), keras.Sequential([x, *layers])):
        assert import_checkpoint(save(model, "weights", tmp_path)).model.era.version == (3, 16, 0)
