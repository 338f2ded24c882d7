"""What a request gets: its outputs, and whatever `top` and `generate` add to them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gruserve.bundle import Array, Signature
from gruserve.engine.batches import Rows
from gruserve.engine.top import top_of


@dataclass(slots=True)
class Answer:
    """top: the indices and scores of each output that has moved there. fed: the input that was `generated` for."""

    outputs: dict[str, Rows]
    state: dict[str, Array] | None = None
    top: dict[str, tuple[Rows, Rows]] = field(default_factory=dict)
    generated: Rows | None = None
    fed: str = ""

    def keep_top(self, signature: Signature, count: int) -> None:
        for tensor in signature.outputs:
            rows = self.outputs.get(tensor.name)
            if rows is None or tensor.shape[-1:] in ((), ("batch",)) or np.dtype(tensor.dtype).kind == "c":
                continue
            arrays = rows if isinstance(rows, list) else [rows]
            if any(array.ndim and array.shape[-1] > count for array in arrays):
                indices, scores = map(list, zip(*(top_of(array, count) for array in arrays), strict=True))
                self.top[tensor.name] = (indices, scores) if arrays is rows else (indices[0], scores[0])
                del self.outputs[tensor.name]


def each_row(change: Any, rows: Rows) -> Any:
    return [change(row) for row in rows] if isinstance(rows, list) else change(rows)
