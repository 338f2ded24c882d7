"""One frame of a recurrent layer: its arithmetic, and how ONNX and Keras 3 lay out its weights."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.core import Digested
from gruserve.conversion.graph.lowering import Lowering
from gruserve.conversion.ops.activation import LEAKY, OLD_HARD_SIGMOID, OLD_SLOPE_RATIO, function_of, lower_function
from gruserve.errors import Unsupported

Kind: TypeAlias = Literal["GRU", "LSTM", "SimpleRNN"]
GATES: dict[Kind, int] = {"GRU": 3, "LSTM": 4, "SimpleRNN": 1}
_ONNX_GATE_ORDER = {"GRU": (0, 1, 2), "LSTM": (0, 3, 1, 2), "SimpleRNN": (0,)}


class Cell(Digested, digest_name="Cell"):
    """kernel [features, gates * units], recurrent_kernel [units, gates * units], biases [gates * units].

    Gates stand in Keras's order: z, r, h for a GRU, and i, f, c, o for an LSTM.
    A GRU has a recurrent bias if, and only if, it applies the reset gate after the recurrent product.
    """

    kind: Kind
    kernel: Array
    recurrent_kernel: Array
    bias: Array
    recurrent_bias: Array | None = None
    activation: str = "tanh"
    gate_activation: str = "sigmoid"

    @property
    def units(self) -> int:
        return len(self.recurrent_kernel)

    @property
    def dtype(self) -> str:
        return str(self.kernel.dtype.name)

    @property
    def state_roles(self) -> tuple[str, ...]:
        return ("h", "c") if self.kind == "LSTM" else ("h",)

    @property
    def _activations(self) -> list[str]:
        gate, other = self.gate_activation, self.activation
        return {"GRU": [gate, other], "LSTM": [gate, other, other], "SimpleRNN": [other]}[self.kind]

    @property
    def fuses(self) -> bool:
        return self.dtype == "float32" and all(function_of(name).fused for name in self._activations)

    @property
    def why_not_cudnn(self) -> str | None:
        if self.dtype != "float32":
            return f"it computes in {self.dtype}"
        if self.kind == "GRU" and self.recurrent_bias is None:
            return "it has reset_after=False"
        if self.gate_activation != "sigmoid":
            return f"its gates use {self.gate_activation.replace(OLD_HARD_SIGMOID, 'hard_sigmoid')}, not sigmoid"
        if self.activation != "tanh":
            return f"its activation is {self.activation.replace(OLD_HARD_SIGMOID, 'hard_sigmoid')}, not tanh"
        return None

    def step(self, x: Array, states: Sequence[Array]) -> list[Array]:
        """x [batch, features], states [batch, units]. The first state is also the output."""
        act, gate = function_of(self.activation).evaluate, function_of(self.gate_activation).evaluate
        h, projected = states[0], x @ self.kernel + self.bias
        if self.kind == "SimpleRNN":
            return [act(projected + h @ self.recurrent_kernel)]
        if self.kind == "LSTM":
            i, f, candidate, o = np.hsplit(projected + h @ self.recurrent_kernel, 4)
            c = gate(f) * states[1] + gate(i) * act(candidate)
            return [gate(o) * act(c), c]
        x_z, x_r, x_h = np.hsplit(projected, 3)
        h_z, h_r, h_h = np.hsplit(
            h @ self.recurrent_kernel + (0 if self.recurrent_bias is None else self.recurrent_bias), 3
        )
        z, r = gate(x_z + h_z), gate(x_r + h_r)
        recurrent = (r * h) @ self.recurrent_kernel[:, 2 * self.units :] if self.recurrent_bias is None else r * h_h
        return [z * h + (1 - z) * act(x_h + recurrent)]

    def lower_step(self, b: Lowering, projected: str, states: Sequence[str]) -> list[str]:
        """`step` in ONNX, on a frame that the kernel and bias have already been applied to."""

        def function(name: str) -> Callable[[str], str]:
            return lambda x: lower_function(b, name, x, self.dtype)

        def split(x: str, count: int) -> list[str]:
            return b.multi("Split", [x, b.ints(*[self.units] * count)], count, axis=1)

        act, gate, h = function(self.activation), function(self.gate_activation), states[0]
        if self.kind != "GRU":
            summed = b.op("Add", projected, b.op("MatMul", h, b.constant(self.recurrent_kernel)))
            if self.kind == "SimpleRNN":
                return [act(summed)]
            i, f, candidate, o = split(summed, 4)
            c = b.op("Add", b.op("Mul", gate(f), states[1]), b.op("Mul", gate(i), act(candidate)))
            return [b.op("Mul", gate(o), act(c)), c]
        x_z, x_r, x_h = split(projected, 3)
        if self.recurrent_bias is None:
            for_gates, for_candidate = np.hsplit(self.recurrent_kernel, [2 * self.units])
            h_z, h_r = split(b.op("MatMul", h, b.constant(for_gates)), 2)
            recurrent = b.op("MatMul", b.op("Mul", gate(b.op("Add", x_r, h_r)), h), b.constant(for_candidate))
        else:
            product = b.op("MatMul", h, b.constant(self.recurrent_kernel))
            h_z, h_r, h_h = split(b.op("Add", product, b.constant(self.recurrent_bias)), 3)
            recurrent = b.op("Mul", gate(b.op("Add", x_r, h_r)), h_h)
        z, candidate = gate(b.op("Add", x_z, h_z)), act(b.op("Add", x_h, recurrent))
        renewed = b.op("Mul", b.op("Sub", b.constant(1, self.dtype), z), candidate)
        return [b.op("Add", b.op("Mul", z, h), renewed)]

    def fused_weights(self) -> list[Array]:
        """W, R and B of the ONNX operator."""

        def ordered(weight: Array) -> Array:
            gates = np.split(weight, GATES[self.kind], axis=-1)
            return np.concatenate([gates[gate].T for gate in _ONNX_GATE_ORDER[self.kind]])

        second = np.zeros_like(self.bias) if self.recurrent_bias is None else self.recurrent_bias
        bias = np.concatenate([ordered(self.bias), ordered(second)])
        return [ordered(self.kernel)[None], ordered(self.recurrent_kernel)[None], bias[None]]

    def fused_attributes(self) -> dict[str, Any]:
        """Only what differs from the defaults: a node that merely has an alpha or a beta doesn't run on cuDNN."""
        attributes: dict[str, Any] = {"hidden_size": self.units}
        if self.kind == "GRU":
            attributes["linear_before_reset"] = int(self.recurrent_bias is not None)
        if (self.activation, self.gate_activation) != ("tanh", "sigmoid"):
            fused = [function_of(name).fused or () for name in self._activations]
            for index, key in enumerate(("activations", "activation_alpha", "activation_beta")):
                if values := [entry[index] for entry in fused if len(entry) > index]:
                    attributes[key] = values
        return attributes

    def _keras_activation(self, keras: Any, name: str) -> Any:
        if name.startswith(LEAKY):
            return keras.layers.LeakyReLU(float(name.removeprefix(LEAKY)), dtype=self.dtype)
        return "hard_sigmoid" if name == OLD_HARD_SIGMOID else name

    def keras_form(self, keras: Any) -> tuple[dict[str, Any], list[Array]]:
        """The settings and weights of a Keras 3 layer. Steeper weights stand in for the old hard_sigmoid's slope."""
        if self.kind == "LSTM" and self.activation == OLD_HARD_SIGMOID:
            raise Unsupported("it applies the old hard_sigmoid to its cell state")
        old_gates, old_candidate = (name == OLD_HARD_SIGMOID for name in (self.gate_activation, self.activation))
        old = {"GRU": [old_gates, old_gates, old_candidate], "LSTM": [old_gates, old_gates, False, old_gates]}
        scale = np.repeat(np.where(old.get(self.kind, [old_candidate]), OLD_SLOPE_RATIO, 1.0), self.units)
        bias = self.bias if self.recurrent_bias is None else np.stack([self.bias, self.recurrent_bias])
        settings: dict[str, Any] = {"units": self.units, "dtype": self.dtype, "recurrent_initializer": "zeros"}
        settings["activation"] = self._keras_activation(keras, self.activation)
        if self.kind != "SimpleRNN":
            settings["recurrent_activation"] = self._keras_activation(keras, self.gate_activation)
        if self.kind == "GRU":
            settings["reset_after"] = self.recurrent_bias is not None
        return settings, [(weight * scale).astype(self.dtype) for weight in (self.kernel, self.recurrent_kernel, bias)]
