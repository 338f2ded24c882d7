"""Adds up the metrics of several workers, each of which keeps its latest in a file of a shared folder."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

# A worker that has written nothing for so long has ended. What it counted still counts.
ENDED_AFTER_S = 5.0
# Every worker gives the whole of these.
NOT_ADDED = ("gruserve_live_sessions", "gruserve_model_info", "gruserve_model_error", "process_start", "process_max")


class WorkerMetrics(Collector):
    def __init__(self, folder: Path) -> None:
        self._file = folder / f"{os.getpid()}-{time.time_ns()}.metrics"

    def publish(self, own: bytes) -> None:
        (draft := self._file.with_suffix(".draft")).write_bytes(own)
        draft.replace(self._file)

    def render(self, own: bytes) -> bytes:
        """Only from files, so that no count goes down when another worker answers the next scrape."""
        self.publish(own)
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        values: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
        for file in sorted(self._file.parent.glob("*.metrics")):
            has_ended = time.time() - file.stat().st_mtime > ENDED_AFTER_S
            for family in text_string_to_metric_families(file.read_text("utf-8")):
                if family.type == "gauge" and has_ended:
                    continue
                families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                own = values.setdefault(family.name, {})
                for name, labels, value, *_ in family.samples:
                    so_far = own.get(key := (name, tuple(labels.items())), 0)
                    own[key] = max(so_far, value) if name.startswith(NOT_ADDED) else so_far + value
        for name, family in families.items():
            for (sample, pairs), value in values[name].items():
                family.add_sample(sample, dict(pairs), value)
            yield family
