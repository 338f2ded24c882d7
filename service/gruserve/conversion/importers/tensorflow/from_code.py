"""Imports a model whose architecture is the user's code: FILE.py:FUNCTION, or a subclass of Model."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorflow as tf

from gruserve.bundle import Array, Origin
from gruserve.conversion.graph.saved import (
    Era,
    Network,
    Ref,
    SavedCall,
    SavedInput,
    SavedKeras,
    SavedLayer,
    every_layer,
)
from gruserve.conversion.importers.keras.documents import reading
from gruserve.conversion.importers.keras.era import describe, parse_stamp
from gruserve.conversion.importers.keras.stored import WRONG_ARCHITECTURE, Stored, Weights, place_weights
from gruserve.conversion.importers.keras.topology import read_layer
from gruserve.conversion.importers.keras.values import leaves, plain_config
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.tensorflow.capture import Capture, plain_settings
from gruserve.conversion.importers.tensorflow.filling import fill, fill_in_order, own_variables
from gruserve.conversion.importers.tensorflow.keras_runner import KerasRunner, runner_for
from gruserve.conversion.importers.tensorflow.reference import has_masks, if_comparable, references_for
from gruserve.conversion.importers.tensorflow.user_objects import keras_of, written_for
from gruserve.conversion.importers.user_code import blamed_on, call_architecture
from gruserve.errors import Refusal

_GUESSED_FRAMES = 8
_MAX_GUESSES = 6


def import_from_function(request: Request, stored: Stored) -> Imported:
    weights, stamp = stored.weights, stored.era
    file, function = cast(Path, request.architecture), cast(str, request.function)

    def build() -> tuple[Any, Any]:
        with written_for(stamp, file):
            return call_architecture(file, function)

    model, example = build()
    keras = keras_of(model)
    if keras is None or not isinstance(model, keras.Model):
        raise Refusal(f"{file}:{function} returned a {type(model).__name__}; {request.source} needs a Keras model")
    installed = replace(parse_stamp(keras.__version__), is_exact=False)
    era = stamp if stamp and (stamp.is_exact or stamp.major != installed.major) else installed
    runner = runner_for(request, era)
    runner.keras = keras
    origin = Origin(stored.format, describe(era))
    capture = Capture(keras)
    if not capture.is_graph(model):
        if example is not None:
            imported = _recover(request, origin, weights, runner, model, example)
        else:
            imported = _recover_without_example(request, origin, weights, runner, lambda: build()[0])
    else:
        if example is not None and not model.built:
            with blamed_on(f"calling the model of {file}:{function} on its example"):
                model(example)
        network = capture.network(model)
        _stop_carrying_state(model)
        place_weights(request, weights, network, era)
        imported = Imported(origin, SavedKeras(network, era), references_for(network, runner))
    network = cast(SavedKeras, imported.model).network
    if stamp is None:
        _check_version_is_clear(request, network, file)
    if era.major == 3 and not era.is_exact and has_masks(network):
        warning = (
            f"{request.source} doesn't say which Keras 3 wrote it, so masks follow Keras {keras.__version__}; "
            "if it was another, give the JSON that it wrote with model.to_json() as --architecture"
        )
        return replace(imported, warnings=(warning,))
    return imported


def import_subclassed(request: Request, origin: Origin, weights: Weights, entry: dict[str, Any], era: Era) -> Imported:
    runner = runner_for(request, era)

    def build() -> Any:
        with reading(request.architecture or request.source):
            return runner.make(replace(read_layer(entry), custom=True))

    with reading(request.source):
        example = _recorded_example(entry)
    if example is None:
        return _recover_without_example(request, origin, weights, runner, build)
    return _recover(request, origin, weights, runner, build(), example)


def _recover(
    request: Request, origin: Origin, weights: Weights, runner: KerasRunner, model: Any, example: Any
) -> Imported:
    """Loads the weights into the model, then calls it on symbolic inputs to find the stock layers inside."""
    example = tf.nest.map_structure(lambda array: _single_precision(np.asarray(array), model), example)
    _stop_carrying_state(model)
    with blamed_on(f"calling {type(model).__name__} on its input"):
        output_count = len(leaves(model(tf.nest.map_structure(tf.constant, example))))
    _stop_carrying_state(model)
    whole = _load_whole(request, weights, runner, model)
    network = Capture(runner.keras).inside(model, example) or _as_one_layer(whole, example, output_count)
    for layer in every_layer(network.layers):
        runner.adopt(layer)

    def run(inputs: list[Array]) -> list[Array]:
        tensors = [tf.cast(given, like.dtype) for given, like in zip(inputs, leaves(example), strict=True)]
        return [np.asarray(output) for output in leaves(model(tf.nest.pack_sequence_as(example, tensors)))]

    has_text = any(layer.class_name in ("TextVectorization", "StringLookup") for layer in every_layer(network.layers))
    references = [] if has_text else if_comparable(network, runner, run)
    return Imported(origin, SavedKeras(network, runner.era), references)


def _recover_without_example(
    request: Request, origin: Origin, weights: Weights, runner: KerasRunner, build: Callable[[], Any]
) -> Imported:
    """An input is right only if it gives every weight the shape that the checkpoint holds."""
    problem = ""
    for example in _possible_inputs(weights):
        model = build()
        try:
            return _recover(request, origin, weights, runner, model, example)
        except Refusal as refusal:
            problem = problem or f" ({str(refusal)[:300]})"
    raise Refusal(
        f"{request.source} doesn't show what input its subclassed model takes{problem}; "
        "give --architecture FILE.py:FUNCTION, with a function that returns (model, example_input)"
    )


def _possible_inputs(weights: Weights) -> Iterator[Array]:
    shapes = [shape for layer in weights.shapes().values() for shape in layer.values() if len(shape) in (2, 3)]
    yield np.zeros((2, _GUESSED_FRAMES), np.int32)
    for width in list(dict.fromkeys(shape[-2] for shape in shapes))[:_MAX_GUESSES]:
        yield np.zeros((2, _GUESSED_FRAMES, width), np.float32)


def _load_whole(request: Request, weights: Weights, runner: KerasRunner, model: Any) -> SavedLayer:
    capture = Capture(runner.keras)
    whole = SavedLayer(type(model).__name__, model.name, plain_settings(model), custom=True, live=model)
    whole.inner = [capture.layer(live) for live in model.layers]
    with reading(request.source, WRONG_ARCHITECTURE):
        weights.place_whole(whole, runner.era)
    parts, whole.inner = whole.inner, []
    if whole.weight_paths is not None:
        fill(whole, model)
        return whole
    fill_in_order(whole, own_variables(model))
    for part in parts:
        runner.fill(part, part.live)
    return whole


def _as_one_layer(whole: SavedLayer, example: Any, output_count: int) -> Network:
    """For a model that computes outside its layers in a way that Keras can't record."""
    arrays = leaves(example)
    inputs = [
        SavedInput(f"input_{i + 1}", (None, *array.shape[1:]), array.dtype.name) for i, array in enumerate(arrays)
    ]
    refs = iter(Ref(None, index) for index in range(len(arrays)))
    call = SavedCall(whole, (tf.nest.map_structure(lambda _: next(refs), example),))
    return Network(inputs, [call], {f"output_{index + 1}": Ref(0, index) for index in range(output_count)}, [whole])


