"""Each measure takes one sample of a few named figures. Servers start when they are first needed."""

import shutil
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeAlias

import httpx
import numpy as np
import redis
import tritonclient.grpc as triton

from benchmarks.environments import PROGRAMS, run_quietly
from benchmarks.servers import HOST, Launcher, Server
from benchmarks.traffic import GENERATED, JsonSteps, LongPrediction, ManySteps, SocketSteps, Traffic, id_blocks
from benchmarks.workload import (
    BULK_ROWS,
    FEATURES,
    FRAMES,
    OUTPUTS,
    PERIOD,
    PREDICT_FRAMES,
    STREAMS,
    Workload,
    check,
    convert_command,
    export_command,
    keras_files,
)
from gruserve.bundle import STEP_GRAPH, open_bundle
from gruserve.client import Client
from gruserve.engine.device import CPU, Device, open_session
from gruserve.engine.model import Model, load_model

Sample: TypeAlias = dict[str, float]

MB = 1e6
WARM_UP_SHARE = 0.15
# A process inherits its parent's peak, so a small one stands in between.
PEAK_OF_COMMAND = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


class Bench:
    """One model, with the servers and the sessions that have been started for it."""

    def __init__(self, workload: Workload, launcher: Launcher, device: Device, seconds: float) -> None:
        self.workload = workload
        self.launcher = launcher
        self.device = device
        self.seconds = seconds
        self.variant = cache(
            lambda name: workload if name == "bare" else Workload(workload.size, workload.scratch, name)
        )
        self.engine = cache(self._engine)
        self._cluster = cache(launcher.cluster)
        self._servers: dict[str, Server] = {}
        self._traffic: dict[tuple[Any, ...], Traffic] = {}

    def server(self, name: str) -> Server:
        """Every name that starts with "gruserve" is a server of its own. Any may end with a comma and a variant."""
        if name not in self._servers:
            self._servers[name] = self._start(name)
        return self._servers[name]

    def forget(self, name: str) -> None:
        del self._servers[name]

    def traffic(self, name: str, kind: Callable[..., Any], *arguments: int) -> Any:
        key = (name, kind, *arguments)
        if key not in self._traffic:
            self._traffic[key] = kind(self.server(name), self._workload_of(name), *arguments)
        return self._traffic[key]

    def _engine(self, variant: str) -> Model:
        """With the fused graph alone."""
        folder = self.workload.scratch / f"fused {variant}"
        shutil.copytree(self.variant(variant).bundle, folder, ignore=lambda *_: [STEP_GRAPH])
        return load_model("model", folder, self.device)

    def _workload_of(self, name: str) -> Workload:
        return self.variant(name.partition(", ")[2] or "bare")

    def _start(self, name: str) -> Server:
        workload, name = self._workload_of(name), name.partition(", ")[0]
        if name == "Redis":
            return self.launcher.redis()
        bundle = workload.bundle
        if name == "gruserve on Redis":
            return self.launcher.gruserve(bundle, "--store", f"redis://{HOST}:{self.server('Redis').port}")
        if name.startswith("gruserve on a cluster"):
            replicas = str(int(name.endswith("with replicas")))
            return self.launcher.gruserve(bundle, "--store", self._cluster().url, "--store-replicas", replicas)
        if name == "gruserve on the CPU":
            return self.launcher.gruserve(bundle, "--device", "cpu")
        if name == "gruserve with Keras's export":
            return self.launcher.gruserve(self.workload.bundle_of_export)
        if name.startswith("gruserve with PyTorch's "):
            return self.launcher.gruserve(self.workload.bundle_of_pytorch(name.rpartition(" ")[2]))
        if name == "PyTorch behind FastAPI":
            return self.launcher.pytorch(self.workload.weights)
        name, over_grpc, _ = name.partition(" over gRPC")
        if name.startswith("gruserve"):
            return self.launcher.gruserve(bundle, grpc=bool(over_grpc))
        return self.launcher.peer(name, bundle / "model.onnx", workload.scalers, grpc=bool(over_grpc))


