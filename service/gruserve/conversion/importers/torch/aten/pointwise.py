"""Operators that work on each element alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gruserve.conversion.importers.torch.aten.values import RANDOM, RULES, Untranslatable, Value, Writer, rule
from gruserve.conversion.onnx.formulas import Formula

_SAME_NAME = (
    "Abs Neg Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Tanh Sigmoid Relu Sign Reciprocal"
)
_FORMULAS: dict[str, Callable[[Formula, str], str]] = {
    **{op.lower(): partial(lambda op, f, x: f(op, x), op) for op in _SAME_NAME.split()},
    "erf": Formula.erf,
    "sgn": lambda f, x: f("Sign", x),
    "rsqrt": lambda f, x: f("Reciprocal", f("Sqrt", x)),
    "log2": lambda f, x: f("Div", f("Log", x), math.log(2)),
    "log10": lambda f, x: f("Div", f("Log", x), math.log(10)),
    "log1p": lambda f, x: f("Log", f("Add", x, 1)),
    "expm1": lambda f, x: f("Sub", f("Exp", x), 1),
    "exp2": lambda f, x: f("Pow", 2, x),
    "trunc": lambda f, x: f("Mul", f("Sign", x), f("Floor", f("Abs", x))),
    "silu": lambda f, x: f("Mul", x, f("Sigmoid", x)),
    "mish": lambda f, x: f("Mul", x, f("Tanh", f.softplus(x))),
    "hardsigmoid": lambda f, x: f.hard_sigmoid(x, 1 / 6),
    "hardswish": lambda f, x: f("Mul", x, f.hard_sigmoid(x, 1 / 6)),
    "log_sigmoid": lambda f, x: f("Neg", f.softplus(f("Neg", x))),
    "floor": lambda f, x: f("Floor", x) if np.dtype(f.dtype).kind == "f" else x,
    "ceil": lambda f, x: f("Ceil", x) if np.dtype(f.dtype).kind == "f" else x,
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _unary(formula: Callable[[Formula, str], str], b: Writer, x: Value) -> str:
    return formula(b.f, b.like(x))


def _compared(op: str, b: Writer, x: Any, other: Any) -> str:
    return b.op(op, *b.common(x, other))


def _logical(op: str, b: Writer, x: Any, other: Any = None) -> str:
    if b.result.dtype != bool:
        raise Untranslatable("works on the bits of integers")
    return b.op(op, *(b.like(each) for each in (x, other) if each is not None))


RULES |= {name: partial(_unary, formula) for name, formula in _FORMULAS.items()}
RULES |= {name: partial(_compared, op) for name, op in _COMPARISONS.items()}
RULES |= {
    f"{kind}_{op.lower()}": partial(_logical, op)
    for kind in ("logical", "bitwise")
    for op in ("And", "Or", "Xor", "Not")
}
RULES["ne"] = lambda b, x, other: b.op("Not", _compared("Equal", b, x, other))
RULES["isnan"] = lambda b, x: b.op("IsNaN", b.of(x, np.float32))
RULES["isinf"] = lambda b, x: b.op("IsInf", b.of(x, np.float64))
RULES["maximum"] = RULES["fmax"] = lambda b, x, other: b.op("Max", b.like(x), b.like(other))
RULES["minimum"] = RULES["fmin"] = lambda b, x, other: b.op("Min", b.like(x), b.like(other))
RULES["clamp_min"] = lambda b, x, min: _clamp(b, x, min, None)
RULES["clamp_max"] = lambda b, x, max: _clamp(b, x, None, max)
RULES["hardtanh"] = lambda b, x, min_val, max_val: _clamp(b, x, min_val, max_val)
RULES["leaky_relu"] = lambda b, x, negative_slope: b.f.leaky(b.of(x), negative_slope)
RULES["fmod"] = lambda b, x, other: b.op("Mod", b.like(x), b.like(other), fmod=1)
RULES["floor_divide"] = lambda b, x, other: _div(b, x, other, "floor")
RULES["rsub"] = lambda b, x, other, alpha: _sub(b, other, x, alpha)
RULES["masked_fill"] = lambda b, x, mask, value: _where(b, mask, value, x)
RULES["atan2"] = lambda b, x, other: atan2(b.f, b.like(x), b.like(other))


@rule("to _to_copy type_as convert_element_type")
def _cast(b: Writer, x: Value, **_: Any) -> Value:
    return b.named(b.like(x), **x.notes if b.result.dtype.kind == x.dtype.kind == "i" else {})


def _scaled(b: Writer, x: Any, alpha: Any) -> str:
    return b.like(x) if alpha == 1 else b.op("Mul", b.like(x), b.like(alpha))


@rule("add")
def _add(b: Writer, x: Any, other: Any, alpha: Any = 1) -> str:
    return b.op("Or" if b.result.dtype == bool else "Add", b.like(x), _scaled(b, other, alpha))


@rule("sub")
def _sub(b: Writer, x: Any, other: Any, alpha: Any = 1) -> str:
    return b.op("Sub", b.like(x), _scaled(b, other, alpha))


@rule("mul")
def _mul(b: Writer, x: Any, other: Any) -> str:
    return b.op("And" if b.result.dtype == bool else "Mul", b.like(x), b.like(other))


@rule("div")
def _div(b: Writer, x: Any, other: Any, rounding_mode: str | None = None) -> str:
    if b.result.dtype.kind != "f" and rounding_mode == "floor":
        return b.op("Div", b.op("Sub", b.like(x), _remainder(b, x, other)), b.like(other))
    quotient = b.op("Div", b.like(x), b.like(other))
    return _FORMULAS[rounding_mode](b.f, quotient) if rounding_mode and b.result.dtype.kind == "f" else quotient


@rule("remainder")
def _remainder(b: Writer, x: Any, other: Any) -> str:
    if b.result.dtype.kind != "f":
        return b.op("Mod", b.like(x), b.like(other))
    return b.op("Sub", b.like(x), b.op("Mul", _div(b, x, other, "floor"), b.like(other)))


@rule("pow")
def _pow(b: Writer, x: Any, exponent: Any) -> str:
    base = b.like(x)
    return b.op("Mul", base, base) if exponent == 2 else b.op("Pow", base, b.like(exponent))


@rule("round")
def _round(b: Writer, x: Value, decimals: int = 0) -> str:
    f, unit = b.f, 10.0**decimals
    return f("Div", f("Round", f("Mul", b.of(x), unit)), unit) if x.dtype.kind == "f" else b.of(x)


@rule("clamp")
def _clamp(b: Writer, x: Value, min: Any, max: Any) -> str:
    y = b.like(x) if min is None else b.op("Max", b.like(x), b.like(min))
    return y if max is None else b.op("Min", y, b.like(max))


@rule("where")
def _where(b: Writer, condition: Value, x: Any = None, other: Any = None) -> str:
    if x is None:
        raise Untranslatable("asks for the places of some values, whose number depends on the input")
    return b.where(b.of(condition, bool), b.like(x), b.like(other), b.result.dtype)


@rule("elu")
def _elu(b: Writer, x: Value, alpha: float, scale: float, input_scale: float) -> str:
    f, name = b.f, b.of(x)
    if input_scale == 1 and scale == 1:
        return f.elu(name, alpha)
    below = f("Mul", f("Sub", f("Exp", f("Mul", f("Min", name, 0), input_scale)), 1), alpha)
    return f("Mul", f("Add", f("Relu", name), below), scale)


@rule("rrelu")
def _rrelu(b: Writer, x: Value, lower: float, upper: float, training: bool, **_: Any) -> str:
    if training:
        raise Untranslatable(RANDOM)
    return b.f.leaky(b.of(x), (lower + upper) / 2)


@rule("gelu")
def _gelu(b: Writer, x: Value, approximate: str) -> str:
    f, name = b.f, b.of(x)
    if approximate == "none":
        return f.gelu(name)
    inner = f("Mul", f("Add", name, f("Mul", f("Pow", name, 3), 0.044715)), math.sqrt(2 / math.pi))
    return f("Mul", f("Mul", name, 0.5), f("Add", f("Tanh", inner), 1))


@rule("softplus")
def _softplus(b: Writer, x: Value, beta: float, threshold: float) -> str:
    f = b.f
    scaled = f("Mul", b.of(x), beta)
    return f("Where", f("Greater", scaled, threshold), b.of(x), f("Div", f.softplus(scaled), beta))


@rule("prelu")
def _prelu(b: Writer, x: Value, weight: Value) -> str:
    slopes = b.constant(weight.array().reshape([-1, *[1] * (x.rank - 2)] if weight.array().size > 1 else []))
    return b.f("Add", b.f("Relu", b.of(x)), b.f("Mul", b.f("Min", b.of(x), 0), slopes))


def atan2(f: Formula, y: str, x: str) -> str:
    turn = f("Where", f("Less", y, 0), -math.pi, math.pi)
    angle = f("Add", f("Atan", f("Div", y, x)), f("Where", f("Less", x, 0), turn, 0))
    return f("Where", f("Equal", x, 0), f("Mul", f("Sign", y), math.pi / 2), angle)
