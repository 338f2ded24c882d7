"""Operators that combine the elements of an axis."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gruserve.conversion.importers.torch.aten.values import RULES, Value, Writer, rule

Axes = int | Sequence[int] | None


def axes_of(x: Value, dim: Axes) -> list[int]:
    named = [] if dim is None or not x.rank else np.ravel(dim).tolist()
    return sorted({axis % x.rank for axis in named}) or list(range(x.rank))


def reduced(b: Writer, op: str, name: str, axes: list[int], keepdim: bool) -> str:
    return b.op(op, name, b.ints(*axes), keepdims=int(keepdim)) if axes else name


def _plain(op: str, b: Writer, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> str:
    if b.result.dtype == bool:
        return b.cast(reduced(b, op, b.cast(b.of(x, bool), np.int32), axes_of(x, dim), keepdim), bool)
    return reduced(b, op, b.like(x), axes_of(x, dim), keepdim)


def _place(op: str, b: Writer, x: Value, dim: int | None, keepdim: bool) -> str:
    name = b.of(x, np.int32 if x.dtype == bool else None)
    if dim is None:
        return b.unsqueeze(b.op(op, b.op("Reshape", name, b.ints(-1)), keepdims=0), *range(x.rank * keepdim))
    return b.op(op, name, axis=dim % x.rank, keepdims=int(keepdim))


def _extreme(op: str, b: Writer, x: Value, dim: int | None = None, keepdim: bool = False, other: Any = None) -> Any:
    if other is not None:
        return b.op(op, b.like(x), b.like(other))
    found = _plain(f"Reduce{op}", b, x, dim, keepdim)
    return found if dim is None else [found, _place(f"Arg{op}", b, x, dim, keepdim)]


_OPS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "any": "Max", "amin": "Min", "all": "Min"}
RULES |= {name: partial(_plain, f"Reduce{op}") for name, op in (_OPS | {"logsumexp": "LogSumExp"}).items()}
RULES |= {op.lower(): partial(_extreme, op) for op in ("Max", "Min")}
RULES |= {op.lower(): partial(_place, op) for op in ("ArgMax", "ArgMin")}
RULES["cumsum"] = lambda b, x, dim, **_: b.op("CumSum", b.like(x), b.of(dim % x.rank))
RULES["softmax"] = RULES["_softmax"] = lambda b, x, dim, **_: b.op("Softmax", b.like(x), axis=dim % x.rank)
RULES["log_softmax"] = RULES["_log_softmax"] = lambda b, x, dim, **_: b.op("LogSoftmax", b.like(x), axis=dim % x.rank)
RULES["var"] = lambda b, **args: _var_mean(b, **args)[0]
RULES["std"] = lambda b, **args: b.op("Sqrt", _var_mean(b, **args)[0])


def moments(b: Writer, x: Value, axes: list[int]) -> tuple[str, str]:
    """The biased variance and the mean, with all axes kept."""
    mean = reduced(b, "ReduceMean", b.like(x), axes, True)
    centred = b.op("Sub", b.like(x), mean)
    return reduced(b, "ReduceMean", b.op("Mul", centred, centred), axes, True), mean


@rule("var_mean")
def _var_mean(
    b: Writer, x: Value, dim: Axes = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> list[str]:
    axes, lost = axes_of(x, dim), int(unbiased) if correction is None else correction
    variance, mean = moments(b, x, axes)
    if lost:
        count = b.cast(b.reduce("ReduceProd", b.pick(b.op("Shape", b.of(x)), axes), 0), b.result.dtype)
        variance = b.f("Mul", variance, b.f("Div", count, b.f("Sub", count, lost)))
    return [each if keepdim else b.squeeze(each, *axes) for each in (variance, mean)]


@rule("linalg_vector_norm norm")
def _norm(
    b: Writer, x: Value, ord: Any = None, p: Any = None, dim: Axes = None, keepdim: bool = False, **_: Any
) -> str:
    f, axes, power = b.f, axes_of(x, dim), float(next(each for each in (ord, p, 2) if each is not None))
    sizes = f("Abs", b.like(x))
    if math.isinf(power):
        return reduced(b, "ReduceMax" if power > 0 else "ReduceMin", sizes, axes, keepdim)
    if power in (0, 1):
        return reduced(b, "ReduceSum", sizes if power else f("Sign", sizes), axes, keepdim)
    return f("Pow", reduced(b, "ReduceSum", f("Pow", sizes, power), axes, keepdim), 1 / power)
