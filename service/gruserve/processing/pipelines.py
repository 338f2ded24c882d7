"""Reads saved scikit-learn transformers as data: scalers, and pipelines and column transformers of them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from gruserve.bundle.processing import Scaler, Stage
from gruserve.checkpoints.pickles import PickledObject, Unreadable, flat_values, parsing, read_pickle
from gruserve.processing.scalers import Fitted, affine

SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
KINDS = (*SCALERS, "PowerTransformer", "SimpleImputer", "Pipeline", "ColumnTransformer")
MAX_STAGES = 16
MAX_PARTS = 100_000


@dataclass(frozen=True)
class _Column:
    """source: its place among those that the whole was fitted on."""

    source: int
    stages: tuple[Stage, ...] = ()


def from_sklearn(data: bytes) -> Fitted:
    """Raises Unreadable."""
    saved = read_pickle(data)
    with parsing("fitted transformer"):
        try:
            return _fitted(saved)
        except KeyError as error:
            raise Unreadable(
                f"holds a {saved.name} that was never fitted, or is from before scikit-learn 1.0"
            ) from error
        except (ValueError, OverflowError, ZeroDivisionError) as error:
            raise Unreadable(f"holds a {saved.name} that can't be used: {error}") from error


def _fitted(saved: Any) -> Fitted:
    first = saved
    for _ in range(MAX_STAGES):
        if _kind_of(first) == "Pipeline":
            first = next((step for _, step in first.state["steps"] if _kind_of(step)), None)
    if not _kind_of(first):
        raise Unreadable(f"does not hold one of {', '.join(KINDS)}")
    names = flat_values(first.state.get("feature_names_in_", []))
    names = names if all(isinstance(name, str) for name in names) else []
    if saved.name in SCALERS:
        scaler = _scaler(saved.name, saved.state)
        return Fitted(scaler, tuple(names) if len(names) == len(scaler.center) else ())
    if not 0 < (count := int(_numbers(first.state, "n_features_in_")[0])) <= MAX_PARTS:
        raise ValueError(f"it has {count} columns")
    made = _Reader().through(saved, [_Column(place) for place in range(count)])
    sent = sorted(made, key=lambda column: column.source)
    if len({column.source for column in made}) < len(made) or not made:
        raise ValueError("it uses a column twice, or none")
    if not all(math.isfinite(stage.first + stage.second) for column in made for stage in column.stages):
        raise ValueError("its numbers must be finite, and a column that was all gaps leaves NaN")
    places = {column.source: place for place, column in enumerate(sent)}
    order = tuple(places[column.source] for column in made) if made != sent else ()
    scaler = Scaler((0.0,) * len(sent), (1.0,) * len(sent), None, tuple(column.stages for column in sent), order)
    used = [names[column.source] for column in sent] if len(names) == count else []
    return Fitted(
        scaler, tuple(used), tuple(name for name in names if name not in set(used)), made != sent or count > len(made)
    )


def _kind_of(step: Any) -> str:
    """Nothing for a step that passes its columns through. Any that is not known is refused by its name."""
    if not isinstance(step, PickledObject):
        return ""
    is_own = step.path.startswith("sklearn.") and isinstance(step.state, dict)
    if is_own and step.name == "FunctionTransformer" and step.state["func"] is None:
        return ""
    if not (is_own and step.name in KINDS):
        raise Unreadable(f"holds a {step.name[:100] or 'function'}, which is none of {', '.join(KINDS)}")
    return step.name


class _Reader:
    def __init__(self) -> None:
        self._parts = 0

    def through(self, step: Any, columns: list[_Column]) -> list[_Column]:
        self._parts += 1 + len(columns)
        if self._parts > MAX_STAGES * MAX_PARTS or any(len(column.stages) > MAX_STAGES for column in columns):
            raise ValueError("it has too many steps")
        kind = _kind_of(step)
        if not kind or not columns:
            return [] if step == "drop" else columns
        if kind == "Pipeline":
            for _, inner in step.state["steps"]:
                columns = self.through(inner, columns)
            return columns
        if kind == "ColumnTransformer":
            return self._by_columns(step.state, columns)
        added = _stages(kind, step.state)
        added = added * len(columns) if len(added) == 1 else added
        return [replace(column, stages=column.stages + own) for column, own in zip(columns, added, strict=True)]

    def _by_columns(self, state: dict[str, Any], columns: list[_Column]) -> list[_Column]:
        made = []
        for name, inner, _ in state["transformers_"]:
            places = flat_values(state["_transformer_to_input_indices"][name])
            own = self.through(inner, [columns[place] for place in places]) if places else []
            weight = (state.get("transformer_weights") or {}).get(name)
            weighting = () if weight is None else (Stage("affine", 0.0, 1 / weight),)
            made += [replace(column, stages=column.stages + weighting) for column in own]
        return made


def _stages(kind: str, state: dict[str, Any]) -> list[tuple[Stage, ...]]:
    """For each column, or one for all."""
    if kind == "SimpleImputer":
        if _is_on(state, "add_indicator") and len(flat_values(state["indicator_"].state["features_"])):
            raise ValueError("its SimpleImputer adds columns, with add_indicator")
        gap = state["missing_values"]
        is_pandas_gap = getattr(gap, "path", "").startswith("pandas")
        old = math.nan if gap is None or is_pandas_gap else _numbers(state, "missing_values")[0]
        values = _numbers(state, "statistics_")
        return [(Stage("fill", value) if math.isnan(old) else Stage("replace", value, old),) for value in values]
    if kind == "PowerTransformer":
        if state["method"] not in ("box-cox", "yeo-johnson"):
            raise ValueError("its PowerTransformer has an unknown method")
        powers = [(Stage(state["method"], power),) for power in _numbers(state, "lambdas_")]
        after = (
            _stages("StandardScaler", state["_scaler"].state) if _is_on(state, "standardize") else [()] * len(powers)
        )
        return [power + own for power, own in zip(powers, after, strict=True)]
    scaler = _scaler(kind, state)
    clip = (Stage("clip", *scaler.clip),) if scaler.clip else ()
    return [(Stage("affine", *pair), *clip) for pair in zip(scaler.center, scaler.spread, strict=True)]


def _scaler(kind: str, state: dict[str, Any]) -> Scaler:
    if kind == "MinMaxScaler":
        scale, shift = _numbers(state, "scale_"), _numbers(state, "min_")
        low, high = _numbers(state, "feature_range")
        center = [-offset / factor for offset, factor in zip(shift, scale, strict=True)]
        return affine(center, [1 / factor for factor in scale], (low, high) if _is_on(state, "clip") else None)
    if kind == "MaxAbsScaler":
        return affine([0.0], _numbers(state, "scale_"), (-1.0, 1.0) if _is_on(state, "clip") else None)
    center_key, centers, scales = {
        "StandardScaler": ("mean_", "with_mean", "with_std"),
        "RobustScaler": ("center_", "with_centering", "with_scaling"),
    }[kind]
    center = _numbers(state, center_key) if _is_on(state, centers) else [0.0]
    return affine(center, _numbers(state, "scale_") if _is_on(state, scales) else [1.0])


def _numbers(state: dict[str, Any], key: str) -> list[float]:
    values = flat_values(state[key])
    if not all(isinstance(value, int | float) for value in values):
        raise ValueError(f"{key} is not made of numbers")
    return [float(value) for value in values]


def _is_on(state: dict[str, Any], key: str) -> bool:
    return key in state and _numbers(state, key) == [1.0]
