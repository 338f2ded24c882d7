"""How long a run takes, which decides what is batched, what leaves the event loop, and how long work is sliced."""

import time
from dataclasses import dataclass

import numpy as np

from gruserve.bundle import Array, Manifest, Signature
from gruserve.bundle.laws import Run
from gruserve.engine.probes import Probe

CALL_S = {"onnx": 20e-6, "savedmodel": 1e-3}
FRAME_S = {"onnx": 0.5e-6, "savedmodel": 100e-6}
WEIGHT_S = 3e-11
# Reading the weights for a frame costs as much as multiplying this many rows by them.
WEIGHT_READ_ROWS = 2
MEASURED_ROWS = 256
# It also keeps a call below the 65,535 frames that cuDNN takes.
LEAST_GPU_FRAME_S = 10e-6
TIMED_RUNS = 3
LONG_ENOUGH_S = 0.1


@dataclass(frozen=True)
class Costs:
    """Long work is cut into slices of about `slice_s`, and of at most `slice_rows` where it is cut along time."""

    call_s: float
    row_s: float
    frame_s: float
    row_frame_s: float
    slice_s: float = 0.025
    slice_rows: int = 64

    def seconds(self, rows: int, frames: int) -> float:
        return self.call_s + rows * self.row_s + frames * (self.frame_s + rows * self.row_frame_s)


def estimate_on_cpu(run: Run, probe: Probe, manifest: Manifest) -> Costs:
    """Weights understate the work of a convolution, a scan or an inner sequence; the probes' CPU time shows it."""

    def costs(row_frame_s: float) -> Costs:
        frame_s = FRAME_S[manifest.runtime] + WEIGHT_READ_ROWS * row_frame_s
        return Costs(CALL_S[manifest.runtime], 0, frame_s, row_frame_s)

    by_weights, start_s = costs(WEIGHT_S * manifest.weights_per_frame), time.thread_time()
    run(probe.feeds)
    # Halved, because a second run is still a cold one.
    unexplained_s = (time.thread_time() - start_s) / 2 - by_weights.seconds(probe.rows, probe.frames)
    return costs(by_weights.row_frame_s + max(0.0, unexplained_s) / (probe.frames * (probe.rows + WEIGHT_READ_ROWS)))


def measure_on_gpu(run: Run, probe: Probe, signature: Signature) -> Costs:
    """From one row and many, for one frame and for the probes' length. Weights say little where rows run at once."""

    def line(rows: int) -> tuple[float, float]:
        whole_s = time_run(run, probe, resized(probe, signature, rows, probe.frames))
        if probe.frames == 1 or not signature.streams:
            return (whole_s, 0) if probe.frames == 1 else (0, whole_s / probe.frames)
        step_s = time_run(run, probe, resized(probe, signature, rows, 1))
        return step_s, (whole_s - step_s) / (probe.frames - 1)

    one, many = line(1), line(MEASURED_ROWS)
    row_s, row_frame_s = (max(0.0, b - a) / (MEASURED_ROWS - 1) for a, b in zip(one, many, strict=True))
    # Other threads' runs go on beside a slice, and a narrow one would leave most of the GPU idle.
    return Costs(one[0], row_s, max(one[1], LEAST_GPU_FRAME_S), row_frame_s, slice_s=0.2, slice_rows=1024)


def time_run(run: Run, probe: Probe, feeds: dict[str, Array]) -> float:
    """The best of a few runs. The probes run in between: shapes vary in service, and a convolution plans for each."""
    times: list[float] = []
    while len(times) < TIMED_RUNS and sum(times[1:]) < LONG_ENOUGH_S:
        start_s = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start_s)
        run(probe.feeds)
    return min(times)


def resized(probe: Probe, signature: Signature, rows: int, frames: int) -> dict[str, Array]:
    """The probes with rows and frames repeated or left out, in their order, along the axes that are free."""
    feeds = dict(probe.feeds)
    has_rows = any(tensor.batch_axis is not None for tensor in signature.inputs)
    for tensor in signature.inputs + signature.state:
        for axis, length in (tensor.batch_axis if has_rows else None, rows), (tensor.time_axis, frames):
            if axis is not None:
                feed = feeds[tensor.name]
                feeds[tensor.name] = feed.take(np.arange(length) * feed.shape[axis] // length, axis)
    return feeds
