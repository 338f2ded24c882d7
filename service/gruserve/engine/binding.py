"""Runs a session through IO binding, with all of a small batch's tensors packed into one buffer each way.

A small copy to or from a GPU costs about the same whatever its size, and a model has a tensor for every state.
Packing a large batch would only copy it more often, and with the GIL held.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from gruserve.bundle import Array, Signature, Tensor, next_name
from gruserve.engine.device import Device

ALIGNMENT_BYTES = 256
MAX_PACKED_BYTES = 2**20
# From either size on, over all its rows, a run takes memory that is worth giving back.
LARGE_FRAMES = 8192
LARGE_BYTES = 2**26

AxisKey: TypeAlias = tuple[int | str, int]
Shapes: TypeAlias = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]


@dataclass(frozen=True)
class Slot:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    def within(self, packed: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, packed, self.offset)


class PerThread(threading.local):
    """Each thread has its own binding and buffers, so that a short run never waits for a long one's."""

    def __init__(self, session: Any) -> None:
        self.binding = session.io_binding()
        self.buffers: dict[tuple[str, int], Any] = {}


class BoundSession:
    """On the CPU it goes through the same steps, which is of use only to tests."""

    def __init__(self, session: Any, signature: Signature, device: Device) -> None:
        self._session = session
        self._signature = signature
        self._device = device
        self._place = ("cpu", 0) if device.gpu is None else ("cuda", device.gpu)
        self._own = PerThread(session)
        self._last_large: tuple[int, int] | None = None
        self._shrinking = ort.RunOptions()
        if device.gpu is not None:
            self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{device.gpu}")

    def run(self, feeds: dict[str, Array]) -> list[Array]:
        self._device.select()
        lengths = {
            _axis_key(tensor, axis): length
            for tensor in self._signature.inputs
            for axis, length in zip(tensor.shape, feeds[tensor.name].shape, strict=True)
            if axis in ("batch", "time")
        }
        inputs, in_bytes = _pack({name: (feed.dtype, feed.shape) for name, feed in feeds.items()})
        outputs, out_bytes = _pack(self._foreseen(feeds, lengths))
        options = self._options(math.prod(lengths.values()), in_bytes + out_bytes)
        if max(in_bytes, out_bytes) > MAX_PACKED_BYTES:
            return list(self._session.run(self._signature.gives, feeds, options))
        binding, source, target = self._own.binding, self._buffer("in", in_bytes), self._buffer("out", out_bytes)
        staged = np.zeros(in_bytes, np.uint8)
        for name, slot in inputs.items():
            slot.within(staged)[...] = feeds[name]
        # Before binding: an input of a node that stayed on the CPU is copied back at the moment it is bound.
        source.update_inplace(staged)
        try:
            for name, slot in inputs.items():
                binding.bind_input(name, *self._place, slot.dtype, slot.shape, source.data_ptr() + slot.offset)
            for name in self._signature.gives:
                if known := outputs.get(name):
                    binding.bind_output(name, *self._place, known.dtype, known.shape, target.data_ptr() + known.offset)
                else:
                    binding.bind_output(name, "cpu")
            # The copy above and the run each wait for their own stream. Nothing need wait for the whole device.
            self._session.run_with_iobinding(binding, options)
            packed = target.numpy()
            return [
                (outputs[name].within(packed) if name in outputs else value.numpy()).copy()
                for name, value in zip(self._signature.gives, binding.get_outputs(), strict=True)
            ]
        finally:
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()

    def _options(self, frames: int, size: int) -> Any:
        """The memory of a large run is given back, unless it repeats the one before: then the next is likely to."""
        large = (frames, size) if frames >= LARGE_FRAMES or size >= LARGE_BYTES else None
        before, self._last_large = self._last_large, large
        return None if large == before else self._shrinking

    def _buffer(self, direction: str, size: int) -> Any:
        buffers = self._own.buffers
        if (direction, size) not in buffers:
            buffers[direction, size] = ort.OrtValue.ortvalue_from_shape_and_type([size], np.uint8, *self._place)
        return buffers[direction, size]

    def _foreseen(self, feeds: dict[str, Array], lengths: dict[AxisKey, int]) -> Shapes:
        """The results whose shapes follow from the feeds. onnxruntime allocates and copies any other by itself."""
        signature = self._signature
        shapes = {next_name(state.name): (np.dtype(state.dtype), feeds[state.name].shape) for state in signature.state}
        for output in signature.outputs:
            shape = [
                axis if isinstance(axis, int) else lengths.get(_axis_key(output, axis), -1) for axis in output.shape
            ]
            # Only a model that streams says where a window changes the length.
            keeps_length = output.time_axis is None or (signature.streams and output.pace is None)
            if keeps_length and -1 not in shape:
                shapes[output.name] = (np.dtype(output.dtype), tuple(shape))
        return shapes


def _axis_key(tensor: Tensor, axis: int | str) -> AxisKey:
    return axis, tensor.clock if axis == "time" else 0


def _pack(tensors: Shapes) -> tuple[dict[str, Slot], int]:
    """A buffer is copied whole, so sizes come in powers of two: few buffers, and at most twice the bytes."""
    slots, size = {}, 0
    for name, (dtype, shape) in tensors.items():
        slots[name] = Slot(dtype, shape, size)
        size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    return slots, 1 << (max(size, ALIGNMENT_BYTES) - 1).bit_length()
