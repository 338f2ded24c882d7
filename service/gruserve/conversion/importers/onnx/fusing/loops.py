"""Reads the step of a Scan, or of a Loop that goes once through the frames of a sequence."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from gruserve.conversion.importers.onnx.fusing.step import Frames, State, Step
from gruserve.conversion.importers.onnx.fusing.traced import (
    NoMatch,
    Part,
    Traced,
    Values,
    downstream,
    upstream,
    value_reads,
)
from gruserve.conversion.importers.onnx.fusing.writing import Written, write_fused, write_scan
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder

# Smaller numbers are axes and steps, whose effect any check shows. Larger ones stand for no limit at all.
_LIMITS = range(4, 2**30)


def fuse_loop(model: ModelProto, name: str, trace: Callable[[ModelProto], Traced], fuse: bool = True) -> Written:
    """Without `fuse` it becomes a Scan along axis 0, unless it reads and stacks its frames so already."""
    b = Builder.of(model)
    position = next(index for index, node in enumerate(model.graph.node) if node.name == name)
    later = list(model.graph.node[position:])
    body = _opened(b, later[0], before=position)
    traced = trace(model)
    node, count = next(node for node in traced.nodes if node.name == name), len(traced.nodes)
    written = (_fuse_scan if node.op_type == "Scan" else _fuse_loop)(b, traced, node, body, fuse)
    # State is named by the order of the recurrent nodes, so the new ones stand where the old one did.
    nodes, position = list(model.graph.node), count - len(later)
    edit.replace_all(model.graph.node, nodes[:position] + nodes[count:] + nodes[position:count])
    return written


@dataclass(frozen=True)
class _Body:
    """nodes: those that differ from one round to the next. unchanged: the outputs that repeat an input of the loop."""

    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]
    unchanged: set[int]


def _opened(b: Builder, node: NodeProto, before: int) -> _Body:
    """Puts a copy of all that is the same in each round into the graph around the body."""
    body = GraphProto()
    body.CopyFrom(edit.subgraphs(node)[0])
    edit.rename(body, {name: b.fresh("step") for name in sorted(edit.defined_in(body)) if name})
    edit.bypass(body, lambda child: child.input[0] if child.op_type == "Identity" else None)
    inputs, outputs = [value.name for value in body.input], [value.name for value in body.output]
    unchanged = set()
    if node.op_type == "Loop":
        unchanged = {index - 2 for index in range(2, len(inputs)) if inputs[index] == outputs[index - 1]}
        edit.rename(body, {inputs[index + 2]: node.input[index + 2] for index in unchanged})
    changing = downstream(body.node, inputs, shapes_too=True)
    for child in body.node:
        child.name = b.fresh(child.op_type)
    steady = [child for child in body.node if changing.isdisjoint(child.output)]
    b.graph.initializer.extend(body.initializer)
    edit.replace_all(b.graph.node, [*b.graph.node[:before], *steady, *b.graph.node[before:]])
    return _Body([child for child in body.node if not changing.isdisjoint(child.output)], inputs, outputs, unchanged)


def _write(b: Builder, step: Step, fuse: bool, stacks_plainly: bool) -> Written:
    if fuse:
        return write_fused(b, step)
    if stacks_plainly and not any(each.axis for each in step.frames.values()):
        raise NoMatch("it streams as it is")
    return write_scan(b, step)


def _fuse_scan(b: Builder, traced: Traced, node: NodeProto, body: _Body, fuse: bool) -> Written:
    settings = edit.attributes(node)
    count = len(node.input) - settings["num_scan_inputs"]

    def along(side: str, index: int, name: str) -> Frames:
        axis, backward = (settings.get(f"scan_{side}_{key}") for key in ("axes", "directions"))
        return Frames(name, axis[index] % traced[name].ndim if axis else 0, bool(backward and backward[index]))

    starts = node.input[:count]
    states = [State(body.inputs[at], body.outputs[at], start, traced[start]) for at, start in enumerate(starts)]
    frames = {name: along("input", at, node.input[count + at]) for at, name in enumerate(body.inputs[count:])}
    stacks = [along("output", at, name) for at, name in enumerate(node.output[count:])]
    step = Step(traced, body.nodes, states, frames, body.outputs[count:], node)
    written = _write(b, step, fuse, not any(each.axis for each in stacks))
    stacked = [each.put(b, x, traced[each.source].ndim) for each, x in zip(stacks, written.stacked, strict=True)]
    b.replace(node, [*written.ends, *stacked])
    return written


def _fuse_loop(b: Builder, traced: Traced, node: NodeProto, body: _Body, fuse: bool) -> Written:
    starts, befores, afters = node.input[2:], body.inputs[2:], body.outputs[1:]
    changing = [index for index in range(len(starts)) if index not in body.unchanged]
    lists = [index for index in changing if starts[index] not in traced]
    counters = [at for at in changing if at not in lists and not traced[starts[at]].ndim]
    counting = _Counting(traced, node, body, counters)
    frames = counting.frames()
    read = {name for child in body.nodes for name in edit.reads(child)}
    # TFLite keeps the last output in a list of one element.
    written_only = [at for at in changing if at not in lists and befores[at] not in read]
    lasts = [at for at in written_only if traced[starts[at]].ndim == 3 and len(traced[starts[at]]) == 1]
    filled = {at: frame for at in changing if (frame := _assigned(body, befores[at], afters[at]))}
    carried = [index for index in changing if index not in (*lists, *counters, *lasts, *filled)]
    states = [State(befores[index], afters[index], starts[index], traced[starts[index]]) for index in carried]

    stacks = {index: afters[index] for index in (*lasts, *range(len(starts), len(afters)))} | filled
    stacks |= {index: _appended(traced, body, starts[index], befores[index], afters[index]) for index in lists}
    nodes = upstream(body.nodes, [*stacks.values(), *(state.after for state in states)], frames)
    if any(name in counting.names for child in nodes for name in edit.reads(child)):
        raise NoMatch("the step depends on its position")
    step = Step(traced, nodes, states, frames, list(stacks.values()), node)
    written = _write(b, step, fuse, not lists and not filled)

    results = dict(zip([*carried, *stacks], [*written.ends, *written.stacked], strict=True))
    results |= {index: b.pick(results[index], -1) for index in lasts}
    results |= {index: starts[index] for index in body.unchanged}
    listed = {node.output[index]: index for index in lists}
    # Before opset 13, PyTorch stacks a list in the loop and takes it apart again.
    splits = (each for each in traced.nodes if each.op_type == "SplitToSequence" and each.input[0] in node.output)
    listed |= {split.output[0]: list(node.output).index(split.input[0]) for split in splits}
    for name, index in listed.items():
        for reader in (each for each in traced.nodes if name in each.input):
            settings = edit.attributes(reader)
            if reader.op_type != "ConcatFromSequence":
                raise NoMatch("a list is not stacked")
            rank = traced[reader.output[0]].ndim
            axis = settings["axis"] % rank
            stacked = results[index] if settings.get("new_axis") else b.squeeze(results[index], axis + 1)
            b.replace(reader, [b.move_axis(stacked, rank, 0, axis)])
    for index, frame in filled.items():
        shape = traced[starts[index]].shape
        axis = next(at for at in range(len(shape)) if shape[:at] + shape[at + 1 :] == step.example[frame].shape)
        results[index] = b.move_axis(results[index], len(shape), 0, axis)
    b.replace(node, [results.get(index, "") for index in range(len(node.output))])
    return written


def _appended(traced: Traced, body: _Body, start: str, before: str, after: str) -> str:
    """What each round adds to a list that starts empty."""
    insert = edit.makers_of(body.nodes).get(after)
    is_empty = start in traced.makers and traced.makers[start].op_type == "SequenceEmpty"
    if not (is_empty and insert and insert.op_type == "SequenceInsert" and insert.input[:-1] == [before]):
        raise NoMatch("a list is not only appended to")
    return str(insert.input[1])


def _assigned(body: _Body, before: str, after: str) -> str | None:
    """What each round writes into a tensor that was made beforehand, as in `outputs[:, t] = h`."""
    makers = edit.makers_of(body.nodes)
    scatter = makers.get(after)
    if not (scatter and scatter.op_type == "ScatterND" and scatter.input[0] == before):
        return None
    frame: str = scatter.input[2]
    while frame in makers and makers[frame].op_type in ("Reshape", "Expand", "Cast"):
        frame = makers[frame].input[0]
    return frame


class _Counting:
    """The part of a Loop that counts its rounds, which no value of the inputs may reach."""

    def __init__(self, traced: Traced, node: NodeProto, body: _Body, counters: list[int]) -> None:
        self._traced, self._node, self._body, self._counters = traced, node, body, counters
        self.names = [*body.inputs[:2], *(body.inputs[index + 2] for index in counters)]

    def frames(self) -> dict[str, Frames]:
        traced, body = self._traced, self._body
        counted = downstream(body.nodes, self.names)
        picks = [n for n in body.nodes if n.op_type == "Gather" and n.input[0] in traced.data and n.input[1] in counted]
        if not picks:
            raise NoMatch("it reads no frames")
        rounds, frames = self._rounds([pick.input[1] for pick in picks]), {}
        for pick in picks:
            source = traced[pick.input[0]]
            axis = edit.attributes(pick).get("axis", 0) % source.ndim
            indices, every = [each[pick.input[1]].tolist() for each in rounds], list(range(source.shape[axis]))
            if indices not in (every, every[::-1]):
                raise NoMatch("it doesn't read each frame once")
            frames[pick.output[0]] = Frames(pick.input[0], axis, indices != every)
        return frames

    def _rounds(self, indices: list[str]) -> list[Values]:
        traced, node, body = self._traced, self._node, self._body
        following = [body.outputs[0], *(body.outputs[index + 1] for index in self._counters)]
        starts = [node.input[1], *(node.input[index + 2] for index in self._counters)]
        nodes = upstream(body.nodes, [*following, *indices])
        outer = {name for child in nodes for name in edit.reads(child)} | {*following, node.input[0], *starts}
        outer -= {"", *self.names, *edit.makers_of(nodes)}
        if any(name not in traced or name in traced.data for name in outer):
            raise NoMatch("values decide when it ends")
        values = [np.array(0), *(traced[name] if name else np.array(True) for name in starts)]
        copies = [helper.make_node("Identity", [name], [f"{name}/next"]) for name in dict.fromkeys(following)]
        wanted = [*(copy.output[0] for copy in copies), *indices]
        run = Part(traced, [*nodes, *copies], dict(zip(self.names, values, strict=True)), wanted)
        rounds: list[Values] = []
        while (values[1] or not node.input[1]) and (not node.input[0] or len(rounds) < traced[node.input[0]]):
            rounds.append(run(dict(zip(self.names, values, strict=True))))
            values = [np.array(len(rounds)), *(rounds[-1][f"{name}/next"] for name in following)]
        self._refuse_limits(outer, len(rounds))
        return rounds

    def _refuse_limits(self, names: set[str], rounds: int) -> None:
        """A greatest number of rounds shows only on a sequence that is longer."""
        traced, pending, seen = self._traced, list(names), set(names)
        while pending:
            if (name := pending.pop()) in traced.sized:
                pending += (fresh := set(value_reads(traced.makers[name])) - seen)
                seen |= fresh
            elif any(int(value) in _LIMITS and value != rounds for value in traced[name].ravel()):
                raise NoMatch("it may stop before the last frame")
