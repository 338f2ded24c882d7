"""How a model's output becomes its next input, and why it may not."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from gruserve.bundle import Array, Tensor
from gruserve.bundle.axes import frame_axis
from gruserve.engine.codec import Codec
from gruserve.engine.tensors import TensorReader
from gruserve.errors import BadInput


class Feedback:
    """A frame is flat here, [rows, width], and in the caller's units.

    picks: whether a frame is a class. predicted: the feature that each of the output's values fills, if not.
    others: the features that it leaves. beside: the other inputs whose frames must come with each new one.
    """

    def __init__(self, codec: Codec, input: str | None, output: str | None, kind: str | None) -> None:
        signature, self.codec = codec.signature, codec
        framed = [tensor for tensor in signature.inputs if frame_axis(tensor) is not None]
        if not framed:
            raise cannot("no input of the model is made of frames")
        self.input = _chosen("input", framed, input)
        self.output = _chosen("output", signature.outputs, output)
        self.beside = [t for t in framed if t != self.input and t.clock == self.input.clock and self._is_as_long(t)]
        self.streams = signature.streams and len(self.beside) + 1 == len(framed)
        self.fixed_length = self.input.shape[self.input.frame_axis] if self.input.frame_axis is not None else None
        self._last_axis = self.output.time_axis
        if self._last_axis is None and len(self.output.shape) > 2 and self.output.shape[1] == self.fixed_length:
            self._last_axis = 1
        self.width, self.classes = _width(self.input, frame_axis(self.input)), _width(self.output, self._last_axis)
        self.frame_shape = _frame_shape(self.input)
        self.is_one_hot = kind == "one_hot" or self.input.name in codec.one_hot
        self._ids = self.input.vocabulary or len(codec.tokens.get(self.input.name, ()))
        self.picks = self.is_one_hot or bool(self._ids) or np.dtype(self.input.dtype).kind in "iu"
        self._listed = codec.describe(self.input)
        self._check()
        self.predicted = [] if self.picks else self._predicted()
        self.others = [] if self.picks else [place for place in range(self.width) if place not in self.predicted]

    def last_of(self, output: Array, rows: int) -> Array:
        """[rows, classes], from the graph's own output."""
        tensor, axis = self.output, self._last_axis
        if not output.size:
            raise cannot(f"{tensor.name!r} has no frame yet", "send more frames")
        if axis is not None:
            output = output[(slice(None),) * axis + (slice(-1, None),)]
        if scaling := self.codec.scalings.get(tensor.name):
            output = scaling.inverse(output)
        return (np.moveaxis(output, tensor.batch_axis, 0) if tensor.batch_axis else output).reshape(rows, -1)

    def as_input(self, tensor: Tensor, frames: Array) -> Array:
        """One frame for each row, as the graph takes it."""
        if self.is_one_hot and tensor is self.input:
            frames = frames[:, None] == np.arange(self.width)
        axis = frame_axis(tensor)
        sizes = [1 if at == axis else size if isinstance(size, int) else -1 for at, size in enumerate(tensor.shape)]
        array = frames.reshape(sizes)
        scaling = self.codec.scalings.get(tensor.name)
        return scaling.forward(array) if scaling else array.astype(tensor.dtype)

    def read_known(self, known: Any, frames: int) -> dict[str, Array]:
        """[frames, width] for each input that needs any. The features that are predicted are left as zeros."""
        own, names = self.input.name, self._listed.get("features", [])
        features = [names[place] for place in self.others] if names else [own] * bool(self.others)
        wanted = [*features, *(tensor.name for tensor in self.beside)]
        told = ", ".join(wanted[:20]) + (f" (the features {self.others}, as a list)" if own in wanted else "")
        if known is None and wanted:
            raise cannot(f"{self.output.name!r} does not predict {told}", 'give them in "known"')
        if known is None:
            return {}
        if not wanted:
            raise BadInput('the model predicts all of its input; leave "known" out')
        entries = list(known) if isinstance(known, list) else [known]
        if len(entries) not in (1, frames):
            raise BadInput(f'"known" has {len(entries)} entries; give one for each of {frames} frames, or one for all')
        for number, entry in enumerate(entries):
            if len(wanted) == 1 and not (isinstance(entry, dict) or (names and isinstance(entry, list))):
                entry = entries[number] = {wanted[0]: entry}
            elif isinstance(entry, list) and len(entry) == len(wanted):
                entry = entries[number] = dict(zip(wanted, entry, strict=True))
            if not isinstance(entry, dict) or entry.keys() != set(wanted):
                raise BadInput(f'entry {number} of "known" must have exactly {told}')
        found = {}
        if self.others:
            listed = [entry[own] if not names else [entry[name] for name in features] for entry in entries]
            values = [each if isinstance(each, list) else [each] for each in listed]
            found[own] = np.zeros((len(entries), self.width))
            found[own][:, self.others] = _read(Tensor(own, "float64", ("time", len(self.others))), values)
        for tensor in self.beside:
            as_sent = msgspec.structs.replace(tensor, shape=("time", *_frame_shape(tensor)))
            found[tensor.name] = _read(as_sent, [entry[tensor.name] for entry in entries]).reshape(len(entries), -1)
        return {name: np.broadcast_to(array, (frames, array.shape[1])) for name, array in found.items()}

    def _is_as_long(self, other: Tensor) -> bool:
        return other.shape[frame_axis(other) or 0] == self.input.shape[frame_axis(self.input) or 0]

    def _check(self) -> None:
        name, output, limit = self.input.name, self.output, self.input.vocabulary
        for tensor in self.beside:
            _width(tensor, frame_axis(tensor))
        if output.pace and output.pace.stride > 1:
            raise cannot(f"{output.name!r} has only one frame for every {output.pace.stride} of {name!r}")
        if np.dtype(output.dtype).kind != "f" or np.dtype(self.input.dtype).kind == "c":
            raise cannot(f"{output.name!r} holds {output.dtype} and {name!r} takes {self.input.dtype}")
        if self.is_one_hot and self.classes != self.width:
            raise cannot(f"{output.name!r} scores {self.classes} classes, but a row of {name!r} has {self.width}")
        if self.picks and not self.is_one_hot and (self.width != 1 or self.classes == 1):
            raise cannot(f"{name!r} takes {self.width} ids in a frame, and {output.name!r} gives {self.classes} scores")
        # Marks that are never predicted may have the last ids. Far fewer classes are those of a classifier.
        if not self._ids // 2 < self.classes <= (limit or self.classes):
            raise cannot(f"{output.name!r} scores {self.classes} classes, but {name!r} takes {self._ids} ids")
        tokenizers = [each.tokenizer for each in self.codec.manifest.processing.inputs if each.name == name]
        if any(each and each.length and each.padding == "post" for each in tokenizers):
            raise cannot(f"{name!r} is padded at its end, where new frames would go")

    def _predicted(self) -> list[int]:
        takes, gives = self._listed, self.codec.describe(self.output)
        names, own = takes.get("features", []), gives.get("features", [])
        if own and set(own) <= set(names):
            return [names.index(name) for name in own]
        if self.classes == self.width:
            scalers = [spec.scaler for spec in self.codec.manifest.processing.inputs if spec.name == self.input.name]
            return list(next((each.order for each in scalers if each and each.order), range(self.width)))
        columns, taken = (list(zip(*each.get("scaler", {}).values(), strict=True)) for each in (takes, gives))
        if (len(columns), len(taken)) == (self.width, self.classes) and all(columns.count(c) == 1 for c in taken):
            return [columns.index(column) for column in taken]
        problem = f"{self.output.name!r} has {self.classes} values, and {self.input.name!r} has {self.width} features"
        raise cannot(problem, "if it predicts some of them, name those as the output's features in model.toml")


