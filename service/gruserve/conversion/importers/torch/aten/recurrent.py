"""Recurrent layers and packed sequences.

The data of a packed sequence stands as all its padded frames, time-major. Layers that take each frame alone then
work on it as they are, and a recurrent node leaves the padding out by the lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.importers.onnx.fusing.picks import FEWEST_FRAMES
from gruserve.conversion.importers.torch.aten.values import (
    RANDOM,
    RULES,
    Size,
    Untranslatable,
    Value,
    Varying,
    Writer,
    rule,
)

# Where each of ONNX's gates stands among PyTorch's.
_GATES = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2), "RNN": (0,)}


@dataclass(frozen=True)
class _Packed:
    lengths: str
    frames: Size
    rows: Size

    def padded(self, b: Writer, data: Value) -> str:
        name = data.notes.get("padded") or b.op(
            "Reshape", b.of(data), b.vector([self.frames, self.rows, *data.shape[1:]])
        )
        return str(name)

    def data(self, b: Writer, padded: str, trailing: Sequence[Size]) -> Value:
        return b.named(b.op("Reshape", padded, b.vector([-1, *trailing])), padded=padded)


def _packed(batch_sizes: Value) -> _Packed:
    if "packed" not in batch_sizes.notes:
        raise Untranslatable("uses a PackedSequence that pack_padded_sequence didn't make from the input; pack it so")
    found: _Packed = batch_sizes.notes["packed"]
    return found


@rule("_pack_padded_sequence")
def _pack(b: Writer, x: Value, lengths: Value, batch_first: bool) -> list[Value]:
    rows, frames = x.shape[:2] if batch_first else x.shape[1::-1]
    packed = _Packed(b.of(lengths, np.int64), frames, rows)
    longest = b.vector([frames]) if b.simplifies_packing else b.reduce("ReduceMax", packed.lengths, 0, keepdims=True)
    sizes = b.reduce("ReduceSum", b.cast(b.op("Less", b.unsqueeze(b.arange(longest), 1), packed.lengths), np.int64), 1)
    if isinstance(size := b.results[1].shape[0], Varying):
        b.sizes.setdefault(size, lambda: longest)
    padded = b.move_axis(b.of(x), x.rank, int(batch_first), 0)
    return [packed.data(b, padded, x.shape[2:]), b.named(sizes, packed=packed)]


@rule("_pad_packed_sequence")
def _unpack(
    b: Writer, data: Value, batch_sizes: Value, batch_first: bool, padding_value: Any, total_length: Size
) -> list[str]:
    packed = _packed(batch_sizes)
    padded, is_longest = packed.padded(b, data), total_length in (-1, 0, batch_sizes.shape[0])
    if padding_value != 0 or not data.notes.get("has_zeros"):
        is_real = b.op("Less", b.unsqueeze(b.arange(b.vector([packed.frames])), 1), packed.lengths)
        padded = b.where(b.unsqueeze(is_real, *range(2, data.rank + 1)), padded, b.like(padding_value), data.dtype)
    if total_length != packed.frames and not (is_longest and b.simplifies_packing):
        length = b.size(b.of(batch_sizes), 0) if is_longest else b.vector([total_length])
        more = b.op("Sub", length, b.vector([packed.frames]))
        padded = b.op("Pad", padded, b.shape(*[0] * (data.rank + 1), more, *[0] * data.rank), b.like(padding_value))
    return [b.move_axis(padded, data.rank + 1, 0, int(batch_first)), packed.lengths]


def _layers(
    kind: str, settings: dict[str, Any], b: Writer, hx: Any, params: list[Value], has_biases: bool, num_layers: int,
    dropout: float, train: bool, bidirectional: bool, x: Value | None = None, batch_first: bool = False,
    data: Value | None = None, batch_sizes: Value | None = None,
) -> list[Any]:  # fmt: skip
    if train and dropout and num_layers > 1:
        raise Untranslatable(RANDOM)
    is_one_frame = x and x.shape[int(batch_first)] == 1 and not bidirectional and len(params) == 4 * num_layers
    if x and is_one_frame and kind != "RNN" and params[0].notes.get("calls", 0) >= FEWEST_FRAMES:
        return _as_cells(b, x, int(batch_first), hx if kind == "LSTM" else [hx], params)
    packed = _packed(batch_sizes) if batch_sizes else None
    frames = packed.padded(b, data) if packed and data else b.move_axis(b.of(x), 3, int(batch_first), 0)
    lengths = b.cast(packed.lengths, np.int32) if packed else ""
    ways, starts = 1 + bidirectional, hx if isinstance(hx, list) else [hx]
    each = len(params) // (num_layers * ways)
    passes = [
        _Pass(kind, [p.array() for p in params[at : at + each]], has_biases) for at in range(0, len(params), each)
    ]
    settings = {name: value * ways if isinstance(value, list) else value for name, value in settings.items()}
    settings |= {"direction": "bidirectional"} if bidirectional else {}
    ends = []
    for first in range(0, len(passes), ways):
        layer = passes[first : first + ways]
        weights = (
            b.once((params[first * each], at), partial(b.constant, np.stack(arrays)))
            for at, arrays in enumerate(zip(*(one.fused() for one in layer), strict=True))
        )
        states = [b.of(start) if num_layers == 1 else b.slice(b.of(start), 0, first, first + ways) for start in starts]
        if projects := layer[0].projection is not None:
            projections = np.stack([one.projection.T for one in layer if one.projection is not None])
            states[0] = b.op("MatMul", states[0], b.like(np.linalg.pinv(projections.astype(np.float64))))
        inputs = [frames, *weights, lengths, *states]
        frames, *last = b.multi(kind, inputs, 1 + len(starts), hidden_size=layer[0].units, **settings)
        if projects:
            frames, last[0] = (b.op("MatMul", name, b.constant(projections)) for name in (frames, last[0]))
        width = ways * int(starts[0].shape[2])
        frames = (
            b.op("Reshape", b.transpose(frames, 0, 2, 1, 3), b.ints(0, 0, width))
            if bidirectional
            else b.squeeze(frames, 1)
        )
        ends.append(last)
    finals = [b.op("Concat", *names, axis=0) if num_layers > 1 else names[0] for names in zip(*ends, strict=True)]
    if not packed:
        return [b.move_axis(frames, 3, 0, int(batch_first)), *finals]
    outputs = packed.data(b, frames, [width])
    outputs.notes["has_zeros"] = True
    return [outputs, *finals]


class _Pass:
    """One direction of one layer.

    An LSTM that projects its output is a plain one with the projection folded into its recurrent weights.
    """

    def __init__(self, kind: str, arrays: list[Array], has_biases: bool) -> None:
        self._order, self._arrays = _GATES[kind], arrays
        self.units = len(arrays[0]) // len(self._order)
        self.projection = arrays[-1] if len(arrays) % 2 else None
        self._biases = arrays[2:4] if has_biases else [np.zeros(len(arrays[0]), arrays[0].dtype)] * 2

    def fused(self) -> list[Array]:
        kernel, recurrent = self._arrays[:2]
        if self.projection is not None:
            recurrent = (recurrent.astype(np.float64) @ self.projection).astype(kernel.dtype)
        return [
            self._reordered(kernel),
            self._reordered(recurrent),
            np.concatenate(list(map(self._reordered, self._biases))),
        ]

    def _reordered(self, array: Array) -> Array:
        return np.concatenate([array[gate * self.units :][: self.units] for gate in self._order])


RULES["gru"] = partial(_layers, "GRU", {"linear_before_reset": 1})
RULES["lstm"] = partial(_layers, "LSTM", {})
RULES["rnn_tanh"] = partial(_layers, "RNN", {"activations": ["Tanh"]})
RULES["rnn_relu"] = partial(_layers, "RNN", {"activations": ["Relu"]})


def _as_cells(b: Writer, x: Value, time_axis: int, starts: list[Value], params: list[Value]) -> list[Any]:
    """A layer that a loop calls for each frame is written out, since that is what can be rolled up."""
    frame, ends = b.named(b.squeeze(b.of(x), time_axis)), []
    for layer in range(len(params) // 4):
        states = [b.named(RULES["select"](b, start, 0, layer)) for start in starts]
        weights = params[4 * layer :][:4]
        ends.append(
            _lstm_cell(b, frame, states, *weights) if len(starts) == 2 else [_gru_cell(b, frame, states[0], *weights)]
        )
        frame = b.named(ends[-1][0])
    finals = [
        b.named(b.op("Concat", *(b.unsqueeze(name, 0) for name in names), axis=0), pieces=(0, dict(enumerate(names))))
        for names in zip(*ends, strict=True)
    ]
    return [b.unsqueeze(frame.name, time_axis), *finals]


def _gates(b: Writer, x: Value, weight: Value, bias: Value | None, count: int) -> list[str]:
    product, units = RULES["linear"](b, x, weight, bias), int(weight.shape[0]) // count
    return [b.slice(product, 1, at * units, (at + 1) * units) for at in range(count)]


@rule("gru_cell")
def _gru_cell(b: Writer, x: Value, hx: Value, w_ih: Value, w_hh: Value, b_ih: Value | None, b_hh: Value | None) -> str:
    f, entering, recalled = b.f, _gates(b, x, w_ih, b_ih, 3), _gates(b, hx, w_hh, b_hh, 3)
    reset, update = (f("Sigmoid", f("Add", entering[at], recalled[at])) for at in (0, 1))
    new = f("Tanh", f("Add", entering[2], f("Mul", reset, recalled[2])))
    return f("Add", new, f("Mul", update, f("Sub", b.of(hx), new)))


@rule("lstm_cell")
def _lstm_cell(
    b: Writer, x: Value, hx: list[Value], w_ih: Value, w_hh: Value, b_ih: Value | None, b_hh: Value | None
) -> list[str]:
    f, pairs = b.f, zip(_gates(b, x, w_ih, b_ih, 4), _gates(b, hx[0], w_hh, b_hh, 4), strict=True)
    admit, keep, new, show = (
        f(op, f("Add", *pair)) for op, pair in zip(("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), pairs, strict=True)
    )
    memory = f("Add", f("Mul", keep, b.of(hx[1])), f("Mul", admit, new))
    return [f("Mul", show, f("Tanh", memory)), memory]
