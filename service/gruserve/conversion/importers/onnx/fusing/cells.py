"""Finds out by running it whether part of a step is a GRU or LSTM cell, and with which weights.

One run shows which tensors could be the gates. Their weights are then read off with unit vectors, and the cell that
results has to give what the step does, on inputs from small to huge.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from gruserve.bundle import Array
from gruserve.bundle.closeness import FLOAT32_BOUND
from gruserve.conversion.importers.onnx.fusing.masked import STATE_ROLES, Role
from gruserve.conversion.importers.onnx.fusing.step import State, Step
from gruserve.conversion.importers.onnx.fusing.traced import PRODUCTS, NoMatch, Part, Values, downstream, same, upstream
from gruserve.conversion.onnx.edit import subgraphs
from gruserve.conversion.ops.activation import FUNCTIONS, OLD_HARD_SIGMOID
from gruserve.conversion.ops.recurrent.cell import Cell

# Each with the scales and shifts that take a tensor to its argument. Optimisers merge these with the weights.
_GATE_FUNCTIONS = {
    "sigmoid": [(1.0, 0.0)],
    "hard_sigmoid": [(1.0, 0.0), (1.0, -3.0), (6.0, 0.0), (6.0, -3.0)],
    OLD_HARD_SIGMOID: [(1.0, 0.0)],
}
# Whatever a function gives is also a linear function of itself, so that comes last.
_FUNCTIONS = sorted((name for name, function in FUNCTIONS.items() if function.fused), key=lambda name: name == "linear")
_LINEAR = (*PRODUCTS, "Add", "Mul", "Split", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Cast")
# The scale of a probe, and its bound. The large ones are there to show clipping, and magnify rounding.
_PROBES = ((0.3, FLOAT32_BOUND), (2.0, FLOAT32_BOUND), (30.0, 1e-3), (1e5, 1e-2))
# A power of two keeps every digit of a weight, and this one leaves none of the bias.
_HUGE = 2.0**60


@dataclass(frozen=True)
class Found:
    """x, mask: tensors of the step. roles: of every tensor that the cell makes. states: those that it carries."""

    cell: Cell
    x: str
    mask: str | None
    roles: dict[str, Role]
    states: list[State]


def find_cell(step: Step, states: Sequence[State], others: Sequence[State], known: set[str]) -> Found:
    """states: one or two that depend on no `others`. known: the tensors that earlier cells make."""
    if len(states) > 2 or any(state.example.ndim != 2 or state.example.dtype != np.float32 for state in states):
        raise NoMatch("no cell has such states")
    reached = downstream(step.nodes, (state.before for state in states))
    needed = upstream(step.nodes, (state.after for state in states), known)
    core = [node for node in needed if not reached.isdisjoint(node.output)]
    x, mask = _inputs(step, core, reached, known)
    for node in upstream(step.nodes, (state.after for state in states), [x, mask or ""]):
        # A branch that is seldom taken would pass every probe.
        decides = any(step.example[name].dtype != np.float32 for name in node.output if name in step.varying)
        if subgraphs(node) or (decides and any(step.example[name].dtype != bool for name in step.varying_inputs(node))):
            raise NoMatch("values decide what it computes")
    rng = np.random.default_rng(0)
    probes = [(step.probe(rng, scale, real), bound) for scale, bound in _PROBES for real in (True, False, None, True)]
    for order in permutations(states):
        search = _Search(step, core, x, order)
        for cell in search.grus() if len(order) == 1 else search.lstms():
            if found := _confirmed(step, cell, x, mask, order, others, probes):
                return found
    raise NoMatch("it is neither a GRU nor an LSTM")


def _inputs(step: Step, core: list[NodeProto], reached: set[str], known: set[str]) -> tuple[str, str | None]:
    """The tensor that the cell's kernel is applied to, and the mask."""
    masks = [name for name in step.frames if step.example[name].dtype == bool]
    from_values = downstream(step.nodes, [*known, *(name for name in step.frames if name not in masks)])
    entering = [(node, name) for node in core for name in step.varying_inputs(node) if name not in reached]
    from_masks = {name for _, name in entering if name not in from_values}
    masks = [mask for mask in masks if from_masks & downstream(step.nodes, [mask])]

    def origins(reader: NodeProto, name: str) -> list[str]:
        """From the operand of the nearest product back, or all the way if there is none."""
        path, is_past = [name], reader.op_type == "Concat" or (reader.op_type in PRODUCTS and reader.input[0] == name)
        while (maker := step.makers.get(path[-1])) and path[-1] not in known and maker.op_type in _LINEAR:
            if len(operands := step.varying_inputs(maker)) > 1:
                break
            if maker.op_type in PRODUCTS and not is_past:
                path, is_past = [], True
            path += operands
        return path

    paths = [origins(node, name) for node, name in entering if name not in from_masks]
    common = [name for name in paths[0] if all(name in path for path in paths)] if paths else []
    steady = {name for node in core for name in node.input} - step.varying
    if not common or len(masks) > 1 or steady & step.traced.data:
        raise NoMatch("it has other inputs than a cell")
    return common[0], masks[0] if masks else None


