"""Rewrites GRU, LSTM and RNN nodes: to the time-major layout, or as a Scan of plain operators."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto

from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.edit import attributes, replace_all, slot, title
from gruserve.conversion.onnx.formulas import Formula
from gruserve.errors import Unsupported

USUAL_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}
# Each formula, and the defaults of its alpha and beta. Only an activation that has one takes it from the node's list.
_ACTIVATIONS: dict[str, tuple[Callable[..., str], tuple[float, ...]]] = {
    "sigmoid": (lambda f, x: f("Sigmoid", x), ()),
    "tanh": (lambda f, x: f("Tanh", x), ()),
    "relu": (lambda f, x: f("Relu", x), ()),
    "softsign": (Formula.softsign, ()),
    "softplus": (Formula.softplus, ()),
    "leakyrelu": (Formula.leaky, (0.01,)),
    "thresholdedrelu": (lambda f, x, alpha: f("Where", f("Greater", x, alpha), x, 0), (1.0,)),
    "elu": (Formula.elu, (1.0,)),
    "affine": (lambda f, x, alpha, beta: f("Add", f("Mul", x, alpha), beta), (1.0, 0.0)),
    "scaledtanh": (lambda f, x, alpha, beta: f("Mul", f("Tanh", f("Mul", x, beta)), alpha), (1.0, 1.0)),
    "hardsigmoid": (Formula.hard_sigmoid, (0.2, 0.5)),
}
# A formula, and its alpha and beta.
_Activation = tuple[Callable[..., str], list[float]]


def make_time_major(b: Builder, node: NodeProto) -> None:
    if not attributes(node).get("layout"):
        return
    replace_all(node.attribute, [entry for entry in node.attribute if entry.name != "layout"])
    for index in (0, 5, 6):
        if slot(node.input, index):
            node.input[index] = b.transpose(node.input[index], 1, 0, 2)
    for index, name in enumerate(node.output):
        if name:
            node.output[index] = b.name("time_major")
            b.node("Transpose", [node.output[index]], [name], perm=[1, 0, 2] if index else [2, 0, 1, 3])


def unfuse(b: Builder, node: NodeProto, dtype: DTypeLike) -> None:
    """Leaves `node` with no outputs, for `tidy` to drop."""
    make_time_major(b, node)
    direction = attributes(node).get("direction", "forward")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = _activations(node, len(backwards))
    each = len(activations) // len(backwards)
    passes = [
        _Pass(b, node, dtype, index, activations[index * each : (index + 1) * each]).scan(backward)
        for index, backward in enumerate(backwards)
    ]
    for index, name in enumerate(node.output):
        if name:
            axis = 0 if index else 1
            b.node("Concat", [b.unsqueeze(results[index], axis) for results in passes], [name], axis=axis)
    del node.output[:]


def _activations(node: NodeProto, directions: int) -> list[_Activation]:
    settings = attributes(node)
    usual = USUAL_ACTIVATIONS[node.op_type] * directions
    values = [list(settings.get("activation_alpha", [])), list(settings.get("activation_beta", []))]
    found = []
    for name in settings.get("activations", usual)[: len(usual)]:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"{title(node)} has the activation {name!r}, which ONNX does not define")
        formula, defaults = _ACTIVATIONS[name.lower()]
        taken = [given.pop(0) if given else default for given, default in zip(values, defaults, strict=False)]
        found.append((formula, taken))
    return found


class _Pass:
    """One direction of one node."""

    def __init__(self, outer: Builder, node: NodeProto, dtype: DTypeLike, index: int, acts: list[_Activation]) -> None:
        self.outer, self.body = outer, outer.inner()
        self.node, self.dtype, self.index = node, dtype, index
        self.settings = attributes(node)
        self.units: int = self.settings["hidden_size"]
        self.op = Formula(self.body, dtype)
        self.activations = [partial(self._activate, *each) for each in acts]
        self.width = self.units * {"GRU": 3, "LSTM": 4, "RNN": 1}[node.op_type]
        self.recurrent = outer.transpose(self._input(2), 1, 0)
        self.bias = self._input(3) or outer.constant(np.zeros(2 * self.width), dtype)
        self.recurrent_bias = outer.slice(self.bias, 0, self.width, 2 * self.width)

    def scan(self, backward: bool) -> list[str]:
        """The sequence, then each final state."""
        outer, body, frames = self.outer, self.body, self.node.input[0]
        projected = outer.op("MatMul", frames, outer.transpose(self._input(1), 1, 0))
        scanned = [outer.op("Add", projected, outer.slice(self.bias, 0, 0, self.width))]
        zeros = outer.zeros(self.dtype, outer.size(frames, 1), self.units)
        starts = [self._input(index) or zeros for index in ((5, 6) if self.node.op_type == "LSTM" else (5,))]
        before = [body.takes(self.dtype) for _ in starts]
        cells: dict[str, Callable[..., list[str]]] = {"GRU": self._gru, "LSTM": self._lstm, "RNN": self._rnn}
        after = cells[self.node.op_type](body.takes(self.dtype), *before)
        output = after[0]
        if lengths := slot(self.node.input, 4):
            lengths = outer.unsqueeze(outer.cast(lengths, np.int64), 1)
            scanned.append(outer.op("Less", outer.unsqueeze(outer.arange(outer.size(frames, 0)), 1, 2), lengths))
            is_real = body.takes(np.bool_)
            output = self.op("Where", is_real, output, 0)
            after = [body.op("Where", is_real, new, old) for new, old in zip(after, before, strict=True)]
        for value in (*after, output):
            body.gives(value, self.dtype)
        way = [int(backward)] * len(scanned)
        *ends, sequence = outer.scan(body, starts, scanned, scan_input_directions=way, scan_output_directions=way[:1])
        outer.graph.node[-1].name = outer.name(f"{self.node.name}/Scan")
        if lengths:
            # As onnxruntime does, an empty row ends with a zero state.
            is_empty = outer.op("Equal", lengths, outer.constant(0))
            ends = [outer.op("Where", is_empty, outer.constant(0, self.dtype), end) for end in ends]
        return [sequence, *ends]

    def _input(self, index: int) -> str:
        name = slot(self.node.input, index)
        return name and self.outer.pick(name, self.index)

    def _activate(self, formula: Callable[..., str], parameters: list[float], value: str) -> str:
        return formula(self.op, value, *parameters)

    def _gate(self, value: str, index: int) -> str:
        return self.body.slice(value, -1, index * self.units, (index + 1) * self.units)

    def _project(self, hidden: str) -> str:
        return self.op("Add", self.op("MatMul", hidden, self.recurrent), self.recurrent_bias)

    def _clip(self, value: str) -> str:
        limit = self.settings.get("clip")
        return value if limit is None else self.op.clip(value, -limit, limit)

    def _rnn(self, frame: str, hidden: str) -> list[str]:
        return [self.activations[0](self._clip(self.op("Add", frame, self._project(hidden))))]

    def _gru(self, frame: str, hidden: str) -> list[str]:
        op, (gate, candidate) = self.op, self.activations
        projected = self._project(hidden)
        both = self._clip(op("Add", frame, projected))
        update, reset = gate(self._gate(both, 0)), gate(self._gate(both, 1))
        if self.settings.get("linear_before_reset"):
            recalled = op("Mul", reset, self._gate(projected, 2))
        else:
            recalled = self._gate(self._project(op("Mul", reset, hidden)), 2)
        new = candidate(self._clip(op("Add", self._gate(frame, 2), recalled)))
        return [op("Add", op("Mul", op("Sub", 1, update), new), op("Mul", update, hidden))]

    def _lstm(self, frame: str, hidden: str, memory: str) -> list[str]:
        op, (squash, candidate, output) = self.op, self.activations
        summed, peepholes = op("Add", frame, self._project(hidden)), self._input(7)

        def gate(index: int, seen: str) -> str:
            value = self._gate(summed, index)
            if peepholes:
                value = op("Add", value, op("Mul", self._gate(peepholes, index), seen))
            return squash(self._clip(value))

        admit = gate(0, memory)
        keep = op("Sub", 1, admit) if self.settings.get("input_forget") else gate(2, memory)
        memory = op("Add", op("Mul", keep, memory), op("Mul", admit, candidate(self._clip(self._gate(summed, 3)))))
        return [op("Mul", gate(1, memory), output(memory)), memory]
