"""A window that slides over the middle axes of [batch, *axes, channels]: what convolution and pooling share."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.graph.calls import LayerCall
from gruserve.conversion.graph.core import Digested
from gruserve.conversion.graph.frames import streamed, with_history
from gruserve.conversion.graph.lowering import LooksAhead, Lowering, Wire
from gruserve.conversion.graph.shapes import BATCH, Dim, Length, TensorType, windowed
from gruserve.conversion.onnx.edit import END
from gruserve.errors import Unsupported

MAX_TAPS = 2**16


class Window(Digested, digest_name="Window"):
    """`padding` is "valid", "same" or "causal"."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True)]

    def lengths(self, x: TensorType) -> list[Dim]:
        if x.rank != self.rank + 2 or x.shape[0] is not BATCH:
            raise Unsupported(f"it takes a batch of {self.rank + 1} axes, but is given {x.shape}")
        if np.prod(self.spans, dtype=float) > MAX_TAPS:
            raise Unsupported(f"its window is wider than the limit of {MAX_TAPS}")
        spans = self.spans if self.padding == "valid" else [1] * self.rank
        return list(map(windowed, x.shape[1:-1], spans, self.strides))

    def _offsets(self) -> Iterator[tuple[tuple[int, ...], list[slice]]]:
        for position in product(*map(range, self.sizes)):
            starts = [index * dilation for index, dilation in zip(position, self.dilations, strict=True)]
            parts = zip(starts, self.spans, self.strides, strict=True)
            yield position, [slice(start, start + 1 - span or None, stride) for start, span, stride in parts]

    def taps(self, x: Array, fill: float = 0.0) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each position in the window, what it sees in all the windows."""
        widths = []
        for length, span, stride in zip(x.shape[1:-1], self.spans, self.strides, strict=True):
            total = max(span - 1 - (length - 1) % stride, 0)
            widths.append(
                {"valid": (0, 0), "causal": (span - 1, 0), "same": (total // 2, total - total // 2)}[self.padding]
            )
        padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
        return ((position, padded[:, *parts]) for position, parts in self._offsets())

    def lower_taps(self, b: Lowering, padded: str) -> Iterator[tuple[tuple[int, ...], str]]:
        for position, parts in self._offsets():
            bounds = ([part.start for part in parts], [part.stop or END for part in parts])
            axes = range(1, self.rank + 1)
            yield position, b.op("Slice", padded, *(b.ints(*ints) for ints in (*bounds, axes, self.strides)))

    def lower_padding(self, b: Lowering, x: Wire, fill: float = 0.0) -> str:
        """x with its history and padding, so that only valid windows remain to be taken."""
        frames = x.name
        befores, afters = [b.ints(0)] * (self.rank + 2), [b.ints(0)] * (self.rank + 2)
        for axis, span, stride in zip(range(1, self.rank + 1), self.spans, self.strides, strict=True):
            if streamed(b, x.type.shape[axis]):
                if self.padding == "same" and span > 1:
                    raise LooksAhead("has 'same' padding, so it reads future frames")
                result = b.result_types[0].shape[axis]
                assert isinstance(result, Length)
                if span > 1 or stride > 1:
                    frames = with_history(b, x, result, span, stride, span - 1 if self.padding == "causal" else 0)
            elif self.padding == "causal":
                befores[axis] = b.ints(span - 1)
            elif self.padding == "same":
                total = b.ints(span - 1)
                if stride > 1:
                    spare = b.op("Mod", b.op("Sub", b.size(x.name, axis), b.ints(1)), b.ints(stride))
                    total = b.op("Max", b.op("Sub", total, spare), b.ints(0))
                befores[axis] = b.op("Div", total, b.ints(2))
                afters[axis] = b.op("Sub", total, befores[axis])
        if set(befores + afters) == {b.ints(0)}:
            return frames
        return b.op("Pad", frames, b.op("Concat", *befores, *afters, axis=0), b.constant(fill, x.type.dtype))

    def lower_native(self, b: Lowering, op_type: str, padded: str, *weights: str, **attributes: object) -> str:
        """An ONNX window operator, which wants the channels first."""
        x = b.transpose(padded, 0, self.rank + 1, *range(1, self.rank + 1))
        y = b.op(op_type, x, *weights, kernel_shape=self.sizes, strides=self.strides, **attributes)
        return b.transpose(y, 0, *range(2, self.rank + 2), 1)


def read_padding(call: LayerCall) -> str:
    return str(call.config.choice("padding", "border_mode", of=("valid", "same", "causal")))