def served(bench: Bench, name: str, kind: type[Traffic], *arguments: int) -> Sample:
    traffic = bench.traffic(name, kind, *arguments)
    traffic.run_for(WARM_UP_SHARE * bench.seconds)
    cpu_us = traffic.run_for(bench.seconds)
    median_us, p99_us, worst_us = np.percentile(traffic.latencies_us(), [50, 99, 100])
    # Each lane always has one request in flight.
    wall_us = traffic.latencies_us().sum() / len(traffic.lanes) / traffic.units_done()
    return {"cpu_us": cpu_us, "wall_us": wall_us, "median_us": median_us, "p99_us": p99_us, "worst_us": worst_us}


def bare_engine(bench: Bench, rows: int, frames: int, variant: str = "bare") -> Sample:
    """Full batches that are ready in memory. Steps carry their state; predictions start from zeros."""
    model, workload, sessions = bench.engine(variant), bench.variant(variant), np.arange(rows)
    # Of a model with few classes, only the first tokens of the first stream exist.
    most, sessions = (workload.classes, 0 * sessions) if variant == "characters" else (PERIOD, sessions)
    values = np.arange(STREAMS * PERIOD, dtype="int32").reshape(STREAMS, -1) if workload.takes_tokens else FRAMES
    x = np.ascontiguousarray(values[sessions % STREAMS].swapaxes(0, 1)[:, :, None])
    whole, state = FRAMES[sessions % STREAMS, :frames], model.zero_state(rows)
    outputs, deadline_s, start_s = [], time.perf_counter() + bench.seconds / 2, time.process_time()
    while time.perf_counter() < deadline_s:
        y, *after = model.run({"x": x[len(outputs) % most] if frames == 1 else whole} | state)
        outputs.append(y[:, :OUTPUTS].copy())
        if frames == 1:
            state = dict(zip(state, after, strict=True)) if len(outputs) % most else model.zero_state(rows)
    cpu_s = time.process_time() - start_s
    steps = np.arange(len(outputs)) % most if frames == 1 else np.full(len(outputs), frames - 1)
    wanted = workload.answers(sessions, steps[:, None])
    check(
        "the bare engine",
        np.array(outputs),
        workload.scores(wanted, np.arange(OUTPUTS)) if workload.classes else wanted,
    )
    return {"cpu_us": 1e6 * cpu_s / (rows * len(outputs))}


def lone_text(bench: Bench, by: str) -> Sample:
    """Wall time of the Python client, which asks for all the tokens at once, or picks each itself."""
    with Client(f"http://{HOST}:{bench.server('gruserve, characters').port}") as client, client.session() as session:
        times_s = []
        for _ in range(3):
            session.reset()
            tokens, start_s = [1], time.perf_counter()
            if by == "the server":
                tokens += session.step(tokens, generate={"frames": GENERATED}).generated.tolist()
            while len(tokens) <= GENERATED:
                tokens.append(int(session.step(tokens[-1:]).output.argmax()))
            times_s.append(time.perf_counter() - start_s)
            bench.variant("characters").check_generated(by, tokens, 1)
    return {"wall_ms": 1e3 * float(np.median(times_s))}


def over_grpc(bench: Bench, name: str) -> Sample:
    """Triton 2.51 now and then crashes under this load. The sample is then taken again, from a new one."""
    for _ in range(3 if name == "Triton" else 0):
        try:
            return _over_grpc(bench, name)
        except triton.InferenceServerException as error:
            print(f"Triton failed, and is started again: {error}", file=sys.stderr)
            bench.forget(f"{name} over gRPC")
    return _over_grpc(bench, name)


