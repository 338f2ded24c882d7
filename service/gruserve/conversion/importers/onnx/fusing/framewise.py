"""Has the nodes of a step that need no state work on all frames at once."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from gruserve.conversion.importers.onnx.fusing.step import Step
from gruserve.conversion.importers.onnx.fusing.traced import NoMatch
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder

_ONLY_RESHAPE = ("Squeeze", "Unsqueeze", "Reshape", "Flatten")
_ALONG_AN_AXIS = ("Concat", "Split", "Softmax", "LogSoftmax", "LayerNormalization", "LpNormalization", "Gather")


class Sequences:
    """Gives each tensor of the step as [time, rows, width], whatever axes of length 1 it has.

    Every operator is taken to work on the last axis alone. If one doesn't, the check of the whole graph fails.
    """

    def __init__(self, b: Builder, step: Step) -> None:
        self._b, self._step = b, step
        self._rows = len(step.states[0].example)
        self.written: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        b, step = self._b, self._step
        if name in self.written:
            return self.written[name]
        if name in step.frames:
            frames = step.frames[name].take(b, step.example[name].ndim + 1)
            is_flat = step.example[name].ndim == 1
            self.written[name] = b.unsqueeze(frames, 2) if is_flat else b.squeeze(frames, *self._spare_axes(name))
        elif name in step.makers and name in step.varying:
            self.written |= zip(step.makers[name].output, self._write(step.makers[name]), strict=False)
        else:
            raise NoMatch("a state is read outside its cell")
        return self.written[name]

    def stacked(self, name: str) -> str:
        """As [time, *its own shape]."""
        if self._step.example[name].ndim == 1:
            return self._b.squeeze(self[name], 2)
        return self._b.unsqueeze(self[name], *self._spare_axes(name))

    def _spare_axes(self, name: str) -> list[int]:
        shape = self._step.example[name].shape
        rows = [axis for axis, size in enumerate(shape[:-1]) if size == self._rows]
        if not rows or np.prod(shape[:-1]) != self._rows:
            raise NoMatch("a frame has more than one axis")
        return [axis + 1 for axis in range(len(shape) - 1) if axis != rows[-1]]

    def _write(self, node: NodeProto) -> Sequence[str]:
        b, op, settings = self._b, node.op_type, edit.attributes(node)
        if op in _ONLY_RESHAPE:
            return [self[node.input[0]]]
        inputs = [self[name] if name in self._step.varying else self._steady(name) for name in node.input]
        if op == "Gemm":
            product = b.op("MatMul", inputs[0], b.transpose(inputs[1], 1, 0) if settings.get("transB") else inputs[1])
            return [b.op("Add", product, inputs[2]) if edit.slot(inputs, 2) else product]
        if op == "Gather" and node.input[0] not in self._step.varying:
            return [b.op(op, inputs[0], b.squeeze(inputs[1], 2))]
        if op == "BatchNormalization":
            return [b.transpose(b.op(op, b.transpose(inputs[0], 0, 2, 1), *inputs[1:], **settings), 0, 2, 1)]
        if op == "Slice":
            count = self._step.value_of(node.input[1]).size
            axes = self._step.value_of(node.input[3]) if edit.slot(node.input, 3) else np.arange(count)
            rank = self._step.example[node.input[0]].ndim
            inputs[3:4] = [b.constant(axes % rank - rank, self._step.value_of(node.input[1]).dtype)]
        elif op.startswith("Reduce"):
            return [b.reduce(op, inputs[0], -1, keepdims=True)]
        elif op in _ALONG_AN_AXIS:
            settings["axis"] = -1
        return b.multi(op, inputs, len(node.output), **settings)

    def _steady(self, name: str) -> str:
        step = self._step
        if name not in step.makers and (name in step.traced.data or name not in step.traced.sized):
            return name
        value = step.value_of(name)
        return self._b.constant(value[:1] if value.ndim == 2 and len(value) == self._rows else value)
