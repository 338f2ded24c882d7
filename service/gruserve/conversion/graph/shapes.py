"""Tensor types whose axes may be free.

A model is read with every input axis free. An op that can't leave an axis so raises a `Discovery`, and is read
again with that knowledge. What stays free at the end is what the weights really don't depend on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from typing import TypeAlias

from gruserve.errors import Unsupported

InputAxis: TypeAlias = tuple[int, int]


class Batch(Enum):
    AXIS = "batch"

    def __repr__(self) -> str:
        return "batch"


BATCH = Batch.AXIS


@dataclass(frozen=True, repr=False)
class Length:
    """A free length: `(n - first) // stride + 1`, where n is the length of the input axis `sources[0]`.

    recipe: set instead, for any other function of the sources.
    habit: the length that the file gave to that input axis, if any.
    timed: whether that input axis is the one along which a stream runs.
    """

    sources: tuple[InputAxis, ...]
    habit: int | None = None
    timed: bool = False
    first: int = 1
    stride: int = 1
    recipe: str = ""

    def __repr__(self) -> str:
        return "None" if self.habitual is None else str(self.habitual)

    @property
    def is_whole(self) -> bool:
        return (self.first, self.stride, self.recipe) == (1, 1, "")

    @property
    def habitual(self) -> int | None:
        return None if self.habit is None or self.recipe else (self.habit - self.first) // self.stride + 1


Dim: TypeAlias = int | Batch | Length


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[Dim, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def time_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.shape) if is_timed(dim)]

    def reshaped(self, shape: Sequence[Dim]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def with_dim(self, axis: int, dim: Dim) -> "TensorType":
        shape = list(self.shape)
        shape[axis] = dim
        return self.reshaped(shape)


class Discovery(Exception):
    """Something learned about the input axes."""


class MustBeFixed(Discovery):
    def __init__(self, *lengths: Length) -> None:
        self.sources = [source for length in lengths for source in length.sources]


class MustBeEqual(Discovery):
    def __init__(self, *lengths: Length) -> None:
        self.sources = [length.sources[0] for length in lengths]


class IsBatch(Discovery):
    def __init__(self, length: Length) -> None:
        self.source = length.sources[0]


def is_timed(dim: Dim) -> bool:
    return isinstance(dim, Length) and dim.timed and not dim.recipe


def clock_of(dim: Dim) -> int:
    """The number that inputs of one length share."""
    return dim.sources[0][0] if isinstance(dim, Length) else 0


def within_row(dim: Dim) -> int | Length:
    if dim is BATCH:
        raise Unsupported("it works across the rows of a batch, so one request would change another's answer")
    return dim


def fixed(dim: Dim) -> int:
    dim = within_row(dim)
    if isinstance(dim, Length):
        raise MustBeFixed(dim)
    return dim


def expect(dim: Dim, size: int, what: str) -> None:
    if fixed(dim) != size:
        raise Unsupported(f"its weights are for {size} {what}, but it is given {dim}")


def same(one: Dim, other: Dim) -> Dim:
    if one == other:
        return one
    lengths = [dim for dim in (one, other) if isinstance(dim, Length)]
    if BATCH in (one, other) and lengths and lengths[0].is_whole:
        raise IsBatch(lengths[0])
    if BATCH in (one, other) or not lengths:
        raise Unsupported(f"it joins an axis of length {one!r} with one of length {other!r}")
    paces = [(length.first, length.stride) for length in lengths if not length.recipe]
    if len(paces) == 2 and paces[0] == paces[1]:
        raise MustBeEqual(*lengths)
    raise MustBeFixed(*lengths)


def all_same(dims: Sequence[Dim]) -> Dim:
    """Many lengths make one discovery, not one each."""
    lengths = [dim for dim in dict.fromkeys(dims) if isinstance(dim, Length) and dim.is_whole]
    if len(lengths) > 1 and all(isinstance(dim, Length) for dim in dims):
        raise MustBeEqual(*lengths)
    return reduce(same, dims)


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for column in zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes], strict=True):
        dims = [dim for dim in column if dim != 1]
        ones = [dim for dim in dims if isinstance(dim, Length) and dim.habitual == 1]
        if ones and len(ones) < len(dims):
            raise MustBeFixed(*ones)
        result.append(all_same(dims) if dims else 1)
    return tuple(result)


def windowed(dim: Dim, span: int, stride: int = 1) -> Dim:
    """How many windows fit in an axis. Padding counts as a shorter span, and cropping as a longer one."""
    dim = within_row(dim)
    if (span, stride) == (1, 1):
        return dim
    if isinstance(dim, int):
        if dim < span:
            raise Unsupported(f"it needs an axis of at least {span}, but is given {dim}")
        return (dim - span) // stride + 1
    if dim.recipe:
        return derived(f"window {span} {stride}", dim)
    return replace(dim, first=dim.first + (span - 1) * dim.stride, stride=dim.stride * stride)


def derived(how: str, *dims: Dim) -> Length:
    lengths = [dim for dim in map(within_row, dims) if isinstance(dim, Length)]
    parts = [(dim.sources, dim.first, dim.stride, dim.recipe) if isinstance(dim, Length) else dim for dim in dims]
    sources = tuple(dict.fromkeys(source for length in lengths for source in length.sources))
    return Length(sources, recipe=f"{how} {hash(tuple(parts))}")


def normalize_axis(axis: object, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Unsupported(f"its axis {axis!r} is not one of a tensor of {rank} axes")
    return axis % rank


def normalize_axes(axes: object, rank: int) -> tuple[int, ...]:
    listed = axes if isinstance(axes, list | tuple | range) else [axes]
    return tuple(sorted({normalize_axis(axis, rank) for axis in listed}))
