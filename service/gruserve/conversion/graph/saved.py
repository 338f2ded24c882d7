"""A Keras model as its file describes it: one shape for every era and container, with nothing interpreted yet."""

from dataclasses import dataclass, field
from typing import Any

from gruserve.bundle import Array


@dataclass(frozen=True)
class Era:
    """Which Keras wrote the file. `tf_keras` is Keras 2 as it came inside TensorFlow, or as the tf-keras package.

    is_exact: False if the file has no stamp, so that the version is only one that could have written it.
    """

    version: tuple[int, int, int]
    tf_keras: bool = False
    backend: str = "tensorflow"
    is_exact: bool = True

    @property
    def major(self) -> int:
        return self.version[0]


@dataclass(frozen=True)
class Ref:
    """A tensor of a network: output `index` of call number `call`, or its input `index` when `call` is None."""

    call: int | None
    index: int = 0


@dataclass(frozen=True)
class SavedInput:
    """`shape` includes the batch axis. A Sequential model that was never built has none."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


@dataclass(frozen=True)
class SavedCall:
    """One use of a layer. The first argument is the layer's `inputs`: a Ref, or a list of them.

    Arguments are plain Python values (numbers, lists, slices, Ellipsis, arrays), with Refs at any depth.
    """

    layer: "SavedLayer"
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Network:
    """Calls stand in an order in which they can run. Output names are unique, and differ from the inputs'.

    layers: each layer once, in the order of `model.layers`, by which files store weights.
    """

    inputs: list[SavedInput]
    calls: list[SavedCall]
    outputs: dict[str, Ref]
    layers: list["SavedLayer"] = field(default_factory=list)


@dataclass(eq=False)
class SavedLayer:
    """A shared layer is one object in several calls.

    config: as the file has it, with the keys of its era.
    weights: the layer's own, in the order of `get_weights()`, in the file's layout; not those of `inner`.
    inner: [forward, backward] of a Bidirectional, [layer] of a TimeDistributed, [cell] of an RNN,
        and the cells of a StackedRNNCells. GRU, LSTM and SimpleRNN hold their cell's weights themselves.
    network: of a nested model.
    custom: whether the class is the user's own, even if it has a stock layer's name.
    vocabulary: of a TextVectorization, as `get_vocabulary()` gives it; of a lookup, without the reserved tokens.
    operation: whether it is a `keras.ops` node, which may have a layer's name (Add, Reshape, Softmax).
    entry: its untouched entry in the architecture, from which Keras can make the layer again.
    weight_paths: the attribute path of each weight, for a layer whose weights we can't put in order ourselves.
    live: the Keras object, once one has been made.
    """

    class_name: str
    name: str
    config: dict[str, Any]
    weights: list[Array] = field(default_factory=list)
    inner: list["SavedLayer"] = field(default_factory=list)
    network: Network | None = None
    custom: bool = False
    vocabulary: list[str] | None = None
    operation: bool = False
    entry: dict[str, Any] = field(default_factory=dict, repr=False)
    weight_paths: list[str] | None = None
    live: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class SavedKeras:
    network: Network
    era: Era
    warnings: tuple[str, ...] = ()


def parts_of(layer: SavedLayer) -> list[SavedLayer]:
    return layer.network.layers if layer.network else layer.inner


def every_layer(layers: list[SavedLayer]) -> list[SavedLayer]:
    return [found for layer in layers for found in (layer, *every_layer(parts_of(layer)))]