def _recorded_example(entry: dict[str, Any]) -> Any | None:
    """Zeros like the input that the model was built for. A SavedModel records its dtypes too."""

    def zeros(shape: list[int | None], dtype: str = "float32") -> Array:
        return np.zeros([_GUESSED_FRAMES if size is None else size for size in (2, *shape[1:])], dtype)

    def read(item: Any) -> Any:
        if isinstance(item, dict):
            is_spec = item.get("class_name") == "TypeSpec"
            return zeros(*item["serialized"][:2]) if is_spec else {key: read(inner) for key, inner in item.items()}
        is_shape = all(size is None or isinstance(size, int) for size in item)
        return zeros(item) if is_shape else [read(inner) for inner in item]

    build_config = entry.get("build_config") or {}
    first_shapes = next(iter((build_config.get("shapes_dict") or {}).values()), None)
    recorded = entry.get("save_spec") or build_config.get("input_shape") or first_shapes
    return read(plain_config(recorded)) if recorded else None


def _single_precision(array: Array, model: Any) -> Array:
    """NumPy makes float64 unless told otherwise, which Keras casts to the model's own type."""
    return array.astype(np.float32) if array.dtype == np.float64 and model.dtype != "float64" else array


def _stop_carrying_state(model: Any) -> None:
    for live in model._flatten_layers(include_self=False):
        if getattr(live, "stateful", False) and hasattr(live, "cell"):
            live.stateful, live.states, live.input_spec = False, None, None


def _check_version_is_clear(request: Request, network: Network, file: Path) -> None:
    """`tf.keras` has meant both Keras 2 and Keras 3."""
    names_its_keras = re.search(r"^\s*(import|from) (tf_)?keras\b", file.read_text(errors="replace"), re.MULTILINE)
    for layer in every_layer(network.layers):
        if "hard_sigmoid" in leaves(layer.config) and not names_its_keras:
            raise Refusal(
                f"layer {layer.name!r} uses hard_sigmoid, which Keras 3 changed, and {request.source} doesn't say "
                f"which Keras wrote it; make {file} import keras (for Keras 3) or tf_keras (for Keras 2)"
            )
