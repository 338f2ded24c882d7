"""Makes a layer's config harmless before Keras sees it: no bytecode, no module to import, no file to open."""

import re
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from gruserve.conversion.graph.saved import SavedLayer
from gruserve.conversion.importers.keras.stock import MODELS, OP_LAYERS, title
from gruserve.errors import Refusal

_TRAINING_ONLY = re.compile(r"(.*_)?(regularizer|constraint)")
_INITIALIZER = re.compile(r"(.*_)?initializer")
_PLAIN_VALUES = {"__tuple__", "__numpy__", "__tensor__", "__slice__", "__ellipsis__", "__keras_tensor__", "TensorShape"}
_NN_ACTIVATIONS = {"leaky_relu", "relu6", "crelu", "silu", "log_softmax", "log_softmax_v2", "softmax_v2"}
_POLICIES = {"DTypePolicy", "FloatDTypePolicy", "Policy"}
_REACHES_OUTSIDE = {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "Pipeline"}
_NAMES_AN_OP = OP_LAYERS | {"TensorFlowOpLayer"}
_PURE_FUNCTION = re.compile(
    r"(compat\.v[12]\.)?((math|nn|linalg|signal|bitwise|dtypes|__operators__|experimental\.numpy)\.[a-z]\w*"
    r"|image\.resize\w*|reduce_\w+|(arg)?(max|min|sort)(imum)?|(zeros|ones)(_like)?|clip_by_(value|norm)"
    r"|(batch_)?gather(_nd)?|reverse(_sequence|_v2)?|(un)?stack|(strided_)?slice|(tensor_)?scatter_nd\w*|where(_v2)?"
    r"|abs|add|boolean_mask|broadcast_to|cast|complex|concat|convert_to_tensor|cumsum|divide|einsum|ensure_shape|exp"
    r"|expand_dims|eye|fill|floor_div|identity|linspace|matmul|meshgrid|multiply|norm|one_hot|pad|pow|range|rank"
    r"|realdiv|repeat|reshape|roll|round|sequence_mask|shape|size|split|squeeze|stop_gradient|tensordot|tile|transpose)"
)
_OPS_THAT_REACH_OUTSIDE = re.compile(r"File|PyFunc|Immutable|Dataset|Reader|Save|Restore|Print|Summary|Call|Rpc|Debug")


def vetted_config(layer: SavedLayer, keras: Any, objects: dict[str, Any]) -> dict[str, Any]:
    """The layer's own config: without the layers that it wraps, and without what only training reads."""
    if not layer.custom:
        _check_stock(layer)
    wrapped = ("layer", "backward_layer", "cell", "cells") if layer.inner else ()
    config = {key: value for key, value in layer.entry["config"].items() if key not in wrapped}
    vetted: dict[str, Any] = _Vetting(layer, keras, objects).value(config)
    return vetted


def find_object(objects: dict[str, Any], *names: Any) -> Any | None:
    """Keras writes a registered name as "package>name"."""
    for name in names:
        if isinstance(name, str):
            for key in (name, name.rpartition(">")[2]):
                if key in objects:
                    return objects[key]
    return None


def _check_stock(layer: SavedLayer) -> None:
    config, name = layer.config, layer.class_name
    if name in _REACHES_OUTSIDE or isinstance(config.get("vocabulary"), str):
        problem = "loads code or a file from outside the checkpoint"
    elif name in ("TFOpLambda", "SlicingOpLambda") and not _PURE_FUNCTION.fullmatch(str(config.get("function"))):
        problem = f"calls tf.{config.get('function')}, which is not known to be pure arithmetic"
    elif name == "TensorFlowOpLayer" and not _is_pure_op(str(config["node_def"]["op"])):
        problem = f"runs the op {config['node_def']['op']}, which is not pure arithmetic"
    elif name in ("InstanceMethod", "InstanceProperty", "ClassMethod"):
        problem = "calls a method of a sparse or ragged tensor"
    else:
        return
    raise Refusal(f"{title(layer)} {problem}; save the model without it")


def _is_pure_op(name: str) -> bool:
    op = op_def_registry.get(name)
    if op is None or op.is_stateful or _OPS_THAT_REACH_OUTSIDE.search(name):
        return False
    return not any("func" in attribute.type for attribute in op.attr)


class _Vetting:
    def __init__(self, layer: SavedLayer, keras: Any, objects: dict[str, Any]) -> None:
        self._layer, self._keras, self._objects = layer, keras, objects

    def value(self, value: Any, key: str = "") -> Any:
        if _TRAINING_ONLY.fullmatch(key):
            return None
        if _INITIALIZER.fullmatch(key) and value is not None:
            return "zeros"
        if key == "dtype" and isinstance(value, str) and value.endswith("float16"):
            return "float32"
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, str) and key.endswith("activation") and not self._layer.custom:
            return self._function(value, is_stock=True)
        if not isinstance(value, dict):
            return value
        if "class_name" in value:
            return self._object(value)
        return {inner: self.value(item, inner) for inner, item in value.items()}

    def _object(self, entry: dict[str, Any]) -> Any:
        name, config = entry["class_name"], entry.get("config", entry.get("items"))
        if name == "__tuple__":
            return tuple(self.value(config))
        if name in _PLAIN_VALUES:
            return {key: self.value(item) for key, item in entry.items() if key in ("class_name", "config", "items")}
        if name in _POLICIES:
            return self.value(str(entry["config"]["name"]), "dtype")
        if name == "function":
            is_stock = str(entry.get("module")).partition(".")[0] in ("keras", "tf_keras", "tensorflow")
            return self._function(config, is_stock or entry.get("module") == "builtins")
        is_known = find_object(self._objects, entry.get("registered_name"), name) is not None
        is_layer = isinstance(getattr(self._keras.layers, str(name), None), type) or name in MODELS
        if not is_known and (not is_layer or name in _REACHES_OUTSIDE | _NAMES_AN_OP):
            raise self._unknown("function stored as bytecode" if name == "__lambda__" else f"object {name!r}")
        vetted = {key: self.value(entry[key]) for key in ("config", "name", "inbound_nodes") if key in entry}
        if isinstance(vetted["config"], dict) and isinstance(vetted["config"].get("vocabulary"), str):
            raise self._unknown("vocabulary file")
        home = None if is_known else "keras" if name in MODELS else "keras.layers"
        module = {"module": home, "registered_name": None} if "module" in entry else {}
        return vetted | module | {"class_name": name.rpartition(">")[2]}

    def _function(self, name: Any, is_stock: bool) -> Any:
        if (function := find_object(self._objects, name)) is not None:
            return function
        if is_stock and re.fullmatch(r"(?!get|(de)?serialize)[a-z]\w*", str(name)):
            if callable(getattr(self._keras.activations, name, None)):
                return name
            if name in _NN_ACTIVATIONS:
                return getattr(tf.nn, name.removesuffix("_v2"))
        raise self._unknown(f"function {name!r}")

    def _unknown(self, what: str) -> Refusal:
        return Refusal(
            f"{title(self._layer)} uses the {what}, which is not part of Keras; "
            "give --custom-objects FILE.py with it in CUSTOM_OBJECTS, under its name"
        )
