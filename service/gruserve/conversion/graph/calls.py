"""One call of a saved Keras layer, as the reader of its class sees it, and the registry of those readers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.saved import Era, SavedLayer
from gruserve.errors import Unsupported

_REQUIRED: Any = object()
_NEVER_MATTERS = {
    "name", "trainable", "dtype", "autocast", "dynamic", "seed", "init", "lora_rank", "lora_alpha",
    "batch_input_shape", "batch_shape", "input_shape", "input_dim", "input_length", "input_dtype", "training",
}  # fmt: skip
_TRAINING_SUFFIXES = ("_initializer", "_regularizer", "_constraint", "_init")


@dataclass(frozen=True)
class Signal:
    """A tensor with the mask that Keras would have attached to it."""

    value: Value
    mask: Value | None = None


class Config:
    """A layer's config and keyword arguments. A key is read, or known not to matter, or refused."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def get(self, *keys: str, default: Any = _REQUIRED) -> Any:
        """The first of `keys` that is set: a setting's names through the eras."""
        self._read.update(keys)
        for key in keys:
            if self._entries.get(key) is not None:
                return self._entries[key]
        if default is _REQUIRED:
            raise Unsupported(f"its config lacks {keys[0]!r}")
        return default

    def flag(self, *keys: str, default: bool = False) -> bool:
        value = self.get(*keys, default=default)
        if value not in (True, False):
            raise Unsupported(f"its {keys[0]!r} is {value!r}, not true or false")
        return bool(value)

    def number(self, *keys: str, default: float = _REQUIRED) -> float:
        return float(np.asarray(self.get(*keys, default=default), float).item())

    def sizes(self, *keys: str, count: int, default: Any = _REQUIRED, least: int = 1) -> tuple[int, ...]:
        value = self.get(*keys, default=default)
        sizes = tuple(value) if isinstance(value, list | tuple) else (value,) * count
        if len(sizes) != count or not all(type(size) is int and least <= size < 2**31 for size in sizes):
            raise Unsupported(f"its {keys[0]!r} is {value!r}, not {count} whole number(s) of at least {least}")
        return sizes

    def size(self, *keys: str) -> int:
        return self.sizes(*keys, count=1)[0]

    def choice(self, *keys: str, of: Sequence[Any]) -> Any:
        """The first choice is the default."""
        value = self.get(*keys, default=of[0])
        if value not in of:
            raise Unsupported(f"its {keys[0]!r} is {value!r}, not one of {', '.join(map(repr, of))}")
        return value

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def check_all_read(self) -> None:
        for key, value in self._entries.items():
            known = key in self._read or key in _NEVER_MATTERS or key.endswith(_TRAINING_SUFFIXES)
            if not known and value is not None and value is not False:
                raise Unsupported(f"its setting {key!r} is not supported")


class Reading(Protocol):
    """What a reader may ask of the importer."""

    era: Era
    had_fixed_batch: bool

    def warn(self, message: str) -> None: ...

    def invoke(self, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Signal]:
        """Reads a call of a layer that this one wraps."""


@dataclass(frozen=True)
class LayerCall:
    """`args`, and the keyword arguments in `config`, hold Signals. `dtype` is the float that the layer computes in."""

    layer: SavedLayer
    args: tuple[Any, ...]
    config: Config
    dtype: str
    reading: Reading

    @property
    def era(self) -> Era:
        return self.reading.era

    @property
    def inputs(self) -> list[Signal]:
        return list(signals_in(self.args[0]))

    @property
    def input(self) -> Signal:
        if len(self.inputs) != 1:
            raise Unsupported(f"it takes one tensor, but is given {len(self.inputs)}")
        return self.inputs[0]

    @property
    def mask(self) -> Value | None:
        """The mask that the layer's `call` receives: the one passed to it, or else that of its first input."""
        return self.masks[0]

    @property
    def masks(self) -> list[Value | None]:
        given = self.config.get("mask", default=None)
        if given is None:
            return [signal.mask for signal in self.inputs]
        return [signal and signal.value for signal in (given if isinstance(given, list | tuple) else [given])]

    @property
    def onward_mask(self) -> Value | None:
        """The mask that a layer hands on. One that is passed to it counts only in tf.keras, and from Keras 3.11."""
        return self.mask if self.era.tf_keras or self.era.version >= (3, 11) else self.inputs[0].mask

    def keeping_mask(self, value: Value) -> Signal:
        return Signal(value, self.onward_mask)

    def weights(self, *shapes: Sequence[int | None] | None) -> list[Array]:
        """The layer's weights, checked against one shape each. None is any length, or a weight that it lacks."""
        wanted = [tuple(shape) for shape in shapes if shape is not None]
        found = [weight.shape for weight in self.layer.weights]
        if len(wanted) != len(found) or not all(map(_fits, wanted, found)):
            raise WrongWeights(f"its config calls for weights of shapes {wanted}, but the file holds {found}")
        return [as_weight(weight, self.dtype) for weight in self.layer.weights]


class WrongWeights(Unsupported):
    """The architecture is not the one that the weights were trained in."""


def _fits(wanted: tuple[int | None, ...], found: tuple[int, ...]) -> bool:
    return len(wanted) == len(found) and all(size in (None, other) for size, other in zip(wanted, found, strict=True))


def as_weight(array: Array, dtype: str) -> Array:
    weight = np.asarray(array, dtype)
    if weight.size and not np.isfinite([weight.min(), weight.max()]).all():
        raise WrongWeights("its weights hold NaN or infinity")
    return weight


def signals_in(item: Any) -> Iterator[Signal]:
    if isinstance(item, Signal):
        yield item
    elif isinstance(item, list | tuple | dict):
        for member in item.values() if isinstance(item, dict) else item:
            yield from signals_in(member)


Result: TypeAlias = Value | Signal | Sequence[Value | Signal]
Reader = TypeVar("Reader", bound=Callable[[LayerCall], Result])

LAYER_READERS: dict[str, Callable[[LayerCall], Result]] = {}
FUNCTION_READERS: dict[str, Callable[[LayerCall], Result]] = {}


def reads(*class_names: str) -> Callable[[Reader], Reader]:
    """Registers the reader of these Keras layers. A bare Value in its result has no mask."""
    return _registrar(LAYER_READERS, class_names)


def reads_function(*names: str) -> Callable[[Reader], Reader]:
    """The same for `keras.ops` nodes and TensorFlow functions, by name in lower case, without underscores."""
    return _registrar(FUNCTION_READERS, names)


def _registrar(readers: dict[str, Callable[[LayerCall], Result]], names: Sequence[str]) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        readers.update(dict.fromkeys(names, reader))
        return reader

    return register
