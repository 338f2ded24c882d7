"""Does each job at two sizes, ten times apart, and gives the ratios of CPU time and of memory.

    python -m benchmarks.scaling

Each measure has a server of its own. Its CPU time includes its parser process; its memory is the growth of its peak
resident set. A ratio near 10 is linear. This needs Linux.
"""

import asyncio
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import orjson
import psutil
import uvloop

from benchmarks.servers import Launcher
from gruserve.sessions.record import Session
from gruserve.sessions.stores.base import Lifetime, Store
from gruserve.sessions.stores.folder import FolderStore
from gruserve.sessions.stores.redis.store import RedisStore
from tests.support.bundles import frames, write_bundle
from tests.support.servers import Client, serving_apart, stream_message, stream_replies
from tests.system.faults.groups import ask

STEPS_PER_MESSAGE = 500
MODELS = 30
STORED = 100_000


Job = Callable[[Client, int], Callable[[], object]]


def prediction(server: Client, rows: object) -> Callable[[], object]:
    """The body is written beforehand and the reply is not parsed, or the parser process might end in between."""
    body = orjson.dumps({"inputs": rows}, option=orjson.OPT_SERIALIZE_NUMPY)
    url = f"http://127.0.0.1:{server.port}/predict"
    return lambda: httpx.post(url, content=body, timeout=600, trust_env=False).raise_for_status()


def long_row(server: Client, size: int) -> Callable[[], object]:
    return prediction(server, frames(1, size))


def many_rows(server: Client, size: int) -> Callable[[], object]:
    return prediction(server, [row[: 1 + index % 50] for index, row in enumerate(frames(size, 50))])


def many_sessions(server: Client, size: int) -> Callable[[], object]:
    def create_and_step() -> None:
        steps = [(server.session(), 0, frames(1, 1).tobytes()) for _ in range(size)]
        with server.socket("/stream") as socket:
            for start in range(0, size, STEPS_PER_MESSAGE):
                socket.send(stream_message(steps[start : start + STEPS_PER_MESSAGE]))
                assert all(isinstance(reply, bytes) for reply in stream_replies(socket.recv()))

    return create_and_step


JOBS = {"frames": (long_row, 100_000), "rows": (many_rows, 1600), "sessions": (many_sessions, 1000)}


def spent(processes: list[psutil.Process]) -> tuple[float, int]:
    """CPU seconds and peak bytes. It fails if one of them has ended."""
    cpu_s, peak = 0.0, 0
    for each in processes:
        cpu_s += sum(each.cpu_times()[:2])
        peak += 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())[0])
    return cpu_s, peak


def cost(job: Job | None, size: int, models: int = 1) -> tuple[float, int]:
    """Of the job, or without one, of the start."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "models")
        for seed in range(models):
            write_bundle(folder / (f"model{seed}" if seed else "gru"), seed)
        with serving_apart(folder, log=folder.parent / "log") as server:
            process = psutil.Process(server.process.pid)
            if job is None:
                return spent([process])
            run = job(server, size)
            if job is not many_sessions:
                # This starts the parser process, whose own cost would flatter the ratios.
                long_row(server, 10_000)()
            processes = [process, *process.children()]
            before = spent(processes)
            run()
            return minus(spent(processes), before)


def in_a_store(kind: str, size: int) -> tuple[float, int]:
    """Sessions as large as those of two GRU(128) are opened, take a step, are swept and saved. No model runs.

    The CPU time is this process's. The memory is the cluster's primaries', or the size of the state folder.
    """

    async def fill(store: Store) -> None:
        keys, state = [f"/{number:032}" for number in range(size)], os.urandom(1024)
        new = partial(Session, b"", b"", "model", "0" * 16, 0, b"", state, time.time())
        for start in range(0, size, STEPS_PER_MESSAGE):
            some = keys[start : start + STEPS_PER_MESSAGE]
            if isinstance(store, FolderStore):  # Each creation waits for the disk, which would take hours.
                for key in some:
                    store._put(key, new())
            else:
                assert all(await asyncio.gather(*(store.create(key, None, new()) for key in some)))
        await store.sweep()
        random.Random(0).shuffle(keys)
        for start in range(0, size, STEPS_PER_MESSAGE):
            sessions = await store.load(some := keys[start : start + STEPS_PER_MESSAGE])
            for session in sessions:
                session.step, session.state, session.replies = 1, os.urandom(1024), bytes(64)
            assert not await store.commit(some, sessions)
        await store.sweep()
        assert store.live == size
        await store.close()

    lifetime, before_s = Lifetime(7200, 3600, 2 * size), time.process_time()
    with tempfile.TemporaryDirectory() as name, Launcher(Path(name), None) as launcher:
        if kind == "a state folder":
            uvloop.run(fill(FolderStore(lifetime, Path(name))))
            return time.process_time() - before_s, sum(file.stat().st_size for file in Path(name).iterdir())
        primaries = (cluster := launcher.cluster()).of_role("master")
        before_s, before = time.process_time(), used_memory(primaries)
        uvloop.run(fill(RedisStore(lifetime, cluster.url)))
        return time.process_time() - before_s, used_memory(primaries) - before


def used_memory(nodes: list[Any]) -> int:
    return sum(ask(node, "INFO")["used_memory"] for node in nodes)


def minus(after: tuple[float, int], before: tuple[float, int]) -> tuple[float, int]:
    return after[0] - before[0], after[1] - before[1]


def show(name: str, size: int, small: tuple[float, int], large: tuple[float, int]) -> None:
    cells = [
        f"{a / unit:.2f} and {b / unit:.2f} {word}: " + (f"{b / a:.1f}" if a > 0 else "too small to tell")
        for a, b, unit, word in zip(small, large, (1, 2**20), ("s", "MiB"), strict=True)
    ]
    print(f"| {size:,} and {10 * size:,} {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print("| Job | CPU | Memory |\n|---|---|---|")
    for name, (job, size) in JOBS.items():
        show(name, size, cost(job, size), cost(job, 10 * size))
    for kind in "a state folder", "a cluster":
        show(f"sessions in {kind}", STORED, in_a_store(kind, STORED), in_a_store(kind, 10 * STORED))
    alone = cost(None, 0)
    show("more models", MODELS, *(minus(cost(None, 0, 1 + count), alone) for count in (MODELS, 10 * MODELS)))


if __name__ == "__main__":
    main()
