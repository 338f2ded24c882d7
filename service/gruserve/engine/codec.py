"""Where a model's data enters and leaves: every check of a request, and the model's processing."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gruserve.bundle import Array, Manifest, Tensor
from gruserve.bundle.axes import feature_axis, frame_axis
from gruserve.engine.answer import Answer, each_row
from gruserve.engine.batches import Batch, Result, Rows, join_rows, rows_of
from gruserve.engine.limits import Limits
from gruserve.engine.tensors import TensorReader, check_nesting, first_lengths, is_finite, kind_of
from gruserve.errors import BadInput, NonFiniteResult, NotStreamable, TooLarge
from gruserve.processing.processor import Processor


class Codec:
    """Values are parsed JSON or NumPy arrays. `batched=False` means that they have no batch axis, as in a session."""

    def __init__(self, manifest: Manifest, limits: Limits) -> None:
        self.manifest = manifest
        self.signature = signature = manifest.signature
        self.limits = limits
        self._processor = processor = Processor(signature, manifest.processing)
        self.describe, self.scaled, self.has_labels = processor.describe, processor.scaled, bool(processor.labelled)
        self.scale, self.scalings = processor.scale, processor.scalings
        self.tokens, self.one_hot, self.names_of = processor.tokens, processor.one_hot, processor.names_of
        self.looked_up = frozenset(processor.lookups)
        self._readers = {
            (tensor.name, batched): self.reader(role, tensor, batched=batched)
            for role, tensors in (("input", signature.inputs), ("state", signature.state))
            for tensor in tensors
            for batched in (True, False)
        }
        self.takes_only_floats = not processor.texts and all(
            tensor.dtype.startswith("float") for tensor in signature.inputs + signature.state
        )
        self._lengths = [tensor for tensor in signature.inputs if tensor.counts]
        self._squeezed = [tensor for tensor in signature.outputs if tensor.squeezed]
        self._widened = [tensor for tensor in signature.inputs if tensor.added_axes]
        self._batches = signature.batches
        self._axes = [(t, t.batch_axis, t.time_axis, frame_axis(t)) for t in signature.inputs]
        self._counters = {tensor.pace.counter for tensor in signature.outputs if tensor.pace}
        self._values_per_frame = sum(_fixed_size(t) for t in signature.outputs if t.time_axis is not None)
        self._values_per_row = sum(_fixed_size(t) for t in signature.outputs if t.time_axis is None)
        self._zeros = {tensor.name: _zeros(tensor, 1) for tensor in signature.state}

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec, (self.manifest, self.limits)

    def require_streaming(self, way_out: str) -> None:
        if not self.signature.streams:
            raise NotStreamable(f"the model can't carry state: {self.signature.why_not_streaming}; {way_out}")

    def by_name(self, role: str, tensors: Sequence[Tensor], values: Any, hint: str = "") -> Mapping[str, Any]:
        """Checks that `values` has exactly these tensors. A lone input may come bare, and lengths may be left out."""
        if self._lengths:
            tensors = [t for t in tensors if not t.counts or (isinstance(values, dict) and t.name in values)]
        if values is None:
            values = {}
        elif role == "input" and len(tensors) == 1 and self._is_bare(tensors[0].name, values):
            return {tensors[0].name: values}
        names = [tensor.name for tensor in tensors]
        if isinstance(values, dict) and values.keys() == set(names):
            return values
        check_nesting(values)
        expected = f"expected an object with {names}" if names else f"expected no {role} here"
        if not isinstance(values, dict):
            raise BadInput(f"{role}s came as {kind_of(values)}; {expected}{hint}")
        unknown = [name[:100] for name in values if name not in names]
        name = unknown[0] if unknown else next(name for name in names if name not in values)
        raise BadInput(f"{role} {name!r} is {'unexpected' if unknown else 'missing'}; {expected}{hint}", tensor=name)

    def reader(self, role: str, tensor: Tensor, *, batched: bool) -> TensorReader:
        """Raw values keep their digits until they are scaled."""
        scaling = self.scalings[tensor.name] if tensor.name in self.scaled else None
        return TensorReader(
            role, tensor, batched=batched, dtype="float64" if scaling else None, gaps=bool(scaling and scaling.fills)
        )

    def with_frames(self, values: Mapping[str, Any], *, batched: bool) -> Mapping[str, Any]:
        """Inputs in the shapes of one call of the source become one frame. Any others come back as the same object."""
        if not self._widened:
            return values
        added = {}
        for tensor in self._widened:
            axes = [axis for axis in range(len(tensor.shape)) if batched or axis != tensor.batch_axis]
            added[tensor.name] = [axes.index(axis) for axis in tensor.added_axes if axis in axes]
            if _rank_of(values[tensor.name], tensor) != len(axes) - len(added[tensor.name]):
                return values
        return {name: _with_axes(value, added.get(name, [])) for name, value in values.items()}

    def read_unbatched(self, reader: TensorReader, value: Any) -> Array:
        """Not yet scaled."""
        return reader.read(self._decode(reader.tensor.name, value, False))

    def check_lengths(self, arrays: Mapping[str, Array], whole: bool) -> dict[str, Array]:
        """With any lengths that were left out, which stand for all frames however many there will be.

        whole: no more frames will come, so that a length past them is a mistake.
        """
        found = dict(arrays)
        for tensor in self._lengths:
            counted = next(each for each in self.signature.inputs if each.name == tensor.counts)
            shape = found[counted.name].shape if counted.name in found else None
            if (lengths := found.get(tensor.name)) is None:
                rows = shape[counted.batch_axis or 0] if shape else ()
                found[tensor.name] = np.full(rows, np.iinfo(tensor.dtype).max, tensor.dtype)
                continue
            frames = shape[counted.time_axis or 0] if shape and whole else None
            if lengths.min() < 1 or (frames and lengths.max() > frames):
                expected = f"from 1 to the {frames} frames of {counted.name!r}" if frames else "of at least 1"
                raise BadInput(
                    f"input {tensor.name!r} must hold lengths {expected}, or be left out", tensor=tensor.name
                )
            for each in self.signature.inputs if frames and tensor.cuts else ():
                if each.time_axis is not None and each.clock == counted.clock:
                    found[each.name] = found[each.name].take(range(lengths.max()), each.time_axis)
        return found

    def read_state(self, values: Any, *, batched: bool) -> dict[str, Array]:
        values = self.by_name("state", self.signature.state, values)
        state = {t.name: self._readers[t.name, batched].read(values[t.name]) for t in self.signature.state}
        for name in self._counters:
            if state[name].min() < 0 or state[name].max() > 2**62:
                raise BadInput(f"state {name!r} is not a count of frames; send it as the server gave it", tensor=name)
        return state

    def read_request(self, inputs: Any, state: Any = None, *, continues: bool = False) -> list[Batch]:
        """One batch for each length of row. `continues` says that the caller will carry the state on."""
        if continues or state is not None:
            self.require_streaming("send the whole sequence, without state or return_state")
        sent = self.by_name("input", self.signature.inputs, inputs)
        values = self.with_frames(sent, batched=True)
        tensors = {t.name: self._read_rows(t, values[t.name]) for t in self.signature.inputs if t.name in values}
        given = None if state is None else self.read_state(state, batched=True)
        rows = self._count_rows(tensors, given or {})
        found = []
        for feeds, places in self._group(tensors):
            count = rows if places is None else len(places)
            if self._lengths:
                feeds = self.check_lengths(feeds, whole=given is None and not continues)
            frames = self._count_frames(feeds, whole=given is None and not continues)
            if given is None:
                feeds |= self._zeros if count == 1 else {t.name: _zeros(t, count) for t in self.signature.state}
            else:
                feeds |= given if places is None else {name: array[places] for name, array in given.items()}
            found.append(Batch(feeds, count, frames, places, values is not sent))
        self.check_size(rows, sum(batch.rows * batch.frames for batch in found))
        return found

    def reply_values(self, rows: int, frames: int) -> int:
        return frames * self._values_per_frame + rows * self._values_per_row

    def check_size(self, rows: int, frames: int) -> None:
        if frames > self.limits.frames:
            raise TooLarge(f"{frames} frames are more than the limit of {self.limits.frames}; send them in parts")
        if (values := self.reply_values(rows, frames)) > self.limits.output_values:
            limit = self.limits.output_values
            raise TooLarge(f"the reply would hold {values} numbers, more than the limit of {limit}; send fewer frames")

    def check_clocks(self, lengths: Mapping[Tensor, int]) -> None:
        first: dict[int, Tensor] = {}
        for tensor, length in lengths.items():
            other = first.setdefault(tensor.clock, tensor)
            if lengths[other] != length:
                problem = f"input {tensor.name!r} has {length} frames and {other.name!r} has {lengths[other]}"
                raise BadInput(f"{problem}; they must be equally long", tensor=tensor.name)

    def finish(self, result: Result, *, with_state: bool = True) -> Result:
        """Puts the outputs in the caller's units, and refuses what is not finite."""
        for name, rows in result.outputs.items():
            arrays = rows if isinstance(rows, list) else [rows]
            if name in self._processor.unscaled:
                arrays = [self._processor.unscale(name, array) for array in arrays]
                result.outputs[name] = arrays if isinstance(rows, list) else arrays[0]
            if not all(map(is_finite, arrays)):
                raise _not_finite("output", name)
        for name, array in result.state.items() if with_state else ():
            if not is_finite(array):
                raise _not_finite("state", name)
        return result

    def gather(self, batches: Sequence[Batch], results: Sequence[Result], with_state: bool) -> Result:
        """The finished result of a request, with its rows in their first order."""
        if len(results) == 1:
            gathered = results[0]
        else:
            order = np.argsort([place for batch in batches for place in batch.places or ()])
            gathered = Result({}, {})
            for tensor in self.signature.outputs:
                rows = [row for result in results for row in rows_of(tensor, result.outputs[tensor.name])]
                gathered.outputs[tensor.name] = join_rows(tensor, [rows[index] for index in order])
            for name in results[0].state:
                gathered.state[name] = np.concatenate([result.state[name] for result in results])[order]
        for tensor in self.signature.outputs:
            if isinstance(gathered.outputs[tensor.name], list) and tensor.batch_axis != 0:
                problem = f"output {tensor.name!r} can't hold rows of different lengths, since its batch is not first"
                raise BadInput(f"{problem}; send each length in a request of its own")
        self.finish(gathered, with_state=with_state)
        for tensor in self.signature.outputs if batches[0].as_one_call else ():
            array = np.asarray(gathered.outputs[tensor.name])
            gathered.outputs[tensor.name] = array.squeeze(tuple(a for a in tensor.added_axes if array.shape[a] == 1))
        for tensor in self._squeezed if len(batches) == batches[0].rows == 1 else ():
            gathered.outputs[tensor.name] = np.squeeze(gathered.outputs[tensor.name], tensor.batch_axis)
        return gathered

    def labels(self, outputs: Mapping[str, Rows]) -> dict[str, Any]:
        if not self.has_labels:
            return {}
        label, labelled = self._processor.labels, self._processor.labelled
        return {name: each_row(partial(label, name), rows) for name, rows in outputs.items() if name in labelled}

    def present(self, answer: Answer) -> dict[str, Any]:
        """The members of a reply, at every door that has names for them."""
        processor, members = self._processor, dict[str, Any](outputs=answer.outputs)
        if answer.state is not None:
            members["state"] = answer.state
        if self.has_labels:
            members["labels"] = self.labels(answer.outputs)
        for name, (indices, scores) in answer.top.items():
            top = members.setdefault("top", {})[name] = {"indices": indices, "scores": scores}
            if (names := each_row(partial(processor.names_of, name), indices)) and names[0] is not None:
                top["labels"] = names
                if name in processor.labelled:
                    best = each_row(lambda row: row[..., 0], indices)
                    members["labels"][name] = each_row(partial(processor.names_of, name), best)
        if answer.generated is not None:
            members["generated"] = answer.generated
            if answer.fed in self.tokens:
                members["text"] = each_row(partial(processor.text_of, answer.fed), answer.generated)
        return members

    def _is_bare(self, name: str, values: Any) -> bool:
        """An object is a bare value only if it is a frame, with a number for each feature."""
        if not isinstance(values, dict):
            return True
        takes_frames = name in self._processor.decoded - self._processor.texts
        return takes_frames and name not in values and any(np.isscalar(value) for value in values.values())

    def _decode(self, name: str, value: Any, batched: bool) -> Any:
        return self._processor.decode(name, value, batched) if name in self._processor.decoded else value

    def _scale(self, reader: TensorReader, value: Any) -> Array:
        name, array = reader.tensor.name, reader.read(value)
        return self._processor.scale(name, array) if name in self.scaled else array

    def _read_rows(self, tensor: Tensor, value: Any) -> Rows:
        listed = isinstance(value, list) and tensor.batch_axis == 0
        if listed:
            self._check_rows(len(value))
        value = self._decode(tensor.name, value, True)
        if not (listed and self._batches and _is_ragged(tensor, value)):
            return self._scale(self._readers[tensor.name, True], value)
        rows = []
        for index, row in enumerate(value):
            try:
                rows.append(self._scale(self._readers[tensor.name, False], row))
            except BadInput as error:
                raise BadInput(f"in row {index}, {error}", **error.details) from None
        return rows

    def _check_rows(self, rows: int) -> None:
        if rows > self.limits.rows:
            raise TooLarge(f"{rows} rows are more than the limit of {self.limits.rows}; send them in parts")

    def _count_rows(self, tensors: Mapping[str, Rows], state: Mapping[str, Array]) -> int:
        counts = {name: len(array) for name, array in state.items()}
        for tensor, axis, _, _ in self._axes:
            if axis is not None and tensor.name in tensors:
                rows = tensors[tensor.name]
                counts[tensor.name] = len(rows) if isinstance(rows, list) else rows.shape[axis]
        if len(set(counts.values())) > 1:
            raise BadInput(f"every input and state must have the same number of rows, but they have {counts}")
        count = next(iter(counts.values()), 1)
        self._check_rows(count)
        return count

    def _group(self, tensors: Mapping[str, Rows]) -> list[tuple[dict[str, Array], list[int] | None]]:
        dense = {name: rows for name, rows in tensors.items() if not isinstance(rows, list)}
        if len(dense) == len(tensors):
            return [(dense, None)]
        columns = {t: rows_of(t, tensors[t.name]) for t in self.signature.inputs if t.name in tensors}
        groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        for place, row in enumerate(zip(*columns.values(), strict=True)):
            groups.setdefault(tuple(array.shape for array in row), []).append(place)
        return [
            ({t.name: np.stack([rows[i] for i in places], t.batch_axis or 0) for t, rows in columns.items()}, places)
            for places in groups.values()
        ]

    def _count_frames(self, feeds: Mapping[str, Array], *, whole: bool) -> int:
        frames = 1
        timed = []
        for tensor, _, time_axis, axis in self._axes:
            shape = feeds[tensor.name].shape
            if axis is None and "any" in tensor.shape:
                axis = tensor.shape.index("any")
            frames = max(frames, 1 if axis is None else shape[axis])
            if time_axis is not None:
                timed.append((tensor, shape[time_axis]))
                if whole and shape[time_axis] < tensor.min_frames:
                    problem = f"must have at least {tensor.min_frames} frames, but has {shape[time_axis]}"
                    raise BadInput(f"input {tensor.name!r} {problem}", tensor=tensor.name)
        if len(timed) > 1:
            self.check_clocks(dict(timed))
        return frames


