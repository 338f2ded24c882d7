"""How many live streams of a real model one core holds: 100 steps a second each, with a p99 under 10 ms.

    python -m benchmarks.live CHECKPOINT

The model must stream, and take one input of features. Each server is held to one core, and the client to another.
Every reply is compared with one long call in process.
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

import gruserve
from benchmarks.environments import run_quietly
from benchmarks.servers import Launcher, Server
from benchmarks.traffic import JsonSteps, ManySteps, Traffic
from benchmarks.workload import PERIOD, STREAMS, convert_command

INTERVAL_S = 0.01
LIMIT_US = 10_000
WARM_UP_STEPS = 30
TRIES = 3
PRECISION = 1.1


class RealModel:
    """What traffic needs of a workload. A trial is at most PERIOD steps long."""

    variant, takes_tokens = "", False

    def __init__(self, bundle: Path) -> None:
        model = gruserve.load(bundle, device="cpu")
        self.frames = (
            np.random.default_rng(0).normal(size=(STREAMS, PERIOD, model.inputs[0]["shape"][-1])).astype("<f4")
        )
        self._answers = np.concatenate(list(model.predict(self.frames).values()), -1)

    def answers(self, sessions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._answers[sessions % STREAMS, steps]


class Gateways(ManySteps):
    units = 16


def latency_us(server: Server, model: RealModel, kind: type[Traffic], lanes: int, percentile: int) -> float:
    """The connections are spread evenly over the interval."""
    traffic = kind(server, model, lanes)
    for number, lane in enumerate(traffic.lanes):
        lane.pace = INTERVAL_S * number / lanes, INTERVAL_S
    traffic.run(lambda lane, _: lane.count < WARM_UP_STEPS)
    traffic.run(lambda lane, _: lane.count < PERIOD and lane.latencies_s[-1] < 0.2)
    return float(np.percentile(traffic.latencies_us(), percentile))


def most_streams(server: Server, model: RealModel, kind: type[Traffic]) -> int:
    """Down from where the median gives way, since a server that batches may hold many streams and miss with few.

    A number is held if one of a few trials does, since the host of a virtual machine stalls it at times.
    """
    held, failed = 0, None
    while failed is None or failed > max(held + 1, held * PRECISION):
        lanes = max(4, 2 * held) if failed is None else (held + failed) // 2
        held, failed = (lanes, failed) if latency_us(server, model, kind, lanes, 50) < LIMIT_US else (held, lanes)
    while held and all(latency_us(server, model, kind, held, 99) >= LIMIT_US for _ in range(TRIES)):
        held = int(held / PRECISION)
    return held * kind.units


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("this needs two cores")
    doors = [("gruserve", Gateways), *((name, JsonSteps) for name in ("gruserve", "mosec", "Triton", "FastAPI"))]
    print("| Server | Live streams on one core |\n|---|--:|")
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        run_quietly(*convert_command(checkpoint, bundle := Path(scratch, "model")))
        model = RealModel(bundle)
        for name, kind in doors:
            with Launcher(Path(scratch), None) as launcher:
                os.sched_setaffinity(0, cores[:1])
                is_ours = name == "gruserve"
                server = launcher.gruserve(bundle) if is_ours else launcher.peer(name, bundle / "model.onnx", {})
                os.sched_setaffinity(0, cores[-1:])
                door = "HTTP JSON" if kind is JsonSteps else f"`WS /stream`, {kind.units} in a message"
                print(f"| {name}, {door} | {most_streams(server, model, kind)} |", flush=True)


if __name__ == "__main__":
    main()
