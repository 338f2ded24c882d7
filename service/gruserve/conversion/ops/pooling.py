"""Max and average pooling over windows. Valid ones stream, with their last frames as state."""

from functools import reduce
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, reads
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import TensorType
from gruserve.conversion.ops.elementwise import floats
from gruserve.conversion.ops.reshaping import channels_first, move_axis
from gruserve.conversion.ops.window import Window, read_padding
from gruserve.errors import Unsupported


class Pool(Op, digest_name="Pool"):
    """On [batch, *axes, channels]. Padding counts towards neither a maximum nor an average."""

    window: Window
    average: bool

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x.reshaped([x.shape[0], *self.window.lengths(x), x.shape[-1]])]

    def evaluate(self, x: Array) -> list[Array]:
        if not self.average:
            return [reduce(np.maximum, (tap for _, tap in self.window.taps(x, -np.inf)))]
        total, count = (reduce(np.add, (tap for _, tap in self.window.taps(y))) for y in (x, np.ones_like(x)))
        return [total / count]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if not self.average:
            padded = self.window.lower_padding(b, x, float(np.finfo(x.type.dtype).min))
            return [self.window.lower_native(b, "MaxPool", padded)]
        y = self._lower_average(b, x)
        if self.window.padding == "same":
            ones = b.op("Expand", b.constant(1, x.type.dtype), b.op("Shape", x.name))
            y = b.op("Div", y, self._lower_average(b, Wire(ones, x.type)))
        return [y]

    def _lower_average(self, b: Lowering, x: Wire) -> str:
        padded = self.window.lower_padding(b, x)
        if x.type.dtype == "float32":
            return self.window.lower_native(b, "AveragePool", padded)
        taps = [tap for _, tap in self.window.lower_taps(b, padded)]
        return b.op("Div", b.op("Sum", *taps), b.constant(len(taps), x.type.dtype))

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        window = self.window
        kind = getattr(keras.layers, f"{'Average' if self.average else 'Max'}Pooling{window.rank}D")
        return [kind(window.sizes, window.strides, window.padding, "channels_last", dtype=x.dtype)(x)]


@reads("MaxPooling1D", "MaxPooling2D", "AveragePooling1D", "AveragePooling2D")
def read_pooling(call: LayerCall) -> Value:
    rank = int(call.layer.class_name[-2])
    sizes = call.config.sizes("pool_size", "pool_length", count=rank, default=2)
    strides = call.config.sizes("strides", "stride", count=rank, default=sizes)
    padding = read_padding(call)
    if padding == "causal" or (padding == "same" and call.era.backend == "theano"):
        raise Unsupported(f"its {padding!r} padding is not supported")
    pool = Pool(Window(sizes, strides, (1,) * rank, padding), average="Average" in call.layer.class_name)
    return move_axis(pool(move_axis(floats(call), 1, -1)), -1, 1) if channels_first(call) else pool(floats(call))
