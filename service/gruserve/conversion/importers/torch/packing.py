"""Lets a module that packs its sequences batch and stream, where the padding behind the longest row doesn't count."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from gruserve.bundle import ONNX_GRAPH, Array, Signature
from gruserve.bundle.closeness import FLOAT32_BOUND
from gruserve.bundle.laws import Predict, Runs
from gruserve.conversion.graph.program import Program
from gruserve.conversion.importers.onnx.graph_runner import agree
from gruserve.conversion.importers.torch.aten.translation import Translated
from gruserve.conversion.importers.torch.calling import Flat
from gruserve.conversion.verify.written import open_written

_OUT_OF_ORDER = (2, 0, 3, 1)


def beside_a_full_row(flat: Flat, translated: Translated) -> Predict:
    """The module, as it answers when the batch has a row with no padding. That is what the simplified graph gives."""
    lengths, axes = translated.lengths, translated.row_axes

    def run(arrays: list[Array]) -> list[Array]:
        given = dict(zip(flat.inputs, arrays, strict=True))
        longer = {
            name: x.take([0, *range(x.shape[axes[name]])], axes[name]) for name, x in given.items() if name in axes
        }
        for name, (counted, time_axis) in lengths.items():
            longer[name][0] = given[counted].shape[time_axis]
        results = zip(translated.model.graph.output, flat.run(list((given | longer).values())), strict=True)
        return [np.delete(y, 0, axes[output.name]) for output, y in results]

    return run if lengths else flat.run


def with_lengths(flat: Flat, program: Program, translated: Translated) -> Program | None:
    """The simplified program, if it gives the module's own answers on rows that are all short, in any order.

    It may do so only once the padding is cut off. Its signature then says that, and a server does it.
    """
    signature, lengths = program.signature, translated.lengths
    if not (program.draw and signature.batches and any(x.time_axis is not None for x in signature.inputs)):
        return None
    drawn = program.draw(len(_OUT_OF_ORDER), 11 + max(x.min_frames for x in signature.inputs))
    padded = _along("time", signature, drawn, lambda x, axis: np.concatenate([x, np.zeros_like(x)], axis))
    shuffled = _along("batch", signature, padded, lambda x, axis: x.take(_OUT_OF_ORDER, axis))
    given = next((each for each in (shuffled, padded) if flat.accepts(list(map(torch.tensor, each)))), drawn)
    longest = max((int(x.max()) for name, x in zip(flat.inputs, given, strict=True) if name in lengths), default=0)
    cut = _along("time", signature, given, lambda x, axis: x.take(range(longest), axis))
    with tempfile.TemporaryDirectory(prefix="gruserve-") as folder:
        program.write(Path(folder))
        run, wanted = Runs(signature, open_written(Path(folder, ONNX_GRAPH), signature)).whole, flat.run(given)
        is_right = agree(run(given), wanted, 10 * FLOAT32_BOUND)
        if not is_right and not (longest and agree(run(cut), wanted, 10 * FLOAT32_BOUND)):
            return None
    inputs = tuple(
        msgspec.structs.replace(x, counts=lengths[x.name][0], cuts=not is_right) if x.name in lengths else x
        for x in signature.inputs
    )
    return replace(program, signature=msgspec.structs.replace(signature, inputs=inputs))


def _along(
    kind: str, signature: Signature, arrays: Sequence[Array], change: Callable[[Array, int], Array]
) -> list[Array]:
    pairs = zip(signature.inputs, arrays, strict=True)
    return [change(x, tensor.shape.index(kind)) if kind in tensor.shape else x for tensor, x in pairs]
