"""Where each axis of the inputs goes in a graph, and which nodes do more with it than carry it along."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from gruserve.conversion.importers.onnx.recurrences import Recurrence
from gruserve.conversion.importers.onnx.runtime import Trace
from gruserve.conversion.onnx.edit import reads

MEASURES = ("Shape", "Size")


class Place(NamedTuple):
    tensor: str
    axis: int


class Factor(NamedTuple):
    """A stretch of an axis. It comes from the input axis `root`, if any, and is as long as the axis `like`."""

    size: int
    root: Place | None = None
    like: Place | None = None


# A Reshape may merge several factors into one axis, outermost first. An axis that comes from no input has none.
Track = tuple[Factor, ...]
Tracks = tuple[Track, ...]


class Use(Enum):
    LAST = auto()  # takes the last element
    MIXES = auto()  # combines or reorders elements, in a way that suits any length
    TIES = auto()  # holds a constant that was worked out for this length
    UNKNOWN = auto()  # an operator that we have no rule for


@dataclass
class Flow:
    """data: the tensors that depend on the inputs' values. sized: those that depend on the inputs at all.

    live: the tensors whose values, not only whose shapes, reach an output.
    carried: the inputs that are state.
    """

    graph: GraphProto
    trace: Trace
    carried: frozenset[str] = frozenset()
    tracks: dict[str, Tracks] = field(default_factory=dict)
    recurrences: list[tuple[NodeProto, Recurrence]] = field(default_factory=list)
    uses: list[tuple[NodeProto, Place, Use]] = field(default_factory=list)
    _merged: dict[Place, Place] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.data = {value.name for value in self.graph.input}
        self.sized = set(self.data)
        self.live = {value.name for value in self.graph.output}
        for node in self.graph.node:
            names = reads(node)
            if self.sized.intersection(names):
                self.sized.update(filter(None, node.output))
            if self.data.intersection(names) and node.op_type not in MEASURES:
                self.data.update(filter(None, node.output))
        for node in reversed(self.graph.node):
            if self.is_live(node) and node.op_type not in MEASURES:
                self.live.update(reads(node))

    def is_live(self, node: NodeProto) -> bool:
        return not self.live.isdisjoint(node.output)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.trace[name].shape if name in self.trace else ()

    def of(self, name: str) -> Tracks:
        return self.tracks.get(name) or ((),) * len(self.shape(name))

    def group(self, root: Place) -> Place:
        """The first of the input axes that have to be as long as this one."""
        while root in self._merged:
            root = self._merged[root]
        return root

    def groups(self, *tracks: Track) -> list[Place]:
        return [self.group(factor.root) for track in tracks for factor in track if factor.root]

    def merge(self, one: Place, other: Place) -> None:
        first, second = sorted((self.group(one), self.group(other)))
        if first != second and self.shape(first.tensor)[first.axis] == self.shape(second.tensor)[second.axis]:
            self._merged[second] = first

    def align(self, tracks: Iterable[Track]) -> Track:
        """Notes that these axes meet element by element."""
        known = [track for track in tracks if track]
        for track in known[1:]:
            for one, other in zip(self.groups(known[0]), self.groups(track), strict=False):
                self.merge(one, other)
        return known[0] if known else ()

    def note(self, node: NodeProto, use: Use, *tracks: Track) -> None:
        if self.is_live(node):
            self.uses += [(node, factor.root, use) for track in tracks for factor in track if factor.root]

    def first_use(self, groups: Iterable[Place], *kinds: Use) -> NodeProto | None:
        wanted = {self.group(group) for group in groups}
        return next((node for node, root, use in self.uses if use in kinds and self.group(root) in wanted), None)
