"""Follows axes through a Reshape, which keeps the order of elements and only moves the borders between axes."""

import math
from collections import deque

from gruserve.conversion.importers.onnx.flow import Factor, Track, Tracks


def regroup(tracks: Tracks, before: tuple[int, ...], after: tuple[int, ...]) -> tuple[list[Track], Track]:
    """The new axes, and the factors that were cut apart or left over."""
    waiting = deque(factor for track, size in zip(tracks, before, strict=True) for factor in track or [Factor(size)])
    waiting = deque(factor for factor in waiting if factor.root or factor.size != 1)
    if 0 in before:
        return [()] * len(after), tuple(waiting)
    result: list[Track] = []
    lost: list[Factor] = []
    for axis, size in enumerate(after):
        taken: list[Factor] = []
        if size == 1 and waiting and waiting[0].size == 1:
            taken.append(waiting.popleft())
        while (missing := size // math.prod(factor.size for factor in taken)) > 1:
            factor = waiting.popleft()
            while missing % factor.size and factor.size % missing:
                other = waiting.popleft()
                lost += [factor, other]
                factor = Factor(factor.size * other.size)
            if factor.size > missing:
                lost.append(factor)
                waiting.appendleft(Factor(factor.size // missing))
                factor = Factor(missing)
            taken.append(factor)
        # A factor of size 1 fits either side of a border. One row beside its frames is the case that occurs.
        if waiting and waiting[0].size == 1 and after[axis + 1 : axis + 2] != (1,) and any(f.root for f in taken):
            taken.append(waiting.popleft())
        result.append(tuple(taken) if any(factor.root for factor in taken) else ())
    return _unmerged(result, after), (*lost, *waiting)


def _unmerged(tracks: list[Track], shape: tuple[int, ...]) -> list[Track]:
    """Optimisers turn a Transpose that moves an axis of length 1 into a Reshape."""
    vacant = [axis for axis, size in enumerate(shape[:-1]) if size == 1 and not tracks[axis]]
    for axis, track in enumerate(tracks):
        moved = next((factor for factor in track if factor.size == 1), None)
        if moved and vacant and len(track) > 1:
            rest = tuple(factor for factor in track if factor is not moved)
            tracks[axis], tracks[vacant.pop(0)] = rest if any(factor.root for factor in rest) else (), (moved,)
    return tracks
