"""Finds an input for a module that came without one, by trying those that its weights suggest."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import torch

from gruserve.conversion.importers.torch.calling import Flat, Subject, parameters_of, refilled
from gruserve.errors import Refusal

_FRAMES = 16
_SAMPLES = (64, 2048, 16000)
_MOST_TRIES = 3000


def flat_with_example(subject: Subject) -> Flat:
    if subject.example is not None:
        return Flat(subject, subject.example)
    count = sum(each.default is each.empty for each in parameters_of(subject.model)) or 1
    flat, weights = Flat(subject, ()), subject.model.state_dict()
    examples = ((x, *rest) for x in _sequences(weights) for rest in product(_beside(x, weights), repeat=count - 1))
    for flat.example in islice(examples, _MOST_TRIES):
        if flat.accepts([x for each in flat.example for x in (each if isinstance(each, tuple) else [each])]):
            return Flat(subject, flat.example)
    raise Refusal(
        f"the input of {subject.title} can't be told from its layers (most guesses gave "
        f"{max(flat.failures, key=flat.failures.__getitem__, default='nothing')}); "
        "give --architecture FILE.py:FUNCTION, with a function that returns (model, example_input)"
    )


def with_likely_lengths(subject: Subject) -> Any:
    """A file keeps the shapes of its example, but not the values. A vector of integers may hold lengths."""
    flat = Flat(subject, subject.example)
    tensors = list(flat.inputs.values())
    for length in [*sorted({size for x in tensors[:1] for size in x.shape[:2]}, reverse=True), 1, 0]:
        filled = [torch.full_like(x, length) if x.ndim == 1 and not x.is_floating_point() else x for x in tensors]
        if flat.accepts(filled):
            return refilled(flat.example, iter(filled))
    return subject.example


def _sequences(weights: dict[str, Any]) -> Iterator[Any]:
    matrices = {name: x for name, x in weights.items() if isinstance(x, torch.Tensor) and x.ndim > 1}
    dtype = next((x.dtype for x in matrices.values() if x.is_floating_point()), torch.float32)
    widths = list(dict.fromkeys(x.shape[1] for x in matrices.values()))
    # A layer behind a Flatten tells the one length that is taken.
    fixed = [wide // narrow for wide in widths for narrow in widths if narrow and wide > narrow and not wide % narrow]
    tried: set[tuple[Any, ...]] = set()
    for rows, frames in [(2, _FRAMES), (1, _FRAMES), (2, 1), (1, 1), *((2, frames) for frames in fixed)]:
        for name, matrix in matrices.items():
            width, shapes = matrix.shape[1], []
            if matrix.ndim == 2 and name.endswith("weight") and f"{name[:-6]}bias" not in weights:
                shapes += [(torch.int64, rows, frames), (torch.int64, frames, rows), (torch.int64, rows)]
            if matrix.ndim == 2:
                shapes += [(dtype, rows, frames, width), (dtype, frames, rows, width), (dtype, rows, width, frames)]
                shapes += [(dtype, rows, width)] * (frames == 1) + [(dtype, rows, frames)] * (width == 1)
            else:
                lengths = _SAMPLES if frames == _FRAMES else [frames]
                shapes += [(dtype, rows, *rest) for n in lengths for rest in ((width, n), (n, width), (n,))]
            for shape in shapes:
                if shape not in tried:
                    tried.add(shape)
                    yield torch.zeros(shape[1:], dtype=shape[0])
    yield from (torch.zeros(2, samples, dtype=dtype) for samples in _SAMPLES)
    yield torch.zeros(2, _FRAMES, dtype=torch.int64)


def _beside(x: Any, weights: dict[str, Any]) -> list[Any]:
    """What a further argument may be: a start for a recurrent layer, lengths, or another sequence."""
    recurrent = Counter(
        (name.rpartition(".")[0], each.shape[1], each.dtype) for name, each in weights.items() if "weight_hh" in name
    )
    states = [
        torch.zeros(shape, dtype=dtype)
        for (_, units, dtype), count in recurrent.items()
        for rows in dict.fromkeys(x.shape[:2])
        for shape in ((count, rows, units), (rows, units))
    ]
    lengths = [torch.full([rows], frames) for rows, frames in (x.shape[:2], x.shape[1::-1])] if x.ndim > 1 else []
    return [*states, *lengths, *((state, state) for state in states), x]
