"""Calls of `keras.ops` and TensorFlow functions, which stand in a model as layers do."""

from typing import Any

from gruserve.conversion.graph.calls import LayerCall, Signal
from gruserve.conversion.graph.core import Value
from gruserve.conversion.graph.saved import SavedLayer
from gruserve.errors import Unsupported

_FIRST_ARGUMENT = ("x", "x1", "a", "input", "inputs", "tensor", "input_tensor", "features", "logits", "value", "t")
_TF_WRAPPERS = ("TFOpLambda", "SlicingOpLambda")


def function_name(layer: SavedLayer) -> str | None:
    """`ExpandDims` and `tf.expand_dims` are both `expanddims`. None for a layer proper."""
    if layer.class_name in _TF_WRAPPERS:
        name = str(layer.config.get("function")).rpartition(".")[2]
    elif layer.operation:
        name = layer.class_name
    else:
        return None
    return name.replace("_", "").lower()


def argument(call: LayerCall, position: int, *names: str, **default: Any) -> Any:
    """A function's argument, whether it came by position, by keyword or in the config. Tensors come as Values."""
    call.config.ignore("function")
    found = call.args[position] if position < len(call.args) else call.config.get(*names, **default)
    return _without_masks(found)


def first_argument(call: LayerCall) -> Any:
    return argument(call, 0, *_FIRST_ARGUMENT)


def first_tensor(call: LayerCall) -> Value:
    found = first_argument(call)
    if not isinstance(found, Value):
        raise Unsupported("its first argument is not one tensor")
    return found


def _without_masks(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_without_masks(member) for member in item]
    return item.value if isinstance(item, Signal) else item
