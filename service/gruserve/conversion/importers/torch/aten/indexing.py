"""Operators that pick or place elements by other tensors."""

from typing import Any

import numpy as np

from gruserve.conversion.importers.torch.aten.values import RULES, Size, Untranslatable, Value, Writer, rule

RULES["embedding"] = lambda b, weight, indices, **_: b.op("Gather", b.of(weight), b.of(indices))
RULES["nonzero"] = lambda b, x: b.transpose(b.op("NonZero", b.of(x, bool)), 1, 0)


@rule("one_hot")
def _one_hot(b: Writer, x: Value, num_classes: int) -> str:
    if num_classes < 0:
        raise Untranslatable("counts the classes in its input; give one_hot its num_classes")
    # Looking the ids up gives the input its vocabulary.
    classes = b.ints(*range(num_classes))
    return b.cast(b.op("Equal", b.unsqueeze(b.op("Gather", classes, b.of(x)), x.rank), classes), np.int64)


def _leaves_in_order(index: Value, size: Size) -> bool:
    is_range = index.is_constant and index.rank == 1 and (index.array() == np.arange(len(index.array()))).all()
    return bool((is_range or index.notes.get("is_in_order")) and index.shape == (size,))


@rule("index_select")
def _index_select(b: Writer, x: Value, dim: int, index: Value) -> str:
    if _leaves_in_order(index, x.shape[dim]):
        return b.of(x)
    return b.op("Gather", b.of(x), b.unsqueeze(b.of(index), *[0] * (not index.rank)), axis=dim % x.rank)


@rule("gather")
def _gather(b: Writer, x: Value, dim: int, index: Value, **_: Any) -> str:
    return b.op("GatherElements", b.of(x), b.of(index), axis=dim % x.rank)


@rule("scatter")
def _scatter(
    b: Writer, x: Value, dim: int, index: Value, src: Any = None, value: Any = None, reduce: Any = None
) -> Any:
    if src is not None and not reduce and all(_leaves_in_order(each, x.shape[dim]) for each in (index, src)):
        return b.named(b.like(src), is_in_order=True)
    updates = (
        b.filled(value, index.shape)
        if src is None
        else b.op("Slice", b.like(src), b.ints(*[0] * x.rank), b.vector(index.shape))
    )
    reduction = (reduce or "none").replace("multiply", "mul")
    return b.op("ScatterElements", b.of(x), b.of(index), updates, axis=dim % x.rank, reduction=reduction)


RULES["scatter_add"] = lambda b, x, dim, index, src: _scatter(b, x, dim, index, src, reduce="add")


@rule("index _unsafe_index")
def _index(b: Writer, x: Value, indices: list[Value | None]) -> str:
    given = {axis: index for axis, index in enumerate(indices) if index}
    if any(index.dtype.kind in "bu" for index in given.values()):
        raise Untranslatable("picks elements by a mask, so that sizes depend on values; use torch.where or masked_fill")
    if len(given) == 1:
        ((axis, index),) = given.items()
        return b.of(x) if _leaves_in_order(index, x.shape[axis]) else b.op("Gather", b.of(x), b.of(index), axis=axis)
    for rows, frames in ((0, 1), (1, 0)) if list(given) == [0, 1] else ():
        if _leaves_in_order(given[rows], x.shape[rows]) and given[frames].shape == given[rows].shape:
            # One frame of each row.
            places = b.unsqueeze(b.of(given[frames], np.int64), *(at for at in range(x.rank) if at != rows))
            places = b.op("Expand", places, b.vector([1, 1, *x.shape[2:]]))
            return b.squeeze(b.op("GatherElements", b.of(x), places, axis=frames), frames)
    moved, places, order = _at_the_front(b, x, given)
    return b.transpose(b.op("GatherND", moved, places), *order)


def _at_the_front(b: Writer, x: Value, given: dict[int, Value]) -> tuple[str, str, list[int]]:
    """x with the indexed axes first, the places in it, and the order in which PyTorch has the axes of what is there."""
    others, rank = [axis for axis in range(x.rank) if axis not in given], max(index.rank for index in given.values())
    names = [b.of(index, np.int64) for index in given.values()]
    joint = names[0]
    for name in names[1:]:
        joint = b.op("Add", joint, name)
    places = b.op(
        "Concat", *(b.unsqueeze(b.op("Expand", name, b.op("Shape", joint)), rank) for name in names), axis=rank
    )
    before = min(given) if max(given) - min(given) < len(given) else 0
    order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others))]
    return b.transpose(b.of(x), *given, *others), places, order


@rule("index_put _index_put_impl")
def _index_put(b: Writer, x: Value, indices: list[Value | None], values: Value, accumulate: bool, **_: Any) -> str:
    given = {axis: index for axis, index in enumerate(indices) if index}
    axis, first = next(iter(given.items()))
    if any(index.dtype.kind in "bu" for index in given.values()):
        if len(given) > 1 or accumulate or values.rank > x.rank - axis - first.rank:
            raise Untranslatable("writes several values by a mask; use torch.where")
        mask = b.unsqueeze(b.of(first, bool), *range(first.rank, x.rank - axis))
        return b.where(mask, b.like(values), b.of(x), x.dtype)
    moved, places, order = _at_the_front(b, x, given)
    old = b.transpose(b.op("GatherND", moved, places), *order)
    new = b.transpose(b.op("Expand", b.like(values), b.op("Shape", old)), *np.argsort(order).tolist())
    written = b.op("ScatterND", moved, places, new, reduction="add" if accumulate else "none")
    return b.transpose(written, *np.argsort([*given, *(at for at in range(x.rank) if at not in given)]).tolist())


@rule("bucketize")
def _bucketize(b: Writer, x: Value, boundaries: Value, right: bool, **_: Any) -> str:
    values, edges = b.common(x, boundaries)
    passed = b.op("GreaterOrEqual" if right else "Greater", b.unsqueeze(values, x.rank), edges)
    return b.reduce("ReduceSum", b.cast(passed, b.result.dtype), x.rank)


@rule("topk")
def _topk(b: Writer, x: Value, k: Size, dim: int, largest: bool, **_: Any) -> list[str]:
    return b.multi("TopK", [b.of(x), b.vector([k])], 2, axis=dim % x.rank, largest=int(largest))


@rule("sort")
def _sort(b: Writer, x: Value, dim: int, descending: bool, **_: Any) -> Any:
    if b.simplifies_packing and x.notes.get("counts_frames"):
        # Packing needs its rows sorted, but the fused node doesn't.
        return [b.named(b.of(x), **x.notes), b.named(b.arange(b.vector(x.shape)), is_in_order=True)]
    if x.notes.get("is_in_order") and not descending:
        return [b.named(b.of(x), **x.notes)] * 2
    return b.multi("TopK", [b.of(x), b.size(b.of(x), dim)], 2, axis=dim % x.rank, largest=int(descending))
