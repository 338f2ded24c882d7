"""Runs a written graph whole, in chunks and row by row."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gruserve.bundle import Array, Signature, Tensor, next_name
from gruserve.conversion.exporters.trial import Trial

_CUTS = (1, 2, 5, 6)


@dataclass(frozen=True)
class Runs:
    signature: Signature
    trial: Trial

    def whole(self, inputs: list[Array]) -> list[Array]:
        results = self._call(inputs, self._zero_state(inputs))
        return [results[tensor.name] for tensor in self.signature.outputs]

    def chunked(self, inputs: list[Array]) -> list[Array]:
        given = list(zip(self.signature.inputs, inputs, strict=True))
        frames = min(x.shape[tensor.time_axis] for tensor, x in given if tensor.time_axis is not None)
        cuts = sorted({0, *(cut for cut in (*_CUTS, frames - 1) if cut < frames)})
        state, pieces = self._zero_state(inputs), []
        for start, stop in pairwise([*cuts, None]):
            pieces.append(self._call([_part(x, tensor.time_axis, start, stop) for tensor, x in given], state))
            state = {name: pieces[-1][next_name(name)] for name in state}

        def joined(tensor: Tensor) -> Array:
            parts = [piece[tensor.name] for piece in pieces]
            return parts[-1] if tensor.time_axis is None else np.concatenate(parts, tensor.time_axis)

        return list(map(joined, self.signature.outputs))

    def alone(self, inputs: list[Array]) -> list[Array]:
        given = list(zip(self.signature.inputs, inputs, strict=True))
        rows = [
            self.whole([_part(x, tensor.batch_axis, row, row + 1) for tensor, x in given])
            for row in range(self._rows(inputs))
        ]
        columns = zip(self.signature.outputs, zip(*rows, strict=True), strict=True)
        return [np.concatenate(parts, tensor.batch_axis) for tensor, parts in columns]

    def _rows(self, inputs: list[Array]) -> int:
        return int(inputs[0].shape[self.signature.inputs[0].batch_axis or 0])

    def _zero_state(self, inputs: list[Array]) -> dict[str, Array]:
        state = self.signature.state
        return {each.name: np.zeros([self._rows(inputs), *map(int, each.shape[1:])], each.dtype) for each in state}

    def _call(self, inputs: list[Array], state: dict[str, Array]) -> dict[str, Array]:
        return self.trial({tensor.name: x for tensor, x in zip(self.signature.inputs, inputs, strict=True)} | state)


def _part(x: Array, axis: int | None, start: int | None, stop: int | None) -> Array:
    return x if axis is None else np.ascontiguousarray(x[*[slice(None)] * axis, start:stop])
