"""What is known so far of a model's input axes: which is the batch, which are fixed, which are equal, which is time."""

from collections.abc import Sequence
from dataclasses import replace

from gruserve.conversion.graph.shapes import BATCH, Dim, Discovery, InputAxis, IsBatch, Length, MustBeEqual, MustBeFixed
from gruserve.errors import Unsupported


class StartOver(BaseException):
    """What has been read so far can't be brought up to date. No layer's handler may stop this."""


class InputAxes:
    def __init__(self, shapes: Sequence[Sequence[int | None]]) -> None:
        self._shapes = shapes
        self._batch = [0] * len(shapes)
        self._equal_to: dict[InputAxis, InputAxis] = {}
        self._habit = {(i, axis): size or None for i, shape in enumerate(shapes) for axis, size in enumerate(shape)}
        self._timed: set[InputAxis] = set()
        self.fixed_by: dict[InputAxis, str] = {}
        self.recurred: set[InputAxis] = set()
        self.lessons = 0

    def dims(self, index: int) -> tuple[Dim, ...]:
        axes = range(len(self._shapes[index]))
        return tuple(BATCH if axis == self._batch[index] else self.updated(Length(((index, axis),))) for axis in axes)

    def updated(self, dim: Dim) -> Dim:
        """A length under all that has been learned since it was made."""
        if not isinstance(dim, Length):
            return dim
        if dim.recipe:
            if any(map(self._is_outdated, dim.sources)):
                raise StartOver
            return dim
        root = self.root(dim.sources[0])
        length = replace(dim, sources=(root,), habit=self._habit[root], timed=root in self._timed)
        if root not in self.fixed_by:
            return length
        if (size := length.habitual or 0) < 1:
            raise StartOver
        return size

    def root(self, axis: InputAxis) -> InputAxis:
        while axis in self._equal_to:
            axis = self._equal_to[axis]
        return axis

    def learn(self, discovery: Discovery, layer: str) -> None:
        match discovery:
            case MustBeFixed(sources=sources) | MustBeEqual(sources=sources) if any(map(self._is_outdated, sources)):
                raise StartOver
            case MustBeFixed(sources=sources):
                known = [source for source in sources if self._habit[source]]
                if not known:
                    raise Unsupported("it needs a fixed length on an axis that the model's input leaves open")
                self.fixed_by.update(dict.fromkeys(known, layer))
            case MustBeEqual(sources=sources):
                first, *others = sorted(sources)
                habits = {self._habit[source] for source in sources} - {None}
                if len(habits) > 1:
                    self.fixed_by.update({source: layer for source in sources if self._habit[source]})
                else:
                    self._equal_to.update(dict.fromkeys(others, first))
                    self._habit[first] = next(iter(habits), None)
            case IsBatch(source=(index, axis)):
                if self._batch[index] != 0 or axis == 0:
                    raise Unsupported("it mixes the batch with another axis")
                self._batch[index] = axis
        self.lessons += 1
        if isinstance(discovery, IsBatch):
            raise StartOver

    def _is_outdated(self, axis: InputAxis) -> bool:
        return axis in self._equal_to or axis in self.fixed_by

    def fix_all(self) -> None:
        self.fixed_by.update({axis: "" for axis, length in self._habit.items() if length and axis[1]})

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

    def fixed_frames(self) -> dict[int, tuple[int, str]]:
        """By input: an axis that a layer recurs along, but that another has fixed, with the name of that other."""
        recurred = set(map(self.root, self.recurred))
        found: dict[int, tuple[int, str]] = {}
        for index, axis in self._habit:
            root = self.root((index, axis))
            if root in recurred and self.fixed_by.get(root):
                found.setdefault(index, (axis, self.fixed_by[root]))
        return found
