"""The place of the largest or smallest value on an axis."""

from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import streamed
from gruserve.conversion.graph.functions import argument, first_tensor, function_name
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import TensorType, normalize_axis, within_row
from gruserve.conversion.ops.elementwise import apply, cast, computed_dtype


class ArgMax(Op, digest_name="ArgMax"):
    axis: int

    def infer(self, x: TensorType) -> list[TensorType]:
        within_row(x.shape[self.axis])
        return [TensorType("int64", x.shape[: self.axis] + x.shape[self.axis + 1 :])]

    def evaluate(self, x: Array) -> list[Array]:
        return [np.argmax(x, self.axis)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if streamed(b, x.type.shape[self.axis]):
            raise LooksAhead("picks one of all the frames")
        return [b.op("ArgMax", x.name, axis=self.axis, keepdims=0)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.cast(keras.ops.argmax(x, self.axis), "int64")]


@reads_function("argmax", "argmin")
def read_argmax(call: LayerCall) -> Value:
    x = first_tensor(call)
    axis = normalize_axis(argument(call, 1, "axis", default=None), x.rank)
    dtype = "int32" if call.layer.operation else argument(call, 2, "output_type", default="int64")
    scores = apply("negative", x) if function_name(call.layer) == "argmin" else x
    return cast(ArgMax(axis)(scores), computed_dtype(dtype))
