"""Layers that leave their input as it is when predicting, and the one that makes a mask from it."""

from gruserve.conversion.graph.calls import LayerCall, Signal, reads
from gruserve.conversion.ops.elementwise import floats, not_equal, where
from gruserve.conversion.ops.reduction import reduce
from gruserve.conversion.ops.reshaping import expand_dims
from gruserve.errors import Unsupported


@reads("Masking")
def read_masking(call: LayerCall) -> Signal:
    x = floats(call)
    mask = reduce("any", not_equal(x, call.config.number("mask_value", default=0.0)), -1)
    return Signal(where(expand_dims(mask, -1), x, 0), mask)


@reads(
    "Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "AlphaDropout", "GaussianDropout",
    "GaussianNoise", "ActivityRegularization",
)  # fmt: skip
def read_training_only(call: LayerCall) -> Signal:
    call.config.ignore("rate", "p", "noise_shape", "stddev", "sigma", "l1", "l2", "data_format", "dim_ordering")
    if call.config.flag("training") and call.layer.class_name != "ActivityRegularization":
        raise Unsupported("it is called with training=True, so its answers are random")
    return call.keeping_mask(call.input.value)


@reads("Identity")
def read_identity(call: LayerCall) -> list[Signal]:
    return [Signal(signal.value, signal.mask if call.era.major >= 3 else None) for signal in call.inputs]
