"""Activations, as settings of other layers and as layers of their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall, Signal, reads, reads_function
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import streamed
from gruserve.conversion.graph.functions import argument, first_tensor, function_name
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.saved import Era
from gruserve.conversion.graph.shapes import TensorType, expect, normalize_axes, normalize_axis, within_row
from gruserve.conversion.onnx.formulas import Formula
from gruserve.conversion.ops.elementwise import apply, floats, where
from gruserve.errors import Unsupported

MASKED_SCORE = -1e9
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# hard_sigmoid is 0.2x + 0.5 before Keras 3, and x/6 + 0.5 since.
OLD_HARD_SIGMOID = "hard_sigmoid_fifth"
OLD_SLOPE_RATIO = 1.2
LEAKY = "leaky_relu:"


def _sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _elu(x: Array, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


@dataclass(frozen=True)
class Function:
    """fused: its name in a fused recurrent node, with its alpha and beta if it takes them."""

    evaluate: Callable[[Array], Any]
    lower: Callable[[Formula, str], str]
    fused: tuple[Any, ...] | None = None


FUNCTIONS = {
    "linear": Function(lambda x: x, lambda f, x: x, ("Affine", 1.0, 0.0)),
    "tanh": Function(np.tanh, lambda f, x: f("Tanh", x), ("Tanh",)),
    "sigmoid": Function(_sigmoid, lambda f, x: f("Sigmoid", x), ("Sigmoid",)),
    "relu": Function(lambda x: np.maximum(x, 0), lambda f, x: f("Relu", x), ("Relu",)),
    "hard_sigmoid": Function(
        lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda f, x: f.hard_sigmoid(x, 1 / 6), ("HardSigmoid", 1 / 6, 0.5)
    ),
    OLD_HARD_SIGMOID: Function(
        lambda x: np.clip(0.2 * x + 0.5, 0, 1), lambda f, x: f.hard_sigmoid(x, 0.2), ("HardSigmoid", 0.2, 0.5)
    ),
    "leaky_relu": Function(
        lambda x: np.maximum(x, 0.2 * x), lambda f, x: f("Max", x, f("Mul", x, 0.2)), ("LeakyRelu", 0.2)
    ),
    "elu": Function(_elu, Formula.elu, ("Elu", 1.0)),
    "softsign": Function(lambda x: x / (1 + np.abs(x)), Formula.softsign, ("Softsign",)),
    # Not fused: there onnxruntime takes log(1 + exp(x)), which is infinite from x = 89.
    "softplus": Function(lambda x: np.logaddexp(x, 0), Formula.softplus),
    "selu": Function(
        lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), lambda f, x: f("Mul", f.elu(x, _SELU_ALPHA), _SELU_SCALE)
    ),
    "celu": Function(_elu, Formula.elu, ("Elu", 1.0)),
    "relu6": Function(lambda x: np.clip(x, 0, 6), lambda f, x: f("Clip", x, 0, 6)),
    "hard_tanh": Function(lambda x: np.clip(x, -1, 1), lambda f, x: f("Clip", x, -1, 1)),
    "exponential": Function(np.exp, lambda f, x: f("Exp", x)),
    "silu": Function(lambda x: x * _sigmoid(x), lambda f, x: f("Mul", x, f("Sigmoid", x))),
    "hard_silu": Function(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), lambda f, x: f("Mul", x, f.hard_sigmoid(x, 1 / 6))),
    "gelu": Function(lambda x: x * 0.5 * (1 + np.vectorize(math.erf, [x.dtype])(x * math.sqrt(0.5))), Formula.gelu),
    "mish": Function(lambda x: x * np.tanh(np.logaddexp(x, 0)), lambda f, x: f("Mul", x, f("Tanh", f.softplus(x)))),
    "log_sigmoid": Function(lambda x: -np.logaddexp(-x, 0), lambda f, x: f("Neg", f.softplus(f("Neg", x)))),
    "tanh_shrink": Function(lambda x: x - np.tanh(x), lambda f, x: f("Sub", x, f("Tanh", x))),
    # Along the last axis. Only recurrent layers use this entry; elsewhere the axis needs checking, by `Softmax`.
    "softmax": Function(lambda x: np.exp(_log_softmax(x, -1)), lambda f, x: f("Softmax", x)),
}
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu", "exp": "exponential", "softmax_v2": "softmax"}


def function_of(name: str) -> Function:
    """A name in FUNCTIONS, or a leaky ReLU with its slope, as in `leaky_relu:0.1`."""
    if not name.startswith(LEAKY):
        return FUNCTIONS[name]
    slope = float(name.removeprefix(LEAKY))
    return Function(lambda x: np.where(x > 0, x, slope * x), lambda f, x: f.leaky(x, slope), ("LeakyRelu", slope))


def _log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def lower_function(b: Lowering, name: str, x: str, dtype: str) -> str:
    return function_of(name).lower(Formula(b, dtype), x)


class Activation(Op, digest_name="Activation"):
    function: str

    def infer(self, x: TensorType) -> list[TensorType]:
        return [x]

    def evaluate(self, x: Array) -> list[Array]:
        return [FUNCTIONS[self.function].evaluate(x)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        return [lower_function(b, self.function, x.name, x.type.dtype)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        if self.function == OLD_HARD_SIGMOID:
            return [keras.layers.Activation("hard_sigmoid", dtype=x.dtype)(x * OLD_SLOPE_RATIO)]
        return [keras.layers.Activation(self.function, dtype=x.dtype)(x)]


class Softmax(Op, digest_name="Softmax"):
    axis: int
    log: bool = False

    def infer(self, x: TensorType) -> list[TensorType]:
        within_row(x.shape[self.axis])
        return [x]

    def evaluate(self, x: Array) -> list[Array]:
        logarithms = _log_softmax(x, self.axis)
        return [logarithms if self.log else np.exp(logarithms)]

    def lower(self, b: Lowering, x: Wire) -> list[str]:
        if streamed(b, x.type.shape[self.axis]):
            raise LooksAhead("takes a softmax over all frames, and its weights are not only summed over them")
        return [b.op("LogSoftmax" if self.log else "Softmax", x.name, axis=self.axis)]

    def to_keras(self, keras: Any, x: Any) -> list[Any]:
        return [(keras.ops.log_softmax if self.log else keras.ops.softmax)(x, axis=self.axis)]


def function_named(setting: Any, era: Era) -> str:
    """The key in FUNCTIONS (or "log_softmax") of an activation as a config has it."""
    name = setting
    if isinstance(setting, dict) and setting.get("class_name") == "function":
        stock = str(setting.get("module")).startswith(("keras.", "tf_keras.", "tensorflow."))
        # Keras 3 records no module for TensorFlow's own softmax.
        stock = stock or setting.get("config") == "softmax_v2"
        name = setting.get("config") if stock else f"{setting.get('config')} (your own function)"
    name = _ALIASES.get(name, name) if isinstance(name, str) else None
    if name not in (*FUNCTIONS, "log_softmax") or name == OLD_HARD_SIGMOID:
        raise Unsupported(f"its activation {name or setting!r} is not a stock one")
    return OLD_HARD_SIGMOID if name == "hard_sigmoid" and era.major < 3 else str(name)


def cell_function_named(setting: Any, era: Era) -> str:
    """For `function_of`. A cell's activation may be a layer, as in `GRU(activation=LeakyReLU(0.1))`."""
    match setting:
        case {"class_name": "LeakyReLU", "config": {"alpha": slope} | {"negative_slope": slope}}:
            return f"{LEAKY}{float(np.float32(slope))}"
        case {"class_name": "ReLU", "config": {"max_value": None, "negative_slope": 0, "threshold": 0}}:
            return "relu"
    if (name := function_named(setting, era)) not in FUNCTIONS:
        raise Unsupported(f"its activation {name!r} has no op for a recurrent cell")
    return name


