"""Constants, casts, and arithmetic and logic with broadcasting."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.functions import argument, first_argument, first_tensor, function_name
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import TensorType, broadcast
from gruserve.errors import Unsupported

_WIDER = {"float16": "float32", "bfloat16": "float32"}
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")


class Constant(Op, digest_name="Constant"):
    array: Array

    def infer(self) -> list[TensorType]:
        return [TensorType(self.array.dtype.name, self.array.shape)]

    def evaluate(self) -> list[Array]:
        return [self.array]

    def lower(self, b: Lowering) -> list[str]:
        return [b.constant(self.array)]

    def to_keras(self, keras: Any) -> list[Any]:
        return [self.array]


class Cast(Op, digest_name="Cast"):
    keeps_values = True
    dtype: str

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(self.dtype, x.shape)]

    def evaluate(self, x: Array) -> list[Array]:
        return [x]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [b.cast(x.name, self.dtype)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [keras.ops.cast(x, self.dtype)]


# By the name that NumPy and keras.ops share: the ONNX operator, and the number of operands.
_ARITHMETIC = {
    "add": ("Add", 2), "subtract": ("Sub", 2), "multiply": ("Mul", 2), "divide": ("Div", 2), "power": ("Pow", 2),
    "maximum": ("Max", 2), "minimum": ("Min", 2), "negative": ("Neg", 1), "abs": ("Abs", 1), "sign": ("Sign", 1),
    "sqrt": ("Sqrt", 1), "log": ("Log", 1), "sin": ("Sin", 1), "cos": ("Cos", 1), "floor": ("Floor", 1),
    "ceil": ("Ceil", 1), "round": ("Round", 1), "reciprocal": ("Reciprocal", 1),
}  # fmt: skip
_LOGIC = {
    "equal": ("Equal", 2), "less": ("Less", 2), "less_equal": ("LessOrEqual", 2), "greater": ("Greater", 2),
    "greater_equal": ("GreaterOrEqual", 2), "logical_and": ("And", 2), "logical_or": ("Or", 2),
    "logical_xor": ("Xor", 2), "logical_not": ("Not", 1),
}  # fmt: skip
_FUNCTIONS = _ARITHMETIC | _LOGIC
_FLOAT_ONLY = ("divide", "sqrt", "log", "sin", "cos", "reciprocal")


class Elementwise(Op, digest_name="Elementwise"):
    function: str

    def infer(self, *operands: TensorType) -> list[TensorType]:
        dtype = "bool" if self.function in _LOGIC else operands[0].dtype
        return [TensorType(dtype, broadcast(*(operand.shape for operand in operands)))]

    def evaluate(self, *operands: Array) -> list[Array]:
        return [getattr(np, self.function)(*operands)]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        return [b.op(_FUNCTIONS[self.function][0], *(operand.name for operand in operands))]

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        return [getattr(keras.ops, self.function)(*operands)]


class Where(Op, digest_name="Where"):
    def infer(self, condition: TensorType, yes: TensorType, no: TensorType) -> list[TensorType]:
        return [yes.reshaped(broadcast(condition.shape, yes.shape, no.shape))]

    def evaluate(self, condition: Array, yes: Array, no: Array) -> list[Array]:
        return [np.where(condition, yes, no)]

    def lower(self, b: Lowering, condition: Wire, yes: Wire, no: Wire) -> list[str]:
        return [b.where(condition.name, yes.name, no.name, yes.type.dtype)]

    def to_keras(self, keras: Any, condition: Any, yes: Any, no: Any) -> list[Any]:
        return [keras.ops.where(condition, yes, no)]


def computed_dtype(name: object) -> str:
    """Half precision is computed in float32."""
    dtype = _WIDER.get(str(name), str(name))
    if dtype not in _DTYPES:
        raise Unsupported(f"the dtype {name!r} is not supported")
    return dtype


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def floats(call: LayerCall) -> Value:
    """A layer's one input, in the dtype that the layer computes in."""
    return cast(call.input.value, call.dtype)


