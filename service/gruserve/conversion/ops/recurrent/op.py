"""A cell run over a sequence: one fused ONNX node, or one projection and a scan where that node falls short."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.core import Op
from gruserve.conversion.graph.frames import present, streamed
from gruserve.conversion.graph.keras_form import call_with_weights
from gruserve.conversion.graph.lowering import Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Dim, TensorType, expect, same, within_row
from gruserve.conversion.ops.recurrent.cell import Cell
from gruserve.conversion.ops.recurrent.fused import run_fused, run_real_frames
from gruserve.errors import Unsupported

T = TypeVar("T")


class Recurrent(Op, digest_name="Recurrent"):
    """Takes x [batch, time, features], then a mask [batch, time] if `masked`, then any initial states.

    Gives the sequence of outputs, the last output, and the states. A masked frame leaves the states alone and repeats
    the previous output. Before the first real frame, that is the initial state if `leads_with_state`, or else zeros.
    """

    cell: Cell
    masked: bool = False
    leads_with_state: bool = False

    def _split(self, operands: Sequence[T]) -> tuple[T, T | None, Sequence[T]]:
        return operands[0], operands[1] if self.masked else None, operands[1 + self.masked :]

    def sequence_length(self, *operands: TensorType) -> Dim:
        return operands[0].shape[1]

    def infer(self, *operands: TensorType) -> list[TensorType]:
        x, mask, initial = self._split(operands)
        if x.rank != 3 or (mask and mask.rank != 2) or any(state.rank != 2 for state in initial):
            raise Unsupported(f"it takes [batch, time, features], but is given {[each.shape for each in operands]}")
        for operand in operands:
            same(BATCH, operand.shape[0])
        within_row(same(x.shape[1], (mask or x).shape[1]))
        expect(x.shape[2], len(self.cell.kernel), "features")
        for state in initial:
            expect(state.shape[1], self.cell.units, "units of state")
        state = x.reshaped([BATCH, self.cell.units])
        return [x.with_dim(2, self.cell.units), state, *[state] * len(self.cell.state_roles)]

    def evaluate(self, *operands: Array) -> list[Array]:
        x, mask, initial = self._split(operands)
        zeros = np.zeros((len(x), self.cell.units), x.dtype)
        states = list(initial) or [zeros] * len(self.cell.state_roles)
        outputs = [states[0] if self.leads_with_state else zeros]
        for t in range(x.shape[1]):
            real = True if mask is None else mask[:, t, None]
            stepped = self.cell.step(x[:, t], states)
            outputs.append(np.where(real, stepped[0], outputs[-1]))
            states = [np.where(real, new, old) for new, old in zip(stepped, states, strict=True)]
        return [np.stack(outputs[1:], 1), outputs[-1], *states]

    def lower(self, b: Lowering, *operands: Wire) -> list[str]:
        x, mask, initial = self._split(operands)
        cell, length = self.cell, streamed(b, x.type.shape[1])
        real = present(b, length) if length else None
        if mask:
            real = b.op("And", mask.name, real) if real else mask.name

        carried = [b.state(role, cell.dtype, [cell.units]) for role in cell.state_roles] if length else []
        started = b.state("started", "bool", [1]) if length and initial else None
        if started:
            starts = [b.op("Where", started, own, given.name) for own, given in zip(carried, initial, strict=True)]
        else:
            starts = carried or [given.name for given in initial]
            starts = starts or [b.zeros(cell.dtype, b.size(x.name, 0), cell.units)] * len(cell.state_roles)

        if real is None:
            sequence, ends = self._run(b, x.name, starts)
            last, has_frames = ends[0], b.constant(True)
        else:
            before = starts[0]
            if initial and not self.leads_with_state:
                before = b.op("Where", started or b.constant(False), starts[0], b.constant(0, cell.dtype))
            sequence, ends, has_frames = run_real_frames(b, partial(self._run, b), x.name, real, starts, before)
            last = b.op("Where", has_frames, ends[0], before)
        for state, end in zip(carried, ends, strict=False):
            b.carry(state, end)
        if started:
            b.carry(started, b.op("Or", started, has_frames))
        return [sequence, last, *ends]

    def _run(self, b: Lowering, x: str, starts: list[str], lengths: str | None = None) -> tuple[str, list[str]]:
        fused = self.cell.fuses and not (b.for_cuda and self.cell.why_not_cudnn)
        run = partial(run_fused, b, self.cell) if fused else partial(self._scanned, b)
        outputs, ends = run(b.transpose(x, 1, 0, 2), starts, lengths)
        return b.transpose(outputs, 1, 0, 2), ends

    def _scanned(self, b: Lowering, x: str, starts: list[str], lengths: str | None) -> tuple[str, list[str]]:
        cell, body = self.cell, b.inner()
        scanned = [b.op("Add", b.op("MatMul", x, b.constant(cell.kernel)), b.constant(cell.bias))]
        states = [body.takes(cell.dtype) for _ in starts]
        stepped = cell.lower_step(body, body.takes(cell.dtype), states)
        if lengths:
            scanned.append(b.op("Less", b.unsqueeze(b.arange(b.size(x, 0)), 1, 2), lengths))
            is_real = body.takes(bool)
            stepped = [body.op("Where", is_real, new, old) for new, old in zip(stepped, states, strict=True)]
        for result in (*stepped, stepped[0]):
            body.gives(result, cell.dtype)
        *ends, outputs = b.scan(body, starts, scanned)
        return outputs, ends

    def to_keras(self, keras: Any, *operands: Any) -> list[Any]:
        x, mask, initial = self._split(operands)
        settings, weights = self.cell.keras_form(keras)
        if self.cell.kind != "SimpleRNN" and self.masked:
            settings["use_cudnn"] = False  # On a GPU, cuDNN would take right padding only, and zero its outputs.
        layer = getattr(keras.layers, self.cell.kind)(return_sequences=True, return_state=True, **settings)
        arguments = ({"mask": mask} if self.masked else {}) | ({"initial_state": list(initial)} if initial else {})
        sequence, *states = call_with_weights(layer, weights, x, **arguments)
        if self.leads_with_state:
            has_begun = keras.ops.expand_dims(keras.ops.cumsum(keras.ops.cast(mask, "int32"), axis=1) > 0, 2)
            sequence = keras.ops.where(has_begun, sequence, keras.ops.expand_dims(initial[0], 1))
        return [sequence, sequence[:, -1], *states]
