"""Decides, by trying both, for which steps a bundle's graph of one frame takes the place of its main one."""

import logging
import sys
from itertools import takewhile
from time import perf_counter

from gruserve.bundle import STEP_GRAPH, Array, Manifest
from gruserve.bundle.closeness import difference
from gruserve.bundle.laws import Run
from gruserve.engine.costs import resized
from gruserve.engine.probes import Probe
from gruserve.engine.runner import Runner, brief

TRIAL_ROWS = (64, 8, 1)
TRIALS = 5
CHECKED_FRAMES = 32
NEVER = sys.maxsize

log = logging.getLogger("gruserve.engine")


def with_one_frame_graph(runner: Runner, probe: Probe, manifest: Manifest) -> Run:
    if runner.open_one_frame is None:
        return runner.run
    signature, main = manifest.signature, runner.run
    try:
        plain = runner.open_one_frame()
        _check(plain, main, probe, manifest)
    except Exception as error:  # The runtime's errors share no other base.
        log.warning("%s of version %s is not used: %s", STEP_GRAPH, manifest.version, brief(error))
        return main
    won = takewhile(lambda rows: _is_quicker(plain, main, resized(probe, signature, rows, 1)), TRIAL_ROWS)
    if (least_rows := min(won, default=NEVER)) == NEVER:
        return main
    timed = [(t.name, t.batch_axis or 0, t.time_axis) for t in signature.inputs if t.time_axis is not None]

    def run(feeds: dict[str, Array]) -> list[Array]:
        for name, batch_axis, time_axis in timed:
            if (shape := feeds[name].shape)[time_axis] != 1 or shape[batch_axis] < least_rows:
                return main(feeds)
        return plain(feeds)

    return run


def _check(plain: Run, main: Run, probe: Probe, manifest: Manifest) -> None:
    """Frame by frame through the probes, with the outputs and the state."""
    signature, feeds = manifest.signature, dict(probe.feeds)
    timed = {tensor.name: tensor.time_axis for tensor in signature.inputs if tensor.time_axis is not None}
    for frame in range(min(probe.frames, CHECKED_FRAMES)):
        feeds |= {name: probe.feeds[name].take([frame], axis, mode="wrap") for name, axis in timed.items()}
        expected = main(feeds)
        if (found := difference(plain(feeds), expected)) > manifest.tolerance:
            raise ValueError(f"on the probes, it is off by {found:.3g}")
        feeds.update(zip((t.name for t in signature.state), expected[len(signature.outputs) :], strict=True))


def _is_quicker(one: Run, other: Run, feeds: dict[str, Array]) -> bool:
    """In turns, so that a busy moment is no disadvantage. Each runs twice, since the other has cleared the cache."""

    def seconds(run: Run) -> float:
        run(feeds)
        start_s = perf_counter()
        run(feeds)
        return perf_counter() - start_s

    ours, theirs = zip(*((seconds(one), seconds(other)) for _ in range(TRIALS)), strict=True)
    return bool(min(ours) < min(theirs))
