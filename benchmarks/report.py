"""Turns the samples into a table and a chart."""

import json
import platform
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from benchmarks.environments import PACKAGES, PROGRAMS, python_for, run_quietly
from benchmarks.measures import Sample
from benchmarks.rows import Figure, Measure, Row
from benchmarks.workload import SIZES
from gruserve.engine.cpus import allowed_cpus
from gruserve.engine.device import Device

RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.S)


@dataclass(frozen=True)
class Results:
    size: str
    rows: list[Row]
    samples: dict[Measure, list[Sample]]

    def values(self, figure: Figure) -> list[float]:
        return [sample[figure.name] for sample in self.samples[figure.measure]]

    def median(self, figure: Figure) -> float:
        return statistics.median(self.values(figure))


def describe_run(device: Device, seconds: float) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{allowed_cpus()} CPUs ({named[1] if named else platform.machine()}), shared with the client"
    if device.gpu is not None:
        gpu = run_quietly("nvidia-smi", f"--id={device.gpu}", "--query-gpu=name", "--format=csv,noheader")
        hardware += f", and one {gpu.strip()}"
    peers = ", ".join(PACKAGES[peer][0].replace("==", " ") for peer in ("mosec", "Triton"))
    return (
        f"Measured on {hardware}, in rounds of {seconds:g} s.\n"
        f"Python {platform.python_version()}, onnxruntime {onnxruntime.__version__}, {peers}."
    )


def table(results: Results) -> str:
    rounds = max(map(len, results.samples.values()))
    title = SIZES[results.size]
    lines = [
        f"### {title[0].upper()}{title[1:]}, {rounds} round{'s' * (rounds > 1)}\n",
        "| Measure | gruserve | Against | Ratio | Range of rounds | Target |",
        "|---|--:|---|--:|--:|---|",
    ]
    for row in results.rows:
        ours, against = results.median(row.ours), results.median(row.against)
        ratios = [a / b for a, b in zip(results.values(row.ours), results.values(row.against), strict=False)]
        cells = [
            row.title,
            f"{_number(ours)} {row.ours.unit}",
            f"{row.against.label}: {_number(against)}",
            f"{ours / against:.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "",
            ""
            if row.target is None
            else f"{row.target:.3g}: {'met' if ours / against <= row.target else '**missed**'}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: Results, file: Path) -> bool:
    """Whether there was anything to draw."""
    panels: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row in results.rows:
        if row.chart:
            for figure in (row.ours, row.against):
                panels[f"{row.chart}: {SIZES[results.size]}"][figure.label] = results.median(figure)
    if panels:
        run_quietly(python_for("chart"), PROGRAMS / "chart.py", json.dumps(panels), file)
    return bool(panels)


def publish(text: str, page: Path) -> None:
    page.write_text(RESULTS.sub(lambda _: text, page.read_text()))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
