"""Applies a scaler to arrays: forwards for an input, and backwards for an output."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from gruserve.bundle import Array, Tensor
from gruserve.bundle.axes import axis_in, feature_axis, feature_count
from gruserve.bundle.processing import Scaler, Stage

Formula = Callable[[Array, Array, Array], Array]


def _box_cox(logs: Array, power: Array) -> Array:
    return np.where(power == 0, logs, np.expm1(power * logs) / power)


def _logs_of(y: Array, power: Array) -> Array:
    return np.where(power == 0, y, np.log1p(power * y) / power)


# Each kind of stage, forwards and backwards, given its two numbers.
FORMULAS: dict[str, tuple[Formula, Formula]] = {
    "affine": (lambda x, center, spread: (x - center) / spread, lambda y, center, spread: y * spread + center),
    "clip": (np.clip, lambda y, *_: y),
    "fill": (lambda x, value, _: np.where(np.isnan(x), value, x), lambda y, *_: y),
    "replace": (lambda x, value, old: np.where(x == old, value, x), lambda y, *_: y),
    "box-cox": (
        lambda x, power, _: _box_cox(np.log(np.where(x == 0, np.nan, x)), power),
        lambda y, power, _: np.exp(_logs_of(y, power)),
    ),
    "yeo-johnson": (
        lambda x, power, _: np.sign(x) * _box_cox(np.log1p(np.abs(x)), np.where(x < 0, 2 - power, power)),
        lambda y, power, _: np.sign(y) * np.expm1(_logs_of(np.abs(y), np.where(y < 0, 2 - power, power))),
    ),
}


class Scaling:
    """fills: whether any feature may have gaps. With `missing` of "previous" they stay NaN, for the model to fill."""

    def __init__(self, tensor: Tensor, scaler: Scaler | None, missing: str | tuple[float, ...] = ()) -> None:
        scaler, width = scaler or Scaler((0.0,), (1.0,)), feature_count(tensor)
        self._tensor, self._clip, self._order = tensor, scaler.clip, list(scaler.order)
        self._axis = feature_axis(tensor)
        self._is_last = self._axis == len(tensor.shape) - 1
        self._center, self._spread = np.array(scaler.center), np.array(scaler.spread)
        self.keeps_gaps = missing == "previous"
        chains = [[s for s in chain if not (self.keeps_gaps and s.kind == "fill")] for chain in scaler.stages or [()]]
        chains = chains * (width // len(chains))
        if missing and not isinstance(missing, str):
            chains = [
                [Stage("fill", value), *chain] for value, chain in zip(np.resize(missing, width), chains, strict=True)
            ]
        alike = defaultdict(list)
        for place, chain in enumerate(chains):
            for depth, stage in enumerate(chain):
                alike[depth, stage.kind].append((place, stage.first, stage.second))
        self._stages: list[Any] = [
            (kind, *map(np.array, zip(*own, strict=True))) for (_, kind), own in sorted(alike.items())
        ]
        self.fills = self.keeps_gaps or any(kind == "fill" for _, kind in alike)

    @np.errstate(all="ignore")
    def forward(self, array: Array) -> Array:
        """What a stage is not defined for becomes infinite, so that it can't pass for a gap."""
        values = self._features_last(array)
        if self._stages:
            values = values.astype(np.float64)
            for kind, places, first, second in self._stages:
                after = FORMULAS[kind][0](before := values[..., places], first, second)
                values[..., places] = np.where(np.isnan(after) & ~np.isnan(before), np.inf, after)
        values = (values - self._center) / self._spread
        if self._clip is not None:
            values = values.clip(*self._clip)
        return self._as_it_was(values[..., self._order] if self._order else values, array, self._tensor.dtype)

    @np.errstate(all="ignore")
    def inverse(self, array: Array) -> Array:
        return self._as_it_was(self.in_raw_units(self._features_last(array)), array, array.dtype)

    def in_raw_units(self, values: Array) -> Array:
        """Features are on the last axis, in the caller's order."""
        values = values * self._spread + self._center
        for kind, places, first, second in reversed(self._stages):
            values[..., places] = FORMULAS[kind][1](values[..., places], first, second)
        return np.asarray(values)

    def _features_last(self, array: Array) -> Array:
        if self._is_last:
            return array
        return array[..., None] if self._axis is None else np.moveaxis(array, self._place_in(array), -1)

    def _as_it_was(self, values: Array, array: Array, dtype: np.typing.DTypeLike) -> Array:
        if not self._is_last:
            values = values[..., 0] if self._axis is None else np.moveaxis(values, -1, self._place_in(array))
        return np.asarray(values, dtype, order="C")

    def _place_in(self, array: Array) -> int:
        return axis_in(self._tensor, self._axis or 0, array.ndim)
