"""Scalers, and those that are given as numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gruserve.bundle.processing import Scaler


@dataclass(frozen=True)
class Fitted:
    """A scaler, with the names of its columns where they are known, and of those that it drops.

    arranges: whether it decides which column goes where in the graph, as a ColumnTransformer may.
    """

    scaler: Scaler
    columns: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    arranges: bool = False

    @property
    def width(self) -> int:
        return len(self.scaler.center)

    def select(self, places: Sequence[int], keeps_order: bool = False) -> "Fitted":
        """keeps_order: only callers get the columns in this order, which must then be all of them."""
        scaler, places = self.scaler, [place % self.width for place in places]
        center, spread, stages, columns = (
            tuple(values[i] for i in places) if values else ()
            for values in list[Any]([scaler.center, scaler.spread, scaler.stages, self.columns])
        )
        order = tuple(map(places.index, scaler.order or range(self.width))) if keeps_order else ()
        order = order if list(order) != sorted(order) else ()
        return Fitted(Scaler(center, spread, scaler.clip, stages, order), columns, self.dropped, keeps_order)


def affine(center: Sequence[float], spread: Sequence[float], clip: tuple[float, float] | None = None) -> Scaler:
    """A single number stands for every column. Raises ValueError."""
    center, spread = _same_width(center, spread)
    if not all(map(math.isfinite, [*center, *spread, *(clip or ())])):
        raise ValueError("its numbers must be finite")
    if 0 in spread:
        raise ValueError(f"column {spread.index(0)} would be divided by zero; give a constant column a spread of 1")
    # Adding zero turns -0.0 into 0.0, which would otherwise be another version of the same model.
    return Scaler(tuple(value + 0.0 for value in center), tuple(spread), clip)


def from_range(lowest: Sequence[float], highest: Sequence[float], target: tuple[float, float]) -> Scaler:
    """As MinMaxScaler does, a constant column counts as one unit wide. Raises ValueError."""
    lowest, highest = _same_width(lowest, highest)
    if not target[0] < target[1] or any(high < low for low, high in zip(lowest, highest, strict=True)):
        raise ValueError("a range must run from its smaller end to its larger one")
    spread = [(high - low or 1.0) / (target[1] - target[0]) for low, high in zip(lowest, highest, strict=True)]
    return affine([low - target[0] * unit for low, unit in zip(lowest, spread, strict=True)], spread)


def _same_width(first: Sequence[float], second: Sequence[float]) -> tuple[list[float], list[float]]:
    width = max(len(first), len(second))
    if not width or {len(first), len(second)} - {1, width}:
        raise ValueError(f"its lists hold {len(first)} and {len(second)} numbers; give each one number per feature")
    return list(first) * (width // len(first)), list(second) * (width // len(second))
