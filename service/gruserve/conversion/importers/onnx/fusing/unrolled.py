"""Rolls up a cell that an exporter has written out once for each frame.

The nodes for a frame in the middle are taken as the step, since those for the first and the last are often simplified.
Runs then show what each state starts from, and that every other frame does the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, permutations, product

import numpy as np
from onnx import NodeProto

from gruserve.conversion.importers.onnx.fusing.picks import Timeline
from gruserve.conversion.importers.onnx.fusing.step import Frames, State, Step
from gruserve.conversion.importers.onnx.fusing.traced import (
    NoMatch,
    Part,
    Traced,
    Values,
    downstream,
    like,
    same,
    upstream,
    value_reads,
)
from gruserve.conversion.importers.onnx.fusing.writing import Written, write_fused, write_scan
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder

_MOST_TRIES = 1000


def roll_up(b: Builder, traced: Traced, timeline: Timeline, fuse: bool) -> Written:
    unrolled = _Unrolled(b, traced, timeline)
    step = unrolled.step()
    ends = unrolled.ends(step)
    written = (write_fused if fuse else write_scan)(b, step)
    for (node, frames), stacked in zip(unrolled.stacks, written.stacked, strict=True):
        b.replace(node, [frames.put(b, stacked, traced[frames.source].ndim)])
    for name, index in ends.items():
        outputs = traced.makers[name].output
        outputs[list(outputs).index(name)] = b.fresh("unrolled")
        b.node("Identity", [written.ends[index]], [name])
    edit.tidy(b.graph)
    if not edit.defined_in(b.graph).isdisjoint(unrolled.given):
        raise NoMatch("something else reads the states")
    return written


class _Unrolled:
    """taken, given: the states that the frame in the middle takes from the one before, and gives to the next."""

    def __init__(self, b: Builder, traced: Traced, timeline: Timeline) -> None:
        self._b, self._traced, self._timeline = b, traced, timeline
        self._middle = min(2, timeline.length - 2)
        self.stacks = timeline.stacks()
        self.taken, self.given = self._handed_to(self._middle), self._handed_to(self._middle + 1)
        shapes = [sorted(traced[name].shape for name in names) for names in (self.taken, self.given)]
        if not self.given or shapes[0] != shapes[1]:
            raise NoMatch("the frames hand on no state")
        later = downstream(traced.nodes, (frames.source for _, frames in self.stacks))
        last = [name for name, time in timeline.time.items() if time == timeline.length - 1 and name not in later]
        self._lasts = [name for name in last if traced[name].shape in shapes[0]]
        self._probes = self._probe([*self.taken, *self._lasts, *(frames.source for _, frames in self.stacks)])

    def _nodes_at(self, time: int) -> list[NodeProto]:
        timeline, stacking = self._timeline, {frames.source for _, frames in self.stacks}
        nodes = [node for node in self._traced.nodes if timeline.time.get(node.output[0]) == time]
        return [node for node in nodes if node.output[0] not in stacking and node.output[0] not in timeline.picks]

    def _handed_to(self, time: int) -> list[str]:
        names = dict.fromkeys(name for node in self._nodes_at(time) for name in value_reads(node))
        return sorted(
            (x for x in names if self._timeline.time.get(x) == time - 1), key=self._timeline.depth.__getitem__
        )

    def _probe(self, wanted: list[str]) -> list[Values]:
        """Other sequences are put in where they are taken apart, so that masks of any origin are tried too."""
        traced, rng = self._traced, np.random.default_rng(0)
        sources = {pick.source: Frames(pick.source, pick.axis) for pick in self._timeline.picks.values()}
        run, probes = Part(traced, traced.nodes, {name: traced[name] for name in sources}, wanted), []
        for is_first_real, is_last_real in list(product((True, False), repeat=2)) * 2:
            given = {name: like(traced[name], rng) for name in sources}
            for mask in (sources[name].in_order(value) for name, value in given.items() if value.dtype == bool):
                mask[0], mask[-1] = is_first_real, is_last_real
            probes.append(run(given))
        return probes

    def step(self) -> Step:
        traced, timeline, added = self._traced, self._timeline, self._b.inner()
        frames = {}
        for name, pick in timeline.picks.items():
            if timeline.time[name] == self._middle:
                if traced[name].ndim == traced[pick.source].ndim:
                    added.node("Identity", [added.unsqueeze(frame := added.fresh("frame"), pick.axis)], [name])
                    name = frame
                frames[name] = Frames(pick.source, pick.axis, timeline.backward)
        count = len(added.graph.node)
        stacked = [added.squeeze(node.input[self._place_in(each)], each.axis) for node, each in self.stacks]
        self._b.graph.initializer.extend(added.graph.initializer)
        nodes = [*added.graph.node[:count], *self._nodes_at(self._middle), *added.graph.node[count:]]
        nodes = upstream(nodes, [*self.given, *stacked])
        read = {*self.given, *(name for node in nodes for name in value_reads(node))}
        frames = {name: each for name, each in frames.items() if name in read}
        states = [State(name, "", "", traced[name]) for name in self.taken]
        step = Step(traced, nodes, states, frames, stacked)
        if any(name in timeline.depth and name not in step.varying for name in read):
            raise NoMatch("a frame reads more than the state of the one before")
        for states in islice(self._possible_states(read), _MOST_TRIES):
            runs = (self._run(step, probe, states, self._middle)[-1] for probe in self._probes)
            if all(
                same(run[s.after], probe[s.before])
                for run, probe in zip(runs, self._probes, strict=True)
                for s in states
            ):
                return replace(step, states=states)
        raise NoMatch("the first frames differ")

    def _place_in(self, stack: Frames) -> int:
        return -1 - self._middle if stack.backward else self._middle

    def _possible_states(self, read: set[str]) -> Iterator[list[State]]:
        """A state starts from zeros, or from something that only the first frame reads."""
        traced = self._traced
        first = dict.fromkeys(name for node in self._nodes_at(0) for name in value_reads(node))
        steady = [name for name in first if name not in self._timeline.depth and name in traced and traced[name].any()]
        steady = [name for name in steady if name not in read or name in traced.data]

        def starts(example: np.ndarray) -> list[str]:
            fitting = [name for name in steady if traced[name].shape in (example.shape, example[:1].shape)]
            return ["", *(name for name in fitting if traced[name].dtype == example.dtype)]

        groups: dict[tuple[object, ...], tuple[list[str], list[str]]] = {}
        for side, names in enumerate((self.taken, self.given)):
            for name in names:
                groups.setdefault((traced[name].shape, traced[name].dtype), ([], []))[side].append(name)
        befores = [name for names, _ in groups.values() for name in names]
        orders = product(*(islice(permutations(afters), _MOST_TRIES) for _, afters in groups.values()))
        pairings = [dict(zip(befores, sum(order, ()), strict=True)) for order in islice(orders, _MOST_TRIES // 4)]
        zeros = [("",) * len(self.taken)]
        others = list(islice(product(*(starts(traced[name]) for name in self.taken)), 1, _MOST_TRIES))
        for afters, chosen in chain(product(pairings, zeros), product(pairings, others)):
            yield [State(x, afters[x], start, traced[x]) for x, start in zip(self.taken, chosen, strict=True)]

    def _run(self, step: Step, probe: Values, states: Sequence[State], frames: int) -> list[Values]:
        sequences = {name: each.in_order(probe[each.source]) for name, each in step.frames.items()}
        carried, runs = {state.before: state.first_value(self._traced) for state in states}, []
        for time in range(frames):
            run = step.run(carried | {name: np.array(sequence[time]) for name, sequence in sequences.items()})
            carried = {state.before: run[state.after] for state in states}
            runs.append({name: run[name] for name in (*self.given, *step.stacked)})
        return runs

    def ends(self, step: Step) -> dict[str, int]:
        """The tensors that hold a state after the last frame, each with the number of that state."""
        ends = list(product(self._lasts, range(len(step.states))))
        for probe in self._probes:
            runs = self._run(step, probe, step.states, self._timeline.length)
            for (_, frames), name in zip(self.stacks, step.stacked, strict=True):
                if not same(np.stack([run[name] for run in runs]), frames.in_order(probe[frames.source])):
                    raise NoMatch("the frames differ")
            ends = [(name, index) for name, index in ends if same(runs[-1][step.states[index].after], probe[name])]
        return dict(ends)