def _activated(x: Value, name: str) -> Value:
    if name in ("softmax", "log_softmax"):
        return Softmax(x.rank - 1, log=name == "log_softmax")(x)
    return x if name == "linear" else Activation(name)(x)


def activate(call: LayerCall, x: Value) -> Value:
    """Applies a layer's `activation` setting, which may itself be a layer, as in `activation=LeakyReLU(0.1)`."""
    setting = call.config.get("activation", default="linear")
    if isinstance(setting, dict) and isinstance(setting.get("config"), dict):
        inner = type(call.layer)(str(setting.get("class_name")), call.layer.name, setting["config"])
        if inner.class_name in ("LeakyReLU", "ReLU", "ELU", "Softmax", "Activation", "ThresholdedReLU"):
            return call.reading.invoke(inner, (Signal(x),), {})[0].value
    return _activated(x, function_named(setting, call.era))


def _leaky(x: Value, slope: Any, threshold: float = 0.0) -> Value:
    below = apply("multiply", apply("subtract", x, threshold) if threshold else x, slope)
    return where(apply("greater", x, threshold), x, below)


def _scaled_elu(x: Value, alpha: float) -> Value:
    elu = Activation("elu")(x)
    return elu if alpha == 1 else _leaky(elu, alpha)


@reads("Activation")
def read_activation(call: LayerCall) -> Signal:
    return call.keeping_mask(activate(call, floats(call)))


