"""Writes a step over all its frames: as fused nodes, or as a Scan."""

from dataclasses import dataclass, field, replace

from onnx import helper

from gruserve.conversion.importers.onnx.fusing.cells import Found, find_cell
from gruserve.conversion.importers.onnx.fusing.framewise import Sequences
from gruserve.conversion.importers.onnx.fusing.masked import MaskedCell, Role
from gruserve.conversion.importers.onnx.fusing.step import State, Step
from gruserve.conversion.importers.onnx.fusing.traced import PRODUCTS, NoMatch, downstream, upstream
from gruserve.conversion.importers.onnx.recurrences import Replaced
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.ops.recurrent.fused import run_fused


@dataclass(frozen=True)
class Written:
    """ends: of each state. stacked: with time on axis 0. masked: by the name of its Scan."""

    ends: list[str]
    stacked: list[str]
    masked: dict[str, MaskedCell] = field(default_factory=dict)


def write_fused(b: Builder, step: Step) -> Written:
    if not step.states:
        raise NoMatch("it carries nothing")
    step = _with_projections(b, step)
    cells = _find_cells(step)
    numbers = {state.before: number for number, state in enumerate(step.states)}
    in_order = [sorted(found.states, key=lambda state: numbers[state.before]) for found in cells]
    if step.replaces and [state.before for states in in_order for state in states] != list(numbers):
        raise NoMatch("its states would change places")

    sequences, masked = Sequences(b, step), {}
    ends: dict[str, str] = {}
    known = {name for found in cells for name in found.roles}
    wanted = [*step.stacked, *(found.x for found in cells)]
    read = {*wanted, *(name for node in upstream(step.nodes, wanted, known) for name in node.input)}
    for found, states in zip(cells, in_order, strict=True):
        outputs = {role for name, role in found.roles.items() if name in read} or {Role.HIDDEN}
        if len(outputs) > 1 or Role.MEMORY in outputs:
            raise NoMatch("a fused node gives one sequence, of hidden states")
        x, states = sequences[found.x], states if found.mask else found.states
        starts = [_start(b, step, state, x) for state in states]
        if found.mask:
            cell = MaskedCell(found.cell, tuple(found.roles[state.after] for state in states), outputs.pop())
            *last, sequence = cell.as_scan(b, starts, x, sequences[found.mask])
        else:
            sequence, last = run_fused(b, found.cell, x, starts)
        node = next(node for node in reversed(b.graph.node) if node.op_type in ("Scan", *edit.FUSED))
        node.name = step.replaces.name if step.replaces and len(cells) == 1 else b.name(found.cell.kind.lower())
        if step.replaces:
            Replaced(step.replaces.op_type, step.replaces.name, [numbers[each.before] for each in states]).note_on(node)
        if found.mask:
            masked[node.name] = cell
        ends |= zip((state.before for state in states), last, strict=True)
        sequences.written |= dict.fromkeys(found.roles, sequence)
    return Written([ends[name] for name in numbers], list(map(sequences.stacked, step.stacked)), masked)


def _find_cells(step: Step) -> list[Found]:
    """Each cell comes after those that feed it."""
    cells: list[Found] = []
    waiting = list(step.states)
    while waiting:
        known = {name for found in cells for name in found.roles}
        reached = {state.before: downstream(step.nodes, [state.before]) for state in waiting}
        feeding = [[other for other in waiting if state.after in reached[other.before]] for state in waiting]
        states = min(feeding, key=lambda each: len(each) or len(waiting) + 1)
        if not states:
            raise NoMatch("a state depends on none")
        cells.append(find_cell(step, states, [state for state in waiting if state not in states], known))
        waiting = [state for state in waiting if state not in cells[-1].states]
    return cells


def _with_projections(b: Builder, step: Step) -> Step:
    """Some apply a cell's kernel to all frames beforehand. That becomes part of the step, and so of the cell."""
    traced, nodes, frames = step.traced, list(step.nodes), dict(step.frames)
    from_states = downstream(step.nodes, (state.before for state in step.states))
    for name, each in step.frames.items():
        own = downstream(
            [node for node in nodes if node.op_type == "Concat" or from_states.isdisjoint(node.output)], [name]
        )
        if any(node.op_type in PRODUCTS and node.input[0] in own for node in nodes) or each.axis > 1:
            continue
        moved, inner = [], name
        for op in ("Add", "MatMul"):
            maker = traced.makers.get(each.source)
            operands = [x for x in maker.input if x in traced.sized or traced[x].ndim > 2] if maker else []
            if maker and maker.op_type == op and len(operands) == 1 and traced[operands[0]].ndim == 3:
                outer, inner, each = inner, b.fresh("frame"), replace(each, source=operands[0])
                moved.append(helper.make_node(op, [inner if x == each.source else x for x in maker.input], [outer]))
        if moved and moved[-1].op_type == "MatMul":
            nodes, frames[inner] = moved[::-1] + nodes, each
            del frames[name]
    return replace(step, nodes=nodes, frames=frames)


def _start(b: Builder, step: Step, state: State, x: str) -> str:
    """A start that is the same for all rows is written anew, for any number of them."""
    value = state.first_value(step.traced)
    if state.start in step.traced.data or (value != value[:1]).any():
        return state.start
    row = b.constant(value[:1] if value.any() else 0, value.dtype)
    return b.op("Expand", row, b.shape(b.size(x, 1), *value.shape[1:]))


def write_scan(b: Builder, step: Step) -> Written:
    traced, body = step.traced, b.inner()
    sequences = [each.take(b, traced[each.source].ndim) for each in step.frames.values()]
    given = [*(state.before for state in step.states), *step.frames]
    names = {name: body.takes(step.example[name].dtype) for name in given}
    names |= {name: body.fresh("step") for name in step.makers}
    for node in step.nodes:
        for name in node.input:
            if name not in names and name in traced.sized and name not in traced.data:
                names[name] = body.constant(traced[name])
        inputs, outputs = ([names.get(name, name) for name in side] for side in (node.input, node.output))
        body.node(node.op_type, inputs, outputs)
        body.graph.node[-1].attribute.extend(node.attribute)
    for name in (*(state.after for state in step.states), *step.stacked):
        body.gives(names[name], step.example[name].dtype, step.example[name].ndim)
    results = b.scan(body, [_start(b, step, state, sequences[0]) for state in step.states], sequences)
    return Written(results[: len(step.states)], results[len(step.states) :])