def cannot(problem: str, way_out: str = "") -> BadInput:
    return BadInput(f"the model can't generate, since {problem}{'; ' * bool(way_out)}{way_out}")


def _chosen(role: str, tensors: Sequence[Tensor], name: str | None) -> Tensor:
    found = [tensor for tensor in tensors if name in (None, tensor.name)]
    if len(found) != 1:
        raise BadInput(f'generate needs an "{role}", which is one of {[tensor.name for tensor in tensors]}')
    return found[0]


def _frame_shape(tensor: Tensor) -> list[int]:
    return [size for at, size in enumerate(tensor.shape) if isinstance(size, int) and at != frame_axis(tensor)]


def _width(tensor: Tensor, axis: int | None) -> int:
    sizes = [size for at, size in enumerate(tensor.shape) if at != axis]
    before = sizes[: sizes.index("batch")] if "batch" in sizes else []
    if any(size not in (1, "batch") for size in before) or {"any", "time"} & set(sizes):
        raise cannot(f"{tensor.name!r} has the shape {list(tensor.shape)}, which is not one frame for each row")
    return math.prod(size for size in sizes if isinstance(size, int))


def _read(tensor: Tensor, values: list[Any]) -> Array:
    dtype = "float64" if tensor.dtype.startswith("float") else None
    return TensorReader('"known" of input', tensor, batched=True, dtype=dtype).read(values)
