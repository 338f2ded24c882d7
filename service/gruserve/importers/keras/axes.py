"""What is known so far of a model's input axes: which is the batch, which are fixed, which are equal, which is time."""

from collections.abc import Sequence

from gruserve.errors import Unsupported
from gruserve.graph.shapes import BATCH, Dim, Discovery, InputAxis, IsBatch, Length, MustBeEqual, MustBeFixed


class InputAxes:
    def __init__(self, shapes: Sequence[Sequence[int | None]]) -> None:
        self._shapes = shapes
        self._batch = [0] * len(shapes)
        self._equal_to: dict[InputAxis, InputAxis] = {}
        self._habit = {(i, axis): size for i, shape in enumerate(shapes) for axis, size in enumerate(shape)}
        self._timed: set[InputAxis] = set()
        self.fixed_by: dict[InputAxis, str] = {}
        self.recurred: set[InputAxis] = set()

    def dims(self, index: int) -> tuple[Dim, ...]:
        def dim(axis: int) -> Dim:
            root = self.root((index, axis))
            if axis == self._batch[index]:
                return BATCH
            if root in self.fixed_by:
                return self._habit[root] or 0
            return Length((root,), self._habit[root], timed=root in self._timed)

        return tuple(map(dim, range(len(self._shapes[index]))))

    def root(self, axis: InputAxis) -> InputAxis:
        while axis in self._equal_to:
            axis = self._equal_to[axis]
        return axis

    def learn(self, discovery: Discovery, layer: str) -> None:
        match discovery:
            case MustBeFixed(sources=sources):
                known = [source for source in sources if self._habit[source]]
                if not known:
                    raise Unsupported("it needs a fixed length on an axis that the model's input leaves open")
                self.fixed_by.update(dict.fromkeys(known, layer))
            case MustBeEqual(one=one, other=other):
                first, second = sorted([one, other])
                if len({self._habit[first], self._habit[second]} - {None}) == 2:
                    self.fixed_by.update(dict.fromkeys([first, second], layer))
                else:
                    self._equal_to[second] = first
                    self._habit[first] = self._habit[first] or self._habit[second]
            case IsBatch(source=(index, axis)):
                if self._batch[index] != 0:
                    raise Unsupported("it mixes the batch with another axis")
                self._batch[index] = axis

    def settle(self) -> None:
        """Time is the axis that a layer recurs along, or that the file leaves open. Others keep their lengths."""
        recurred = set(map(self.root, self.recurred))
        free = [[dim for dim in self.dims(i) if isinstance(dim, Length)] for i in range(len(self._shapes))]
        for lengths in free:
            candidates = [length for length in lengths if length.sources[0] in recurred]
            candidates += [
                length for length in lengths if length.habit is None or (not recurred and length is lengths[0])
            ]
            self._timed.update(length.sources[0] for length in candidates[:1])
        for length in (length for lengths in free for length in lengths):
            if length.habit and length.sources[0] not in self._timed:
                self.fixed_by[length.sources[0]] = ""

    def fixed_frames(self, index: int) -> tuple[int, str] | None:
        """An axis that a layer recurs along, but that another has fixed, with the name of that other."""
        recurred = set(map(self.root, self.recurred))
        for axis in range(len(self._shapes[index])):
            root = self.root((index, axis))
            if root in recurred and self.fixed_by.get(root):
                return axis, self.fixed_by[root]
        return None
