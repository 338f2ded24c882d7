"""The JSON of requests and replies. Tensors pass through as they are, for the model's own checks."""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

Name: TypeAlias = Annotated[str, Meta(max_length=1024)]
Tensors: TypeAlias = Annotated[Any, Meta(description="An object of nested lists, by tensor name.")]
Inputs: TypeAlias = Annotated[Any, Meta(description="An object by input name, or the bare array of the only input.")]
Generation: TypeAlias = Annotated[
    Any, Meta(description="frames, and any of temperature, top_k, top_p, seed, stop, known, keep, input and output.")
]
Top: TypeAlias = Annotated[int | float | None, Meta(description="How many of an output's highest scores to give.")]


class Request(Struct, forbid_unknown_fields=True):
    pass


class PredictRequest(Request):
    """`model` may be left out when one model is served. `state` needs the `version` that made it."""

    inputs: Inputs = None
    model: Name | None = None
    version: Name | int | None = None
    state: Tensors = None
    return_state: bool | None = None
    generate: Generation = None
    top: Top = None


class CreateRequest(Request):
    """`inputs` are those without a time axis. `window` is a number of frames; 0 or false ignores the model's own."""

    model: Name | None = None
    version: Name | int | None = None
    id: Name | None = None
    inputs: Inputs = None
    state: Tensors = None
    window: int | float | bool | None = None


class StepRequest(Request):
    """With its `step` number, a step is applied exactly once, however often it is sent."""

    inputs: Inputs = None
    step: int | float | None = None
    generate: Generation = None
    top: Top = None


class ForkRequest(Request):
    id: Name | None = None


class State(Request):
    version: Name
    state: Tensors


class PredictReply(Struct):
    model: str
    version: str
    outputs: dict[str, Any]
    state: dict[str, Any] | None = None
    labels: dict[str, Any] | None = None
    top: dict[str, Any] | None = None
    generated: list[Any] | None = None
    text: str | list[str] | None = None


class SessionReply(Struct):
    """`step` is the next number expected."""

    id: str
    model: str
    version: str
    step: int
    window: int | None = None


class StepReply(Struct):
    """`step` is the number just applied."""

    step: int
    outputs: dict[str, Any]
    labels: dict[str, Any] | None = None
    top: dict[str, Any] | None = None
    generated: list[Any] | None = None
    text: str | list[str] | None = None


class TensorReply(Struct):
    name: str
    dtype: str
    shape: list[int | str]
    features: list[str] | None = None
    labels: list[str] | None = None
    scaler: dict[str, list[float]] | None = None
    text: bool = False
    tokens: str | None = None
    ids: int | None = None
    pads_to: int | None = None
    example: str | None = None
    gaps: bool = False
    optional: bool = False


class ModelReply(Struct):
    """`error` says why the model's newest file is not served. If no file ever was, `version` is null."""

    name: str
    version: str | None
    inputs: list[TensorReply]
    outputs: list[TensorReply]
    state: list[TensorReply]
    streams: bool
    device: str | None
    why_not_streaming: str | None = None
    window: int | None = None
    layers: list[dict[str, Any]] | None = None
    old_versions: list[str] | None = None
    warnings: list[str] | None = None
    error: str | None = None
    number: int | None = None
    numbers: list[int] | None = None
    generates: dict[str, Any] | None = None
    default: bool = False
    generate: dict[str, Any] | None = None


class ProblemReply(Struct):
    """RFC 9457 problem details. `code` is stable."""

    type: str
    title: str
    status: int
    detail: str
    code: str
    tensor: str | None = None
    expected: int | None = None
