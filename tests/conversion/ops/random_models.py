"""Seeded Keras models of stock layers, for Keras 3 and tf-keras alike."""

import numpy as np

FRAMES, ROWS, VOCABULARY = 14, 4, 9
SQUASHING = ["tanh", "tanh", "tanh", "sigmoid", "softsign", "hard_sigmoid"]
UNBOUNDED = ["relu", "linear", "elu", "selu", "softplus", "gelu", "swish", "mish"]


class RandomModel:
    """`inputs` hold padding on the left, on the right, in holes, and in one row throughout but for one frame."""

    def __init__(self, keras, seed):
        self.keras, self.layers, self.rng = keras, keras.layers, np.random.default_rng(seed)
        self.is_keras_3 = hasattr(keras, "ops")
        self.causal = self.chance(0.7)
        self.symbols, self.inputs, self.extra_outputs = [], [], []
        x = self.first()
        for _ in range(self.rng.integers(1, 4)):
            x = self.pick([self.recurrent, self.recurrent, self.per_frame, self.window, self.merge])(x)
        x = self.last(self.recurrent(x))
        self.model = keras.Model(self.one_or_all(self.symbols), self.one_or_all([x, *self.extra_outputs]))
        for weight in self.model.weights:
            if "float" in str(weight.dtype):
                values = self.rng.normal(0, 0.35, weight.shape)
                weight.assign((np.abs(values) + 0.5 if "variance" in weight.name else values).astype("float32"))

    def expected(self):
        found = self.model(self.one_or_all(self.inputs))
        return [np.asarray(y) for y in (found if isinstance(found, list | tuple) else [found])]

    @staticmethod
    def one_or_all(items):
        return items if items[1:] else items[0]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def size(self):
        return int(self.rng.integers(2, 6))

    def given(self, array, shape):
        self.symbols.append(self.keras.Input(shape, dtype=array.dtype.name))
        self.inputs.append(array)
        return self.symbols[-1]

    def first(self):
        length = self.pick([None, FRAMES])
        tokens = self.chance(0.4)
        padding = 0 if tokens else self.pick([0.0, -1.0])
        x = (
            self.rng.integers(1, VOCABULARY, (ROWS, FRAMES), "int32")
            if tokens
            else self.rng.normal(size=(ROWS, FRAMES, 3)).astype("float32")
        )
        x[0, :4] = x[1, -4:] = x[2, 1::3] = x[3, :6] = x[3, 7:] = padding
        if tokens:
            return self.layers.Embedding(VOCABULARY, 3, mask_zero=self.chance(0.7))(self.given(x, (length,)))
        symbol = self.given(x, (length, 3))
        return self.layers.Masking(padding)(symbol) if self.chance(0.6) else symbol

    def recurrent(self, x, sequences=True):
        kind, units = self.pick(["GRU", "GRU", "GRU", "LSTM", "SimpleRNN"]), self.size()
        cell = {
            "units": units,
            "use_bias": self.chance(0.85),
            "activation": self.pick(SQUASHING if self.chance(0.75) else UNBOUNDED),
        }
        if kind != "SimpleRNN":
            cell["recurrent_activation"] = self.pick(["sigmoid", "sigmoid", "hard_sigmoid"])
        if kind == "LSTM" and cell["activation"] == "hard_sigmoid":
            cell["activation"] = "tanh"
        if kind == "GRU":
            cell["reset_after"] = self.chance(0.6)
        settings = {
            "return_sequences": sequences,
            "return_state": self.chance(0.2),
            "zero_output_for_mask": self.chance(0.25),
        }
        both_ways = not self.causal and self.chance(0.4)
        settings["go_backwards"] = not self.causal and not both_ways and self.chance(0.4)
        cells = self.pick([0, 0, 0, 1, 1 if both_ways else 2])
        if cells:
            made = [getattr(self.layers, f"{kind}Cell")(**cell) for _ in range(cells)]
            layer = self.layers.RNN(self.one_or_all(made), **settings)
        else:
            layer = getattr(self.layers, kind)(**cell, **settings)
        arguments = {}
        if cells < 2 and self.chance(0.25):
            count = (1 + (kind == "LSTM")) * (1 + both_ways)
            states = self.rng.normal(size=(count, ROWS, units)).astype("float32")
            arguments["initial_state"] = [self.given(state, (units,)) for state in states]
        if both_ways:
            layer = self.layers.Bidirectional(layer, merge_mode=self.pick(["concat", "sum", "mul", "ave"]))
        found = layer(x, **arguments)
        if not settings["return_state"]:
            return found
        self.extra_outputs.append(found[-1][-1] if isinstance(found[-1], list | tuple) else found[-1])
        return found[0]

    def per_frame(self, x):
        layers, activation = self.layers, self.pick([*SQUASHING, *UNBOUNDED, "softmax"])
        choices = [
            lambda: layers.Dense(self.size(), activation, use_bias=self.chance(0.8)),
            lambda: layers.TimeDistributed(layers.Dense(self.size(), activation)),
            lambda: layers.TimeDistributed(self.keras.Sequential([layers.Dense(self.size()), layers.PReLU()])),
            lambda: layers.BatchNormalization(center=self.chance(0.7), scale=self.chance(0.7)),
            lambda: layers.LayerNormalization(center=self.chance(0.7), scale=self.chance(0.7), epsilon=0.05),
            lambda: layers.LeakyReLU(0.1),
            lambda: layers.ReLU(0.6, 0.2, 0.1),
            lambda: layers.ELU(0.7),
            lambda: layers.PReLU(shared_axes=[1]) if x.shape[1] else layers.Dropout(0.3),
            lambda: layers.SpatialDropout1D(0.3),
            lambda: layers.Rescaling(0.5, 0.25),
            lambda: layers.Normalization(mean=0.2, variance=2.0, invert=self.chance(0.3)),
        ]
        return self.pick(choices)()(x)

    def window(self, x):
        layers, size = self.layers, int(self.rng.integers(1, 4))
        self.windows = getattr(self, "windows", 0) + 1
        stride = self.pick([1, 1, 2, 3]) if self.windows == 1 else 1
        size = min(size, 2) if self.windows > 1 else size
        dilation = self.pick([1, 2]) if stride == 1 and self.windows == 1 else 1
        padding = self.pick(["valid", "causal"] if self.causal else ["valid", "causal", "same"])
        plain = "valid" if padding == "causal" else padding
        choices = [
            lambda: layers.Conv1D(self.size(), size, stride, padding, dilation_rate=dilation, activation="tanh"),
            lambda: layers.Conv1D(self.size(), size, stride, padding, dilation_rate=dilation, use_bias=False),
            lambda: layers.SeparableConv1D(self.size(), size, stride, plain, depth_multiplier=2),
            lambda: layers.MaxPooling1D(size, stride, plain),
            lambda: layers.AveragePooling1D(size, stride, plain),
            lambda: layers.ZeroPadding1D((size, 0 if self.causal else 1)),
            lambda: layers.Cropping1D((1, 0 if self.causal else size - 1)),
        ]
        return self.pick(choices)()(x)

    def merge(self, x):
        layers = self.layers
        other = self.pick(
            [
                layers.Dense(x.shape[-1]),
                layers.GRU(x.shape[-1], return_sequences=True),
                layers.Conv1D(x.shape[-1], 2, padding="causal"),
            ]
        )(x)
        if not self.causal and self.chance(0.4):
            attention = self.pick([layers.Attention, layers.AdditiveAttention])(use_scale=self.chance(0.5))
            return attention([x, other], use_causal_mask=self.chance(0.4))
        kinds = [
            layers.Add,
            layers.Subtract,
            layers.Multiply,
            layers.Average,
            layers.Maximum,
            layers.Minimum,
            layers.Concatenate,
        ]
        return self.pick(kinds)()([x, other])

    def last(self, x):
        layers = self.layers
        choices = [
            lambda: x,
            lambda: self.recurrent(x, sequences=False),
            lambda: layers.Dense(2)(self.recurrent(x, sequences=False)),
            lambda: layers.GlobalMaxPooling1D(keepdims=self.chance(0.3))(x),
            lambda: layers.GlobalAveragePooling1D()(x),
            lambda: x[:, -1],
            lambda: x[:, 0, :],
        ]
        return self.pick(choices)()
