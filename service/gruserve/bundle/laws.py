"""Runs a graph whole, in chunks and row by row. By the laws, all three give the same outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from gruserve.bundle import Array, Signature

# From the tensors of `Signature.takes`, by name, to those of `Signature.gives`, in that order.
Run: TypeAlias = Callable[[dict[str, Array]], list[Array]]
# From a signature's inputs to its outputs, both in order, from a zero state.
Predict: TypeAlias = Callable[[list[Array]], list[Array]]

_CUTS = (1, 2, 5, 6, -1)


def zero_state(signature: Signature, rows: int) -> dict[str, Array]:
    return {
        state.name: np.zeros([rows if isinstance(axis, str) else axis for axis in state.shape], state.dtype)
        for state in signature.state
    }


@dataclass(frozen=True)
class Runs:
    signature: Signature
    run: Run

    def laws(self) -> dict[str, Predict]:
        """The ways to run this graph that must give what `whole` gives, by the name of the comparison."""
        chunked = {"in chunks against whole": self.chunked} if self.signature.streams else {}
        return chunked | ({"row by row against batched": self.alone} if self.signature.batches else {})

    def whole(self, inputs: list[Array]) -> list[Array]:
        return self._step(inputs, self._zeros(inputs))[0]

    def chunked(self, inputs: list[Array], cuts: Sequence[int] = _CUTS) -> list[Array]:
        *_, (_, outputs) = self.stepwise(inputs, cuts)
        return outputs

    def stepwise(self, inputs: list[Array], cuts: Sequence[int]) -> Iterator[tuple[list[Array], list[Array]]]:
        """After each step, the inputs and the outputs so far. A negative cut counts from the end."""
        axes = [tensor.time_axis for tensor in self.signature.inputs]
        frames = min(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
        state, steps = self._zeros(inputs), []
        for start, stop in pairwise([*sorted({0, *(cut % frames for cut in cuts if cut < frames)}), None]):
            outputs, state = self._step(_parts(inputs, axes, start, stop), state)
            steps.append(outputs)
            yield _parts(inputs, axes, 0, stop), _joined(steps, [y.time_axis for y in self.signature.outputs])

    def alone(self, inputs: list[Array]) -> list[Array]:
        axes = [tensor.batch_axis for tensor in self.signature.inputs]
        rows = [self.whole(_parts(inputs, axes, row, row + 1)) for row in range(self._rows(inputs))]
        return _joined(rows, [tensor.batch_axis for tensor in self.signature.outputs])

    def _rows(self, inputs: list[Array]) -> int:
        axes = zip(inputs, (tensor.batch_axis for tensor in self.signature.inputs), strict=True)
        return next((x.shape[axis] for x, axis in axes if axis is not None), 1)

    def _zeros(self, inputs: list[Array]) -> list[Array]:
        return list(zero_state(self.signature, self._rows(inputs)).values()) if self.signature.state else []

    def _step(self, inputs: list[Array], state: list[Array]) -> tuple[list[Array], list[Array]]:
        results = self.run(dict(zip(self.signature.takes, inputs + state, strict=True)))
        return results[: len(self.signature.outputs)], results[len(self.signature.outputs) :]


def _parts(arrays: list[Array], axes: list[int | None], start: int | None, stop: int | None) -> list[Array]:
    pairs = zip(arrays, axes, strict=True)
    return [x if axis is None else np.ascontiguousarray(x[*[slice(None)] * axis, start:stop]) for x, axis in pairs]


def _joined(results: list[list[Array]], axes: list[int | None]) -> list[Array]:
    """An output that lacks the axis is that of the last run."""
    columns = zip(zip(*results, strict=True), axes, strict=True)
    return [parts[-1] if axis is None else np.concatenate(parts, axis) for parts, axis in columns]
