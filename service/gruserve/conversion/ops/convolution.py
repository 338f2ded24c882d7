"""Convolutions. Causal and valid ones stream, with their last frames as state."""

from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, reads
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.keras_form import call_with_weights
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import TensorType, expect
from gruserve.conversion.ops.activation import activate
from gruserve.conversion.ops.dense import Dense
from gruserve.conversion.ops.elementwise import floats
from gruserve.conversion.ops.reshaping import channels_first, move_axis
from gruserve.conversion.ops.window import Window, read_padding
from gruserve.errors import Unsupported


class Convolution(Op, digest_name="Convolution"):
    """kernel [*window, inputs // groups, filters] and bias [filters], on [batch, *axes, inputs]."""

    window: Window
    kernel: Array
    bias: Array | None = None
    groups: int = 1

    def _matrix(self, position: tuple[int, ...]) -> Array:
        """[inputs, filters] at one position of the window, with zeros between the groups."""
        blocks = np.split(self.kernel[position], self.groups, axis=1)
        return np.hstack(
            [np.kron(row[:, None], block) for row, block in zip(np.eye(self.groups, dtype=bool), blocks, strict=True)]
        )

    def infer(self, x: TensorType) -> list[TensorType]:
        lengths = self.window.lengths(x)
        expect(x.shape[-1], self.kernel.shape[-2] * self.groups, "channels")
        return [x.reshaped([x.shape[0], *lengths, self.kernel.shape[-1]])]

    def evaluate(self, x: Array) -> list[Array]:
        y: Any = sum(tap @ self._matrix(position) for position, tap in self.window.taps(x))
        return [y if self.bias is None else y + self.bias]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        padded = self.window.lower_padding(b, x)
        bias = [] if self.bias is None else [b.constant(self.bias)]
        if self.kernel.dtype == np.float64:  # onnxruntime has no Conv for it.
            taps = self.window.lower_taps(b, padded)
            return [b.op("Sum", *(b.op("MatMul", tap, b.constant(self._matrix(at))) for at, tap in taps), *bias)]
        kernel = b.constant(np.moveaxis(self.kernel, (-1, -2), (0, 1)))
        attributes = {"dilations": self.window.dilations, "group": self.groups}
        return [self.window.lower_native(b, "Conv", padded, kernel, *bias, **attributes)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        layer = getattr(keras.layers, f"Conv{self.window.rank}D")(
            self.kernel.shape[-1],
            self.window.sizes,
            strides=self.window.strides,
            padding=self.window.padding,
            data_format="channels_last",
            dilation_rate=self.window.dilations,
            groups=self.groups,
            use_bias=self.bias is not None,
            dtype=self.kernel.dtype.name,
        )
        return [call_with_weights(layer, [self.kernel, self.bias], x)]


def _read_window(call: LayerCall) -> Window:
    config, rank = call.config, int(call.layer.class_name[-2])
    if "nb_row" in config:
        sizes: tuple[int, ...] = (config.size("nb_row"), config.size("nb_col"))
    else:
        sizes = config.sizes("kernel_size", "filter_length", count=rank)
    strides = config.sizes("strides", "subsample_length", "subsample", count=rank, default=1)
    dilations = config.sizes("dilation_rate", "atrous_rate", count=rank, default=1)
    return Window(sizes, strides, dilations, read_padding(call))


def _convolved(call: LayerCall, *ops: Op) -> Value:
    first = channels_first(call)
    x = move_axis(floats(call), 1, -1) if first else floats(call)
    for op in ops:
        x = op(x)
    return activate(call, move_axis(x, -1, 1) if first else x)


@reads("Conv1D", "Conv2D", "Convolution1D", "Convolution2D", "AtrousConvolution1D", "AtrousConvolution2D")
def read_convolution(call: LayerCall) -> Value:
    window, filters = _read_window(call), call.config.size("filters", "nb_filter")
    bias_shape = [filters] if call.config.flag("use_bias", "bias", default=True) else None
    (groups,) = call.config.sizes("groups", count=1, default=1)
    if filters % groups:
        raise Unsupported(f"its {filters} filters don't divide into {groups} groups")
    if "filter_length" in call.config:
        kernel, *biases = call.weights([*window.sizes, 1, None, filters], bias_shape)
        kernel = kernel[:, 0]
    elif "nb_row" in call.config and channels_first(call):
        kernel, *biases = call.weights([filters, None, *window.sizes], bias_shape)
        kernel = kernel.transpose(2, 3, 1, 0)
    else:
        kernel, *biases = call.weights([*window.sizes, None, filters], bias_shape)
    if call.era.backend == "theano":  # Theano convolves where the others correlate.
        kernel = np.flip(kernel, tuple(range(window.rank)))
        if window.padding == "same" and any(size % 2 == 0 for size in window.sizes):
            raise Unsupported("Theano centres an even 'same' window in its own way")
    return _convolved(call, Convolution(window, kernel, biases[0] if biases else None, groups))


@reads("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D")
def read_depthwise_convolution(call: LayerCall) -> Value:
    call.config.ignore("groups")
    window = _read_window(call)
    depthwise = [*window.sizes, None, call.config.sizes("depth_multiplier", count=1, default=1)[0]]
    biased, separable = call.config.flag("use_bias", default=True), call.layer.class_name.startswith("Separable")
    filters = call.config.size("filters") if separable else None
    pointwise = [*[1] * window.rank, None, filters] if separable else None
    kernel, *rest = call.weights(depthwise, pointwise, [filters] if biased else None)
    bias = rest[-1] if biased else None
    spread, channels = kernel.reshape(*window.sizes, 1, -1), kernel.shape[-2]
    if not separable:
        return _convolved(call, Convolution(window, spread, bias, channels))
    return _convolved(call, Convolution(window, spread, None, channels), Dense(rest[0].reshape(-1, filters or 0), bias))
