"""A bundle: the folder that conversion writes and serving reads.

Its graph takes the inputs and each state NAME, and gives the outputs and each NAME_next.
Every state has the batch on its first axis, a fixed shape behind it, and is all zeros at the start of a stream.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct
from numpy.typing import NDArray

from gruserve.bundle.processing import Processing, Record
from gruserve.errors import Refusal

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROBES = "probes.npz"
ONNX_GRAPH = "model.onnx"
CUDA_GRAPH = "model.cuda.onnx"
STEP_GRAPH = "model.step.onnx"
SAVED_MODEL = "saved_model"
KERAS_MODEL = "model.keras"
MAX_MANIFEST_BYTES = 256 * 2**20

Array: TypeAlias = NDArray[Any]
Positive: TypeAlias = Annotated[int, Meta(ge=1)]
# "any" is a free length that is not the stream's: an inner sequence, or one made from the whole input.
Axis: TypeAlias = Annotated[int, Meta(ge=0)] | Literal["batch", "time", "any"]
Dtype: TypeAlias = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip


class Pace(Record, frozen=True):
    """How an output falls behind its input, after a valid or strided window.

    The state `counter`, int64 [batch, 1], counts each row's input frames. The frames that a call puts out for a row
    are the first `total(after) - total(before)`; any further ones pad it to the longest row of the batch.
    """

    counter: str
    first: int
    stride: Positive

    def total(self, frames_in: int) -> int:
        return max(0, (frames_in - self.first) // self.stride + 1) if frames_in else 0


class Tensor(Record, frozen=True):
    """One input, output or state of the graph.

    clock: inputs with a time axis and the same clock must be equally long; an output follows those of its clock.
    min_frames: the shortest whole sequence that the source accepts. A step may be shorter.
    vocabulary: every value must be a whole number in [0, vocabulary).
    frame_axis: where frames run in an input whose length the model fixes, so that it has no time axis.
    added_axes: those that a source of one frame a call lacks. A request without them is one frame, and so is its reply.
    counts: the input of whose frames this one gives the real number in each row. Left out, it stands for all of them.
    cuts: whether the source drops the frames behind the longest such row, as a request then must.
    squeezed: whether a prediction for one row lacks this output's batch axis, as the source's does.
    """

    name: str
    dtype: Dtype
    shape: tuple[Axis, ...]
    clock: int = 0
    min_frames: Positive = 1
    vocabulary: Positive | None = None
    frame_axis: int | None = None
    pace: Pace | None = None
    added_axes: tuple[int, ...] = ()
    counts: str | None = None
    cuts: bool = False
    squeezed: bool = False

    @property
    def batch_axis(self) -> int | None:
        return self.shape.index("batch") if "batch" in self.shape else None

    @property
    def time_axis(self) -> int | None:
        return self.shape.index("time") if "time" in self.shape else None


class Layer(Record, frozen=True):
    """One layer of the source. For a recurrent one, the names of its ONNX nodes all start with `name + "/"`."""

    name: str
    kind: str
    recurrent: bool = False
    why_not_cudnn: str | None = None


class Signature(Record, frozen=True):
    """What a graph takes and gives. A model that doesn't stream has no state.

    If an input or output has no batch axis, the graph can't be batched: each request runs alone, as given.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    state: tuple[Tensor, ...] = ()
    why_not_streaming: str | None = None

    @property
    def streams(self) -> bool:
        return self.why_not_streaming is None

    @property
    def batches(self) -> bool:
        return all("batch" in tensor.shape for tensor in self.inputs + self.outputs)

    @property
    def takes(self) -> list[str]:
        return [tensor.name for tensor in self.inputs + self.state]

    @property
    def gives(self) -> list[str]:
        return [tensor.name for tensor in self.outputs] + [next_name(tensor.name) for tensor in self.state]


class Origin(Record, frozen=True):
    format: str
    saved_with: str


class Manifest(Record, frozen=True):
    """`probes.npz` holds `in0, in1, ...` and the `out0, out1, ...` that they give from a zero state.

    tolerance: how closely a replay of the probes must agree, absolute plus relative.
    cuda_graph: whether `model.cuda.onnx`, with the same signature, takes the place of `model.onnx` on a GPU.
    lookup_weight_count: how many of the weights are in embedding tables, and so cost nothing per frame.
    """

    format_version: int
    version: Annotated[str, Meta(pattern=r"^[0-9a-f]{16,64}\Z")]
    origin: Origin
    signature: Signature
    layers: tuple[Layer, ...]
    weight_count: int
    tolerance: Annotated[float, Meta(gt=0)]
    runtime: Literal["onnx", "savedmodel"] = "onnx"
    cuda_graph: bool = False
    processing: Processing = msgspec.field(default_factory=Processing, name="surroundings")
    warnings: tuple[str, ...] = ()
    lookup_weight_count: int = 0

    @property
    def weights_per_frame(self) -> int:
        return max(0, self.weight_count - self.lookup_weight_count)


class _Stamp(Struct):
    format_version: int


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest


def next_name(state: str) -> str:
    return f"{state}_next"


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / PROBES).is_file()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")


def open_bundle(folder: Path) -> Bundle:
    file = folder / MANIFEST
    try:
        if file.stat().st_size > MAX_MANIFEST_BYTES:
            raise Refusal(f"{file} is larger than the limit of {MAX_MANIFEST_BYTES} bytes")
        text = file.read_bytes()
        found = msgspec.json.decode(text, type=_Stamp).format_version
        if found != FORMAT_VERSION:
            raise Refusal(f"{file} has format version {found}, but this gruserve reads {FORMAT_VERSION}; upgrade it")
        return Bundle(folder, msgspec.json.decode(text, type=Manifest))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Refusal(f"{file} is not a readable manifest ({error}); convert the checkpoint again") from error
