"""Layers that have no op of ours: an ONNX sub-graph traced from Keras, alone or as the step of a recurrence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, compose, numpy_helper

from gruserve.bundle import Array
from gruserve.conversion.graph.core import Op, Value
from gruserve.conversion.graph.frames import present, require_frames_second, streamed
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Dim, Length, TensorType, fixed, is_timed, same
from gruserve.errors import Unsupported

_NO_KERAS_FORM = "it is traced from code, which a stock Keras file can't hold"


@dataclass(frozen=True)
class Trace:
    """`run` is Keras itself, and `graph` what tf2onnx made of it."""

    run: Callable[[Sequence[Array]], list[Array]]
    graph: GraphProto

    def lower(self, b: Lowering, inputs: Sequence[str]) -> list[str]:
        graph = compose.add_prefix_graph(self.graph, f"{b.fresh('traced')}/")
        b.constants |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for name, value in zip(inputs, graph.input, strict=True):
            b.node("Identity", [name], [value.name])
        b.graph.node.extend(graph.node)
        return [value.name for value in graph.output]


class Traced(Op, digest_name="Traced"):
    """source: the digest of the layer's code, config and arguments.

    per_frame: whether each output follows from the frame at its place, or, without a time axis, from the last one.
    as_ops(prefix, operands): its results as made by other ops, for one that is to stream although it is no island.
    """

    source: str
    weights: tuple[Array, ...]
    trace: Trace = field(compare=False)
    results: tuple[TensorType, ...] = field(compare=False)
    per_frame: bool = field(compare=False)
    token_bound: int | None = field(compare=False)
    as_ops: Callable[[str, Sequence[Value]], list[Value]] = field(compare=False)

    def vocabulary(self) -> int | None:
        return self.token_bound

    def infer(self, *operands: TensorType) -> list[TensorType]:
        return list(self.results)

    def evaluate(self, *operands: Array) -> list[Array]:
        return self.trace.run(operands)

    def is_island(self, *operands: TensorType) -> bool:
        """Whether it streams as it is. Behind a window, a step may have no last frame to take."""
        lengths = [dim for operand in operands for dim in operand.shape if isinstance(dim, Length) and is_timed(dim)]
        takes_last = not all(result.time_axes for result in self.results)
        return self.per_frame and (not takes_last or all(length.is_whole for length in lengths))

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        return self.trace.lower(b, [operand.name for operand in operands])

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        raise Unsupported(_NO_KERAS_FORM)


class TracedRecurrence(Op, digest_name="TracedRecurrence"):
    """Takes frames [batch, time, ...], the mask if there is one, and the initial states if they are given.

    Gives the sequence, the last output and the states. `step` takes a frame and the states.
    when_masked: what a masked frame puts out: "zeros", the "previous" output, or the first "state". None: no mask.
    defaults: the initial states [1, ...], unless they are given.
    """

    source: str
    weights: tuple[Array, ...]
    when_masked: str | None
    step: Trace = field(compare=False)
    output: TensorType = field(compare=False)
    states: tuple[TensorType, ...] = field(compare=False)
    defaults: tuple[Array, ...] = field(compare=False)

    def sequence_length(self, *operands: TensorType) -> Dim | None:
        return operands[0].shape[1]

    def infer(self, *operands: TensorType) -> list[TensorType]:
        frames, mask, _ = self._split(operands)
        if mask is not None:
            list(map(same, frames.shape[:2], mask.shape))
        sequence = self.output.reshaped([BATCH, frames.shape[1], *self.output.shape[1:]])
        return [sequence, self.output, *self.states]

    def evaluate(self, *operands: Array) -> list[Array]:
        frames, mask, state = self._split(operands)
        state = state or [np.repeat(default, len(frames), 0) for default in self.defaults]
        outputs: list[Array] = []
        for index in range(frames.shape[1]):
            output, *following = self.step.run([frames[:, index], *state])
            if mask is not None:
                repeated = outputs[-1] if outputs and self.when_masked == "previous" else np.zeros_like(output)
                output = _by_row(mask[:, index], output, state[0] if self.when_masked == "state" else repeated)
                following = [_by_row(mask[:, index], new, old) for new, old in zip(following, state, strict=True)]
            outputs.append(output)
            state = following
        return [np.stack(outputs, 1), outputs[-1], *state]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        frames, mask, given = self._split(operands)
        length = streamed(b, frames.type.shape[1])
        if length:
            require_frames_second(frames)
        real = present(b, length) if length else None
        rows = b.size(frames.name, 0)
        starts = [wire.name for wire in given] or [_for_rows(b, default, rows) for default in self.defaults]
        previous = b.zeros(self.output.dtype, rows, *map(fixed, self.output.shape[1:]))
        carried = self._resume(b, starts, is_given=bool(given)) if length else []
        if length and (real or self.when_masked == "previous"):
            carried.append(previous := b.state("last_output", self.output.dtype, self.output.shape[1:]))
        scanned = [frames.name, *filter(None, [mask and mask.name, real])]
        body, axes = self._body(b.inner(), frames.type, real is not None), [1] * len(scanned)
        *finals, sequence = b.scan(body, [*starts, previous], scanned, scan_input_axes=axes, scan_output_axes=[1])
        for name, final in zip(carried, finals, strict=False):
            b.carry(name, final)
        return [sequence, finals[-1], *finals[:-1]]

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        raise Unsupported(_NO_KERAS_FORM)

    def _split(self, operands: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        frames, *rest = operands
        mask = rest.pop(0) if self.when_masked else None
        return frames, mask, rest

    def _resume(self, b: Lowering, starts: list[str], is_given: bool) -> list[str]:
        """Declares the states, and puts them in `starts`. A stream begins at zeros, which a layer may not."""
        names = [b.state(f"state_{index}", state.dtype, state.shape[1:]) for index, state in enumerate(self.states)]
        if not is_given and not any(default.any() for default in self.defaults):
            starts[:] = names
            return names
        started = b.state("started", "float32", (1,))
        b.carry(started, b.op("Max", started, b.constant(1, np.float32)))
        has_started = b.squeeze(b.cast(started, bool), 1)
        starts[:] = [_choose(b, has_started, *pair) for pair in zip(names, starts, self.states, strict=True)]
        return names

    def _body(self, b: Lowering, frames: TensorType, has_padding: bool) -> Lowering:
        kinds = [*self.states, self.output]
        *state, previous = before = [b.takes(kind.dtype) for kind in kinds]
        frame, flags = b.takes(frames.dtype), [b.takes(bool) for _ in range(bool(self.when_masked) + has_padding)]
        output, *following = self.step.lower(b, [frame, *state])
        after = [*following, output]
        if self.when_masked:
            zero = b.constant(0, self.output.dtype)
            instead = {"zeros": zero, "previous": previous, "state": state[0]}[self.when_masked]
            after = [_choose(b, flags[0], *each) for each in zip(after, [*state, instead], kinds, strict=True)]
        if has_padding:
            after = [_choose(b, flags[-1], *each) for each in zip(after, before, kinds, strict=True)]
        for result, kind in zip([*after, after[-1]], [*kinds, self.output], strict=True):
            b.gives(result, kind.dtype)
        return b


def _by_row(condition: Array, yes: Array, no: Array) -> Array:
    return np.where(condition.reshape(-1, *[1] * (yes.ndim - 1)), yes, no)


def _choose(b: Lowering, by_row: str, yes: str, no: str, kind: TensorType) -> str:
    return b.where(b.unsqueeze(by_row, *range(1, kind.rank)), yes, no, kind.dtype)


def _for_rows(b: Lowering, row: Array, rows: str) -> str:
    return b.op("Expand", b.constant(row), b.shape(rows, *row.shape[1:]))
