"""Reads a Network off Keras objects: the reverse of `KerasRunner.make`."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, product
from typing import Any

import numpy as np
import tensorflow as tf

from gruserve.conversion.graph.saved import Network, Ref, SavedCall, SavedInput, SavedLayer
from gruserve.conversion.importers.keras.stock import WRAPPERS
from gruserve.conversion.importers.keras.topology import read_layer, unique_names
from gruserve.conversion.importers.keras.values import leaves
from gruserve.conversion.importers.keras.vocabularies import has_vocabulary, listed
from gruserve.conversion.importers.tensorflow.keras_runner import wrapped_by
from gruserve.conversion.importers.tensorflow.symbolic import recording
from gruserve.conversion.importers.tensorflow.user_objects import is_keras_3, is_users

_WRAPPER_SETTINGS = (
    *("name", "trainable", "dtype", "merge_mode", "return_sequences", "return_state", "go_backwards", "stateful"),
    *("time_major", "zero_output_for_mask"),
)


class Capture:
    def __init__(self, keras: Any) -> None:
        self._keras = keras
        self._known: dict[int, SavedLayer] = {}

    def layer(self, live: Any) -> SavedLayer:
        if id(live) not in self._known:
            self._known[id(live)] = replace(self._describe(live), live=live)
        return self._known[id(live)]

    def is_graph(self, live: Any) -> bool:
        """Whether it is a Sequential or functional model, and not a subclass that calls its layers otherwise."""
        owner = next(base for base in type(live).__mro__ if "call" in vars(base))
        return owner.__name__ in ("Sequential", "Functional") and owner.__module__.startswith(self._keras.__name__)

    def network(self, model: Any) -> Network:
        if isinstance(model, self._keras.Sequential):
            return self._chain(model)
        outputs = model._outputs_struct if is_keras_3(self._keras) else model._nested_outputs
        inputs = model._inputs_struct if is_keras_3(self._keras) else model._nested_inputs
        network = self.between(inputs, outputs)
        network.layers[:] = [self.layer(live) for live in model.layers if type(live).__name__ != "InputLayer"]
        return network

    def between(self, inputs: Any, outputs: Any) -> Network:
        """The calls that lead from some symbolic tensors to others."""
        starts = {id(tensor): Ref(None, index) for index, tensor in enumerate(leaves(inputs))}
        calls: list[SavedCall] = []
        positions: dict[int, int] = {}

        def ref(tensor: Any) -> Ref:
            if id(tensor) in starts:
                return starts[id(tensor)]
            live, number, index = tensor._keras_history
            node = live._inbound_nodes[number]
            if id(node) not in positions:
                args, kwargs = _plain(self._arguments(live, node), ref)
                layer = self.layer(live)
                args = (leaves(args[0]) if leaves(args[0])[1:] else leaves(args[0])[0],) if layer.network else args
                calls.append(SavedCall(layer, args, kwargs))
                positions[id(node)] = len(calls) - 1
            return Ref(positions[id(node)], index)

        refs = [ref(tensor) for tensor in leaves(outputs)]
        declared = [
            SavedInput(name, tuple(tensor.shape), tf.as_dtype(tensor.dtype).name)
            for name, tensor in zip(_names(inputs), leaves(inputs), strict=True)
        ]
        names = unique_names(_names(outputs), {item.name for item in declared})
        layers = list(dict.fromkeys(call.layer for call in calls))
        return Network(declared, calls, dict(zip(names, refs, strict=True)), layers)

    def inside(self, composite: Any, example: Any) -> Network | None:
        """What a built model or layer of the user's does with inputs like `example`, if Keras can record it.

        A free length keeps the example's own out of the graph, so that is tried first.
        """
        holders = [live for live in composite._flatten_layers(include_self=False) if holds_recurrent(live)]
        for is_free, opened in product((True, False), (holders, [])):
            numbers = count(1)

            def symbol(array: Any, is_free: bool = is_free, numbers: Iterator[int] = numbers) -> Any:
                is_sequence = array.ndim > 2 or (array.ndim == 2 and array.dtype.kind in "iu")
                shape = (None, *array.shape[2:]) if is_free and is_sequence else array.shape[1:]
                return self._keras.Input(shape, dtype=array.dtype.name, name=f"input_{next(numbers)}")

            # The user's code may fail in any way on a tensor without values.
            with suppress(Exception), recording(self._keras, [composite, *opened]):
                inputs = tf.nest.map_structure(symbol, example)
                outputs = composite(inputs)
                network = self.between(inputs, outputs)
                shapes = [(None, *array.shape[1:]) for array in leaves(example)]
                declared = [replace(item, shape=shape) for item, shape in zip(network.inputs, shapes, strict=True)]
                numbered = {f"output_{index + 1}": ref for index, ref in enumerate(network.outputs.values())}
                return replace(
                    network, inputs=declared, outputs=network.outputs if isinstance(outputs, dict) else numbered
                )
        return None

    def _chain(self, model: Any) -> Network:
        layers = [self.layer(live) for live in model.layers]
        calls = [SavedCall(layer, (Ref(index - 1 if index else None),)) for index, layer in enumerate(layers)]
        tensors = getattr(model, "inputs", None) if model.built else None
        declared = SavedInput(f"{layers[0].name}_input", None, "float32")
        if tensors:
            declared = SavedInput(_names(tensors)[0], tuple(tensors[0].shape), tf.as_dtype(tensors[0].dtype).name)
        return Network([declared], calls, {layers[-1].name: Ref(len(calls) - 1)}, layers)

    def _describe(self, live: Any) -> SavedLayer:
        class_name = type(live).__name__
        if self.is_graph(live):
            return SavedLayer("Functional", live.name, {"trainable": live.trainable}, network=self.network(live))
        if is_users(live) or class_name == "Lambda":
            return SavedLayer(class_name, live.name, plain_settings(live), custom=is_users(live))
        if class_name in WRAPPERS:
            config = {key: getattr(live, key) for key in _WRAPPER_SETTINGS if hasattr(live, key)}
            config |= {"num_constants": live._num_constants} if getattr(live, "_num_constants", 0) else {}
            return SavedLayer(class_name, live.name, config, inner=[self.layer(part) for part in wrapped_by(live)])
        layer = read_layer(json.loads(json.dumps(self._keras.saving.serialize_keras_object(live))))
        if has_vocabulary(layer) and live.get_vocabulary(include_special_tokens=False):
            layer.vocabulary = listed(layer, live.get_vocabulary())
        return layer

    def _arguments(self, live: Any, node: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As a file would hold them: Keras 2 names all but the first."""
        if is_keras_3(self._keras):
            return tuple(node.arguments.args), dict(node.arguments.kwargs)
        first, args, kwargs = live._call_spec.split_out_first_arg(node.call_args, node.call_kwargs)
        return (first,), dict(zip(live._call_spec.arg_names[1:], args, strict=False)) | dict(kwargs)