class _Block(NamedTuple):
    """As many columns of a tensor as the cell has units, with their values in some probes, scaled and shifted."""

    name: str
    columns: slice
    value: Array
    scale: float = 1.0
    shift: float = 0.0

    def moved(self, scale: float, shift: float = 0.0) -> "_Block":
        return _Block(
            self.name, self.columns, scale * self.value + shift, scale * self.scale, scale * self.shift + shift
        )


class _Weights(NamedTuple):
    kernel: Array
    recurrent_kernel: Array
    bias: Array


def _apply(function: str, x: Array) -> Array:
    return np.asarray(FUNCTIONS[function].evaluate(x))


def _near(one: Array, other: Array) -> bool:
    return bool(np.abs(one - other).max() < 1e-4 * (1 + np.abs(other).max()))


class _Search:
    """Proposes cells that fit a few runs. states: the hidden state, and then any memory."""

    def __init__(self, step: Step, core: list[NodeProto], x: str, states: Sequence[State]) -> None:
        self._step, self._x, self._states = step, x, states
        rows, self._units = states[0].example.shape
        rng = np.random.default_rng(1)
        self._runs = [step.probe(rng, 1.5, mask=True) for _ in range(max(2, 8 // rows))]
        names = [name for node in core for name in node.output if name in step.example]
        self._blocks = [
            _Block(name, columns := slice(start, start + self._units), self._values(name)[:, columns])
            for name in names
            if step.example[name].shape[:-1] == (rows,) and not step.example[name].shape[1] % self._units
            for start in range(0, step.example[name].shape[1], self._units)
        ]

    def _values(self, name: str) -> Array:
        return np.concatenate([run[name] for run in self._runs])

    def _gates(self, function: str) -> list[tuple[_Block, _Block]]:
        """What goes into the function, and what comes out."""
        gates: list[tuple[_Block, _Block]] = []
        for block in (block.moved(*form) for form in _GATE_FUNCTIONS[function] for block in self._blocks):
            wanted = _apply(function, block.value)
            results = [other for other in self._blocks if _near(other.value, wanted)]
            if results and not any(_near(block.value, earlier.value) for earlier, _ in gates):
                gates.append((block, min(results, key=lambda each: self._step.example[each.name].size)))
        return gates

    def grus(self) -> Iterator[Cell]:
        before, after = self._values(self._states[0].before), self._values(self._states[0].after)
        for gate in _GATE_FUNCTIONS:
            # Some write the update gate as the share that is renewed, and not the one that is kept.
            for ((update, _), (reset, reset_value)), sign in product(permutations(self._gates(gate), 2), (1, -1)):
                kept = _apply(gate, sign * update.value)
                for function, candidate in product(_FUNCTIONS, self._blocks):
                    if _near(kept * before + (1 - kept) * _apply(function, candidate.value), after):
                        z, r = self._weights([update.moved(sign), reset])
                        n, recalled = self._candidate_weights(candidate, reset_value.name)
                        weights = _joined([z, r, n])
                        yield Cell("GRU", *weights, np.pad(recalled, (2 * self._units, 0)), function, gate)
                        yield Cell("GRU", *weights, None, function, gate)

    def lstms(self) -> Iterator[Cell]:
        hidden, memory = (self._values(state.after) for state in self._states)
        remembered = self._values(self._states[1].before)
        for gate in _GATE_FUNCTIONS:
            gates = self._gates(gate)
            for (output, shown), function in product(gates, _FUNCTIONS):
                if not _near(shown.value * _apply(function, memory), hidden):
                    continue
                for ((admit, admitted), (forget, kept)), new in product(permutations(gates, 2), self._blocks):
                    if _near(kept.value * remembered + admitted.value * _apply(function, new.value), memory):
                        yield Cell("LSTM", *_joined(self._weights([admit, forget, new, output])), None, function, gate)

    def _weights(self, blocks: list[_Block], cut: Values | None = None) -> list[_Weights]:
        """cut: tensors inside the cell that are held at a value."""
        x, hidden = self._step.example[self._x], self._states[0]
        rows, features = len(hidden.example), x.size // len(hidden.example)
        run, zeros = self._part(blocks, cut or {})
        bias = run(zeros)
        answers = []
        for start in range(0, features + self._units, rows):
            units = _HUGE * np.eye(rows, features + self._units, start, np.float32)
            answers.append(
                run(zeros | {self._x: units[:, :features].reshape(x.shape), hidden.before: units[:, features:]})
            )
        found = []
        for name, columns, _, scale, shift in blocks:
            matrix = np.concatenate([answer[name][:, columns] - bias[name][:, columns] for answer in answers]) / _HUGE
            kernel, recurrent_kernel = np.split(scale * matrix[: features + self._units], [features])
            found.append(_Weights(kernel, recurrent_kernel, scale * bias[name][0, columns] + shift))
        return found

    def _candidate_weights(self, block: _Block, reset: str) -> tuple[_Weights, Array]:
        """And the bias that the reset gate multiplies."""
        ones = np.ones_like(self._step.example[reset])
        (weights,) = self._weights([block], {reset: ones})
        run, zeros = self._part([block], {reset: ones})
        closed, huge = (run(zeros | {reset: value * ones})[block.name][0, block.columns] for value in (0, _HUGE))
        return weights._replace(bias=closed), (huge - closed) / _HUGE

    def _part(self, blocks: list[_Block], cut: Values) -> tuple[Part, Values]:
        step = self._step
        zeros = {name: np.zeros_like(step.example[name]) for name in (self._x, *(each.before for each in self._states))}
        zeros |= {name: np.ones_like(step.example[name]) for name in step.frames if step.example[name].dtype == bool}
        return Part(step.traced, step.nodes, zeros | cut, [block.name for block in blocks]), zeros | cut


def _joined(gates: list[_Weights]) -> tuple[Array, Array, Array]:
    kernel, recurrent_kernel, bias = (np.concatenate(each, -1) for each in zip(*gates, strict=True))
    return kernel, recurrent_kernel, bias


def _confirmed(
    step: Step,
    cell: Cell,
    x: str,
    mask: str | None,
    states: Sequence[State],
    others: Sequence[State],
    probes: list[tuple[Values, float]],
) -> Found | None:
    shape = states[0].example.shape
    befores = [[run[state.before] for state in states] for run, _ in probes]
    stepped = [cell.step(run[x].reshape(shape[0], -1), old) for (run, _), old in zip(probes, befores, strict=True)]

    def holding(index: int, otherwise: str | None) -> list[str]:
        """The tensors that hold a new state after a real frame, and else what `otherwise` does, or zeros."""
        names = [name for name in step.makers if name in step.varying and step.example[name].shape == shape]
        for (run, bound), new in zip(probes, stepped, strict=True):
            is_real = run[mask].reshape(shape[0], -1) if mask else True
            wanted = np.where(is_real, new[index], run[otherwise] if otherwise else 0)
            names = [name for name in names if same(run[name], wanted, bound)]
        return names

    roles = {name: STATE_ROLES[at] for at, state in enumerate(states) for name in holding(at, state.before)}
    if [roles.get(state.after) for state in states] != list(STATE_ROLES[: len(states)]):
        return None
    carried = list(states)
    if mask:
        roles |= dict.fromkeys(holding(0, None), Role.ZEROED)
        carried += [state for state in others if roles.get(state.after) is Role.ZEROED][:1]
        for state in (state for state in others if state.example.shape == shape):
            if state.after in (names := holding(0, state.before)):
                roles |= dict.fromkeys(names, Role.LAST_OUTPUT)
                carried.append(state)
                break
    return Found(cell, x, mask, roles, carried)
