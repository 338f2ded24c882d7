"""Dense layers, and products of two tensors."""

from typing import Any

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, reads, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import streamed
from gruserve.conversion.graph.functions import argument, first_tensor
from gruserve.conversion.graph.keras_form import call_with_weights
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import TensorType, broadcast, expect, same, within_row
from gruserve.conversion.ops.activation import Activation, activate
from gruserve.conversion.ops.elementwise import alike, apply, floats
from gruserve.conversion.ops.reshaping import move_axis
from gruserve.errors import Unsupported


class Dense(Op, digest_name="Dense"):
    """kernel [inputs, units] and bias [units], on the last axis."""

    kernel: Array
    bias: Array | None = None

    def infer(self, x: TensorType) -> list[TensorType]:
        expect(x.shape[-1], self.kernel.shape[0], "features")
        return [x.with_dim(-1, self.kernel.shape[1])]

    def evaluate(self, x: Array) -> list[Array]:
        y = x @ self.kernel
        return [y if self.bias is None else y + self.bias]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        y = b.op("MatMul", x.name, b.constant(self.kernel))
        return [y if self.bias is None else b.op("Add", y, b.constant(self.bias))]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        layer = keras.layers.Dense(self.kernel.shape[1], use_bias=self.bias is not None, dtype=self.kernel.dtype.name)
        return [call_with_weights(layer, [self.kernel, self.bias], x)]


class MatMul(Op, digest_name="MatMul"):
    def infer(self, left: TensorType, right: TensorType) -> list[TensorType]:
        if min(left.rank, right.rank) < 2:
            raise Unsupported("it multiplies a tensor of one axis")
        within_row(same(left.shape[-1], right.shape[-2]))
        return [left.reshaped([*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]])]

    def evaluate(self, left: Array, right: Array) -> list[Array]:
        return [left @ right]

    def lower(self, b: Lowering, left: Wire, right: Wire) -> list[str]:
        if streamed(b, left.type.shape[-1]):
            raise LooksAhead("sums a product over all frames")
        return [b.op("MatMul", left.name, right.name)]

    def to_keras(self, keras: Any, left: Any, right: Any) -> list[Any]:
        return [keras.ops.matmul(left, right)]


@reads("Dense", "TimeDistributedDense")
def read_dense(call: LayerCall) -> Signal:
    units = call.config.size("units", "output_dim")
    biased = call.config.flag("use_bias", "bias", default=True)
    dense = Dense(*call.weights([None, units], [units] if biased else None))
    return call.keeping_mask(activate(call, dense(floats(call))))


@reads("Highway")
def read_highway(call: LayerCall) -> Value:
    x, bias = floats(call), [None] if call.config.flag("bias", default=True) else None
    weights = call.weights([None, None], [None, None], bias, bias)
    gate = Activation("sigmoid")(Dense(*weights[1::2])(x))
    return apply("add", x, apply("multiply", gate, apply("subtract", activate(call, Dense(*weights[::2])(x)), x)))


@reads_function("matmul")
def read_matmul(call: LayerCall) -> Value:
    left, right = alike(first_tensor(call), argument(call, 1, "x2", "b"))
    if argument(call, 2, "transpose_a", default=False):
        left = move_axis(left, -1, -2)
    if argument(call, 3, "transpose_b", default=False):
        right = move_axis(right, -1, -2)
    return MatMul()(left, right)
