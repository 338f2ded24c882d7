"""Scalers, from numbers or from a saved scikit-learn object."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gruserve.bundle.processing import Scaler
from gruserve.checkpoints.pickles import PickledObject, Unreadable, flat_values, read_pickle

KINDS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
_CLASSES = {f"sklearn.preprocessing.{module}.{kind}" for module in ("data", "_data") for kind in KINDS}


@dataclass(frozen=True)
class Fitted:
    """A scaler, with the names of its columns where they are known."""

    scaler: Scaler
    columns: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.scaler.center)

    def select(self, places: Sequence[int]) -> "Fitted":
        center, spread = (tuple(values[i] for i in places) for values in (self.scaler.center, self.scaler.spread))
        columns = tuple(self.columns[i] for i in places) if self.columns else ()
        return Fitted(Scaler(center, spread, self.scaler.clip), columns)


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


def from_sklearn(data: bytes) -> Fitted:
    """Raises Unreadable."""
    saved = read_pickle(data, _CLASSES)
    if not (isinstance(saved, PickledObject) and saved.name in KINDS and isinstance(saved.state, dict)):
        raise Unreadable(f"does not hold one of {', '.join(KINDS)} by itself")
    try:
        scaler = _interpret(saved.name, saved.state)
    except KeyError as error:
        raise Unreadable(f"holds a {saved.name} that was never fitted") from error
    except (ValueError, OverflowError, ZeroDivisionError) as error:
        raise Unreadable(f"holds a {saved.name} that can't be used: {error}") from error
    names = flat_values(saved.state.get("feature_names_in_", []))
    named = len(names) == len(scaler.center) and all(isinstance(name, str) for name in names)
    return Fitted(scaler, tuple(names) if named else ())


def _interpret(kind: str, state: dict[str, Any]) -> Scaler:
    def numbers(key: str) -> list[float]:
        values = flat_values(state[key])
        if not all(isinstance(value, int | float) for value in values):
            raise ValueError(f"{key} is not made of numbers")
        return [float(value) for value in values]

    def is_on(key: str) -> bool:
        return key in state and numbers(key) == [1.0]

    if kind == "MinMaxScaler":
        scale, shift = numbers("scale_"), numbers("min_")
        low, high = numbers("feature_range")
        center = [-offset / factor for offset, factor in zip(shift, scale, strict=True)]
        return affine(center, [1 / factor for factor in scale], (low, high) if is_on("clip") else None)
    if kind == "MaxAbsScaler":
        return affine([0.0], numbers("scale_"), (-1.0, 1.0) if is_on("clip") else None)
    center_key, centers, scales = {
        "StandardScaler": ("mean_", "with_mean", "with_std"),
        "RobustScaler": ("center_", "with_centering", "with_scaling"),
    }[kind]
    return affine(numbers(center_key) if is_on(centers) else [0.0], numbers("scale_") if is_on(scales) else [1.0])


def _same_width(first: Sequence[float], second: Sequence[float]) -> tuple[list[float], list[float]]:
    width = max(len(first), len(second))
    if not width or {len(first), len(second)} - {1, width}:
        raise ValueError(f"its lists hold {len(first)} and {len(second)} numbers; give each one number per feature")
    return list(first) * (width // len(first)), list(second) * (width // len(second))
