"""Starts gruserve and its peers on one model, interleaves them, and writes a table and a chart."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

# The threads of NumPy's BLAS would go on spinning after each check, in the time of the next measure.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from benchmarks import report
from benchmarks.measures import Bench, Sample
from benchmarks.rows import GPU_SIZE, GROUPS, MAIN_SIZE, Measure, Row, plan
from benchmarks.servers import Launcher
from benchmarks.workload import SIZES, Workload
from gruserve.engine.device import Device, choose_device
from gruserve.engine.memory import keep_working_memory
from gruserve.errors import Refusal

CHECKOUT = Path(__file__).parents[1]
MAX_ROUNDS_OF_OTHER_SIZES = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=GROUPS, metavar="ROW", help=f"any of: {', '.join(GROUPS)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, help=f"with --rows: {MAIN_SIZE}, or {GPU_SIZE} for gpu")
    parser.add_argument("--device", default="cpu", help="cpu or cuda[:N], for every server")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of load in each round, for each server")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "build" / "benchmarks")
    parser.add_argument("--publish", action="store_true", help="also put the table and the chart in docs/")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    if arguments.publish and (arguments.rows or arguments.sizes):
        parser.error("--publish needs a whole run; leave out --rows and --sizes")
    if sys.platform != "linux":
        parser.error("the benchmark reads /proc and runs Triton, so it needs Linux")
    return arguments


def take_samples(size: str, rows: list[Row], device: Device, rounds: int, seconds: float) -> report.Results:
    figures = [figure for row in rows for figure in (row.ours, row.against)]
    samples: dict[Measure, list[Sample]] = {figure.measure: [] for figure in figures}
    order = sorted(samples, key=lambda measure: measure.max_rounds > 1)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch, Launcher(Path(scratch), device.gpu) as launcher:
        bench = Bench(Workload(size, Path(scratch)), launcher, device, seconds)
        for number in range(rounds):
            print(f"{SIZES[size]}: round {number + 1} of {rounds}", file=sys.stderr)
            # Back and forth, so that a machine that drifts favours no one.
            for measure in reversed(order) if number % 2 else order:
                if number < measure.max_rounds:
                    samples[measure].append(measure.take(bench, *measure.arguments))
    return report.Results(size, rows, samples)


def main() -> None:
    arguments = parse_arguments()
    # The servers are in sessions of their own, and only our unwinding stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        device = Device(choose_device(arguments.device).gpu)
    except Refusal as error:
        sys.exit(str(error))
    # The bare engine runs in this process, and must have what it has in the server.
    keep_working_memory()
    arguments.output.mkdir(parents=True, exist_ok=True)
    chart = arguments.output / "benchmarks.svg"
    chart.unlink(missing_ok=True)
    parts = [report.describe_run(device, arguments.seconds)]
    for size, rows in plan(arguments.rows, arguments.sizes, device.gpu is not None).items():
        rounds = arguments.rounds if size == MAIN_SIZE else min(arguments.rounds, MAX_ROUNDS_OF_OTHER_SIZES)
        results = take_samples(size, rows, device, rounds, arguments.seconds)
        print(table := report.table(results), end="\n\n", flush=True)
        if not chart.exists() and report.draw(results, chart):
            parts.append(f"![Server CPU for a step and for a prediction]({chart.name})")
        parts.append(table)
    text = "\n\n".join(parts) + "\n"
    (arguments.output / "benchmarks.md").write_text(text)
    if arguments.publish:
        report.publish(text, CHECKOUT / "docs" / "benchmarks.md")
        shutil.copy(chart, CHECKOUT / "docs")
    print(f"Written to {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
