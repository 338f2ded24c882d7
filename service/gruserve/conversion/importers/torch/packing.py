"""Works around two faults that PyTorch's exporter has with packed sequences."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils import rnn

_UNPACK = rnn.pad_packed_sequence


def _unpack_to_longest(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Any, Any]:
    """The exporter would keep the input's length, and pad with zeros whatever was asked."""
    padded, lengths = _UNPACK(sequence, False, 0.0, total_length)
    # It also leaves these as int32 while it believes them int64, so only a real change of type gets a Cast.
    lengths = lengths.double().long()
    if total_length is None:
        padded = padded[: lengths.max()]
    if padding_value:
        padded = padded.masked_fill((torch.arange(padded.size(0))[:, None] >= lengths)[..., None], padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


@contextmanager
def exportable_packing(model: Any) -> Iterator[list[Any]]:
    """Yields a list of tensors that must be among the outputs, since the exporter fails on an unused sequence."""
    unpacked: list[Any] = []

    def keep(layer: Any, inputs: Any, outputs: Any) -> None:
        if isinstance(outputs[0], rnn.PackedSequence):
            unpacked.append(_UNPACK(outputs[0])[0])

    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, torch.nn.RNNBase):
                undo.callback(layer.register_forward_hook(keep).remove)
        for namespace in namespaces:
            for name in [name for name, value in namespace.items() if value is _UNPACK and namespace is not globals()]:
                namespace[name] = _unpack_to_longest
                undo.callback(namespace.__setitem__, name, _UNPACK)
        yield unpacked
