"""From a saved Keras model to the canonical graph, by handing each call to the reader of its layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from gruserve.bundle.processing import StringLookup, TextVectorizer
from gruserve.conversion.graph.calls import (
    FUNCTION_READERS,
    LAYER_READERS,
    Config,
    LayerCall,
    Signal,
    WrongWeights,
    signals_in,
)
from gruserve.conversion.graph.canonical import CanonicalModel
from gruserve.conversion.graph.core import Graph, Value, nodes_behind
from gruserve.conversion.graph.functions import function_name
from gruserve.conversion.graph.saved import Network, Ref, SavedInput, SavedKeras, SavedLayer
from gruserve.conversion.graph.shapes import BATCH, Discovery, Length, MustBeFixed, TensorType
from gruserve.conversion.importers.keras.axes import InputAxes, StartOver
from gruserve.conversion.importers.keras.graph_ops import as_function_call
from gruserve.conversion.importers.keras.stateful import carries_all_state, last_frame, needs_earlier_frames
from gruserve.conversion.importers.keras.stock import CELLS
from gruserve.conversion.importers.keras.values import leaves, substitute
from gruserve.conversion.ops import register_readers
from gruserve.conversion.ops.attention import refs_that_lose_masks
from gruserve.conversion.ops.elementwise import cast, computed_dtype
from gruserve.conversion.ops.lookup import read_string_lookup
from gruserve.conversion.ops.recurrent.layers import outputs_state_when_masked, read_cell_call
from gruserve.errors import Refusal, Unsupported
from gruserve.processing.text import text_vectorizer

MAX_CALLS = 20_000
_NO_LENGTHS_FIT = "the lengths of the model's inputs don't fit its layers; give an --architecture that states them"
_TEXT_LAYERS = "text must go straight into a TextVectorization or a StringLookup, or be tokenised outside the model"
_HALF_PRECISION = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
# What a config with values of the wrong type or size makes a reader raise.
_MALFORMED = (TypeError, ValueError, IndexError, KeyError, AttributeError, ArithmeticError)
# Gives the outputs of a call, with these keyword arguments, that no op can make for this reason.
Fallback = Callable[[LayerCall, dict[str, Any], str], list[Signal]]


def build_model(saved: SavedKeras, fallback: Fallback, reads_cells: bool = False) -> CanonicalModel:
    """reads_cells: whether a cell that is called by itself becomes our op. Versions without --state have it traced."""
    read = partial(_read_model, saved, fallback, reads_cells)
    model, last_frames = read(_input_axes(saved.network), keeps_last_frames=carries_all_state(saved.network))
    if needs_earlier_frames(model.graph, last_frames):
        model, _ = read(_input_axes(saved.network), keeps_last_frames=False)
    return model


def build_call(saved: SavedKeras, fallback: Fallback, reads_cells: bool) -> CanonicalModel:
    """The model for inputs of exactly the lengths that its file gives."""
    axes = _input_axes(saved.network)
    axes.fix_all()
    return _read_model(saved, fallback, reads_cells, axes, keeps_last_frames=False)[0]


def _input_axes(network: Network) -> InputAxes:
    return InputAxes([_shape_of(given, network) for given in network.inputs])


def _read_model(
    saved: SavedKeras, fallback: Fallback, reads_cells: bool, axes: InputAxes, keeps_last_frames: bool
) -> tuple[CanonicalModel, set[Value]]:
    register_readers()

    def read() -> tuple[CanonicalModel, set[Value]]:
        while True:
            reading = _Reading(saved, fallback, axes, keeps_last_frames, reads_cells)
            try:
                model = reading.model()
            except (StartOver, Refusal) as error:
                if reading.has_learned:
                    continue
                if isinstance(error, Refusal):
                    raise
                raise Refusal(_NO_LENGTHS_FIT) from None
            if not reading.has_learned:
                return model, reading.last_frames

    read()
    axes.settle()
    return read()


@contextmanager
def _malformed_as_unsupported() -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise Unsupported(f"its config or its arguments are malformed ({error})") from error


def _mapped(arguments: Any, change: Callable[[Value], Value]) -> Any:
    return substitute(
        arguments, lambda signal: Signal(change(signal.value), signal.mask and change(signal.mask)), Signal
    )


def _leaves(layer: SavedLayer) -> list[SavedLayer]:
    inner = [call.layer for call in layer.network.calls] if layer.network else layer.inner
    return [layer, *(leaf for each in inner for leaf in _leaves(each))]


def _first_text_layer(network: Network, index: int) -> str | None:
    """The class of the first layer that an input goes into."""
    for call in network.calls:
        if Ref(None, index) in (taken := [ref for ref in leaves(call.args[:1]) if isinstance(ref, Ref)]):
            inner = call.layer.network
            return _first_text_layer(inner, taken.index(Ref(None, index))) if inner else call.layer.class_name
    return None


def _shape_of(given: SavedInput, network: Network) -> Sequence[int | None]:
    layers = [leaf for call in network.calls for leaf in _leaves(call.layer)]
    if given.dtype == "string" and _first_text_layer(network, network.inputs.index(given)) != "StringLookup":
        lengths = (layer.config.get("output_sequence_length") for layer in layers)
        return None, next((length for length in lengths if isinstance(length, int)), None)
    if given.shape is not None:
        return given.shape
    first = next((layer for layer in layers if layer.weights and layer.vocabulary is None), None)
    if first is None or first.weights[0].ndim == 0:
        raise Refusal(
            f"the model does not say what shape its input {given.name!r} has; give an --architecture that does"
        )
    return (None, None) if first.class_name == "Embedding" else (None, None, first.weights[0].shape[-2:][0])


class _Reading:
    """One attempt at reading the model. Once it has learned something of the input axes, it only looks for more."""

    def __init__(
        self, saved: SavedKeras, fallback: Fallback, axes: InputAxes, keeps_last_frames: bool, reads_cells: bool
    ) -> None:
        self.era = saved.era
        self.had_fixed_batch = any(given.shape and given.shape[0] for given in saved.network.inputs)
        self._known = axes.lessons
        self.last_frames: set[Value] = set()
        self._keeps_last_frames = keeps_last_frames
        self._saved, self._fallback, self._axes = saved, fallback, axes
        self._path: list[str] = []
        self._layers: dict[str, str] = {}
        self._warnings: dict[str, None] = {}
        self._texts: dict[Value, tuple[SavedInput, Value]] = {}
        self._vectorizers: dict[str, TextVectorizer | StringLookup] = {}
        self._stateful: dict[str, bool | None] = {}
        self._stateful_layers: set[SavedLayer] = set()
        self._cell_readers = dict.fromkeys(CELLS if reads_cells else (), read_cell_call)
        self._calls = 0

    @property
    def has_learned(self) -> bool:
        return self._axes.lessons > self._known

    def model(self) -> CanonicalModel:
        network = self._saved.network
        inputs, signals = {}, []
        for index, given in enumerate(network.inputs):
            is_text = given.dtype == "string"
            value = Value(TensorType("int64" if is_text else computed_dtype(given.dtype), self._axes.dims(index)))
            inputs[given.name] = value
            if is_text:
                text = Value(TensorType("str", (BATCH,)))
                self._texts[text] = given, value
                value = text
            signals.append(Signal(value))
        outputs = [signal.value for signal in self._network(network, signals)]
        graph = Graph(inputs, dict(zip(network.outputs, outputs, strict=True)))
        if self._texts.keys() & {*outputs, *(operand for node in graph.nodes for operand in node.operands)}:
            raise Refusal(f"a text input is used as it is; {_TEXT_LAYERS}")
        frames = {network.inputs[index].name: found for index, found in self._axes.fixed_frames().items()}
        warnings = (*self._saved.warnings, *self._warnings)
        return CanonicalModel(graph, self._layers, frames, self._vectorizers, warnings, self._stateful)

    def warn(self, message: str) -> None:
        self._warnings[f"layer {'.'.join(self._path)!r} {message}"] = None

    def _network(self, network: Network, inputs: list[Signal]) -> list[Signal]:
        results: dict[int | None, list[Signal]] = {None: inputs}

        def resolved(item: Any) -> Any:
            if isinstance(item, Ref):
                if item.index >= len(results[item.call]):
                    maker = "an input" if item.call is None else f"layer {network.calls[item.call].layer.name!r}"
                    raise Refusal(f"the architecture uses output {item.index} of {maker}, which gives fewer")
                return results[item.call][item.index]
            if isinstance(item, dict):
                return {key: resolved(value) for key, value in item.items()}
            return type(item)(map(resolved, item)) if isinstance(item, list | tuple) else item

        for number, call in enumerate(network.calls):
            results[number] = self._named(call.layer, resolved(call.args), resolved(call.kwargs))
            for ref in refs_that_lose_masks(call, self.era):
                results[ref.call][ref.index] = Signal(resolved(ref).value)
        return [resolved(ref) for ref in network.outputs.values()]

    def _named(self, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Signal]:
        """Reads one of a network's calls, and marks the nodes and the errors that come of it with the layer's name."""
        self._path.append(layer.name)
        name = ".".join(self._path)
        try:
            results = self._learning(layer, (args, kwargs), name)
        except Unsupported as error:
            raise Refusal(f"layer {name!r} ({layer.class_name}) can't be converted: {error}") from error
        self._path.pop()
        if not layer.network:
            wrapped = [inner.class_name for inner in layer.inner[:1]]
            self._layers[name] = layer.class_name + "".join(f"({inner})" for inner in wrapped)
            if stateful := [part for part in _leaves(layer) if part.config.get("stateful") is True]:
                has_start = len(list(signals_in([args, kwargs.get("initial_state")]))) > 1
                rule = outputs_state_when_masked(self.era, bool(stateful[0].config.get("unroll")))
                self._stateful[name] = None if has_start or layer in self._stateful_layers else rule
                self._stateful_layers.add(layer)
        values = [value for signal in results for value in (signal.value, signal.mask) if value]
        for node in nodes_behind(values, skip=lambda node: bool(node.layer)):
            node.layer = name
            length = node.op.sequence_length(*(operand.type for operand in node.operands))
            self._axes.recurred.update(length.sources if isinstance(length, Length) else ())
        return results

    def _learning(self, layer: SavedLayer, arguments: Any, name: str) -> list[Signal]:
        """Reads a call again until it has nothing new to say of the input axes."""
        while True:
            arguments = _mapped(arguments, self._updated) if self.has_learned else arguments
            try:
                return self.invoke(layer, *arguments)
            except Discovery as discovery:
                cut = self._cut_to_last_frames(arguments, discovery)
                if list(signals_in(cut)) == list(signals_in(arguments)):
                    self._axes.learn(discovery, name)
                arguments = cut

    def _updated(self, value: Value) -> Value:
        found = value.type.reshaped([self._axes.updated(dim) for dim in value.shape])
        return value if found == value.type else Value(found, value.node)

    def _cut_to_last_frames(self, arguments: Any, discovery: Discovery) -> Any:
        if not (self._keeps_last_frames and isinstance(discovery, MustBeFixed)):
            return arguments
        recurred = set(map(self._axes.root, self._axes.recurred))
        sources = [source for source in discovery.sources if source in recurred]

        def cut(value: Value) -> Value:
            last = last_frame(value, sources)
            self.last_frames.update({last} - {value})
            return last

        return _mapped(arguments, cut)

    def invoke(self, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Signal]:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise Refusal(f"the model calls more than the limit of {MAX_CALLS} layers")
        if layer.network:
            return self._nested(layer.network, args, kwargs)
        with _malformed_as_unsupported():
            call = self._call(layer, args, kwargs)
        try:
            with _malformed_as_unsupported():
                return self._read(call)
        except WrongWeights as error:
            raise Unsupported(f"{error}; check that the architecture and the weights belong together") from error
        except Unsupported as error:
            return self._fallback(call, kwargs, str(error))

    def _nested(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Signal]:
        signals, given = list(signals_in(args[:1])), kwargs.get("mask")
        if len(signals) != len(network.inputs):
            raise Unsupported(f"it takes {len(network.inputs)} tensors, but is given {len(signals)}")
        for index, mask in enumerate(given if isinstance(given, list | tuple) else [given]):
            if isinstance(mask, Signal):
                signals[index] = Signal(signals[index].value, mask.value)
        return self._network(network, signals)

    def _read(self, call: LayerCall) -> list[Signal]:
        if call.layer.class_name == "TensorFlowOpLayer":
            call = self._call(*as_function_call(call.layer, call.args))
        layer, function = call.layer, function_name(call.layer)
        if layer.class_name in ("TextVectorization", "StringLookup") and not layer.custom:
            return [self._token_ids(call)]
        if any(signal.value in self._texts for signal in signals_in(call.args)):
            raise Refusal(f"layer {layer.name!r} ({layer.class_name}) takes strings; {_TEXT_LAYERS}")
        reader = FUNCTION_READERS.get(function) if function else LAYER_READERS.get(layer.class_name)
        reader = self._cell_readers.get(layer.class_name, reader)
        if reader is None or layer.custom:
            what = layer.config.get("function") if function and not layer.operation else layer.class_name
            raise Unsupported(f"{what} has no op in gruserve")
        result = reader(call)
        call.config.ignore("mask")
        call.config.check_all_read()
        listed = result if isinstance(result, Sequence) else [result]
        signals = [item if isinstance(item, Signal) else Signal(item) for item in listed]
        takes_list = bool(call.args) and isinstance(call.args[0], list | tuple)
        if takes_list and (3, 0) <= self.era.version < (3, 4) and any(signal.mask for signal in signals):
            self.warn("does not hand its inputs' masks on to later layers, as Keras before 3.4 did not in training")
            return [Signal(signal.value) for signal in signals]
        return signals

    def _call(self, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LayerCall:
        if function_name(layer):
            settings = {key: value for key, value in layer.config.items() if key != "dtype" or layer.operation}
            return LayerCall(layer, args, Config(settings | kwargs), "float32", self)
        signals = list(signals_in(args[:1]))
        dtype = self._dtype(layer, signals)
        if layer.class_name != "Embedding" and any(s.value.dtype in {"float32", "float64"} - {dtype} for s in signals):
            signals = [Signal(cast(s.value, dtype), s.mask) if "float" in s.value.dtype else s for s in signals]
            args = (signals[0] if isinstance(args[0], Signal) else signals, *args[1:])
        return LayerCall(layer, args, Config(layer.config | kwargs), dtype, self)

    def _dtype(self, layer: SavedLayer, inputs: list[Signal]) -> str:
        """Standalone Keras 2 cast nothing, so there the weights and the inputs tell."""
        policy = (layer.inner[0] if layer.inner and layer.class_name != "RNN" else layer).config.get("dtype")
        name = policy.get("config", {}).get("name") if isinstance(policy, dict) else policy
        if "_from_" in str(name) or (isinstance(policy, dict) and name is None):
            raise Refusal(f"layer {layer.name!r} is quantized; convert the model from before it was quantized")
        if name in _HALF_PRECISION:
            self._warnings["layers of half precision are computed in float32"] = None
            return "float32"
        if name in ("float32", "float64") and (self.era.tf_keras or self.era.major >= 3):
            return str(name)
        dtypes = [weight.dtype.name for leaf in _leaves(layer) for weight in leaf.weights[:1]]
        return "float64" if "float64" in (dtypes or [signal.value.dtype for signal in inputs]) else "float32"

    def _token_ids(self, call: LayerCall) -> Signal:
        """Text is tokenised outside the graph, whose input is then what this layer gives."""
        given, ids = self._texts.get(call.input.value, (None, None))
        encoder: TextVectorizer | StringLookup
        if call.layer.class_name == "StringLookup":
            encoder, ids = read_string_lookup(call, ids)
        elif given and call.layer.vocabulary is not None:
            shape = given.shape or (None, 1)
            encoder = text_vectorizer(call.layer.config, call.layer.vocabulary, name=call.layer.name, input_shape=shape)
        else:
            raise Refusal(
                f"layer {call.layer.name!r} (TextVectorization) has no saved vocabulary, or does not take a text input"
            )
        assert given and ids
        if self._vectorizers.setdefault(given.name, encoder) != encoder:
            raise Refusal(
                f"input {given.name!r} goes into two layers with different vocabularies; give each its own input"
            )
        return Signal(ids)
