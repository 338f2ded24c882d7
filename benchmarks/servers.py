"""Starts each server on a loopback port, and reads the CPU time and memory of all its processes."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from benchmarks.environments import PROGRAMS, clean_environment, python_for, site_packages
from tests.support.servers import free_port
from tests.system.faults.groups import Cluster, ask

HOST = "127.0.0.1"
START_LIMIT_S = 180
TRITON_CONFIG = """
backend: "python"
max_batch_size: {batch}
input [{{ name: "x", data_type: TYPE_FP32, dims: [-1, -1] }}]
output [{{ name: "y", data_type: TYPE_FP32, dims: [-1] }}]
instance_group [{{ count: 1, kind: KIND_CPU }}]
"""
# Sequences are never ended, and one beyond the number of candidates would wait for ever.
TRITON_MODELS = {
    "step": TRITON_CONFIG.format(batch=64)
    + "sequence_batching { max_sequence_idle_microseconds: 3600000000 "
    + "oldest { max_candidate_sequences: 16384, max_queue_delay_microseconds: 2000 } }",
    "predict": TRITON_CONFIG.format(batch=32) + "dynamic_batching { max_queue_delay_microseconds: 2000 }",
}


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    leader: int
    grpc_port: int | None = None

    def cpu_s(self) -> float:
        """From each process's own CPU clock, which is exact; /proc counts in ticks of 10 ms."""
        total_s, clock = 0.0, ctypes.c_int()
        for pid in self.pids():
            if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
                total_s += time.clock_gettime(clock.value)
        return total_s

    def resident_bytes(self) -> int:
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self.pids())
        return pages * os.sysconf("SC_PAGESIZE")

    def pids(self) -> list[int]:
        """The server was started as the leader of a session, so all that it started are in that one."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(entry.name)) == self.leader:
                    found.append(int(entry.name))
        return found


class Launcher(contextlib.ExitStack):
    """Stops on exit everything that it started."""

    def __init__(self, scratch: Path, gpu: int | None) -> None:
        super().__init__()
        self._scratch = scratch
        self._gpu = gpu

    def gruserve(self, path: Path, *options: str, grpc: bool = False) -> Server:
        port, grpc_port = free_port(), free_port() if grpc else None
        command = [sys.executable, "-m", "gruserve", "serve", path, "--host", HOST, "--port", port]
        command += ["--device", "cpu" if self._gpu is None else f"cuda:{self._gpu}", *options]
        command += ["--bundle-dir", self._scratch / "bundles", "--max-sessions", 200_000, "--idle-timeout", 7200]
        command += ["--grpc-port", grpc_port] * grpc
        server = self.enter_context(self._running("gruserve", port, command, {}, "/health/ready"))
        return replace(server, grpc_port=grpc_port)

    def cluster(self) -> Cluster:
        """That of the fault run, but with no persistence, like the one Redis, and in no hurry to fail over."""
        (folder := self._scratch / f"cluster-{free_port()}").mkdir()
        (cluster := self.enter_context(Cluster(folder))).wait()
        for node in cluster.nodes:
            ask(node, "CONFIG", "SET", "appendonly", "no", "cluster-node-timeout", 15_000, "save", "")
        return cluster

    def redis(self) -> Server:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            raise SystemExit("the redis rows need redis-server; install it, or leave them out with --rows")
        port = free_port()
        command = [program, "--bind", HOST, "--port", port, "--save", "", "--dir", self._scratch]
        return self.enter_context(self._running("Redis", port, command, {}, None))

    def pytorch(self, weights: Path) -> Server:
        port = free_port()
        command = [sys.executable, PROGRAMS / "fastapi_server.py", port, "pytorch_models"]
        variables = {"PEER_WEIGHTS": str(weights)}
        return self.enter_context(self._running("FastAPI", port, command, variables, "/openapi.json"))

    def peer(self, name: str, graph: Path, scalers: dict[str, object], grpc: bool = False) -> Server:
        grpc_port = free_port() if grpc else None
        python, port = python_for(name, self._gpu is not None), free_port()
        variables = {"PEER_GRAPH": str(graph), "PEER_GPU": "" if self._gpu is None else str(self._gpu)}
        variables["PEER_SCALERS"] = json.dumps(scalers)
        if name == "FastAPI":
            command, ready = [python, PROGRAMS / "fastapi_server.py", port, "peer_model"], "/openapi.json"
        elif name == "mosec":
            command = [python, PROGRAMS / "mosec_server.py", "--address", HOST, "--port", port]
            command += ["--timeout", 60_000, "--log-level", "error", "--path", self._scratch / f"mosec-{port}"]
            ready = "/"
        else:
            command, ready = self._triton_command(python, port, grpc_port), "/v2/models/step/ready"
            variables |= {
                "PATH": f"{python.parent}:{os.environ['PATH']}",
                "PYTHONPATH": str(site_packages(python)),
                "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
            }
        return replace(self.enter_context(self._running(name, port, command, variables, ready)), grpc_port=grpc_port)

    def _triton_command(self, python: Path, port: int, grpc_port: int | None) -> list[object]:
        home = site_packages(python) / "pytriton" / "tritonserver"
        stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
        if not (home / "backends" / "python" / stub.name).exists():
            shutil.copy(stub, home / "backends" / "python")
        repository = self._scratch / f"triton-{port}"
        for name, config in TRITON_MODELS.items():
            (repository / name / "1").mkdir(parents=True)
            (repository / name / "config.pbtxt").write_text(config)
            shutil.copy(PROGRAMS / "triton_model.py", repository / name / "1" / "model.py")
            shutil.copy(PROGRAMS / "peer_model.py", repository / name / "1")
        # With sequences still open, Triton exits without removing its shared memory.
        region = f"gruserve-benchmark-{os.getpid()}-{port}-"
        self.callback(lambda: [file.unlink() for file in Path("/dev/shm").glob(f"{region}*")])
        return [
            home / "bin" / "tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={home / 'backends'}",
            f"--http-address={HOST}",
            f"--http-port={port}",
            *([f"--grpc-address={HOST}", f"--grpc-port={grpc_port}"] if grpc_port else ["--allow-grpc=false"]),
            "--allow-metrics=false",
            "--http-thread-count=2",
            "--exit-timeout-secs=1",
            "--disable-auto-complete-config",
            "--backend-config=python,shm-default-byte-size=16777216",
            f"--backend-config=python,shm-region-prefix-name={region}",
        ]

    @contextlib.contextmanager
    def _running(
        self, name: str, port: int, command: list[object], variables: dict[str, str], ready_path: str | None
    ) -> Iterator[Server]:
        log = self._scratch / f"{name}-{port}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                env=clean_environment() | variables,
                start_new_session=True,
            )
        server = Server(name, port, process.pid)
        try:
            deadline = time.monotonic() + START_LIMIT_S
            while not _is_ready(port, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} did not start:\n{log.read_text(errors='replace')[-8000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            for pid in server.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()


def _is_ready(port: int, path: str | None) -> bool:
    try:
        socket.create_connection((HOST, port)).close()
        return path is None or httpx.get(f"http://{HOST}:{port}{path}", trust_env=False).is_success
    except (OSError, httpx.HTTPError):
        return False
