"""Finds where a graph takes a sequence apart frame by frame, and to which frame each later tensor belongs."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from onnx import NodeProto

from gruserve.conversion.importers.onnx.fusing.step import Frames
from gruserve.conversion.importers.onnx.fusing.traced import PRODUCTS, Traced, value_reads
from gruserve.conversion.onnx.edit import attributes, slot

# It takes a frame between two others to show what every frame does.
FEWEST_FRAMES = 3


class Pick(NamedTuple):
    source: str
    axis: int
    frame: int


def find_picks(traced: Traced) -> dict[int, dict[str, Pick]]:
    """For each length, the tensors that are one frame of a sequence of which every frame is taken."""
    families: defaultdict[tuple[str, int], dict[str, Pick]] = defaultdict(dict)
    for node in traced.nodes:
        if node.input and node.input[0] in traced.data and traced.data.isdisjoint(node.input[1:]):
            for name, axis, frame in _taken_by(node, traced):
                families[node.input[0], axis][name] = Pick(node.input[0], axis, frame)
    found: defaultdict[int, dict[str, Pick]] = defaultdict(dict)
    for (source, axis), picks in families.items():
        if FEWEST_FRAMES <= (length := traced[source].shape[axis]) == len({pick.frame for pick in picks.values()}):
            found[length] |= picks
    return found


def _taken_by(node: NodeProto, traced: Traced) -> Iterator[tuple[str, int, int]]:
    if node.op_type not in ("Gather", "Split", "Slice") or not (shape := traced[node.input[0]].shape):
        return
    axis = attributes(node).get("axis", 0) % len(shape)
    if node.op_type == "Gather" and traced[node.input[1]].shape in ((), (1,)):
        yield node.output[0], axis, traced[node.input[1]].item() % shape[axis]
    elif node.op_type == "Split" and len(node.output) == shape[axis]:
        yield from ((name, axis, frame) for frame, name in enumerate(node.output))
    elif node.op_type == "Slice":
        left = traced[node.output[0]].shape
        cut = [axis for axis, size in enumerate(shape) if left[axis] != size]
        if len(cut) == 1 and left[cut[0]] == 1:
            axes = traced[node.input[3]] % len(shape) if slot(node.input, 3) else range(len(shape))
            yield node.output[0], cut[0], int(traced[node.input[1]][list(axes).index(cut[0])]) % shape[cut[0]]


class Timeline:
    """time: for each tensor that depends on one frame, or on all up to one, that frame's place in the reading order.

    picks: those that are taken from no other picks. depth: the longest path from one of them.
    """

    def __init__(self, traced: Traced, picks: dict[str, Pick], length: int, backward: bool) -> None:
        self.length, self.backward = length, backward
        self.picks: dict[str, Pick] = {}
        self.depth: dict[str, int] = {}
        self._traced = traced
        self._frames: dict[str, int] = {}  # A bit for each frame that the tensor depends on.
        for node in traced.nodes:
            earlier = [name for name in value_reads(node) if name in self._frames]
            for name in (name for name in node.output if name in traced):
                if earlier:
                    self._frames[name] = reduce(or_, map(self._frames.__getitem__, earlier))
                    self.depth[name] = 1 + max(map(self.depth.__getitem__, earlier))
                elif pick := picks.get(name):
                    self._frames[name] = 1 << (length - 1 - pick.frame if backward else pick.frame)
                    self.picks[name], self.depth[name] = pick, 0
        self.time = {
            name: bits.bit_length() - 1
            for name, bits in self._frames.items()
            if 0 in (bits & bits - 1, bits & bits + 1)
        }
        self._postpone_recurrent_products()

    def _postpone_recurrent_products(self) -> None:
        """The product of a state needs no new frame, but belongs to the next. It is the one that the last one lacks."""
        timed = [node for node in self._traced.nodes if node.output[0] in self.time]
        weights = {node.output[0]: self._weights_of(node) for node in timed if node.op_type in PRODUCTS}
        in_last = {key for name, key in weights.items() if self.time[name] == self.length - 1}
        for node in timed:
            is_early = node.output[0] in weights and weights[node.output[0]] not in in_last
            own = self._frames[node.output[0]].bit_length() - 1 + is_early
            latest = max([own, *(self.time.get(name, 0) for name in value_reads(node))])
            self.time |= {name: latest for name in node.output if name in self.time and name not in self.picks}

    def _weights_of(self, node: NodeProto) -> tuple[bytes, ...]:
        steady = [name for name in node.input[:2] if name not in self._frames]
        return tuple(self._traced[name].flat[:64].tobytes() for name in steady)

    def stacks(self) -> list[tuple[NodeProto, Frames]]:
        """The nodes that put a result of each frame together again."""
        found, every = [], list(range(self.length))
        for node in self._traced.nodes:
            if node.op_type == "Concat" and (times := list(map(self.time.get, node.input))) in (every, every[::-1]):
                shape = self._traced[node.output[0]].shape
                if shape[axis := attributes(node)["axis"] % len(shape)] == self.length:
                    found.append((node, Frames(node.output[0], axis, times != every)))
        return found
