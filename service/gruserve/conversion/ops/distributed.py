"""TimeDistributed: a graph of its own, run on each frame."""

from typing import Any

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, reads
from gruserve.conversion.graph.core import Graph, Op, Value
from gruserve.conversion.graph.frames import streamed
from gruserve.conversion.graph.keras_form import keras_model
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.saved import every_layer
from gruserve.conversion.graph.shapes import BATCH, Dim, TensorType, same
from gruserve.conversion.ops.reduction import reduce
from gruserve.errors import Refusal, Unsupported

# These work on the last axis alone, whatever stands before it.
_NEED_NO_WRAPPER = ("Dense", "Activation", "Dropout", "LeakyReLU", "ReLU", "ELU")


class Distributed(Op, digest_name="Distributed"):
    """Runs `graph` with the first two axes of each operand as its batch."""

    graph: Graph

    def vocabulary(self) -> int | None:
        return self.graph.vocabulary(next(iter(self.graph.inputs.values())))

    def sequence_length(self, *operands: TensorType) -> Dim | None:
        return next(dim for dim in operands[0].shape[:2] if dim is not BATCH)

    def infer(self, *operands: TensorType) -> list[TensorType]:
        leading = operands[0].shape[:2]
        for operand in operands[1:]:
            list(map(same, leading, operand.shape))
        outputs = self.graph.outputs.values()
        if BATCH not in leading or any(value.shape[0] is not BATCH for value in outputs):
            raise Unsupported("it mixes the batch with another axis")
        return [value.type.reshaped(leading + value.shape[1:]) for value in outputs]

    def evaluate(self, *operands: Array) -> list[Array]:
        precision = "float64" if any(x.dtype == "float64" for x in operands) else None
        results = self.graph.evaluate([x.reshape(-1, *x.shape[2:]) for x in operands], precision)
        return [y.reshape(*operands[0].shape[:2], *y.shape[1:]) for y in results]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        if any(streamed(b, dim) for operand in operands for dim in operand.type.shape[2:]):
            raise LooksAhead("runs along the sequence within each of its frames")

        def reshaped(x: str, leading: str, skipped: int) -> str:
            return b.op("Reshape", x, b.shape(leading, b.op("Shape", x, start=skipped)))

        folded = [reshaped(operand.name, b.ints(-1), 2) for operand in operands]
        leading = b.op("Shape", operands[0].name, end=2)
        return [reshaped(y, leading, 1) for y in self.graph.lower(b, folded)]

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        if len(operands) > 1 or len(self.graph.outputs) > 1:
            raise Unsupported("Keras 3's TimeDistributed takes and gives one tensor")
        dtype = next(iter(self.graph.outputs.values())).dtype
        return [keras.layers.TimeDistributed(keras_model(keras, self.graph), dtype=dtype, autocast=False)(operands[0])]


def _frame_of(value: Value) -> Value:
    if value.rank < 3:
        raise Unsupported(f"it needs at least three axes, but is given {value.shape}")
    return Value(value.type.reshaped([BATCH, *value.shape[2:]]))


@reads("TimeDistributed")
def read_time_distributed(call: LayerCall) -> list[Signal]:
    call.config.ignore("layer")
    (inner,), mask, era = call.layer.inner, call.mask, call.era
    # Keras 2.2.1 began to hand masks to the wrapped layer, and Keras 2 to take them back from it.
    # With a fixed batch size, standalone Keras 2 does neither.
    shares_masks = era.version >= (2, 2, 1) and (era.tf_keras or era.major >= 3 or not call.reading.had_fixed_batch)
    hands_mask_in = shares_masks and mask is not None and mask.rank > 2
    takes_mask_back = shares_masks and era.major < 3
    if any(part.config.get("stateful") is True for part in every_layer([inner])):
        raise Refusal(
            f"layer {call.layer.name!r} (TimeDistributed) wraps a stateful layer, whose state Keras carries from each "
            "frame into the next; give an --architecture with stateful=False if the frames are independent"
        )
    if era.version >= (3, 16) and mask is not None:
        call.reading.warn("drops its input's mask, as Keras 3.16 did when the model was trained")
    kept = None if era.version >= (3, 16) else call.onward_mask
    if inner.class_name in _NEED_NO_WRAPPER and not inner.custom:
        return [Signal(call.reading.invoke(inner, (Signal(call.input.value),), {})[0].value, kept)]

    operands = [signal.value for signal in call.inputs] + ([mask] if mask and hands_mask_in else [])
    frames = [_frame_of(operand) for operand in operands]
    signals = [Signal(frame, frames[-1] if hands_mask_in else None) for frame in frames[: len(call.inputs)]]
    results = call.reading.invoke(inner, (signals if len(signals) > 1 else signals[0],), {})
    inner_mask = results[0].mask if takes_mask_back else None
    values = [result.value for result in results] + ([inner_mask] if inner_mask else [])
    graph = Graph({f"frame_{i}": x for i, x in enumerate(frames)}, {f"result_{i}": y for i, y in enumerate(values)})
    outputs = Distributed(graph).apply(*operands)
    if inner_mask:
        kept = outputs[-1]
    elif kept and takes_mask_back:
        kept = reduce("any", kept, range(2, kept.rank)) if kept.rank > 2 else kept
    return [Signal(y, kept if i == 0 else None) for i, y in enumerate(outputs[: len(results)])]