def _over_grpc(bench: Bench, name: str) -> Sample:
    """Triton's own client, with 64 sequences on one stream and a step of each in flight."""
    server, sequences, first_id = bench.server(f"{name} over gRPC"), 64, next(id_blocks)
    arrived: SimpleQueue[Any] = SimpleQueue()
    outputs: list[list[np.ndarray]] = [[] for _ in range(sequences)]
    with triton.InferenceServerClient(f"{HOST}:{server.grpc_port}") as client:

        def send(session: int) -> None:
            step = len(outputs[session])
            x = triton.InferInput("x", [1, 1, FEATURES], "FP32")
            x.set_data_from_numpy(FRAMES[None, session % STREAMS, step % PERIOD, None])
            sequence = {"sequence_id": first_id + session, "sequence_start": not step, "request_id": str(session)}
            client.async_stream_infer("step" if name == "Triton" else "model", [x], **sequence)

        client.start_stream(lambda result, error: arrived.put(error or result))
        for seconds in WARM_UP_SHARE * bench.seconds, bench.seconds:
            before_s, before, deadline_s = server.cpu_s(), sum(map(len, outputs)), time.perf_counter() + seconds
            for session in range(in_flight := sequences):
                send(session)
            while in_flight:
                if isinstance(result := arrived.get(timeout=60), Exception):
                    raise result
                outputs[session := int(result.get_response().id)].append(result.as_numpy("y")[0])
                if time.perf_counter() < deadline_s:
                    send(session)
                else:
                    in_flight -= 1
            cpu_s = server.cpu_s() - before_s
    for session, own in enumerate(outputs):
        check(name, np.array(own), bench.workload.answers(np.array(session), np.arange(len(own))))
    return {"cpu_us": 1e6 * cpu_s / (sum(map(len, outputs)) - before)}


def pytorch(bench: Bench) -> Sample:
    """In a process of its own, so that its CUDA libraries and onnxruntime's never meet."""
    workload, rows = bench.workload, np.arange(BULK_ROWS)
    given, answered = workload.scratch / "pytorch-x.npy", workload.scratch / "pytorch-y.npy"
    np.save(given, FRAMES[rows % STREAMS, :PREDICT_FRAMES])
    arguments = workload.weights, given, answered, str(bench.device), str(bench.seconds)
    median_s = float(run_quietly(sys.executable, PROGRAMS / "pytorch_gru.py", *arguments))
    check("PyTorch", np.load(answered), workload.answers(rows, np.array(PREDICT_FRAMES - 1)))
    return {"median_us": 1e6 * median_s}


def on_redis(bench: Bench) -> Sample:
    traffic, store = bench.traffic("gruserve on Redis", JsonSteps, 64), bench.server("Redis")
    traffic.run_for(WARM_UP_SHARE * bench.seconds)
    with redis.Redis(HOST, store.port) as client:
        before, before_s = client.info("stats"), store.cpu_s()
        cpu_us = traffic.run_for(bench.seconds)
        store_s, after = store.cpu_s() - before_s, client.info("stats")
    moved = sum(after[key] - before[key] for key in ("total_net_input_bytes", "total_net_output_bytes"))
    steps = traffic.units_done()
    return {"cpu_us": cpu_us, "both_cpu_us": cpu_us + 1e6 * store_s / steps, "network_bytes": moved / steps}


def redis_memory(bench: Bench) -> Sample:
    sessions, server = 5000, bench.server("gruserve on Redis")
    with redis.Redis(HOST, bench.server("Redis").port) as client:
        JsonSteps(server, bench.workload, 50).run_units(50)
        before = client.info("memory")["used_memory"]
        JsonSteps(server, bench.workload, sessions, 50).run_units(sessions)
        session_bytes = (client.info("memory")["used_memory"] - before) / sessions
    return {"session_bytes": session_bytes, "state_bytes": bench.workload.state_bytes}


def beside_a_long_prediction(bench: Bench) -> Sample:
    steps = bench.traffic("gruserve", JsonSteps, 64)
    bench.traffic("gruserve", LongPrediction).run_beside(steps)
    p99_us, worst_us = np.percentile(steps.latencies_us(), [99, 100])
    return {"p99_us": p99_us, "worst_us": worst_us}


