"""Finds which axes of a module's inputs are free, records it at several sizes, and makes one graph that takes any."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, combinations, islice
from typing import Any

import torch

from gruserve.conversion.importers.onnx.fusing.picks import FEWEST_FRAMES
from gruserve.conversion.importers.torch.aten.translation import KNOWN, Translated, first_difference, translate
from gruserve.conversion.importers.torch.aten.values import FixedSize
from gruserve.conversion.importers.torch.calling import Flat, InputAxis
from gruserve.conversion.importers.torch.recording import Recording, Ref, record
from gruserve.errors import Refusal

# Axes that are always equally long.
Group = tuple[InputAxis, ...]
Sizes = dict[Group, int]

# Enough frames for a loop to be rolled up.
_LOOP_FRAMES = 7
_LARGE = 2053
_MOST_ELEMENTS = 2**22
_MOST_SUBSETS = 256


@dataclass(frozen=True)
class Traced:
    """moved_loop: whether a loop was recorded at another length than the example's."""

    translated: Translated
    warnings: list[str]
    moved_loop: bool


@dataclass(frozen=True)
class _Variant:
    """group: the one whose size sets it apart."""

    group: Group
    sizes: Sizes
    recording: Recording


@dataclass(frozen=True)
class _Obstacle:
    """A group that can't be free. line: where its size changes which operators run, if it does."""

    group: Group
    line: str = ""


