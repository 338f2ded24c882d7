"""Where a tensor keeps its frames and its features."""

from gruserve.bundle import Tensor


def frame_axis(tensor: Tensor) -> int | None:
    return tensor.frame_axis if tensor.time_axis is None else tensor.time_axis


def feature_axis(tensor: Tensor) -> int | None:
    """The last axis of fixed length along which frames do not run. Without one, a frame is a single value."""
    fixed = [axis for axis, size in enumerate(tensor.shape) if isinstance(size, int) and axis != tensor.frame_axis]
    return fixed[-1] if fixed else None


def feature_count(tensor: Tensor) -> int:
    axis = feature_axis(tensor)
    return 1 if axis is None else int(tensor.shape[axis])


def axis_in(tensor: Tensor, axis: int, rank: int) -> int:
    """Where `axis` lies in an array of that rank, which may have dropped the batch axis, or those that were added."""
    dropped = tensor.batch_axis is not None and tensor.batch_axis < axis
    return axis - (len(tensor.shape) - rank) if dropped else axis
