"""Fills the gaps of inputs whose `missing` is "previous". A stream's last frame is state, like any other."""

import msgspec
import numpy as np

from gruserve.bundle import Array, Manifest, Tensor
from gruserve.bundle.axes import frame_axis
from gruserve.bundle.laws import Run
from gruserve.errors import BadInput


def with_gaps(manifest: Manifest) -> list[Tensor]:
    names = {spec.name for spec in manifest.processing.inputs if spec.missing == "previous"}
    return [tensor for tensor in manifest.signature.inputs if tensor.name in names]


def filled(name: str, array: Array, axis: int, before: Array | None) -> Array:
    """Frames run along `axis`. before: the frame before the first, with NaN where there was none."""
    if not np.isnan(array).any():
        return array
    frames = np.moveaxis(array, axis, 0)
    frames = np.concatenate([np.full_like(frames[:1], np.nan) if before is None else before[None], frames])
    places = np.arange(len(frames)).reshape(-1, *[1] * (frames.ndim - 1)) * ~np.isnan(frames)
    frames = np.take_along_axis(frames, np.maximum.accumulate(places), 0)[1:]
    if np.isnan(frames).any():
        problem = f"input {name!r} has a gap in its first frame, which has no previous one"
        raise BadInput(f"{problem}; start with a whole frame", tensor=name)
    return np.ascontiguousarray(np.moveaxis(frames, 0, axis))


def filling(manifest: Manifest, run: Run) -> tuple[Manifest, Run]:
    """As they are if no input keeps its gaps."""
    signature, tensors = manifest.signature, with_gaps(manifest)
    if not tensors:
        return manifest, run
    kept = {}
    for tensor in tensors if signature.streams else ():
        shape = [size for size in tensor.shape if isinstance(size, int)]
        previous = Tensor(f"{tensor.name}_previous", tensor.dtype, ("batch", *shape))
        kept[tensor] = previous, Tensor(f"{tensor.name}_has_previous", "bool", ("batch", 1))

    def run_filled(given: dict[str, Array]) -> list[Array]:
        feeds, states = dict(given), []
        for tensor in tensors:
            array, axis, before = feeds[tensor.name], frame_axis(tensor) or 0, None
            rows_axis = None if tensor.batch_axis is None else tensor.batch_axis - (axis < tensor.batch_axis)
            if tensor in kept:
                last, has_one = (feeds.pop(state.name) for state in kept[tensor])
                before = np.where(has_one.reshape(-1, *[1] * (last.ndim - 1)), last, np.nan).astype(last.dtype)
                before = before[0] if rows_axis is None else np.moveaxis(before, 0, rows_axis)
            feeds[tensor.name] = array = filled(tensor.name, array, axis, before)
            if tensor in kept:
                last = array.take(-1, axis)
                states += [last[None] if rows_axis is None else np.moveaxis(last, rows_axis, 0), np.ones_like(has_one)]
        return [*run(feeds), *states]

    state = (*signature.state, *(each for pair in kept.values() for each in pair))
    return msgspec.structs.replace(manifest, signature=msgspec.structs.replace(signature, state=state)), run_filled
