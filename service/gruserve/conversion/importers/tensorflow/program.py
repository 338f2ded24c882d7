"""A whole model as a SavedModel with explicit state, for what ONNX can't express, such as complex numbers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorflow as tf

from gruserve.bundle import SAVED_MODEL, Array, Axis, Dtype, Layer, Signature, Tensor
from gruserve.bundle.closeness import FLOAT32_BOUND, difference
from gruserve.bundle.laws import Runs
from gruserve.conversion.graph.program import Program
from gruserve.conversion.graph.saved import Network, Ref, SavedInput, SavedLayer, every_layer
from gruserve.conversion.importers.keras.era import describe
from gruserve.conversion.importers.keras.values import leaves
from gruserve.conversion.importers.tensorflow.cells import SteppedLayer
from gruserve.conversion.importers.tensorflow.fingerprint import fingerprint
from gruserve.conversion.importers.tensorflow.keras_runner import KerasRunner, is_recurrent, split_recurrent_inputs
from gruserve.conversion.importers.tensorflow.reference import has_masks, zeros_for
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.errors import Refusal

_ROWS = (3, 2)
_FRAMES = (23, 19)
_CUTS = (1, 3, 10)


@dataclass
class _Run:
    """One pass through the network. With no `before`, it starts from zeros and so finds out what the state is."""

    runner: KerasRunner
    before: dict[str, Any] | None
    after: dict[str, Any] = field(default_factory=dict)

    def call(self, layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if layer.network is not None and kwargs.get("mask") is None:
            return self.runner.run(layer.network, leaves(args[0]), self.call)
        if not is_recurrent(layer) or layer.config.get("go_backwards") or layer.config.get("time_major"):
            return self.runner.call(layer, args, kwargs)
        use = split_recurrent_inputs(layer, args, kwargs)
        frames, name = use.args[0], self._unused(layer.name)
        mask = leaves(use.kwargs.get("mask"))[0]
        given, era = use.kwargs.get("initial_state"), self.runner.era
        # Keras 3 ignores the input's mask beside an initial state, and from 3.16 on hands no mask to later layers.
        if mask is None and (era.major < 3 or given is None):
            mask = getattr(frames, "_keras_mask", None)
        recurrence = SteppedLayer(layer.live)
        state = self._resume(name, recurrence.initial_state(frames) if given is None else leaves(given))
        sequence, last, state = self._scan(recurrence, name, frames, mask, state, use.kwargs.get("constants") or [])
        self.after |= {f"{name}_state_{index}": value for index, value in enumerate(state)}
        if layer.live.return_sequences and era.version < (3, 16):
            sequence._keras_mask = mask
        return [sequence if layer.live.return_sequences else last, *(state if layer.live.return_state else [])]

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_again") if f"{name}_started" in self.after else name

    def _carried(self, name: str, like: Any) -> Any:
        return tf.zeros_like(like) if self.before is None else self.before[name]

    def _resume(self, name: str, initial: list[Any]) -> list[Any]:
        """A stream's state is all zeros at first, whereas a layer may start from other values."""
        self.after[f"{name}_started"] = ones = tf.ones([tf.shape(initial[0])[0], 1])
        has_started = self._carried(f"{name}_started", ones) > 0
        return [
            _choose(has_started, self._carried(f"{name}_state_{index}", value), value)
            for index, value in enumerate(initial)
        ]

    def _scan(
        self, recurrence: SteppedLayer, name: str, frames: Any, mask: Any, state: list[Any], constants: list[Any]
    ) -> tuple[Any, Any, list[Any]]:
        previous = tf.zeros_like(recurrence.step(frames[:, 0], state, constants)[0])
        is_real = tf.ones(tf.shape(frames)[:2], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        repeats = mask is not None and not getattr(recurrence.live, "zero_output_for_mask", False)

        def step(carry: tuple[Any, list[Any]], now: tuple[Any, Any]) -> tuple[Any, list[Any]]:
            output, following = recurrence.step(now[0], carry[1], constants)
            if mask is not None:
                output = _choose(now[1], output, carry[0] if repeats else tf.zeros_like(output))
                following = [_choose(now[1], new, old) for new, old in zip(following, carry[1], strict=True)]
            return tf.ensure_shape(output, carry[0].shape), [
                tf.ensure_shape(new, old.shape) for new, old in zip(following, carry[1], strict=True)
            ]

        start = (self._carried(f"{name}_output", previous) if repeats else previous, state)
        outputs, states = tf.scan(step, (_swap(frames), _swap(is_real)), start)
        if repeats:
            self.after[f"{name}_output"] = outputs[-1]
        return _swap(outputs), outputs[-1], [values[-1] for values in states]


def saved_model_program(network: Network, runner: KerasRunner) -> Program:
    if any(item.shape is None or item.dtype == "string" for item in network.inputs):
        raise Refusal("a model that ONNX can't express needs numeric inputs of known shapes; save it with an Input")
    if not runner.keeps_the_rules(has_masks(network)):
        raise Refusal(
            f"ONNX can't express this model, and today's Keras doesn't compute it as {describe(runner.era)} did; "
            "load it in a later Keras, check its answers, and save it again"
        )
    runner.run(network, [tf.constant(zeros_for(item)) for item in network.inputs])
    signature = _signature(network, runner)
    layers = every_layer(network.layers)

    def write(folder: Path) -> None:
        module = tf.Module()
        variables = {
            id(weight): weight for layer in layers if layer.live for weight in getattr(layer.live, "weights", [])
        }
        module.weights = [getattr(weight, "_value", weight) for weight in variables.values()]
        with blamed_on("writing the model as a SavedModel"):
            serve = _serving_function(network, runner, signature)
            tf.saved_model.save(module, str((folder / SAVED_MODEL).absolute()), {"serving_default": serve})

    why_not_cudnn = "the model runs in TensorFlow, since ONNX can't express it"
    listed = [
        Layer(layer.name, layer.class_name, is_recurrent(layer), why_not_cudnn if is_recurrent(layer) else None)
        for layer in network.layers
    ]
    digest = fingerprint(runner.code_digest(), network)
    weight_count = sum(weight.size for layer in layers for weight in layer.weights)
    return Program(signature, tuple(listed), digest, weight_count, write, runtime="savedmodel")


def _step(network: Network, runner: KerasRunner, signature: Signature, *values: Any) -> dict[str, Any]:
    """From the tensors of `signature.takes` to those of `signature.gives`."""
    run = _Run(runner, dict(zip(signature.takes, values, strict=True)) if signature.streams else None)
    outputs = runner.run(network, list(values[: len(signature.inputs)]), run.call)
    return dict(zip(signature.gives, outputs + [run.after[item.name] for item in signature.state], strict=True))


def _serving_function(network: Network, runner: KerasRunner, signature: Signature) -> Any:
    tensors = signature.inputs + signature.state
    shapes = [[size if isinstance(size, int) else None for size in tensor.shape] for tensor in tensors]
    specs = [tf.TensorSpec(shape, tensor.dtype, tensor.name) for tensor, shape in zip(tensors, shapes, strict=True)]
    return tf.function(
        lambda *values: _step(network, runner, signature, *values), input_signature=specs
    ).get_concrete_function()


def _signature(network: Network, runner: KerasRunner) -> Signature:
    """Runs at two sizes show which axes follow the batch and the frames."""
    inputs = tuple(_input(network, index, item, is_free=True) for index, item in enumerate(network.inputs))
    try:
        trials = [_trial(network, runner, _probe(inputs, *size)) for size in zip(_ROWS, _FRAMES, strict=True)]
    except (Refusal, tf.errors.OpError):
        inputs = tuple(_input(network, index, item, is_free=False) for index, item in enumerate(network.inputs))
        trials = [_trial(network, runner, _probe(inputs, *size)) for size in zip(_ROWS, _FRAMES, strict=True)]
    (first, first_state), (second, second_state) = trials
    outputs = tuple(_tensor(*found) for found in zip(network.outputs, first, second, strict=True))
    state = tuple(_tensor(name, first_state[name], second_state[name]) for name in first_state)
    why_not = _why_not_streaming(network, runner, Signature(inputs, outputs, state), first)
    return Signature(inputs, outputs, () if why_not else state, why_not)


def _why_not_streaming(network: Network, runner: KerasRunner, signature: Signature, whole: list[Array]) -> str | None:
    for layer in every_layer(network.layers):
        if layer.class_name == "Bidirectional" or layer.config.get("go_backwards"):
            return f"layer {layer.name!r} reads future frames"
    names = ", ".join(repr(layer.name) for layer in network.layers if not is_recurrent(layer))
    problem = f"its outputs change when a sequence is cut into steps, because of one of the layers {names}"
    if not any(tensor.time_axis for tensor in signature.inputs):
        return "no input has a free time axis"

    def run(feeds: dict[str, Array]) -> list[Array]:
        tensors = [tf.constant(feeds[name]) for name in signature.takes]
        return [np.asarray(y) for y in _step(network, runner, signature, *tensors).values()]

    try:
        chunked = Runs(signature, run).chunked(_probe(signature.inputs, _ROWS[0], _FRAMES[0]), _CUTS)
    except (Refusal, tf.errors.OpError):
        return problem
    return problem if difference(chunked, whole) > FLOAT32_BOUND else None


def _trial(network: Network, runner: KerasRunner, arrays: list[Array]) -> tuple[list[Array], dict[str, Any]]:
    run = _Run(runner, None)
    outputs = runner.run(network, [tf.constant(array) for array in arrays], run.call)
    return [np.asarray(output) for output in outputs], run.after


def _input(network: Network, index: int, item: SavedInput, is_free: bool) -> Tensor:
    readers = [call.layer for call in network.calls if Ref(None, index) in leaves(call.args[:1])]
    vocabulary = min((layer.config["input_dim"] for layer in readers if layer.class_name == "Embedding"), default=None)
    shape: list[Axis] = ["batch", *("any" if size is None else size for size in (item.shape or ())[1:])]
    if len(shape) > 1 and (shape[1] == "any" or (is_free and len(shape) > (1 if vocabulary else 2))):
        shape[1] = "time"
    return Tensor(item.name, cast(Dtype, item.dtype), tuple(shape), vocabulary=vocabulary)


def _probe(inputs: tuple[Tensor, ...], rows: int, frames: int) -> list[Array]:
    """Random values, with some frames of zeros, which a model with masks skips."""
    random, arrays = np.random.default_rng(0), []
    for tensor in inputs:
        shape = [size if isinstance(size, int) else rows if size == "batch" else frames for size in tensor.shape]
        is_whole = tensor.vocabulary or np.dtype(tensor.dtype).kind in "biu"
        array = random.integers(0, tensor.vocabulary or 2, shape) if is_whole else random.normal(size=shape)
        if tensor.time_axis:
            array[0, [0, 3, 4, frames - 1]] = 0
        arrays.append(array.astype(tensor.dtype))
    return arrays


def _tensor(name: str, first: Any, second: Any) -> Tensor:
    known: dict[tuple[int, int], Axis] = {_ROWS: "batch", _FRAMES: "time"}
    sizes = zip(first.shape, second.shape, strict=True)
    shape = tuple(one if one == other else known.get((one, other), "any") for one, other in sizes)
    return Tensor(name, cast(Dtype, np.asarray(first).dtype.name), shape)


def _choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """By row."""
    return tf.where(tf.reshape(condition, [-1] + [1] * (len(chosen.shape) - 1)), chosen, otherwise)


def _swap(tensor: Any) -> Any:
    return tf.transpose(tensor, [1, 0, *range(2, len(tensor.shape))])