class Tracer:
    def __init__(self, flat: Flat) -> None:
        self._flat, self._example = flat, list(flat.inputs.values())
        self._recordings: dict[object, list[Recording]] = {}
        self._owners = {
            x.data_ptr(): name.rpartition(".")[0] or type(flat.model).__name__.lower()
            for name, x in flat.model.state_dict().items()
            if isinstance(x, torch.Tensor)
        }
        self._base = self._free_groups()

    def trace(self, as_example: bool = False, simplifies_packing: bool = True) -> Traced:
        """as_example: an axis of length 1 keeps that, and a loop keeps the example's length."""
        free = {group: size for group, size in self._base.items() if not as_example or self._given(group) > 1}
        fixed: Sizes = {}
        while True:
            variants = self._variants(fixed, free)
            found = self._translated(fixed | free, variants, simplifies_packing)
            if isinstance(found, Translated):
                break
            del free[found.group]
            fixed[found.group] = size = self._given(found.group)
            if found.line and not as_example and not 4 <= size <= 16:
                is_taken = self._accepts(fixed | free | {found.group: _LOOP_FRAMES})
                fixed[found.group] = _LOOP_FRAMES if is_taken else size
        warnings = []
        for group in free:
            large = self._recorded(group, fixed | free | {group: self._large_size(group, fixed | free, variants)})
            with_large = self._translated(fixed | free, variants + large, simplifies_packing) if large else found
            if isinstance(with_large, Translated):
                found, variants = with_large, variants + large
            else:
                name, near = list(self._flat.inputs)[group[0][0]], with_large.line and f" near {with_large.line}"
                warnings.append(
                    f"forward takes another course{near} when axis {group[0][1]} of {name!r} is as long as "
                    f"{large[0].sizes[group]}, and the bundle always takes the example's; "
                    "keep requests as short as that needs"
                )
        moved = any(size != self._given(group) for group, size in fixed.items())
        return Traced(self._declared(found, fixed), warnings, moved)

    def _translated(self, sizes: Sizes, variants: list[_Variant], simplifies_packing: bool) -> Translated | _Obstacle:
        base = self._recorded((), sizes, strict=True)[0].recording
        for variant in variants:
            if call := first_difference(base, variant.recording):
                return _Obstacle(variant.group, call.line.text)
            if not self._flat.subject.any_size and _is_unrolled(base, variant.recording):
                return _Obstacle(variant.group)
        recordings = [base, *(variant.recording for variant in variants)]
        try:
            return translate(recordings, list(self._flat.inputs), self._owners, simplifies_packing)
        except FixedSize as fault:
            moving = [each for each, value in zip(variants, fault.values[1:], strict=True) if value != fault.values[0]]
            if not moving:
                raise Refusal(f"{self._flat.subject.title} can't be followed at any size; simplify forward") from None
            # The axis that comes last is the likelier one to be tabulated.
            return _Obstacle(moving[-1].group)

    def _variants(self, fixed: Sizes, free: Sizes) -> list[_Variant]:
        """Each group alone at several sizes, and then with the groups before it."""
        others: Sizes = {}
        found = []
        for group, size in free.items():
            accepted = (n for n in _other_sizes(size) if self._accepts(fixed | free | {group: n}))
            for others[group] in islice(accepted, 4):
                found += self._recorded(group, fixed | free | {group: others[group]})
            found += self._recorded(group, fixed | free | others) if len(others) > 1 else []
        return found

    def _large_size(self, group: Group, sizes: Sizes, variants: list[_Variant]) -> int:
        """One that shows limits in the code, if memory allows. Attention grows with the square of a length."""
        base = self._recorded((), sizes, strict=True)[0].recording.elements()
        growths = [
            math.log(each.recording.elements() / base, each.sizes[group] / sizes[group])
            for each in variants
            if each.sizes | {group: sizes[group]} == sizes and each.sizes[group] != sizes[group]
        ]
        times = int((_MOST_ELEMENTS / base) ** (0.5 if max(growths, default=1) > 1.001 else 1))
        return sizes[group] * max(min(_LARGE // sizes[group] + 2, times), 2)

    def _declared(self, translated: Translated, fixed: Sizes) -> Translated:
        declared = self._flat.subject.declared_free
        for number, (value, tensor) in enumerate(zip(translated.model.graph.input, self._resized(fixed), strict=True)):
            for axis, (dim, size) in enumerate(zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True)):
                dim.dim_value = size
                if (number, axis) in declared and not any((number, axis) in group for group in fixed):
                    dim.dim_param = declared[number, axis]
        return translated

    def _given(self, group: Group) -> int:
        return int(self._example[group[0][0]].shape[group[0][1]])

    def _free_groups(self) -> Sizes:
        """With a size for each that is not 1, which PyTorch treats in its own ways."""
        axes = [(number, axis) for number, x in enumerate(self._example) for axis in range(x.ndim)]
        ones = [each for each in axes if self._given((each,)) == 1]
        lifted: Sizes = {}
        for subset in _subsets(ones):
            is_new = not any(each in group for each in subset for group in lifted)
            if is_new and self._accepts(lifted | {subset: 2}):
                lifted[subset] = 2
        sizes = {each: 2 if any(each in group for group in lifted) else self._given((each,)) for each in axes}
        start, free = {(each,): size for each, size in sizes.items()}, Sizes()
        for size in dict.fromkeys(size for size in sizes.values() if size > 1):
            # Packing takes fewer lengths than rows, so a vector is tried together with other axes first.
            for subset in sorted(_subsets([each for each in axes if sizes[each] == size]), key=self._lacks_vector):
                is_new = not any(each in group for each in subset for group in free)
                is_group = is_new and len({self._given((each,)) for each in subset}) == 1
                if is_group and any(self._accepts(start | {subset: n}) for n in (size + 1, 2 * size, 4 * size)):
                    free[subset] = size
        return free if self._accepts(free) else {group: size for group, size in free.items() if self._given(group) > 1}

    def _lacks_vector(self, group: Group) -> bool:
        return len(group) < 2 or all(self._example[number].ndim > 1 for number, _ in group)

    def _accepts(self, sizes: Sizes) -> bool:
        return any(self._flat.accepts(tensors) for tensors in self._both_ways(sizes))

    def _both_ways(self, sizes: Sizes) -> Iterator[list[Any]]:
        yield (kept := self._resized(sizes))
        if not all(map(torch.equal, kept, stretched := self._resized(sizes, stretches=True))):
            yield stretched

    def _recorded(self, group: Group, sizes: Sizes, strict: bool = False) -> list[_Variant]:
        """Once for each way to fill the inputs that the module takes. strict: if it takes none, its error is raised."""
        key = frozenset(sizes.items())
        if not self._recordings.get(key):
            self._recordings[key] = []
            for tensors in self._both_ways(sizes):
                with suppress(Exception):
                    self._recordings[key].append(record(self._flat, tensors, KNOWN))
        if strict and not self._recordings[key]:
            self._recordings[key] = [record(self._flat, self._resized(sizes), KNOWN)]
        return [_Variant(group, sizes, recording) for recording in self._recordings[key]]

    def _resized(self, sizes: Sizes, stretches: bool = False) -> list[Any]:
        """The last elements are repeated. stretches: the longest of a vector of lengths follows its axis."""
        tensors = list(self._example)
        for group, size in sizes.items():
            for number, axis in group:
                places = torch.arange(size).clamp(max=tensors[number].shape[axis] - 1)
                tensors[number] = tensors[number].index_select(axis, places)
        for group, size in sizes.items():
            for number, x in enumerate(self._example):
                is_counts = x.ndim == 1 and x.dtype in (torch.int32, torch.int64)
                if is_counts and x.max() == self._given(group) and all(number != each for each, _ in group):
                    is_longest = (tensors[number] == x.max()) & stretches
                    tensors[number] = tensors[number].masked_fill(is_longest, size).clamp(max=size)
        return tensors


def _is_unrolled(base: Recording, longer: Recording) -> bool:
    """A loop that a file has written out takes every frame of its example, and ignores any further ones."""
    taken: dict[tuple[Ref, int], set[int]] = defaultdict(set)
    for call, other in zip(base.calls, longer.calls, strict=True):
        if call.op == "select" and call.args["index"] == other.args["index"]:
            x, axis = call.args["x"], call.args["dim"]
            taken[x, axis].add(call.args["index"])
            if FEWEST_FRAMES <= len(taken[x, axis]) == x.tensor.shape[axis] < other.args["x"].tensor.shape[axis]:
                return True
    return False


def _other_sizes(size: int) -> list[int]:
    return [*dict.fromkeys((size + 1, size + 2, size + 3, 2 * size + 3, 2 * size, 3 * size, 4 * size, 5 * size))]


def _subsets(axes: Sequence[InputAxis]) -> Iterator[Group]:
    """The smallest first. Among many inputs, one axis of each is the likeliest."""
    every = chain.from_iterable(combinations(axes, count) for count in range(1, len(axes) + 1))
    one_each = [tuple(sorted(dict(order).items())) for order in (reversed(axes), axes) if axes]
    return iter(dict.fromkeys([*islice(every, _MOST_SUBSETS), *one_each]))
