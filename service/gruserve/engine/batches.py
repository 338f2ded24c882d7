"""Rows that share their shapes, and how they are merged, cut up and run. Nothing is ever padded."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gruserve.bundle import Array, Signature, Tensor

if TYPE_CHECKING:  # The process that parses large bodies has no use for onnxruntime.
    from gruserve.engine.model import Model

# With fewer rows, most of a run goes into reading the weights.
MIN_ROWS = 8

# An array, or its rows without their batch axis where they differ in length.
Rows: TypeAlias = Array | list[Array]


@dataclass(slots=True)
class Batch:
    """feeds: every input and state. places: which rows of their request these are, if not all of them.

    as_one_call: whether the request left out the tensors' `added_axes`, as its reply then does.
    """

    feeds: dict[str, Array]
    rows: int
    frames: int
    places: list[int] | None = None
    as_one_call: bool = False


@dataclass(slots=True)
class Result:
    outputs: dict[str, Rows]
    state: dict[str, Array]


def rows_of(tensor: Tensor, rows: Rows) -> list[Array]:
    if isinstance(rows, list):
        return rows
    return list(map(np.asarray, np.moveaxis(rows, tensor.batch_axis, 0) if tensor.batch_axis else rows))


def join_rows(tensor: Tensor, rows: list[Array]) -> Rows:
    alike = all(row.shape == rows[0].shape for row in rows)
    return np.stack(rows, tensor.batch_axis or 0) if alike else rows


def run(model: Model, batch: Batch) -> Result:
    signature = model.signature
    arrays = model.run(batch.feeds)
    result = Result({}, {})
    for index, tensor in enumerate(signature.state, len(signature.outputs)):
        result.state[tensor.name] = arrays[index]
    for index, tensor in enumerate(signature.outputs):
        result.outputs[tensor.name] = _unpad(tensor, arrays[index], batch, result) if tensor.pace else arrays[index]
    return result


def run_together(model: Model, batches: Sequence[Batch]) -> list[Result | Exception]:
    """If the batches fail together, each runs alone, so that only the one at fault fails."""
    try:
        if len(batches) == 1:
            return [run(model, batches[0])]
        return list(_share_out(model.signature, run(model, _merge(model.signature, batches)), batches))
    except Exception as error:
        if len(batches) == 1:
            return [error]
    return [run_together(model, [batch])[0] for batch in batches]


def run_in_slices(model: Model, batch: Batch) -> Generator[None, None, Result]:
    """Yields after each slice, so that the caller can give other work a turn."""
    signature, costs = model.signature, model.costs
    by_time = _can_slice_time(signature, batch)
    count = costs.slice_rows if by_time else max(MIN_ROWS, int(costs.slice_s / model.seconds(1, batch.frames)))
    if not signature.batches or count >= batch.rows:
        return (yield from _run_along_time(model, batch)) if by_time else run(model, batch)
    results = []
    for start in range(0, batch.rows, count):
        part = slice(start, start + count)
        feeds = {t.name: _cut(batch.feeds[t.name], t.batch_axis, part) for t in signature.inputs + signature.state}
        some = Batch(feeds, min(count, batch.rows - start), batch.frames)
        results.append((yield from _run_along_time(model, some)) if by_time else run(model, some))
        yield
    return _join(signature, results)


def run_alone(model: Model, batch: Batch) -> Result:
    slices = run_in_slices(model, batch)
    while (result := next_slice(slices)) is None:
        pass
    return result


def next_slice(slices: Generator[None, None, Result]) -> Result | None:
    try:
        next(slices)
    except StopIteration as end:
        result: Result = end.value
        return result
    return None


def _cut(array: Array, axis: int | None, part: slice) -> Array:
    return array if axis is None else array[(slice(None),) * axis + (part,) if axis else part]


def _unpad(tensor: Tensor, array: Array, batch: Batch, result: Result) -> Rows:
    pace, axis = tensor.pace, tensor.time_axis
    if pace is None or axis is None:
        return array
    before, after = batch.feeds[pace.counter].ravel().tolist(), result.state[pace.counter].ravel().tolist()
    counts = [pace.total(end) - pace.total(start) for start, end in zip(before, after, strict=True)]
    if len(set(counts)) == 1:
        return _cut(array, axis, slice(counts[0]))
    axis -= (tensor.batch_axis or 0) < axis
    return [_cut(row, axis, slice(count)) for row, count in zip(rows_of(tensor, array), counts, strict=True)]


def _merge(signature: Signature, batches: Sequence[Batch]) -> Batch:
    feeds = {
        tensor.name: np.concatenate([batch.feeds[tensor.name] for batch in batches], tensor.batch_axis)
        for tensor in signature.inputs + signature.state
    }
    return Batch(feeds, sum(batch.rows for batch in batches), batches[0].frames)


def _share_out(signature: Signature, merged: Result, batches: Sequence[Batch]) -> list[Result]:
    results = []
    start = 0
    outputs = [(tensor, tensor.batch_axis, merged.outputs[tensor.name]) for tensor in signature.outputs]
    for batch in batches:
        part = slice(start, start := start + batch.rows)
        result = Result({}, {name: array[part] for name, array in merged.state.items()})
        for tensor, axis, rows in outputs:
            own = join_rows(tensor, rows[part]) if isinstance(rows, list) else _cut(rows, axis, part)
            result.outputs[tensor.name] = own
        results.append(result)
    return results


def _join(signature: Signature, results: list[Result]) -> Result:
    state = {t.name: np.concatenate([result.state[t.name] for result in results]) for t in signature.state}
    outputs = {
        t.name: join_rows(t, [row for result in results for row in rows_of(t, result.outputs[t.name])])
        for t in signature.outputs
    }
    return Result(outputs, state)


def _can_slice_time(signature: Signature, batch: Batch) -> bool:
    lengths = {batch.feeds[t.name].shape[t.time_axis] for t in signature.inputs if t.time_axis is not None}
    counters = [batch.feeds[tensor.pace.counter] for tensor in signature.outputs if tensor.pace]
    in_phase = all((counter == counter[0]).all() for counter in counters)
    return signature.streams and lengths == {batch.frames} and in_phase


def _run_along_time(model: Model, batch: Batch) -> Generator[None, None, Result]:
    signature = model.signature
    count = max(1, int(batch.frames * model.costs.slice_s / model.seconds(batch.rows, batch.frames)))
    result = Result({}, {tensor.name: batch.feeds[tensor.name] for tensor in signature.state})
    pieces: dict[Tensor, list[Any]] = {tensor: [] for tensor in signature.outputs if tensor.time_axis is not None}
    for start in range(0, batch.frames, count):
        part = slice(start, start + count)
        feeds = {tensor.name: _cut(batch.feeds[tensor.name], tensor.time_axis, part) for tensor in signature.inputs}
        result = run(model, Batch(feeds | result.state, batch.rows, count))
        for tensor, found in pieces.items():
            found.append(result.outputs[tensor.name])
        yield
    for tensor, found in pieces.items():
        result.outputs[tensor.name] = np.concatenate(found, tensor.time_axis)
    return result