def holds_recurrent(live: Any) -> bool:
    """Whether it is a layer of the user's with recurrent layers inside, which we can run better than a trace."""
    is_cell = hasattr(live, "state_size")
    inner = live._flatten_layers(include_self=False)
    return is_users(live) and not is_cell and any(hasattr(part, "return_sequences") for part in inner)


def _plain(value: Any, ref: Callable[[Any], Ref]) -> Any:
    if hasattr(value, "_keras_history"):
        return ref(value)
    if isinstance(value, dict):
        items = {key: _plain(item, ref) for key, item in value.items()}
        is_slice = items.keys() == {"start", "stop", "step"}
        return slice(items["start"], items["stop"], items["step"]) if is_slice else items
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_plain(item, ref) for item in value)
    if isinstance(value, tf.DType):
        return value.name
    return np.asarray(value.numpy()) if hasattr(value, "numpy") else value


def _names(tensors: Any) -> list[str]:
    if isinstance(tensors, dict) and len(tensors) == len(leaves(tensors)):
        return [str(key) for key in sorted(tensors)]
    return [tensor._keras_history[0].name for tensor in leaves(tensors)]


def plain_settings(live: Any) -> dict[str, Any]:
    """The plain attributes of a layer of the user's, which with its code and weights decide its answers."""
    public = {
        key: value for key, value in vars(live).items() if not key.startswith("_") and key not in ("name", "built")
    }
    plain = {key: value for key, value in public.items() if isinstance(value, bool | int | float | str)}
    return plain | {"trainable": live.trainable}
