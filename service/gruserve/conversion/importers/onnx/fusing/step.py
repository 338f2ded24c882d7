"""What a loop and a run of unrolled frames have in common: the nodes for one frame."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from onnx import NodeProto

from gruserve.bundle import Array
from gruserve.conversion.importers.onnx.fusing.traced import Part, Traced, Values, downstream, like
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.edit import END, makers_of


@dataclass(frozen=True, eq=False)
class State:
    """before, after: tensors of the step. start: one of the graph, or "" for zeros."""

    before: str
    after: str
    start: str
    example: Array

    def first_value(self, traced: Traced) -> Array:
        return np.full_like(self.example, traced[self.start] if self.start else 0)


@dataclass(frozen=True)
class Frames:
    """A tensor of the graph that is read along an axis."""

    source: str
    axis: int
    backward: bool = False

    def in_order(self, value: Array) -> Array:
        return np.moveaxis(value, self.axis, 0)[:: -1 if self.backward else 1]

    def take(self, b: Builder, rank: int) -> str:
        """The frames in the order in which they are read, on axis 0."""
        return self._turned(b, b.move_axis(self.source, rank, self.axis, 0))

    def put(self, b: Builder, frames: str, rank: int) -> str:
        """The opposite of `take`."""
        return b.move_axis(self._turned(b, frames), rank, 0, self.axis)

    def _turned(self, b: Builder, frames: str) -> str:
        return b.slice(frames, 0, -1, -END, -1) if self.backward else frames


@dataclass
class Step:
    """Whatever the nodes read besides states and frames is a tensor of the graph, and the same for every frame.

    stacked: the tensors whose value at every frame is wanted. replaces: the Loop or Scan that it was read from.
    """

    traced: Traced
    nodes: list[NodeProto]
    states: list[State]
    frames: dict[str, Frames]
    stacked: list[str] = field(default_factory=list)
    replaces: NodeProto | None = None

    @cached_property
    def makers(self) -> dict[str, NodeProto]:
        return makers_of(self.nodes)

    @cached_property
    def varying(self) -> set[str]:
        return downstream(self.nodes, [*self.frames, *(state.before for state in self.states)])

    @cached_property
    def example(self) -> Values:
        """Every tensor of the step, for one frame."""
        return self.run(self._given)

    @cached_property
    def run(self) -> Part:
        return Part(self.traced, self.nodes, self._given, self.makers)

    @property
    def _given(self) -> Values:
        frames = {name: np.array(each.in_order(self.traced[each.source])[-1]) for name, each in self.frames.items()}
        return frames | {state.before: state.example for state in self.states}

    def probe(self, rng: np.random.Generator, scale: float, mask: bool | None = None) -> Values:
        """Every tensor of the step, for random frames and states. mask: the value of every mask, if not random."""
        given = {name: like(value, rng, scale) for name, value in self._given.items()}
        if mask is not None:
            given |= {name: np.full_like(given[name], mask) for name in self.frames if given[name].dtype == bool}
        return self.run(given)

    def varying_inputs(self, node: NodeProto) -> list[str]:
        return [name for name in dict.fromkeys(node.input) if name in self.varying]

    def value_of(self, name: str) -> Array:
        return self.example[name] if name in self.example else self.traced[name]
