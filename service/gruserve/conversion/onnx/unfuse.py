"""Rewrites GRU, LSTM and RNN nodes: to the time-major layout, or as a Scan of plain operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial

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
    activations = activations_of(node, len(backwards))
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


def activations_of(node: NodeProto, directions: int) -> list[_Activation]:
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


class Cell(ABC):
    """One frame of one direction of a node. Its nodes go into `body`, and those for its weights into `outer`."""

    def __init__(
        self, outer: Builder, body: Builder, node: NodeProto, dtype: DTypeLike, index: int, acts: list[_Activation]
    ) -> None:
        self.outer, self.body = outer, body
        self.node, self.dtype, self.index = node, dtype, index
        self.settings = attributes(node)
        self.units: int = self.settings["hidden_size"]
        self.op = Formula(self.body, dtype)
        self.activations = [partial(self._activate, *each) for each in acts]
        self.state_slots = (5, 6) if node.op_type == "LSTM" else (5,)
        width = self.units * {"GRU": 3, "LSTM": 4, "RNN": 1}[node.op_type]
        bias = self.input(3) or outer.constant(np.zeros(2 * width), dtype)
        self.input_bias, self.recurrent_bias = outer.slice(bias, 0, 0, width), outer.slice(bias, 0, width, 2 * width)

    @abstractmethod
    def from_frame(self, gate: int) -> str: ...

    @abstractmethod
    def from_state(self, gate: int, hidden: str) -> str: ...

    @abstractmethod
    def summed(self, gate: int, hidden: str) -> str: ...

    def advance(self, *states: str) -> list[str]:
        cells: dict[str, Callable[..., list[str]]] = {"GRU": self._gru, "LSTM": self._lstm, "RNN": self._rnn}
        return cells[self.node.op_type](*states)

    def input(self, index: int) -> str:
        name = slot(self.node.input, index)
        return name and self.outer.pick(name, self.index)

    def part(self, value: str, gate: int) -> str:
        return self.body.slice(value, -1, gate * self.units, (gate + 1) * self.units)

    def _activate(self, formula: Callable[..., str], parameters: list[float], value: str) -> str:
        return formula(self.op, value, *parameters)

    def _clip(self, value: str) -> str:
        limit = self.settings.get("clip")
        return value if limit is None else self.op.clip(value, -limit, limit)

    def _rnn(self, hidden: str) -> list[str]:
        return [self.activations[0](self._clip(self.summed(0, hidden)))]

    def _gru(self, hidden: str) -> list[str]:
        op, (gate, candidate) = self.op, self.activations
        update, reset = (gate(self._clip(self.summed(index, hidden))) for index in (0, 1))
        if self.settings.get("linear_before_reset"):
            summed = op("Add", self.from_frame(2), op("Mul", reset, self.from_state(2, hidden)))
        else:
            summed = self.summed(2, op("Mul", reset, hidden))
        new = candidate(self._clip(summed))
        return [op("Add", op("Mul", op("Sub", 1, update), new), op("Mul", update, hidden))]

    def _lstm(self, hidden: str, memory: str) -> list[str]:
        op, (squash, candidate, output), peepholes = self.op, self.activations, self.input(7)

        def gate(index: int, seen: str) -> str:
            value = self.summed(index, hidden)
            if peepholes:
                value = op("Add", value, op("Mul", self.part(peepholes, index), seen))
            return squash(self._clip(value))

        admit = gate(0, memory)
        keep = op("Sub", 1, admit) if self.settings.get("input_forget") else gate(2, memory)
        memory = op("Add", op("Mul", keep, memory), op("Mul", admit, candidate(self._clip(self.summed(3, hidden)))))
        return [op("Mul", gate(1, memory), output(memory)), memory]


class _Pass(Cell):
    """As a Scan. All gates share one product, and those of all frames are made before it."""

    def __init__(self, outer: Builder, node: NodeProto, dtype: DTypeLike, index: int, acts: list[_Activation]) -> None:
        super().__init__(outer, outer.inner(), node, dtype, index, acts)
        recurrent, op = outer.transpose(self.input(2), 1, 0), self.op
        self._before = [self.body.takes(dtype) for _ in self.state_slots]
        self._frame = self.body.takes(dtype)
        self._project = cache(lambda hidden: op("Add", op("MatMul", hidden, recurrent), self.recurrent_bias))
        self._sum = cache(lambda hidden: op("Add", self._frame, self._project(hidden)))

    def from_frame(self, gate: int) -> str:
        return self.part(self._frame, gate)

    def from_state(self, gate: int, hidden: str) -> str:
        return self.part(self._project(hidden), gate)

    def summed(self, gate: int, hidden: str) -> str:
        return self.part(self._sum(hidden), gate)

    def scan(self, backward: bool) -> list[str]:
        """The sequence, then each final state."""
        outer, body, frames = self.outer, self.body, self.node.input[0]
        projected = outer.op("MatMul", frames, outer.transpose(self.input(1), 1, 0))
        scanned = [outer.op("Add", projected, self.input_bias)]
        zeros = outer.zeros(self.dtype, outer.size(frames, 1), self.units)
        starts = [self.input(index) or zeros for index in self.state_slots]
        after = self.advance(*self._before)
        output = after[0]
        if lengths := slot(self.node.input, 4):
            lengths = outer.unsqueeze(outer.cast(lengths, np.int64), 1)
            scanned.append(outer.op("Less", outer.unsqueeze(outer.arange(outer.size(frames, 0)), 1, 2), lengths))
            is_real = body.takes(np.bool_)
            output = self.op("Where", is_real, output, 0)
            after = [body.op("Where", is_real, new, old) for new, old in zip(after, self._before, strict=True)]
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
