"""Runs a session through IO binding, with all of a batch's tensors packed into one buffer each way.

A copy to or from a GPU costs about the same whatever its size, and a model has a tensor for every state.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from gruserve.bundle import Array, Signature, Tensor, next_name

ALIGNMENT_BYTES = 256
MAX_KEPT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Slot:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    def within(self, packed: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, packed, self.offset)


class BoundSession(threading.local):
    """Each thread has its own binding and buffers, so that a short run never waits for a long one's."""

    def __init__(self, session: Any, signature: Signature, device_type: str, device_id: int) -> None:
        self._session = session
        self._signature = signature
        self._place = (device_type, device_id)
        self._binding = session.io_binding()
        self._buffers: dict[tuple[str, int], Any] = {}

    def run(self, feeds: dict[str, Array]) -> list[Array]:
        try:
            return self._run(feeds)
        finally:
            self._binding.clear_binding_inputs()
            self._binding.clear_binding_outputs()

    def _run(self, feeds: dict[str, Array]) -> list[Array]:
        inputs, size = _pack({name: (feed.dtype, feed.shape) for name, feed in feeds.items()})
        staged = np.empty(size, np.uint8)
        for name, slot in inputs.items():
            slot.within(staged)[...] = feeds[name]
        source = self._buffer("in", size)
        # Before binding: an input of a node that stayed on the CPU is copied back at the moment it is bound.
        source.update_inplace(staged)
        for name, slot in inputs.items():
            self._binding.bind_input(name, *self._place, slot.dtype, slot.shape, source.data_ptr() + slot.offset)

        outputs, size = _pack(self._foreseen(feeds))
        target = self._buffer("out", size)
        names = self._signature.gives
        for name in names:
            if known := outputs.get(name):
                self._binding.bind_output(
                    name, *self._place, known.dtype, known.shape, target.data_ptr() + known.offset
                )
            else:
                self._binding.bind_output(name, "cpu")

        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        packed = target.numpy()
        return [
            (outputs[name].within(packed) if name in outputs else value.numpy()).copy()
            for name, value in zip(names, self._binding.get_outputs(), strict=True)
        ]

    def _buffer(self, direction: str, size: int) -> Any:
        buffer = self._buffers.get((direction, size))
        if buffer is None:
            buffer = ort.OrtValue.ortvalue_from_shape_and_type([size], np.uint8, *self._place)
            if size <= MAX_KEPT_BYTES:
                self._buffers[direction, size] = buffer
        return buffer

    def _foreseen(self, feeds: dict[str, Array]) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The results whose shapes follow from the feeds. onnxruntime allocates and copies any other by itself."""
        signature = self._signature
        shapes = {next_name(state.name): (np.dtype(state.dtype), feeds[state.name].shape) for state in signature.state}
        lengths = {
            _axis_key(tensor, axis): length
            for tensor in signature.inputs
            for axis, length in zip(tensor.shape, feeds[tensor.name].shape, strict=True)
            if axis in ("batch", "time")
        }
        for output in signature.outputs:
            shape = [
                axis if isinstance(axis, int) else lengths.get(_axis_key(output, axis), -1) for axis in output.shape
            ]
            if output.pace is None and -1 not in shape:
                shapes[output.name] = (np.dtype(output.dtype), tuple(shape))
        return shapes


def _axis_key(tensor: Tensor, axis: int | str) -> tuple[int | str, int]:
    return axis, tensor.clock if axis == "time" else 0


def _pack(tensors: dict[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> tuple[dict[str, Slot], int]:
    """A buffer is copied whole, so sizes come in powers of two: few buffers, and at most twice the bytes."""
    slots, size = {}, 0
    for name, (dtype, shape) in tensors.items():
        slots[name] = Slot(dtype, shape, size)
        size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    size = max(size, ALIGNMENT_BYTES)
    return slots, size if size > MAX_KEPT_BYTES else 1 << (size - 1).bit_length()
