"""Layers and functions that the random models leave out. A case is (input shape, model, whether it streams)."""

from importlib import import_module

import numpy as np
import pytest

from tests.support.running import Converted, assert_close, random_plans

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
FRAMES = 12
SEQUENCE = (FRAMES, 4)


def gru(L, x, units=4, **settings):
    return L.GRU(units, return_sequences=True, **settings)(x)


def conv2d_front(L, x):
    x = L.ZeroPadding2D(((2, 0), (1, 1)))(x)
    x = L.BatchNormalization()(L.Conv2D(4, (3, 3), strides=(1, 2), activation="relu")(x))
    x = L.MaxPooling2D((2, 2), padding="valid")(L.Conv2D(4, (1, 2), padding="same", groups=2)(x))
    return gru(L, L.Reshape((FRAMES // 2, -1))(x))


def same_padded_2d(L, x):
    x = L.DepthwiseConv2D((2, 3), strides=2, padding="same", depth_multiplier=2)(L.Cropping2D(((1, 1), (0, 1)))(x))
    return gru(L, L.TimeDistributed(L.Flatten())(L.AveragePooling2D((3, 2), (2, 1), padding="same")(x)))


def attention_pooling(L, x):
    h = gru(L, x)
    return L.Flatten()(L.Dot(1)([L.Softmax(axis=1)(L.Dense(1)(h)), h]))


def repeated_attention(L, x):
    h = gru(L, L.Conv1D(4, 3, strides=2)(x))
    weights = L.Activation("softmax")(L.Flatten()(L.Dense(1)(h)))
    return L.GlobalAveragePooling1D()(L.Multiply()([h, L.Permute((2, 1))(L.RepeatVector(4)(weights))]))


def float64_windows(L, x):
    x = L.Conv1D(4, 3, padding="causal", groups=2, activation="selu", dtype="float64")(x)
    x = L.AveragePooling1D(2, dtype="float64")(L.MaxPooling1D(2, 1, dtype="float64")(x))
    return L.GlobalAveragePooling1D(dtype="float64")(L.LSTM(3, return_sequences=True, dtype="float64")(x))


LAYERS = {
    "conv2d front": ((FRAMES, 8, 2), conv2d_front, True),
    "same-padded 2d": ((FRAMES, 6, 2), same_padded_2d, False),
    "attention pooling": (SEQUENCE, attention_pooling, True),
    "repeated attention": (SEQUENCE, repeated_attention, True),
    "attention on each frame": (SEQUENCE, lambda L, x: L.Softmax(axis=1)(L.Dense(1)(x)) * gru(L, x), False),
    "float64 windows": (SEQUENCE, float64_windows, True),
    "flattened": (SEQUENCE, lambda L, x: L.Dense(2)(L.Flatten()(gru(L, x))), False),
    "time last": ((4, FRAMES), lambda L, x: L.Permute((2, 1))(gru(L, L.Permute((2, 1))(x))), True),
    "cosine": (SEQUENCE, lambda L, x: L.Dot(-1, normalize=True)([L.GRU(3)(x), L.GRU(3)(x)]), True),
    "query on frames": (SEQUENCE, lambda L, x: L.Dot((2, 1))([gru(L, x), L.GRU(4)(x)]), False),
    "concat attention": (SEQUENCE, lambda L, x: L.Attention(True, "concat")([gru(L, x), x]), False),
    "group norm": (SEQUENCE, lambda L, x: gru(L, L.GroupNormalization(2)(x)), False),
    "unit norm": (SEQUENCE, lambda L, x: gru(L, L.UnitNormalization()(x)), True),
    "upsampled": (SEQUENCE, lambda L, x: L.UpSampling1D(2)(gru(L, L.MaxPooling1D(2)(x))), False),
    "end to end": (SEQUENCE, lambda L, x: L.GRU(3)(L.Concatenate(1)([x, gru(L, x)])), False),
    "repeated": (SEQUENCE, lambda L, x: gru(L, L.RepeatVector(3)(L.GRU(3)(x))), True),
    "inner sequences": ((FRAMES, 3, 2), lambda L, x: gru(L, L.TimeDistributed(L.Bidirectional(L.GRU(2)))(x)), True),
    "sliced": (SEQUENCE, lambda L, x: gru(L, x[:, 1::2, ::-1])[:, :, None, 1:3], True),
    "near the end": (SEQUENCE, lambda L, x: gru(L, x)[:, -3:] * 2 - gru(L, x)[:, -2:-1], False),
    "third frame": (SEQUENCE, lambda L, x: gru(L, x)[:, 2] / (1 + abs(L.GRU(4)(x))), True),
    "softmax cell": (SEQUENCE, lambda L, x: gru(L, x, activation="softmax", reset_after=False), True),
    "leaky cell": (SEQUENCE, lambda L, x: gru(L, x, activation=L.LeakyReLU(0.1)), True),
    "float64 gelu": (SEQUENCE, lambda L, x: gru(L, x, activation="gelu", dtype="float64"), True),
    "steep softplus": (SEQUENCE, lambda L, x: L.SimpleRNN(3, activation="softplus")(abs(x) * 200 + 100), True),
    "heads": (SEQUENCE, lambda L, x: L.MultiHeadAttention(2, 3, 2)(gru(L, x), x, use_causal_mask=True), False),
    "one value a frame": (SEQUENCE, lambda L, x: L.Flatten()(gru(L, x, 1)), True),
    "paced pools": (SEQUENCE, lambda L, x: L.GlobalMaxPooling1D()(gru(L, L.Conv1D(3, 4, 3)(L.Conv1D(3, 2)(x)))), True),
}


def keras_ops(ops, h):
    a, b = ops.split(ops.clip(h, -0.5, 0.6), 2, axis=-1)
    y = ops.stack([ops.where(ops.greater(a, b), ops.square(a), ops.exp(b)), ops.gelu(a), ops.maximum(b, 0.1)], axis=2)
    y = ops.swapaxes(ops.concatenate([y, ops.softmax(y, axis=2)], axis=2), 2, 3)
    return [ops.mean(y, axis=(1, 2)), ops.squeeze(ops.min(y, axis=3, keepdims=True), 3), ops.sum(ops.sin(y), axis=1)]


def tf_functions(tf, h):
    a, b = tf.split(tf.clip_by_value(h, -0.5, 0.6), [1, -1], axis=-1)
    y = tf.concat([tf.where(a > 0, tf.nn.leaky_relu(a), a**2), tf.math.l2_normalize(b, -1)], -1)
    y = tf.expand_dims(1 - y, 2) * tf.constant([[1.0], [2.0]])
    return [tf.reduce_mean(y, [1, 2]), tf.reduce_max(tf.cast(y > 1, "float32"), -1), tf.nn.softmax(y[:, -1])]


def check(keras, shape, build, streams, folder, formats):
    rng = np.random.default_rng(0)
    x = keras.Input(shape)
    model = keras.Model(x, build(x))
    model.set_weights(
        [rng.uniform(0.5, 1, w.shape) if "variance" in w.name else rng.normal(0, 0.4, w.shape) for w in model.weights]
    )
    model.save(folder / "model.keras")
    inputs = rng.normal(size=(3, *shape)).astype("float32")
    expected = model(inputs) if len(model.outputs) > 1 else [model(inputs)]

    converted = Converted(folder / "model.keras", folder / "bundle", formats=formats)

    assert_close(converted.predict(inputs), expected)
    assert converted.signature.streams == streams
    if streams:
        assert_close(converted.stream([inputs], random_plans(rng, 3, FRAMES)), expected)


@pytest.fixture(autouse=True)
def nothing_is_traced(monkeypatch):
    def fail(call, request, why):
        pytest.fail(f"{call.layer.name}: {why}")

    monkeypatch.setattr("gruserve.conversion.importers.tensorflow.tracing.trace_call", fail)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_layers_give_what_keras_gives(package, name, tmp_path, in_this_process):
    keras = import_module(package)
    shape, build, streams = LAYERS[name]
    check(keras, shape, lambda x: build(keras.layers, x), streams, tmp_path, ["keras"] if package == "keras" else [])


def test_keras_ops_give_what_keras_gives(tmp_path, in_this_process):
    import keras

    check(
        keras, SEQUENCE, lambda x: keras_ops(keras.ops, gru(keras.layers, x)), True, tmp_path, ["keras", "savedmodel"]
    )


def test_argmax_gives_what_keras_gives(tmp_path, in_this_process):
    import keras

    def build(x):
        h = gru(keras.layers, x)
        return [keras.ops.argmax(h, axis=-1), keras.ops.argmin(h[:, -1], axis=1)]

    check(keras, SEQUENCE, build, True, tmp_path, ["keras", "savedmodel"])


def test_tensorflow_functions_give_what_keras_gives(tmp_path, in_this_process):
    import tensorflow as tf
    import tf_keras

    check(tf_keras, SEQUENCE, lambda x: tf_functions(tf, gru(tf_keras.layers, x)), True, tmp_path, ["keras"])