def _rank_of(value: Any, tensor: Tensor) -> int:
    """A frame that is given by the names of its features stands for their axis."""
    rank = len(first_lengths(value))
    for _ in range(rank):
        value = value[0] if value else None
    if isinstance(value, dict):
        return rank + (feature_axis(tensor) is not None)
    return rank + (value.ndim if isinstance(value, np.ndarray) else 0)


def _with_axes(value: Any, axes: list[int]) -> Any:
    """What is not shaped as it should be is left for validation."""
    if not axes or isinstance(value, np.ndarray):
        return np.expand_dims(value, axes) if axes else value
    inner = [axis - 1 for axis in axes if axis]
    if axes[0] == 0:
        return [_with_axes(value, inner)]
    return [_with_axes(item, inner) for item in value] if isinstance(value, list) else value


def _is_ragged(tensor: Tensor, rows: list[Any]) -> bool:
    """Whether the rows must be read one by one: they are arrays already, or differ in the length of a free axis."""
    if any(isinstance(row, np.ndarray) for row in rows):
        return True
    if len(rows) < 2:
        return False
    free = [index for index, axis in enumerate(tensor.shape[1:]) if isinstance(axis, str)]
    shapes = [first_lengths(row) for row in rows]
    return any(len({tuple(shape[axis : axis + 1]) for shape in shapes}) > 1 for axis in free)


def _fixed_size(tensor: Tensor) -> int:
    return math.prod(axis for axis in tensor.shape if isinstance(axis, int))


def _zeros(tensor: Tensor, rows: int) -> Array:
    return np.zeros([axis if isinstance(axis, int) else rows for axis in tensor.shape], tensor.dtype)


def _not_finite(role: str, name: str) -> NonFiniteResult:
    problem = f"the model's {role} {name!r} came out as NaN or infinity, so nothing was applied"
    return NonFiniteResult(f"{problem}; check the scale of the inputs", tensor=name)
