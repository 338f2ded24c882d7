"""Lets the `call` of a user's model run on symbolic tensors, leaving stock layers in the recorded graph."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from tensorflow.python.util import dispatch

from gruserve.conversion.importers.keras.values import leaves, substitute
from gruserve.conversion.importers.tensorflow.user_objects import is_keras_3, is_users


@contextmanager
def recording(keras: Any, opened: list[Any]) -> Iterator[None]:
    """While it lasts, the `opened` layers leave the calls that they make in the graph, instead of their own."""
    with ExitStack() as stack:
        for layer_class in {type(live) for live in opened}:
            stack.enter_context(mock.patch.object(layer_class, "__call__", _call_through))
        stack.enter_context(_no_explicit_zeros(keras.layers.RNN))
        if is_keras_3(keras):
            dispatchers = [_TensorFlowCalls(keras), *dispatch._GLOBAL_DISPATCHERS]
            stack.enter_context(mock.patch.object(dispatch, "_GLOBAL_DISPATCHERS", dispatchers))
        yield


def _call_through(live: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = inspect.signature(live.call).parameters
    if "mask" in parameters and "mask" not in kwargs and args and len(args) <= list(parameters).index("mask"):
        kwargs["mask"] = getattr(args[0], "_keras_mask", None)
    return live.call(*args, **{key: item for key, item in kwargs.items() if key != "training" or key in parameters})


def _no_explicit_zeros(rnn_class: Any) -> Any:
    """Many models ask a stock layer for its initial state and hand that back, which is the same as giving none."""
    original = rnn_class.get_initial_state

    def get_initial_state(live: Any, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = any(item is None or hasattr(item, "_keras_history") for item in (*args, *kwargs.values()))
        return None if is_symbolic and not is_users(live.cell) else original(live, *args, **kwargs)

    return mock.patch.object(rnn_class, "get_initial_state", get_initial_state)


class _TensorFlowCalls:
    """Keras 3 refuses a TensorFlow function on its symbolic tensors, so each such call becomes a layer."""

    def __init__(self, keras: Any) -> None:
        self._keras = keras

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        symbolic = self._keras.KerasTensor
        tensors = [item for item in leaves([args, kwargs]) if isinstance(item, symbolic)]
        if not tensors or function.__name__.startswith(("shape", "size", "convert_to_tensor")):
            return dispatch.OpDispatcher.NOT_SUPPORTED
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}

        def call(live: Any, inputs: list[Any]) -> Any:
            given, named = substitute((args, kwargs), lambda tensor: inputs[positions[id(tensor)]], symbolic)
            return function(*given, **named)

        live = type(function.__name__, (self._keras.layers.Layer,), {"call": call, "__module__": __name__})(
            autocast=False
        )
        constants = [item for item in leaves([args, kwargs]) if not isinstance(item, symbolic) and item is not None]
        live.constants = str([item.numpy().tolist() if hasattr(item, "numpy") else item for item in constants])
        return live(tensors)