@reads("LeakyReLU")
def read_leaky_relu(call: LayerCall) -> Signal:
    return call.keeping_mask(_leaky(floats(call), call.config.number("negative_slope", "alpha", default=0.3)))


def _relu(call: LayerCall, x: Value) -> Value:
    slope, threshold = (call.config.number(key, default=0.0) for key in ("negative_slope", "threshold"))
    most = call.config.number("max_value", default=math.inf)
    y = _leaky(x, slope, threshold) if slope or threshold else Activation("relu")(x)
    return apply("minimum", y, most) if most < math.inf else y


@reads("ReLU")
def read_relu(call: LayerCall) -> Signal:
    return call.keeping_mask(_relu(call, floats(call)))


@reads("ThresholdedReLU")
def read_thresholded_relu(call: LayerCall) -> Signal:
    return call.keeping_mask(_leaky(floats(call), 0.0, call.config.number("theta", default=1.0)))


@reads("ELU")
def read_elu(call: LayerCall) -> Signal:
    return call.keeping_mask(_scaled_elu(floats(call), call.config.number("alpha", default=1.0)))


@reads("PReLU")
def read_prelu(call: LayerCall) -> Signal:
    x = floats(call)
    shared = normalize_axes(call.config.get("shared_axes", default=[]), x.rank)
    (slopes,) = call.weights([None] * (x.rank - 1))
    for axis, size in enumerate(slopes.shape, 1):
        if axis not in shared and size != 1:
            expect(x.shape[axis], size, f"values on axis {axis}")
    return call.keeping_mask(_leaky(x, slopes))


@reads("Softmax")
def read_softmax(call: LayerCall) -> Signal:
    x, mask = floats(call), call.mask
    axes = normalize_axes(call.config.get("axis", default=-1), x.rank)
    if len(axes) != 1:
        raise Unsupported("it takes a softmax over several axes")
    if mask is None or call.era.version < (2, 4) or (call.era.major == 2 and not call.era.tf_keras):
        return call.keeping_mask(Softmax(axes[0])(x))
    if mask.rank != x.rank:
        raise Unsupported("its mask has fewer axes than its input, which Keras lines up with the wrong axes")
    y = Softmax(axes[0])(where(mask, x, MASKED_SCORE))
    return Signal(where(mask, y, 0) if call.era.version >= (3, 10) else y, call.input.mask)


_BY_FUNCTION_NAME = {name.replace("_", ""): _ALIASES.get(name, name) for name in (*FUNCTIONS, *_ALIASES)}


@reads_function(*_BY_FUNCTION_NAME, "logsoftmax")
def read_activation_function(call: LayerCall) -> Value:
    x, name = first_tensor(call), _BY_FUNCTION_NAME.get(str(function_name(call.layer)), "log_softmax")
    if name in ("softmax", "log_softmax"):
        return Softmax(normalize_axis(argument(call, 1, "axis", default=-1), x.rank), log=name != "softmax")(x)
    if name == "leaky_relu":
        return _leaky(x, argument(call, 1, "negative_slope", "alpha", default=0.2))
    if name == "relu" and len(call.args) < 2:
        return _relu(call, x)
    if name == "elu":
        return _scaled_elu(x, argument(call, 1, "alpha", default=1.0))
    if name == "gelu" and argument(call, 1, "approximate", default=call.era.major >= 3):
        cubic = apply("add", x, apply("multiply", apply("multiply", apply("multiply", x, x), x), 0.044715))
        return apply("multiply", x, Activation("sigmoid")(apply("multiply", cubic, 2 * math.sqrt(2 / math.pi))))
    if name != "gelu" and (len(call.args) > 1 or call.config.get("alpha", default=1.0) != 1.0):
        raise Unsupported("it has arguments beyond its input")
    return _activated(x, function_named(name, call.era))
