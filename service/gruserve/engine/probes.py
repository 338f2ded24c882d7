"""Replays the inputs that a bundle carries, and compares the results with those recorded at conversion."""

from dataclasses import dataclass

import numpy as np

from gruserve.bundle import PROBES, Array, Bundle, Signature, Tensor
from gruserve.bundle.closeness import difference
from gruserve.bundle.laws import Run, zero_state


@dataclass(frozen=True)
class Probe:
    feeds: dict[str, Array]
    outputs: list[Array]
    rows: int
    frames: int


def read_probe(bundle: Bundle) -> Probe:
    signature = bundle.manifest.signature
    with (bundle.folder / PROBES).open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{PROBES} is not an archive of arrays")
        file.seek(0)
        with np.load(file, allow_pickle=False) as arrays:
            feeds = {tensor.name: arrays[f"in{number}"] for number, tensor in enumerate(signature.inputs)}
            outputs = [arrays[f"out{number}"] for number in range(len(signature.outputs))]
    lengths: dict[int | str, int] = {}
    for tensor in signature.inputs:
        feed = feeds[tensor.name]
        _check_declared(tensor, feed)
        if not feed.size:
            raise ValueError(f"{PROBES} has no values for {tensor.name!r}")
        lengths.update(zip(tensor.shape, feed.shape, strict=True))
    rows = lengths.get("batch", 1)
    return Probe(feeds | zero_state(signature, rows), outputs, rows, lengths.get("time", 1))


def replay(probe: Probe, run: Run, signature: Signature, tolerance: float) -> None:
    results = run(probe.feeds)
    for tensor, result in zip(signature.outputs + signature.state, results, strict=True):
        _check_declared(tensor, result)
    for tensor, result, expected in zip(signature.outputs, results, probe.outputs, strict=False):
        if result.shape != expected.shape:
            raise ValueError(f"its probes give {tensor.name!r} the shape {result.shape}, not {expected.shape}")
        if (found := difference([result], [expected])) > tolerance:
            raise ValueError(f"on its probes, {tensor.name!r} is off by {found:.3g}, where {tolerance:.3g} is allowed")


def _check_declared(tensor: Tensor, array: Array) -> None:
    fits = array.ndim == len(tensor.shape) and all(
        isinstance(axis, str) or axis == length for axis, length in zip(tensor.shape, array.shape, strict=True)
    )
    if not fits or array.dtype != tensor.dtype:
        raise ValueError(
            f"its manifest says that {tensor.name!r} is {tensor.dtype} {list(tensor.shape)}, "
            f"but on its probes it is {array.dtype} {list(array.shape)}"
        )
