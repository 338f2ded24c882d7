"""The table: each row is a ratio of two figures from the same run, and most have a target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks import measures
from benchmarks.traffic import (
    GENERATED,
    BinaryPredictions,
    BulkPredictions,
    Generations,
    JsonPredictions,
    JsonSteps,
    ManySteps,
    NamedSteps,
    SocketSteps,
    TopSteps,
)
from benchmarks.workload import BULK_ROWS, PREDICT_FRAMES, SIZES, TOP, WINDOW

MAIN_SIZE = "2x128"
GPU_SIZE = "2x1024"
UNITS = {"cpu_us": "CPU-µs", "us": "µs", "ms": "ms", "mb": "MB", "bytes": "bytes"}


@dataclass(frozen=True)
class Measure:
    """One with `max_rounds` of 1 is taken before the others, while the server that it shares with them is fresh."""

    take: Callable[..., measures.Sample]
    arguments: tuple[Any, ...] = ()
    max_rounds: int = 1000

    def figure(self, label: str, name: str = "cpu_us") -> "Figure":
        return Figure(self, label, name)


@dataclass(frozen=True)
class Figure:
    measure: Measure
    label: str
    name: str

    @property
    def unit(self) -> str:
        return next(unit for suffix, unit in UNITS.items() if self.name.endswith(suffix))


@dataclass(frozen=True)
class Row:
    """`target` is the highest ratio that is good enough. `chart` names the panel that shows the two figures.

    other_sizes: those at which a whole run repeats it, each with its target.
    """

    group: str
    title: str
    ours: Figure
    against: Figure
    target: float | None = None
    other_sizes: dict[str, float] = field(default_factory=dict)
    chart: str | None = None


def served(server: str, *traffic: Any, label: str = "", name: str = "cpu_us") -> Figure:
    return Measure(measures.served, (server, *traffic)).figure(label or server, name)


def step_rows() -> list[Row]:
    chart, rows = "One step of a stream with scalers, among 64 sessions", []
    bare, many = served("gruserve", JsonSteps, 64, label="bare"), served("gruserve", ManySteps, 1, label="bare")
    scaled = served("gruserve, scalers", JsonSteps, 64, label="gruserve, HTTP JSON")
    for peer, target in (("Triton", 1 / 2), ("mosec", 1 / 2), ("FastAPI", 1 / 4)):
        against = served(f"{peer}, scalers", JsonSteps, 64, label=f"{peer}, HTTP JSON")
        rows.append(Row("step", "HTTP JSON step with scalers", scaled, against, target, chart=chart))
    mosec, engine = served("mosec", JsonSteps, 64), Measure(measures.bare_engine, (64, 1)).figure("the bare engine")
    crowded, triton = (served(name, JsonSteps, 256) for name in ("gruserve", "Triton"))
    many_scaled = served("gruserve, scalers", ManySteps, 1, label="gruserve, WS /stream")
    labelled, tokens = (
        served(f"gruserve, {v}", JsonSteps, 64, label="without") for v in ("tokens and labels", "tokens")
    )
    windows, whole = served("gruserve, a window", ManySteps, 1), Measure(measures.bare_engine, (64, WINDOW))
    over_grpc = (Measure(measures.over_grpc, (name,)).figure(name) for name in ("gruserve", "Triton"))
    return [
        *rows,
        Row("mosec", "HTTP JSON step", bare, mosec, 0.5, {"1x32": 0.5, "2x512": 0.8}),
        Row("step256", "HTTP JSON step, 256 sessions", crowded, triton, 1 / 2),
        Row("grpc", "Step over `ModelStreamInfer`", *over_grpc, 0.8),
        Row("websocket", "WebSocket binary step", served("gruserve", SocketSteps, 64), mosec, 1),
        Row("stream", "`WS /stream` step, 64 in a message", many, engine, 1.4, {"1x32": 4, "2x512": 1.4}),
        Row("scalers", "HTTP JSON step with scalers", scaled, bare, 1.15),
        Row("scalers", "The same, with frames by name", served("gruserve, scalers", NamedSteps, 64), bare, 1.4),
        Row("scalers", "`WS /stream` step with scalers", many_scaled, many, 1.15),
        Row("labels", "HTTP JSON step of a token, with labels", labelled, tokens, 1.2),
        Row("window", f"`WS /stream` step with a window of {WINDOW}", windows, whole.figure("the bare engine"), 1.15),
    ]


def generation_rows() -> list[Row]:
    frame, scores = (
        Measure(measures.bare_engine, (64, 1, v)).figure("the bare engine") for v in ("characters", "items")
    )
    best, sampled = (served("gruserve, characters", Generations, 64, among) for among in (1, TOP))
    lone = (Measure(measures.lone_text, (by,)).figure(by, "wall_ms") for by in ("the server", "the client's loop"))
    return [
        Row("generate", "A generated token, with 64 callers", best, frame, 2),
        Row("generate", f"The same, sampled with `top_k` of {TOP}", sampled, frame, 2),
        Row("generate", f"{GENERATED} tokens for a lone caller", *lone, 1 / 5),
        Row(
            "top",
            f"Step with `top` of {TOP}, among 50,000 classes",
            served("gruserve, items", TopSteps, 64),
            scores,
            1.3,
        ),
    ]


def predict_rows() -> list[Row]:
    chart = f"One prediction of {PREDICT_FRAMES} frames, with 32 clients"
    ours = served("gruserve", JsonPredictions, 32, label="gruserve, JSON")
    binary = served("gruserve", BinaryPredictions, 32, label="gruserve, binary")
    engine = Measure(measures.bare_engine, (32, PREDICT_FRAMES)).figure("the bare engine")
    rows = []
    for peer, target in (("mosec", 1), ("Triton", 1), ("FastAPI", None)):
        against = served(peer, JsonPredictions, 32, label=f"{peer}, JSON")
        rows.append(Row("predict", "`/predict` in JSON", ours, against, target, chart=chart))
    return [*rows, Row("binary", "`/predict` with a binary body", binary, engine, 1.2, chart=chart)]


def latency_rows() -> list[Row]:
    ours, fastapi = (served(server, JsonSteps, 1, name="median_us") for server in ("gruserve", "FastAPI"))
    rows = [Row("lone", "Median latency of a lone session", ours, fastapi, 0.5)]
    beside = Measure(measures.beside_a_long_prediction, max_rounds=3)
    for title, name, target in (("p99", "p99_us", 5), ("Worst", "worst_us", None)):
        without = served("gruserve", JsonSteps, 64, label="without it", name=name)
        title += " latency of steps during a 100,000-frame `/predict`"
        rows.append(Row("long", title, beside.figure("", name), without, target))
    return rows


def redis_rows() -> list[Row]:
    steps, memory = Measure(measures.on_redis), Measure(measures.redis_memory, max_rounds=1)
    in_memory, state = served("gruserve", JsonSteps, 64, label="in memory"), memory.figure("the state", "state_bytes")
    many = (served(name, ManySteps, 1, label="in memory") for name in ("gruserve on Redis", "gruserve"))
    sharded, waiting = (served(f"gruserve on a cluster{wait}", JsonSteps, 64) for wait in ("", " with replicas"))
    return [
        Row("redis", "Step on the Redis store", steps.figure(""), in_memory, 3),
        Row("redis", "The same, with Redis's own CPU", steps.figure("", "both_cpu_us"), in_memory),
        Row("cluster", "Step on a cluster of three primaries", sharded, steps.figure("on one Redis"), 1.3),
        Row("cluster", "The same, with `--store-replicas 1`", waiting, steps.figure("on one Redis"), 1.5),
        Row("redis-stream", "`WS /stream` step on Redis", *many, 2),
        Row("redis-size", "Redis's memory for a session", memory.figure("", "session_bytes"), state),
        Row("redis-size", "Redis's network traffic for a step", steps.figure("", "network_bytes"), state),
    ]


def memory_rows() -> list[Row]:
    def own_limit(
        group: str, title: str, measure: Measure, name: str, limit: tuple[str, str], target: float = 1
    ) -> Row:
        return Row(group, title, measure.figure("", name), measure.figure(*limit), target)

    many, few = (Measure(measures.among, (sessions,)) for sessions in (100_000, 1000))
    idle = Measure(measures.idle_sessions, (100_000,), 1)
    million, demo, peak = (
        Measure(take, max_rounds=1)
        for take in (measures.a_million_steps, measures.demo_memory, measures.conversion_peak)
    )
    return [
        Row("crowd", "Step among 100,000 live sessions", many.figure(""), few.figure("among 1,000"), 1.2),
        own_limit(
            "idle", "Memory of an idle session", idle, "session_bytes", ("twice its state + 1 KiB", "allowed_bytes")
        ),
        own_limit("flat", "Memory after a million steps", million, "after_mb", ("before them", "before_mb"), 1.02),
        own_limit("demo", "Memory of the demo server", demo, "resident_mb", ("the aim", "allowed_mb")),
        own_limit(
            "peak",
            "Peak memory of converting a 205 MB embedding",
            peak,
            "peak_mb",
            ("200 MB + 4 × weights", "allowed_mb"),
        ),
    ]


def keras_rows() -> list[Row]:
    rows = []
    for frames, title, target in ((1, "1 frame", 1 / 2), (100, "100 frames", 1 / 3)):
        ours, keras = (Measure(measures.one_row, (by, frames)) for by in ("gruserve", "Keras"))
        rows.append(
            Row("graph", f"`model.onnx`, one row of {title}", ours.figure(""), keras.figure("Keras's export"), target)
        )
    ours, keras = (Measure(measures.conversion, (by,), 2).figure(by, "wall_ms") for by in ("gruserve", "Keras"))
    return [*rows, Row("convert", "Converting a Keras file", ours, keras, 1 / 5)]


def source_rows() -> list[Row]:
    """The same weights, converted from other sources."""
    rows = []
    sources = {"Keras's export": "export", "PyTorch's nn.GRU": "pytorch", "PyTorch's GRUCell": "pytorch"}
    for source, group in sources.items():
        for title, *traffic in (("HTTP JSON step", JsonSteps, 64), ("binary `/predict`", BinaryPredictions, 32)):
            saved = served("gruserve with Keras's file", *traffic, label="from the `.keras` file")
            rows.append(Row(group, f"From {source}: {title}", served(f"gruserve with {source}", *traffic), saved, 1.1))
    ours, plain = (served(name, JsonSteps, 64) for name in ("gruserve with PyTorch's nn.GRU", "PyTorch behind FastAPI"))
    return [*rows, Row("pytorch", "From PyTorch's nn.GRU: HTTP JSON step", ours, plain, 1 / 4)]


def gpu_rows() -> list[Row]:
    """By the clock on the wall, since a server's CPU time leaves out its GPU's."""
    bulk = served("gruserve", BulkPredictions, 1, name="median_us")
    pytorch = Measure(measures.pytorch).figure("PyTorch's GRU", "median_us")
    lanes = 1024 // ManySteps.units
    steps, on_cpu = (served(name, ManySteps, lanes, name="wall_us") for name in ("gruserve", "gruserve on the CPU"))
    return [
        Row("gpu", f"Binary `/predict` of {BULK_ROWS} rows of {PREDICT_FRAMES} frames", bulk, pytorch, 1.3),
        Row("gpu", "`WS /stream` step, among 1,024 sessions", steps, on_cpu, 1 / 5),
    ]


ROWS = [*step_rows(), *generation_rows(), *predict_rows(), *latency_rows(), *redis_rows(), *memory_rows()]
ROWS += [*keras_rows(), *source_rows()]
GPU_ROWS = gpu_rows()
GROUPS = list(dict.fromkeys(row.group for row in ROWS + GPU_ROWS))


def plan(groups: list[str] | None, sizes: list[str] | None, has_gpu: bool) -> dict[str, list[Row]]:
    """The rows to measure at each size."""

    def at(size: str, rows: list[Row]) -> list[Row]:
        return [replace(row, target=row.other_sizes.get(size, row.target)) for row in rows]

    if groups is None:
        whole = {size: at(size, [row for row in ROWS if size in row.other_sizes]) for size in SIZES}
        whole |= {MAIN_SIZE: ROWS, GPU_SIZE: GPU_ROWS}
        return {size: whole[size] for size in sizes or SIZES if sizes or has_gpu or size != GPU_SIZE}
    usual, for_gpu = ([row for row in rows if row.group in groups] for rows in (ROWS, GPU_ROWS))
    chosen = dict.fromkeys(sizes, usual + for_gpu) if sizes else {MAIN_SIZE: usual, GPU_SIZE: for_gpu}
    return {size: at(size, rows) for size, rows in chosen.items() if rows}
