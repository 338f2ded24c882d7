"""Makes Keras objects of saved layers, and runs a saved network with them."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from importlib import import_module
from typing import Any

import numpy as np
import tensorflow as tf

from gruserve.conversion.graph.saved import Era, Network, Ref, SavedCall, SavedLayer, parts_of
from gruserve.conversion.importers.keras.era import parse_stamp
from gruserve.conversion.importers.keras.stock import RECURRENT, needs_code, title
from gruserve.conversion.importers.keras.values import leaves, substitute
from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.tensorflow.filling import fill
from gruserve.conversion.importers.tensorflow.user_objects import is_keras_3, keras_of, load_custom_objects
from gruserve.conversion.importers.tensorflow.vetting import find_object, vetted_config
from gruserve.conversion.importers.user_code import blamed_on, source_digests
from gruserve.errors import Refusal

_INPUT_KEYS = ("batch_input_shape", "batch_shape", "input_shape", "input_dtype")
_SLICE = ("start", "stop", "step")
Caller = Callable[[SavedLayer, tuple[Any, ...], dict[str, Any]], list[Any]]


class KerasRunner:
    def __init__(self, request: Request, era: Era) -> None:
        self.era = era
        self.objects = load_custom_objects(request.custom_objects, era)
        self._files = [request.custom_objects, request.architecture if request.function else None]
        packages = (keras_of(thing) for thing in self.objects.values() if hasattr(thing, "call"))
        self.keras = next(filter(None, packages), None) or import_module("keras" if era.major == 3 else "tf_keras")
        self.filled: set[SavedLayer] = set()
        self.traced: dict[tuple[SavedLayer, str, Any], Any] = {}

    def keeps_the_rules(self, with_masks: bool) -> bool:
        """Whether this Keras computes as the one that wrote the checkpoint did. Keras 3 keeps changing its masks."""
        if is_keras_3(self.keras):
            is_same = self.era.version[:2] == parse_stamp(self.keras.__version__).version[:2]
            return self.era.major == 3 and (is_same or not with_masks)
        return self.era.major == 2 and (not with_masks or (self.era.tf_keras and self.era.version >= (2, 3)))

    def code_digest(self) -> str:
        return sha256(source_digests(*filter(None, self._files))).hexdigest()

    def make(self, layer: SavedLayer) -> Any:
        """The Keras object, which has the checkpoint's weights once `call` has built it."""
        if layer.live is None:
            with blamed_on(f"making {title(layer)}"), self._scope():
                layer.live = self._make(layer)
        return layer.live

    def call(self, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The outputs in Keras's flat order. A layer's first call must be eager. Text comes as token ids."""
        if layer.network is not None:
            inputs = leaves(args[0])
            for tensor, mask in zip(inputs, leaves(kwargs.get("mask")), strict=False):
                if mask is not None:
                    tensor._keras_mask = mask
            return self.run(layer.network, inputs)
        if layer.vocabulary is not None and layer.class_name != "IntegerLookup":
            return leaves(args[0])
        live = self.make(layer)
        args, kwargs = _as_keras_takes(layer, args, kwargs)
        with blamed_on(f"calling {title(layer)}"), self._scope():
            if layer not in self.filled:
                live(*args, **kwargs)
                self.fill(layer, live)
            return leaves(live(*args, **kwargs))

    def run(self, network: Network, inputs: list[Any], call: Caller | None = None) -> list[Any]:
        results: list[list[Any]] = []

        def value(ref: Ref) -> Any:
            return inputs[ref.index] if ref.call is None else results[ref.call][ref.index]

        for use in network.calls:
            args, kwargs = substitute((use.args, use.kwargs), value, Ref)
            results.append((call or self.call)(use.layer, args, kwargs))
        return [value(ref) for ref in network.outputs.values()]

    def fill(self, layer: SavedLayer, live: Any) -> None:
        """Wrappers may hold copies of the layers that they were given, so each part is taken from the wrapper."""
        if layer.network is not None:
            for part in layer.network.layers:
                self.fill(part, part.live)
        elif layer.inner:
            for part, live_part in zip(layer.inner, wrapped_by(live), strict=True):
                part.live = live_part
                self.fill(part, live_part)
        elif not layer.operation and layer.vocabulary is None and layer not in self.filled:
            fill(layer, live)
        self.filled.add(layer)

    def adopt(self, layer: SavedLayer) -> None:
        """The reverse of `fill`, for a layer that was found inside a loaded one."""
        if not layer.operation and layer.vocabulary is None and not parts_of(layer):
            layer.weights, layer.weight_paths = [np.asarray(weight.numpy()) for weight in layer.live.weights], None
        self.filled.add(layer)

    def _scope(self) -> Any:
        return self.keras.utils.custom_object_scope(self.objects)

    def _make(self, layer: SavedLayer) -> Any:
        if layer.network is not None:
            return self._model(layer.network)
        if layer.class_name == "Lambda" and not layer.custom:
            return self._lambda(layer)
        config = vetted_config(layer, self.keras, self.objects)
        if layer.custom:
            return self._users_class(layer).from_config(config)
        self._check_same_meaning(layer)
        config = {key: value for key, value in config.items() if key not in _INPUT_KEYS}
        config |= {"stateful": False} if "stateful" in config else {}
        if layer.class_name == "IntegerLookup" and layer.vocabulary:
            config |= {"vocabulary": list(map(int, layer.vocabulary)), "has_input_vocabulary": True}
        if layer.class_name in ("GRU", "GRUCell"):
            config.setdefault("reset_after", False)
        inner = [self.make(part) for part in layer.inner]
        stock_class = self._stock_class(layer)
        if layer.class_name == "Bidirectional":
            inner[1]._name = inner[1].name if is_keras_3(self.keras) else f"{inner[1].name}_backward"
            return stock_class(inner[0], backward_layer=inner[1], merge_mode=config["merge_mode"], name=layer.name)
        if inner:
            constants = config.pop("num_constants", None)
            live = stock_class(inner if layer.class_name == "StackedRNNCells" else inner[0], **config)
            live._num_constants = constants or 0
            return live
        accepted = {name for base in stock_class.__mro__ for name in inspect.signature(base.__init__).parameters}
        return stock_class.from_config(
            {key: item for key, item in config.items() if item is not None or key in accepted}
        )

    def _check_same_meaning(self, layer: SavedLayer) -> None:
        if "hard_sigmoid" in leaves(layer.config) and is_keras_3(self.keras) != (self.era.major == 3):
            problem = "uses hard_sigmoid, which differs between its Keras and the one that your code is written for"
        elif ("Conv" in layer.class_name or "Pooling" in layer.class_name) and self.era.backend == "theano":
            problem = "was trained on Theano, whose windows differ from TensorFlow's"
        else:
            return
        raise Refusal(f"{title(layer)} {problem}, so it can't be traced; save it again")

    def _model(self, network: Network) -> Any:
        """Only a wrapper needs a nested model as an object."""
        inputs = [self.keras.Input((item.shape or (None, None))[1:], dtype=item.dtype) for item in network.inputs]

        def call(layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
            args, kwargs = _as_keras_takes(layer, args, kwargs)
            return leaves(self.make(layer)(*args, **kwargs))

        outputs = self.run(network, inputs, call)
        return self.keras.Model(inputs if inputs[1:] else inputs[0], outputs if outputs[1:] else outputs[0])

    def _lambda(self, layer: SavedLayer) -> Any:
        stored = layer.config.get("function")
        function = find_object(self.objects, layer.name, stored.get("config") if isinstance(stored, dict) else stored)
        if function is None:
            raise Refusal(needs_code(layer))
        if isinstance(function, self.keras.layers.Layer):
            return function
        mask = find_object(self.objects, f"{layer.name}.mask")
        if layer.config.get("mask") is not None and mask is None:
            raise Refusal(
                f"layer {layer.name!r} (Lambda) computes its mask with stored code, which is never run; "
                f"add that function to CUSTOM_OBJECTS as '{layer.name}.mask'"
            )
        settings = {key: layer.entry["config"].get(key) for key in ("arguments", "dtype")}
        plain = SavedLayer("Lambda", layer.name, settings, custom=True, entry={"config": settings})
        return self.keras.layers.Lambda(function, mask=mask, **vetted_config(plain, self.keras, self.objects))

    def _users_class(self, layer: SavedLayer) -> Any:
        found = find_object(self.objects, layer.entry.get("registered_name"), layer.class_name)
        if not hasattr(found, "from_config"):
            raise Refusal(needs_code(layer))
        return found

    def _stock_class(self, layer: SavedLayer) -> Any:
        """Looks only in modules of Keras that are loaded already."""
        package = self.keras.__name__
        homes = [f"{package}.src.layers.core.tf_op_layer", f"{package}.src.engine.base_layer", f"{package}.src.layers"]
        if layer.operation:
            homes = [name for name in sys.modules if name.startswith(("keras.src.ops.", "keras.src.activations."))]
            homes.sort(key=lambda name: name != layer.entry.get("module"))
        for home in [*([] if layer.operation else [self.keras.layers]), *map(sys.modules.get, homes)]:
            found = getattr(home, layer.class_name, None)
            if isinstance(found, type) and hasattr(found, "call") and hasattr(found, "from_config"):
                return found
        raise Refusal(
            f"{title(layer)} is not in Keras {self.keras.__version__}; "
            "give --custom-objects FILE.py that defines the class and has it in CUSTOM_OBJECTS"
        )


@cache
def runner_for(request: Request, era: Era) -> KerasRunner:
    return KerasRunner(request, era)


def wrapped_by(live: Any) -> list[Any]:
    """In the order of `SavedLayer.inner`."""
    if hasattr(live, "forward_layer"):
        return [live.forward_layer, live.backward_layer]
    return list(live.cells) if hasattr(live, "cells") else [live.cell if hasattr(live, "cell") else live.layer]


def is_recurrent(layer: SavedLayer) -> bool:
    return not layer.custom and (layer.class_name in RECURRENT | {"RNN"} or layer.class_name.startswith("ConvLSTM"))


def split_recurrent_inputs(layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SavedCall:
    """Keras 2 lists initial states and constants behind the sequence."""
    sequence, *rest = args[0] if isinstance(args[0], list | tuple) else [args[0]]
    count = len(rest) - (layer.config.get("num_constants") or 0)
    given = {"initial_state": rest[:count], "constants": rest[count:]}
    kwargs = kwargs | dict(zip(("initial_state", "mask"), args[1:], strict=False))
    return SavedCall(layer, (sequence,), kwargs | {key: value for key, value in given.items() if value})


def _as_keras_takes(
    layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if is_recurrent(layer) or (layer.class_name == "Bidirectional" and parts_of(layer)):
        call = split_recurrent_inputs(layer, args, kwargs)
        return call.args, call.kwargs
    if layer.class_name == "SlicingOpLambda":
        return substitute((args, kwargs), lambda item: {key: getattr(item, key) for key in _SLICE}, slice)  # type: ignore[no-any-return]
    if layer.class_name == "GetItem" and layer.operation and isinstance(args[-1], list):
        return (*args[:-1], tuple(args[-1])), kwargs
    return substitute((args, kwargs), tf.constant, np.ndarray)  # type: ignore[no-any-return]
