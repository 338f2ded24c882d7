"""Example requests that work on the models being served."""

import re
from typing import Any

import numpy as np

from gruserve.bundle import Axis, Tensor
from gruserve.bundle.axes import frame_axis
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.engine.tensors import without_batch

MAX_VALUES = 20_000


def session_id_of(model: Model) -> str:
    return "example-" + re.sub(r"[^A-Za-z0-9._-]", "_", model.name)[:100]


def examples_of(model: Model, codec: Codec) -> dict[str, dict[str, Any]]:
    """By the name of their schema. Those of a session go together, in the order of the routes."""
    inputs = model.signature.inputs
    frames = max([2, *(tensor.min_frames for tensor in inputs)])
    if sum(np.prod(_lengths(tensor.shape, frames)) for tensor in inputs + model.signature.state) > MAX_VALUES:
        return {}
    listings = {tensor.name: codec.describe(tensor) for tensor in inputs}
    whole = {tensor.name: _value(tensor, tensor.shape, frames, listings) for tensor in inputs}
    found: dict[str, dict[str, Any]] = {"PredictRequest": {"model": model.name, "inputs": whole}}
    window = model.manifest.processing.window
    streams = model.signature.streams and not window
    rows = {tensor: _value(tensor, without_batch(tensor), frames, listings) for tensor in inputs}
    stepped = [tensor for tensor in inputs if (tensor.time_axis if streams else frame_axis(tensor)) is not None]
    if not stepped:
        return found
    create: dict[str, Any] = {"model": model.name, "id": session_id_of(model)}
    if given := {tensor.name: row for tensor, row in rows.items() if tensor not in stepped}:
        create["inputs"] = given
    if streams:
        state = {t.name: np.zeros(_lengths(without_batch(t), 0), t.dtype) for t in model.signature.state}
    else:
        create["window"] = window or _lengths(stepped[0].shape, frames)[frame_axis(stepped[0]) or 0]
        state = {}
    step = {tensor.name: rows[tensor] for tensor in stepped}
    return found | {
        "CreateRequest": create,
        "StepRequest": {"inputs": step},
        "State": {"version": model.version, "state": state if streams else step},
        "ForkRequest": {},
    }


def _lengths(shape: tuple[Axis, ...], frames: int) -> list[int]:
    return [axis if isinstance(axis, int) else 1 if axis == "batch" else frames for axis in shape]


def _value(tensor: Tensor, shape: tuple[Axis, ...], frames: int, listings: dict[str, dict[str, Any]]) -> Any:
    listed = listings[tensor.name]
    if listed["dtype"] == "str":
        own = tuple(axis for axis in listed["shape"] if axis != "batch" or "batch" in shape)
        return np.full(_lengths(own, frames), listed["example"].split()[0] if "time" in own else listed["example"])
    whole = tensor.vocabulary is not None or np.dtype(tensor.dtype).kind in "biu"
    return np.full(_lengths(shape, frames), min(1, (tensor.vocabulary or 2) - 1) if whole else 0.5, tensor.dtype)
