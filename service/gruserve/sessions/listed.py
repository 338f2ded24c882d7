"""Packs the usual step of JSON, lists of numbers or of frames by name, with no NumPy."""

import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, starmap
from operator import itemgetter
from typing import Any, TypeAlias

from gruserve.bundle import Tensor
from gruserve.bundle.processing import InputProcessing
from gruserve.engine.tensors import STRUCT_CODES, without_batch

# It gives nothing for an unusual step, or a faulty one, and the general reader then has the last word.
Packer: TypeAlias = Callable[[Any], bytes]
_FAULTS = (TypeError, OverflowError, LookupError, struct.error)


def step_packer(tensors: Sequence[Tensor], specs: Mapping[str, InputProcessing]) -> Packer:
    packers = {tensor.name: _packer(tensor, specs.get(tensor.name, InputProcessing(tensor.name))) for tensor in tensors}
    if len(packers) == 1:
        return packers[tensors[0].name]

    def pack(inputs: Any) -> bytes:
        if type(inputs) is not dict or inputs.keys() != packers.keys():
            return b""
        parts = [pack_one(inputs[name]) if type(inputs[name]) is list else b"" for name, pack_one in packers.items()]
        return b"".join(parts) if all(parts) and len(set(map(len, inputs.values()))) == 1 else b""

    return pack


def _packer(tensor: Tensor, spec: InputProcessing) -> Packer:
    shape, name = without_batch(tensor), tensor.name
    width = shape[1] if len(shape) == 2 else 1
    if shape[0] != "time" or len(shape) > 2 or isinstance(width, str) or tensor.dtype.startswith(("bool", "complex")):
        return lambda frames: b""
    pack_frame, is_flat = struct.Struct(f"<{width}{STRUCT_CODES[tensor.dtype]}").pack, len(shape) == 1
    in_order = itemgetter(*spec.features) if len(spec.features) > 1 else None
    allowed = None if spec.other_keys is True else frozenset([*spec.features, *(spec.other_keys or ())])
    # struct takes true and false for 1 and 0, which as floats have so many bytes of zeros.
    suspect = {"float32": bytes(2), "float64": bytes(6)}.get(tensor.dtype, b"")

    def pack(frames: Any) -> bytes:
        if type(frames) is dict and len(frames) == 1:
            frames = frames.get(name)
        if type(frames) is not list:
            return b""
        try:
            if is_flat:
                frames = list(zip(frames, strict=True))
            elif in_order and type(frames[0]) is dict:
                frames = [
                    in_order(frame) if len(frame) == width or not allowed or allowed.issuperset(frame) else ()
                    for frame in frames
                ]
            data = pack_frame(*frames[0]) if len(frames) == 1 else b"".join(starmap(pack_frame, frames))
        except _FAULTS:
            return b""
        return b"" if data.find(suspect) >= 0 and bool in map(type, chain.from_iterable(frames)) else data

    return pack
