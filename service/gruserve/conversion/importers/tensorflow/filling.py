"""Puts a checkpoint's weights into a built Keras layer. Every weight must find a variable, and the reverse."""

from collections import Counter, defaultdict
from typing import Any

import tensorflow as tf

from gruserve.bundle import Array
from gruserve.conversion.graph.saved import SavedLayer
from gruserve.conversion.importers.keras.stock import title
from gruserve.conversion.importers.keras.tree_weights import natural_order, snake_case
from gruserve.conversion.importers.tensorflow.user_objects import keras_of
from gruserve.errors import Refusal

_WAY_OUT = "give the code that the checkpoint was saved from"


def fill(layer: SavedLayer, live: Any) -> None:
    if layer.weight_paths is None:
        variables = live.trainable_weights + live.non_trainable_weights if layer.custom else live.weights
        fill_in_order(layer, variables)
    else:
        _fill_by_path(layer, live, dict(zip(layer.weight_paths, layer.weights, strict=True)))
    for part in live._flatten_layers():
        if type(part).__name__ == "Normalization" and hasattr(part, "finalize_state"):
            part.finalize_state()


def _fill_by_path(layer: SavedLayer, live: Any, by_path: dict[str, Array]) -> None:
    pairs = _by_attributes(layer, live, by_path) if _is_tree(by_path) else _by_tracking(layer, live, by_path)
    filled = {id(variable) for variable, _ in pairs} | set(map(id, _metric_variables(live)))
    if missing := [_name(variable) for variable in live.weights if not filled & {id(variable), id(_held(variable))}]:
        raise Refusal(f"the checkpoint holds no values for {', '.join(missing[:6])} of {title(layer)}; {_WAY_OUT}")
    _assign(layer, pairs)


def fill_in_order(layer: SavedLayer, variables: list[Any]) -> None:
    if len(variables) != len(layer.weights):
        raise Refusal(
            f"the checkpoint holds {len(layer.weights)} weights for {title(layer)}, "
            f"but its code makes {len(variables)}; {_WAY_OUT}"
        )
    _assign(layer, list(zip(variables, layer.weights, strict=True)))


def own_variables(live: Any) -> list[Any]:
    """A layer's weights without those of the layers inside it, trainable ones first."""
    if hasattr(live, "_trainable_variables"):
        return [*live._trainable_variables, *live._non_trainable_variables]
    return [*live._trainable_weights, *live._non_trainable_weights]


def _assign(layer: SavedLayer, pairs: list[tuple[Any, Array]]) -> None:
    for variable, value in pairs:
        if tuple(variable.shape) != value.shape:
            raise Refusal(
                f"weight {_name(variable)} of {title(layer)} has shape {tuple(variable.shape)}, "
                f"but the checkpoint holds {value.shape}; {_WAY_OUT}"
            )
        variable.assign(value)


def _is_tree(by_path: dict[str, Array]) -> bool:
    return all(f"/{path}".rpartition("/")[0].endswith("/vars") for path in by_path)


def _by_attributes(layer: SavedLayer, live: Any, by_path: dict[str, Array]) -> list[tuple[Any, Array]]:
    owners: defaultdict[str, list[Array]] = defaultdict(list)
    for path in sorted(by_path, key=natural_order):
        owners[f"/{path}".rpartition("/vars/")[0]].append(by_path[path])
    pairs: list[tuple[Any, Array]] = []
    for path, values in owners.items():
        owner = live
        for step in path.split("/")[1:]:
            owner = _attribute(owner, step)
        if keras_of(owner) is None or len(own_variables(owner)) != len(values):
            raise _left_over(layer, path.lstrip("/") or "vars")
        pairs += zip(own_variables(owner), values, strict=True)
    return pairs


def _attribute(owner: Any, step: str) -> Any:
    """The members of a list or dict are named for their class, and numbered."""
    if not isinstance(owner, list | tuple | dict):
        aliases = (step, f"_{step}", step.removeprefix("_"))
        return next((getattr(owner, name) for name in aliases if "__" not in name and hasattr(owner, name)), None)
    seen: Counter[str] = Counter()
    for member in owner.values() if isinstance(owner, dict) else owner:
        name = "container" if isinstance(member, list | tuple | dict) else snake_case(type(member).__name__)
        if step == (f"{name}_{seen[name]}" if seen[name] else name):
            return member
        seen[name] += 1
    return None


def _by_tracking(layer: SavedLayer, live: Any, by_path: dict[str, Array]) -> list[tuple[Any, Array]]:
    pairs = []
    for path, value in by_path.items():
        owner = live
        for step in path.split("/"):
            children = tf.train.TrackableView.children(owner)
            if step not in children:
                raise _left_over(layer, path)
            owner = children[step]
        pairs.append((owner, value))
    return pairs


def _held(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras 3."""
    return getattr(variable, "_value", variable)


def _metric_variables(live: Any) -> list[Any]:
    return [variable for metric in live.metrics for variable in metric.variables]


def _left_over(layer: SavedLayer, path: str) -> Refusal:
    return Refusal(f"the checkpoint's weights at {path!r} have no place in {title(layer)}; {_WAY_OUT}")


def _name(variable: Any) -> str:
    return repr(getattr(variable, "path", variable.name))
