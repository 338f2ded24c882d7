"""Finds out by running it what a traced layer does with its axes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import tensorflow as tf

from gruserve.bundle import Array
from gruserve.bundle.closeness import difference
from gruserve.conversion.graph.shapes import BATCH, Dim, Length, MustBeFixed, TensorType, derived, is_timed, same
from gruserve.errors import Refusal, Unsupported

_ROWS = 3
_FRAMES = 24
# For a layer that cuts raw audio into windows, and so gives nothing for a few frames.
_SAMPLES = 2400
_LONGER = (7, 48)
_CHECKED_FRAMES = (0, 1, 2, 3, 4, 5, 11, 29, -2, -1)

Sizes = dict[Dim, int]
Function = Callable[..., list[Any]]


@dataclass(frozen=True)
class Prober:
    """`function` takes and gives TensorFlow tensors, and raises a Refusal for those that the layer doesn't accept."""

    function: Function
    types: tuple[TensorType, ...]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        tensors = [tf.constant(np.asarray(array, kind.dtype)) for array, kind in zip(arrays, self.types, strict=True)]
        return [np.asarray(result) for result in self.function(*tensors)]

    @cached_property
    def lengths(self) -> list[Length]:
        return list(dict.fromkeys(dim for kind in self.types for dim in kind.shape if isinstance(dim, Length)))

    @cached_property
    def usual(self) -> Sizes:
        """The sizes that the layer was built for, where the file gives them."""
        short: Sizes = {BATCH: _ROWS} | {length: length.habitual or _FRAMES for length in self.lengths}
        long = short | {length: _SAMPLES for length in self.lengths if not length.habitual}
        if long != short:
            for sizes in short, long:
                with suppress(Refusal):
                    if all(result.size for result in self.run(self._drawn(sizes))):
                        return sizes
        return short

    def operands(self, sizes: Sizes | None = None, is_wild: bool = False) -> list[Array]:
        return self._drawn(self.usual | (sizes or {}), is_wild)

    def _drawn(self, sizes: Sizes, is_wild: bool = False) -> list[Array]:
        """Mild values are also token ids and have logarithms. Wild ones reach the other sides of thresholds."""
        random, arrays = np.random.default_rng(0), []
        for kind in self.types:
            shape = [dim if isinstance(dim, int) else sizes[dim] for dim in kind.shape]
            values = random.normal(0, 10, shape) if is_wild else random.uniform(0.1, 1.9, shape)
            arrays.append(np.asarray(random.random(shape) < 0.6 if kind.dtype == "bool" else values).astype(kind.dtype))
        return arrays

    def result_types(self) -> tuple[TensorType, ...]:
        """Raises a Discovery if the layer needs a free axis to be fixed, or two to be equal."""
        usual = self.run(self.operands())
        shapes = {BATCH: [self._shapes({BATCH: _ROWS + 2})]} | {dim: self._when_longer(dim) for dim in self.lengths}
        types = []
        for index, result in enumerate(usual):
            dims = [
                self._dim(size, {dim: [found[index][axis] for found in tried] for dim, tried in shapes.items()})
                for axis, size in enumerate(result.shape)
            ]
            types.append(TensorType(result.dtype.name, tuple(dims)))
        return tuple(types)

    def check_rows_are_apart(self, results: Sequence[TensorType]) -> None:
        operands = self.operands()
        whole, again = self.run(operands), self.run(operands)
        if not all(map(_agree, whole, again)):
            raise Unsupported("its answers are random")
        alone = self.run([_cut(x, kind, BATCH, 1, 2) for x, kind in zip(operands, self.types, strict=True)])
        if not all(map(_agree, alone, (_cut(y, kind, BATCH, 1, 2) for y, kind in zip(whole, results, strict=True)))):
            raise Unsupported("it works across the rows of a batch, so one request would change another's answer")

    def is_per_frame(self, results: Sequence[TensorType]) -> bool:
        timed = [length for length in self.lengths if is_timed(length)]
        has_new_axis = any(isinstance(dim, Length) and dim not in self.lengths for y in results for dim in y.shape)
        if has_new_axis or any(len(kind.time_axes) > 1 for kind in (*self.types, *results)):
            return False
        for length in timed:
            probes = [self.operands({length: self.usual[length] + _LONGER[-1]}, is_wild) for is_wild in (False, True)]
            try:
                if not all(self._frames_are_apart(probe, length, results) for probe in probes if self._accepts(probe)):
                    return False
            except Refusal:
                return False
        return True

    def token_bound(self, candidates: set[int]) -> int | None:
        """The first operand holds token ids if the layer accepts values below the size of a table, but not that."""
        first, *rest = self.operands()
        for bound in sorted(candidates):
            if [self._accepts([np.full_like(first, value), *rest]) for value in (bound - 1, bound)] == [True, False]:
                return bound
        return None

    def _frames_are_apart(self, operands: list[Array], length: Length, results: Sequence[TensorType]) -> bool:
        def between(start: int, stop: int) -> list[Array]:
            return self.run([_cut(x, kind, length, start, stop) for x, kind in zip(operands, self.types, strict=True)])

        count = self.usual[length] + _LONGER[-1]
        whole = between(0, count)
        for frame in (index % count for index in _CHECKED_FRAMES):
            so_far = whole if all(length in kind.shape for kind in results) else between(0, frame + 1)
            for alone, of_all, of_past, kind in zip(between(frame, frame + 1), whole, so_far, results, strict=True):
                if not _agree(alone, _cut(of_all, kind, length, frame, frame + 1) if length in kind.shape else of_past):
                    return False
        return True

    def _when_longer(self, length: Length) -> list[list[tuple[int, ...]]]:
        with suppress(Refusal):
            return [self._shapes({length: self.usual[length] + more}) for more in _LONGER]
        others = [other for other in self.lengths if other != length and self.usual[other] == self.usual[length]]
        for group in (group for count in range(len(others)) for group in combinations(others, count + 1)):
            if self._accepts(self.operands(dict.fromkeys((length, *group), self.usual[length] + _LONGER[0]))):
                same(length, group[0])
        raise MustBeFixed(length)

    def _dim(self, size: int, when_changed: dict[Dim, list[int]]) -> Dim:
        causes = [dim for dim, sizes in when_changed.items() if set(sizes) != {size}]
        if not causes:
            return size
        steps = (2,) if causes[0] is BATCH else _LONGER
        follows = [size, *when_changed[causes[0]]] == [self.usual[causes[0]] + more for more in (0, *steps)]
        if follows and len(causes) == 1:
            return causes[0]
        return derived(f"traced {size} {[when_changed[dim] for dim in causes]}", *causes)

    def _shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [result.shape for result in self.run(self.operands(sizes))]

    def _accepts(self, operands: list[Array]) -> bool:
        try:
            self.run(operands)
        except Refusal:
            return False
        return True


def _cut(array: Array, kind: TensorType, dim: Dim, start: int, stop: int) -> Array:
    return array[tuple(slice(start, stop) if each == dim else slice(None) for each in kind.shape)]


def _agree(one: Array, other: Array) -> bool:
    return difference([one], [other], by_largest=True) <= (2e-2 if other.dtype == np.float16 else 1e-5)
