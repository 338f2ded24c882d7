"""Operators that make tensors, or move their elements about."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gruserve.conversion.importers.torch.aten.values import (
    RULES,
    Size,
    Untranslatable,
    Value,
    Varying,
    Writer,
    difference,
    rule,
)
from gruserve.conversion.onnx.edit import END
from gruserve.conversion.onnx.formulas import Formula

for _name, _fill in (("zeros", 0), ("empty", 0), ("ones", 1), ("full", None)):
    rule(f"{_name} new_{_name} {_name}_like")(
        lambda b, x=None, size=None, fill_value=_fill, **_: b.filled(fill_value, x.shape if size is None else size)
    )
RULES["empty_strided"] = RULES["empty_permuted"] = RULES["new_empty_strided"] = RULES["empty"]
RULES["zero"] = RULES["zeros_like"]
RULES["fill"] = lambda b, x, value: b.filled(value, x.shape)
RULES["scalar_tensor"] = lambda b, s, **_: b.like(s)
RULES["permute"] = lambda b, x, dims: b.transpose(b.of(x), *(axis % x.rank for axis in dims))
RULES["unsqueeze"] = lambda b, x, dim: b.unsqueeze(b.of(x), dim % (x.rank + 1))
RULES["t"] = lambda b, x: _transpose(b, x, 0, -1)
RULES["tril"] = lambda b, x, diagonal: b.op("Trilu", b.of(x), b.of(diagonal), upper=0)
RULES["triu"] = lambda b, x, diagonal: b.op("Trilu", b.of(x), b.of(diagonal), upper=1)


@rule("arange")
def _arange(b: Writer, end: Any, start: Any = 0, step: Any = 1, **_: Any) -> Value:
    is_whole = all(np.asarray(getattr(each, "values", each)).dtype.kind == "i" for each in (start, end, step))
    counted = b.op("Range", *(b.of(each, np.int64 if is_whole else np.float64) for each in (start, end, step)))
    name = counted if is_whole and b.result.dtype == np.int64 else b.cast(counted, b.result.dtype)
    return b.named(name, is_in_order=start == 0 and step == 1)


@rule("linspace")
def _linspace(b: Writer, start: Any, end: Any, steps: Size, **_: Any) -> str:
    f, count = Formula(b, np.float64), b.vector([steps])
    first, last = (b.of(each, np.float64) for each in (start, end))
    step = f("Div", f("Sub", last, first), f("Max", f("Sub", b.cast(count, np.float64), 1), 1))
    return b.cast(f("Add", first, f("Mul", b.cast(b.arange(count), np.float64), step)), b.result.dtype)


@rule("eye")
def _eye(b: Writer, **_: Any) -> str:
    rows, columns = (b.arange(b.vector([size])) for size in b.result.shape)
    return b.cast(b.op("Equal", b.unsqueeze(rows, 1), columns), b.result.dtype)


@rule("as_strided")
def _as_strided(
    b: Writer, x: Value, size: list[Size], stride: list[Size], storage_offset: Size | None, is_dense: bool
) -> str:
    if not is_dense:
        raise Untranslatable("uses as_strided on a view; use unfold")
    places = b.of(storage_offset or 0)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        along = b.op("Mul", b.arange(b.vector([count])), b.of(step))
        places = b.op("Add", places, b.unsqueeze(along, *range(1, len(size) - axis)))
    return b.op("Gather", b.op("Reshape", b.of(x), b.ints(-1)), places)


@rule("copy")
def _copy(b: Writer, x: Value, src: Any, **_: Any) -> str:
    return b.like(src) if getattr(src, "shape", None) == x.shape else b.filled(src, x.shape)


@rule("view reshape _unsafe_view")
def _view(b: Writer, x: Value, size: Sequence[Size] | None = None, shape: Sequence[Size] = ()) -> str:
    sizes = list(shape if size is None else size)
    unknown = [at for at, each in enumerate(sizes) if isinstance(each, Varying) and each not in b.sizes]
    if len(unknown) == 1 and -1 not in sizes:
        sizes[unknown[0]] = -1
    return b.op("Reshape", b.of(x), b.vector(sizes))


@rule("flatten")
def _flatten(b: Writer, x: Value, start_dim: int, end_dim: int) -> str:
    start, end = (axis % (x.rank or 1) for axis in (start_dim, end_dim))
    merged = b.result.shape[start]
    return str(_view(b, x, [*x.shape[:start], -1 if isinstance(merged, Varying) else merged, *x.shape[end + 1 :]]))


@rule("squeeze")
def _squeeze(b: Writer, x: Value, dim: int | list[int] | None = None) -> str:
    axes = range(x.rank) if dim is None or not x.rank else {axis % x.rank for axis in np.ravel(dim).tolist()}
    return b.squeeze(b.of(x), *(axis for axis in sorted(axes) if x.shape[axis] == 1))


@rule("transpose")
def _transpose(b: Writer, x: Value, dim0: int, dim1: int) -> str:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return b.transpose(b.of(x), *order)


@rule("expand")
def _expand(b: Writer, x: Value, size: Sequence[Size], **_: Any) -> str:
    before = [*[1] * (len(size) - x.rank), *x.shape]
    return b.op(
        "Expand", b.of(x), b.vector([1 if new in (-1, old) else new for new, old in zip(size, before, strict=True)])
    )


@rule("repeat")
def _repeat(b: Writer, x: Value, repeats: Sequence[Size]) -> str:
    before = [*[1] * (len(repeats) - x.rank), *x.shape]
    if all(1 in pair for pair in zip(before, repeats, strict=True)):
        return b.op("Expand", b.of(x), b.vector(repeats))
    return b.op("Tile", b.unsqueeze(b.of(x), *range(len(repeats) - x.rank)), b.vector(repeats))


def _from_the_end(index: Size, size: Size) -> Size:
    """`x[x.size(0) - 1]` is `x[-1]`."""
    back = difference(index, size)
    return back if isinstance(index, Varying) and isinstance(back, int) and back < 0 else index


@rule("select")
def _select(b: Writer, x: Value, dim: int, index: Size) -> str:
    axis, pieces = x.notes.get("pieces", (None, {}))
    if axis == dim % x.rank and index in pieces:
        return str(pieces[index])
    return b.op("Gather", b.of(x), b.of(_from_the_end(index, x.shape[dim])), axis=dim % x.rank)


@rule("slice")
def _slice(b: Writer, x: Value, dim: int, start: Size | None, end: Size | None, step: Size = 1) -> str:
    size = x.shape[dim]
    end = END if end is None or (isinstance(end, Varying) and end == size) else _from_the_end(end, size)
    bounds = [start or 0, end, dim % x.rank, step]
    return b.op("Slice", b.of(x), *(b.vector([each]) for each in bounds))


@rule("select_scatter")
def _select_scatter(b: Writer, x: Value, src: Value, dim: int, index: Size) -> Value:
    """Frames that are written one by one end up as if they had been stacked."""
    axis, size, piece = dim % x.rank, x.shape[dim], b.like(src)
    if isinstance(index, Varying) or isinstance(size, Varying):
        index = _from_the_end(index, size)
        return b.named(
            _between(b, x, b.unsqueeze(piece, axis), axis, index, None if index == -1 else difference(index, -1))
        )
    index %= size
    known, pieces = x.notes.get("pieces", (axis, {}))
    pieces = (pieces if known == axis else {}) | {index: piece}
    if len(pieces) < size:
        return b.named(_between(b, x, b.unsqueeze(piece, axis), axis, index, index + 1), pieces=(axis, pieces))
    stacked = b.op("Concat", *(b.unsqueeze(pieces[at], axis) for at in range(size)), axis=axis)
    return b.named(stacked, pieces=(axis, pieces))


@rule("slice_scatter")
def _slice_scatter(b: Writer, x: Value, src: Value, dim: int, start: Size | None, end: Size | None, step: int) -> Any:
    axis = dim % x.rank
    if step != 1:
        size = b.vector([x.shape[axis]])
        places = b.op(
            "Slice", b.arange(size), *(b.vector([n]) for n in (start or 0, END if end is None else end, 0, step))
        )
        places = b.op("Reshape", places, b.ints(*(-1 if at == axis else 1 for at in range(x.rank))))
        return b.op(
            "ScatterElements", b.of(x), b.op("Expand", places, b.op("Shape", b.of(src))), b.like(src), axis=axis
        )
    if src.shape[axis] == 1 and isinstance(x.shape[axis], int) and not isinstance(start, Varying):
        return _select_scatter(b, x, b.named(b.squeeze(b.like(src), axis)), axis, start or 0)
    return _between(b, x, b.like(src), axis, start or 0, end)


def _between(b: Writer, x: Value, middle: str, axis: int, start: Size, end: Size | None) -> str:
    before = [_slice(b, x, axis, 0, start)] if start != 0 else []
    is_to_the_end = end is None or end == x.shape[axis] or (isinstance(end, int) and end > END // 2)
    return b.op("Concat", *before, middle, *([] if is_to_the_end else [_slice(b, x, axis, end, None)]), axis=axis)


@rule("cat")
def _cat(b: Writer, tensors: list[Value], dim: int) -> str:
    return b.op("Concat", *(b.like(x) for x in tensors if 0 not in x.shape), axis=dim % b.result.rank)


@rule("stack")
def _stack(b: Writer, tensors: list[Value], dim: int) -> str:
    axis = dim % b.result.rank
    return b.op("Concat", *(b.unsqueeze(b.like(x), axis) for x in tensors), axis=axis)


@rule("flip")
def _flip(b: Writer, x: Value, dims: list[int]) -> str:
    count = len(dims)
    return b.op("Slice", b.of(x), b.ints(*[-1] * count), b.ints(*[-END] * count), b.ints(*dims), b.ints(*[-1] * count))


@rule("roll")
def _roll(b: Writer, x: Value, shifts: list[int], dims: list[int]) -> str:
    name = b.of(x)
    for shift, axis in zip(shifts, dims, strict=True):
        cut = b.op("Mod", b.ints(-shift), b.vector([x.shape[axis]]))
        parts = (b.op("Slice", name, *bounds, b.ints(axis)) for bounds in ((cut, b.ints(END)), (b.ints(0), cut)))
        name = b.op("Concat", *parts, axis=axis)
    return name


@rule("unfold")
def _unfold(b: Writer, x: Value, dimension: int, size: int, step: int) -> str:
    axis = dimension % x.rank
    return b.move_axis(b.windows(b.of(x), axis, size, step), x.rank + 1, axis + 1, x.rank)


@rule("pad constant_pad_nd")
def _pad(b: Writer, x: Value, pad: list[Size], mode: str = "constant", value: Any = None) -> str:
    if mode == "circular":
        name = b.of(x)
        for axis, before, after in zip(range(x.rank - 1, -1, -1), pad[::2], pad[1::2], strict=False):
            head = [b.slice(name, axis, -before)] if before else []
            name = b.op("Concat", *head, name, b.slice(name, axis, 0, int(after)), axis=axis)
        return name
    widths = [*pad, *[0] * (2 * x.rank - len(pad))]
    pads = b.vector([*widths[::2][::-1], *widths[1::2][::-1]])
    return b.op("Pad", b.of(x), pads, *[b.like(value or 0)] * bool(value), mode=mode.replace("replicate", "edge"))


for _rank in "123":
    RULES[f"reflection_pad{_rank}d"] = lambda b, x, padding: _pad(b, x, padding, "reflect")
    RULES[f"replication_pad{_rank}d"] = lambda b, x, padding: _pad(b, x, padding, "replicate")