def alike(*operands: Any) -> list[Value]:
    """Tensors and numbers, in the one dtype that Keras would promote them to."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    numbers = [np.asarray(operand) for operand in operands if not isinstance(operand, Value)]
    if any(number.dtype.kind not in "biuf" for number in numbers):
        raise Unsupported("it has an argument that is neither a tensor nor a number")
    dtype = max(dtypes or ["bool"], key=_DTYPES.index)
    for kind, needed in (("i", "int32"), ("f", "float32")):
        if any(number.dtype.kind == kind for number in numbers) and np.dtype(dtype).kind not in ("f", kind):
            dtype = needed
    return [cast(x, dtype) if isinstance(x, Value) else Constant(np.asarray(x, dtype))() for x in operands]


def apply(function: str, *operands: Any) -> Value:
    values = alike(*operands)
    if function.startswith("logical_"):
        values = [cast(value, "bool") for value in values]
    elif function in _FLOAT_ONLY and not values[0].dtype.startswith("float"):
        values = [cast(value, "float32") for value in values]
    return Elementwise(function)(*values)


def fold(function: str, operands: list[Value]) -> Value:
    return reduce(lambda one, other: apply(function, one, other), operands)


def where(condition: Value, yes: Any, no: Any) -> Value:
    return Where()(cast(condition, "bool"), *alike(yes, no))


def not_equal(one: Any, other: Any) -> Value:
    return apply("logical_not", apply("equal", one, other))


def true_like(x: Value) -> Value:
    return apply("logical_or", x, True)


_ALIASES = {"truediv": "divide", "truedivide": "divide", "realdiv": "divide", "pow": "power", "absolute": "abs"}
_BY_FUNCTION_NAME = {name.replace("_", ""): name for name in _FUNCTIONS} | _ALIASES | {"eq": "equal"}
_COMPOSED: dict[str, tuple[Callable[..., Value], int]] = {
    "notequal": (not_equal, 2),
    "ne": (not_equal, 2),
    "square": (lambda x: apply("multiply", x, x), 1),
    "rsqrt": (lambda x: apply("reciprocal", apply("sqrt", x)), 1),
    "squareddifference": (lambda x, y: apply("power", apply("subtract", x, y), 2), 2),
    "identity": (lambda x: x, 1),
    "copy": (lambda x: x, 1),
    "stopgradient": (lambda x: x, 1),
}


@reads_function(*_BY_FUNCTION_NAME, *_COMPOSED)
def read_arithmetic(call: LayerCall) -> Value:
    name = str(function_name(call.layer))
    count = _COMPOSED[name][1] if name in _COMPOSED else _FUNCTIONS[_BY_FUNCTION_NAME[name]][1]
    operands = [first_argument(call), argument(call, 1, "y", "x2")] if count == 2 else [first_tensor(call)]
    if call.config.get("decimals", default=0):
        raise Unsupported("it rounds to decimals")
    return _COMPOSED[name][0](*operands) if name in _COMPOSED else apply(_BY_FUNCTION_NAME[name], *operands)


@reads_function("cast", "converttotensor")
def read_cast(call: LayerCall) -> Signal:
    """A cast that changes nothing gives back the very tensor, with its mask."""
    x = first_tensor(call)
    dtype = argument(call, 1, "dtype", default=None) or x.dtype
    return call.input if dtype == x.dtype and call.args else Signal(cast(x, computed_dtype(dtype)))


@reads_function("oneslike", "zeroslike")
def read_filled_like(call: LayerCall) -> Value:
    x = first_tensor(call)
    filled = true_like(x) if function_name(call.layer) == "oneslike" else apply("logical_and", x, False)
    return cast(filled, computed_dtype(argument(call, 1, "dtype", default=None) or x.dtype))


@reads_function("where")
def read_where(call: LayerCall) -> Value:
    return where(argument(call, 0, "condition"), argument(call, 1, "x", "x1"), argument(call, 2, "y", "x2"))


@reads_function("clip", "clipbyvalue")
def read_clip(call: LayerCall) -> Value:
    least, most = argument(call, 1, "x_min", "clip_value_min"), argument(call, 2, "x_max", "clip_value_max")
    return apply("minimum", apply("maximum", first_tensor(call), least), most)
