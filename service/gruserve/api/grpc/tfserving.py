"""TensorFlow Serving's gRPC API: Predict, GetModelMetadata and GetModelStatus."""

import math
from typing import Any

import numpy as np
from google.protobuf.json_format import ParseDict

from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.compat import tfserving
from gruserve.api.compat.oip_answers import aside_if, predicted
from gruserve.api.compat.versions import Call
from gruserve.api.context import Context
from gruserve.bundle import Array
from gruserve.errors import BadInput, TooLarge, UnknownModel
from gruserve.protocols import message_type, pool

# The field that lists a type's values, and what they are there.
FIELDS = {
    "float16": ("half_val", "uint16"), "float32": ("float_val", "float32"), "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"), "complex128": ("dcomplex_val", "float64"),
    "str": ("string_val", "object"),
    **{name: ("int_val", name) for name in ("int8", "int16", "int32", "uint8", "uint16")},
    **{name: (f"{name}_val", name) for name in ("int64", "uint32", "uint64", "bool")},
}  # fmt: skip
_TYPES = pool().FindEnumTypeByName("tensorflow.DataType").values_by_name
NUMBERS = {name: _TYPES[tfserving.type_name(name)].number for name in FIELDS}
DTYPES = {number: name for name, number in NUMBERS.items()}
MAX_RANK = 16


class Serving:
    """Each method is the call of its name: from the owner and the request to the reply, or to a dict of it."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def Predict(self, owner: str, request: Any) -> Any:
        model = await (call := self._call(owner, request.model_spec)).model()
        tfserving.check_signature(request.model_spec.signature_name)
        names = [tensor.name for tensor in model.signature.outputs]
        if unknown := [name for name in request.output_filter if name not in names]:
            raise BadInput(f"there is no output {unknown[0]!r:.100}; the model has {names}")
        large, most_bytes = request.ByteSize() > SMALL_BODY_BYTES, self._context.settings.max_body_bytes
        arrays = await aside_if(large, _read, request.inputs, most_bytes)
        async with predicted(self._context, model, arrays, large) as outputs:
            wanted = {name: outputs[name] for name in request.output_filter or names}
            response = await aside_if(sum(y.nbytes for y in wanted.values()) > SMALL_BODY_BYTES, _written, wanted)
        spec = {"name": model.name, "version": call.shown(model.version), "signature_name": tfserving.SIGNATURE}
        ParseDict(spec, response.model_spec)
        return response

    async def GetModelMetadata(self, owner: str, request: Any) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise BadInput('metadata_field must be "signature_def"')
        found = await tfserving.metadata_of(self._call(owner, request.model_spec))
        found["metadata"]["signature_def"]["@type"] = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
        return found

    async def GetModelStatus(self, owner: str, request: Any) -> Any:
        return await tfserving.status_of(self._call(owner, request.model_spec))

    def _call(self, owner: str, spec: Any) -> Call:
        if spec.version_label:
            raise UnknownModel(f"versions have no labels such as {spec.version_label!r:.100}; give a number, or none")
        return Call(self._context, owner, spec.name, str(spec.version.value) if spec.HasField("version") else "")


def _read(tensors: Any, most_bytes: int) -> dict[str, Array]:
    arrays = {}
    for name, tensor in tensors.items():
        shape, dtype = [dim.size for dim in tensor.tensor_shape.dim], DTYPES.get(tensor.dtype)
        if dtype is None or len(shape) > MAX_RANK or min(shape, default=1) < 1:
            raise BadInput(f"input {name!r:.100} must have a known dtype, and a shape with no empty or unknown axis")
        # A short list stands for a long tensor.
        if (most_bytes := most_bytes - math.prod(shape) * (8 if dtype == "str" else np.dtype(dtype).itemsize)) < 0:
            raise TooLarge("the tensors are larger than the limit for a body; send them in parts")
        try:
            arrays[name] = _values_of(tensor, dtype, math.prod(shape)).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise BadInput(f"input {name!r:.100} does not hold {dtype} values of shape {shape} ({error})") from None
    return arrays


def _values_of(tensor: Any, dtype: str, count: int) -> Array:
    field, listed_as = FIELDS[dtype]
    if dtype == "str":
        values = np.array([text.decode() for text in tensor.string_val], object)
    elif tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, dtype).copy()
    else:
        values = np.array(list(getattr(tensor, field)), listed_as).view(dtype)
    # TensorFlow repeats the last value, and takes none for zeros.
    return np.pad(values, (0, count - len(values)), "edge" if len(values) else "constant")


def _written(outputs: dict[str, Array]) -> Any:
    response = message_type("tensorflow.serving.PredictResponse")()
    for name, array in outputs.items():
        tensor, (field, listed_as) = response.outputs[name], FIELDS[array.dtype.name]
        tensor.dtype = NUMBERS[array.dtype.name]
        tensor.tensor_shape.SetInParent()
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
        getattr(tensor, field).extend(array.ravel().view(listed_as).tolist())
    return response
