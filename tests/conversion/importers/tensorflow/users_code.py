"""A user's layers, which work in Keras 2 and 3. Tests give a copy of this file as --custom-objects."""

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers


class Gate(layers.Layer):
    """Works on each frame, through a layer and a weight of its own, and keeps the mask."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.dense = layers.Dense(3)

    def build(self, shape):
        self.dense.build(shape)
        self.shift = self.add_weight(name="shift", shape=(3,), trainable=False)

    def call(self, x):
        return tf.math.erfc(self.dense(x)) * x + self.shift


class MaskedMean(layers.Layer):
    def call(self, x, mask=None):
        share = tf.cast(mask, x.dtype)[..., None]
        return tf.reduce_sum(x * share, 1) / (1 + tf.reduce_sum(share, 1))

    def compute_mask(self, inputs, mask=None):
        return None


class Attend(layers.Layer):
    def call(self, x):
        share = tf.exp(tf.tanh(x[..., 0]))
        share /= tf.reduce_sum(share, 1, keepdims=True)
        return tf.reduce_sum(x * share[..., None], 1)


class StepWeights(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=(shape[1], 1))

    def call(self, x):
        return x * self.scale


class LeakyCell(layers.Layer):
    """Starts from ones, and puts out something other than its state."""

    state_size, output_size = 3, 3

    def build(self, shape):
        self.kernel = self.add_weight(name="kernel", shape=(shape[-1], 3))

    def get_initial_state(self, inputs=None, batch_size=None, dtype=None):
        return [tf.ones((batch_size, 3))]

    def call(self, x, states):
        state = 0.8 * states[0] + tf.matmul(x, self.kernel)
        return tf.sin(state), [state]


class SpinningCell(layers.Layer):
    state_size, output_size = 3, 3

    def get_initial_state(self, inputs=None, batch_size=None, dtype=None):
        return [tf.zeros((batch_size, 3), tf.complex64)]

    def call(self, x, states):
        state = states[0] * (0.6 + 0.7j) + tf.complex(x, 0.0)
        return tf.math.imag(state), [state]


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.steps = [layers.GRU(3, return_sequences=True), layers.Dense(3)]

    def call(self, x):
        return x + self.steps[1](self.steps[0](x))


class Forecaster(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.gate, self.last = Block(), Gate(), layers.GRU(2)

    def call(self, x, training=False):
        y = tf.sin(self.gate(self.block(x)))
        zeros = self.last.get_initial_state(y if keras.__name__ == "tf_keras" else y.shape[0])
        return self.last(y, initial_state=zeros, training=training)


def wave(x):
    return tf.sin(x)


def stacked(x):
    windows = tf.signal.frame(x, 3, 2, axis=1)
    return tf.reshape(windows, [tf.shape(x)[0], -1, 9])


def forecaster():
    return Forecaster()


def plain():
    return keras.Sequential([layers.GRU(3, return_sequences=True), layers.Lambda(wave)]), np.zeros((1, 4, 3), "float32")


CUSTOM_OBJECTS = {
    thing.__name__: thing for thing in (Gate, MaskedMean, StepWeights, LeakyCell, SpinningCell, Block, Forecaster, wave)
}
CUSTOM_OBJECTS |= {"newest": lambda x: x[:, -1], "centred": lambda x: x - tf.reduce_mean(x, 0)}
CUSTOM_OBJECTS |= {"Attend": Attend, "stacked": stacked, "detrended": lambda x: x - tf.reduce_mean(x, 1, keepdims=True)}
