"""Token ids to vectors, learned or one-hot."""

from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, reads, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.functions import argument
from gruserve.conversion.graph.keras_form import call_with_weights
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import TensorType
from gruserve.conversion.ops.elementwise import apply, cast, computed_dtype, not_equal
from gruserve.conversion.ops.reshaping import MAX_REPEATS, expand_dims
from gruserve.errors import Unsupported


class Embedding(Op, digest_name="Embedding"):
    """table [vocabulary, width]."""

    table: Array

    def vocabulary(self) -> int:
        return len(self.table)

    def infer(self, *operands: TensorType) -> list[TensorType]:
        return [TensorType(self.table.dtype.name, (*operands[0].shape, self.table.shape[1]))]

    def evaluate(self, *operands: Array) -> list[Array]:
        if ((ids := operands[0].astype(np.int64)) < 0).any():
            raise IndexError(f"id {ids.min()} is outside the table")
        return [self.table[ids]]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        ids = b.cast(operands[0].name, np.int64)
        # Gather counts a negative id from the end. Sent past the end instead, it is refused like any too large.
        ids = b.op("Where", b.op("Less", ids, b.constant(0, np.int64)), b.constant(len(self.table), np.int64), ids)
        return [b.op("Gather", b.constant(self.table), ids)]

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        layer = keras.layers.Embedding(*self.table.shape, embeddings_initializer="zeros", dtype=self.table.dtype.name)
        return [call_with_weights(layer, [self.table], operands[0])]


@reads("Embedding")
def read_embedding(call: LayerCall) -> Signal:
    call.config.ignore("dropout", "use_one_hot_matmul")
    ids = call.input.value
    (table,) = call.weights([call.config.size("input_dim"), call.config.size("output_dim")])
    return Signal(Embedding(table)(ids), not_equal(ids, 0) if call.config.flag("mask_zero") else None)


@reads_function("onehot")
def read_one_hot(call: LayerCall) -> Value:
    ids, depth = argument(call, 0, "x", "indices"), argument(call, 1, "num_classes", "depth")
    is_plain = call.args[2:] in ((), (1, 0)) and call.config.get("axis", default=-1) in (-1, ids.rank)
    if not is_plain or not 0 < depth <= MAX_REPEATS:
        raise Unsupported(f"it takes more than ids and a depth of up to {MAX_REPEATS}")
    matches = apply("equal", expand_dims(cast(ids, "int64"), -1), np.arange(depth))
    return cast(matches, computed_dtype(call.config.get("dtype", default="float32")))
