"""Arrays to JSON and back."""

from typing import Any

import numpy as np
import orjson

from gruserve.errors import BadInput
from gruserve.results import Result, State


def encode(**members: Any) -> bytes:
    """A request's body, without the members that are None."""
    body = {name: value for name, value in members.items() if value is not None}
    try:
        return orjson.dumps(body, default=_plain)
    except TypeError as error:
        raise BadInput(f"inputs must be arrays, lists, numbers, text or dicts of them ({error})") from error


def _plain(value: Any) -> Any:
    if isinstance(value, complex):
        return [value.real, value.imag]
    if not hasattr(value, "__array__"):
        raise TypeError(type(value).__name__)
    array = np.asarray(value)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.ndim and array.size and array.dtype.kind in "fiub":
        # orjson's own route is many times quicker, but takes only native, contiguous arrays.
        dtype = np.float32 if array.dtype == np.float16 else array.dtype.newbyteorder("=")
        return orjson.Fragment(orjson.dumps(np.ascontiguousarray(array, dtype), option=orjson.OPT_SERIALIZE_NUMPY))
    return array.tolist()


def result_of(reply: dict[str, Any], listed: list[dict[str, Any]], version: str, state: State | None = None) -> Result:
    dtypes = {spec["name"]: spec["dtype"] for spec in listed}
    top = {
        name: own
        | {"indices": _array(own["indices"], "int64", []), "scores": _array(own["scores"], dtypes.get(name), [])}
        for name, own in reply.get("top", {}).items()
    }
    generated = _array(reply["generated"], None, []) if "generated" in reply else None
    members = {name: reply.get(name) for name in ("labels", "step", "text")}
    outputs = decode(reply["outputs"], listed, batched="step" not in reply)
    return Result(outputs, version=version, state=state, generated=generated, top=top, **members)


def decode(values: dict[str, Any], listed: list[dict[str, Any]], batched: bool) -> dict[str, Any]:
    """`listed` are the tensors as `/models` describes them."""
    specs = {spec["name"]: spec for spec in listed}
    arrays = {}
    for name, value in values.items():
        # A version that has been replaced is no longer listed, and may have had other tensors.
        spec = specs.get(name, {"dtype": None, "shape": []})
        arrays[name] = _array(value, spec["dtype"], [axis for axis in spec["shape"] if batched or axis != "batch"])
    return arrays


def _array(value: Any, dtype: str | None, shape: list[Any]) -> Any:
    is_complex = dtype is not None and dtype.startswith("complex")
    try:
        array = np.array(value, np.float64 if is_complex else dtype)
    except ValueError:
        return [_array(row, dtype, shape[1:]) for row in value]
    if not array.size:
        behind = [axis if isinstance(axis, int) else 0 for axis in shape[array.ndim :]]
        return np.empty((*array.shape, *behind), dtype)
    return (array[..., 0] + 1j * array[..., 1]).astype(dtype) if is_complex else array