def among(bench: Bench, sessions: int) -> Sample:
    """Every session has taken a step before the first sample, and the samples go round all of them."""
    name = f"gruserve with {sessions} sessions"
    traffic = bench.traffic(name, JsonSteps, sessions, 50)
    if not traffic.lanes[0].count:
        traffic.run_units(sessions)
    return served(bench, name, JsonSteps, sessions, 50)


def idle_sessions(bench: Bench, sessions: int) -> Sample:
    name = f"gruserve with {sessions} sessions"
    server = bench.server(name)
    JsonSteps(server, bench.workload, 50).run_units(1000)
    before = server.resident_bytes()
    bench.traffic(name, JsonSteps, sessions, 50).run_units(sessions)
    allowed_bytes = 2 * bench.workload.state_bytes + 1024
    return {"session_bytes": (server.resident_bytes() - before) / sessions, "allowed_bytes": allowed_bytes}


def a_million_steps(bench: Bench) -> Sample:
    name = "gruserve for a million steps"
    mix = {(JsonSteps, 64): 100_000, (SocketSteps, 64): 100_000, (ManySteps, 4): 800_000}
    resident_mb = []
    for share in (0.1, 1):
        for kind, steps in mix.items():
            bench.traffic(name, *kind).run_units(int(share * steps))
        resident_mb.append(bench.server(name).resident_bytes() / MB)
    return {"before_mb": resident_mb[0], "after_mb": resident_mb[1]}


def demo_memory(bench: Bench) -> Sample:
    server = bench.launcher.gruserve(Path(__file__).parents[1] / "models")
    day = [[15.0 + hour / 4, 70.0, 990.0] for hour in range(24)]
    with httpx.Client(base_url=f"http://{HOST}:{server.port}", trust_env=False) as client:
        client.post("/predict", json={"inputs": [day]}).raise_for_status()
        session = client.post("/sessions").raise_for_status().json()["id"]
        for readings in day:
            client.post(f"/sessions/{session}/steps", json={"inputs": [readings]}).raise_for_status()
    return {"resident_mb": server.resident_bytes() / MB, "allowed_mb": 200}


def conversion(bench: Bench, by: str) -> Sample:
    """From the start of the process to its end."""
    command = (export_command if by == "Keras" else convert_command)(bench.workload.checkpoint, _vacant(bench.workload))
    start_s = time.perf_counter()
    run_quietly(*command)
    return {"wall_ms": 1e3 * (time.perf_counter() - start_s)}


def conversion_peak(bench: Bench) -> Sample:
    output = _vacant(bench.workload)
    command = convert_command(keras_files() / "embedding.keras", output)
    peak_bytes = int(run_quietly(sys.executable, "-c", PEAK_OF_COMMAND, *command))
    weights_mb = 4 * open_bundle(output).manifest.weight_count / MB
    return {"peak_mb": peak_bytes / MB, "allowed_mb": 200 + 4 * weights_mb}


def one_row(bench: Bench, by: str, frames: int) -> Sample:
    """Both graphs run on the CPU with the same settings."""
    workload, feeds = bench.workload, {"x": FRAMES[:1, :frames].copy()}
    if by == "Keras":
        graph = workload.export
    else:
        graph, feeds = workload.bundle / "model.onnx", feeds | bench.engine("bare").zero_state(1)
    session = open_session(str(graph), CPU)
    check(by, session.run(None, feeds)[0][0], workload.answers(np.array(0), np.array(frames - 1)))
    calls, deadline_s, start_s = 0, time.perf_counter() + bench.seconds / 5, time.process_time()
    while time.perf_counter() < deadline_s:
        session.run(None, feeds)
        calls += 1
    return {"cpu_us": 1e6 * (time.process_time() - start_s) / calls}


def _vacant(workload: Workload) -> Path:
    shutil.rmtree(workload.scratch / "converted", ignore_errors=True)
    return workload.scratch / "converted"
