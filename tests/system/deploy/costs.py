"""Measures what docs/deploy.md sizes by: one replica behind the proxy, on the store of compose.yaml.

python -m tests.system.deploy.costs
"""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import redis

from benchmarks.servers import HOST, Launcher
from benchmarks.traffic import JsonSteps, ManySteps
from benchmarks.workload import Workload
from tests.system.deploy.nameserver import Nameserver
from tests.system.deploy.processes import Haproxy, Store

SESSIONS = 1024
# Enough to fill the replies that a WebSocket's session keeps.
STEPS_EACH = 32


def totals(client, store, proxy):
    info = client.info()
    return {
        "store CPU, µs": 1e6 * sum(psutil.Process(store.process.pid).cpu_times()[:2]),
        "proxy CPU, µs": 1e6 * sum(psutil.Process(proxy.process.pid).cpu_times()[:2]),
        "store network, bytes": info["total_net_input_bytes"] + info["total_net_output_bytes"],
        "store disk, bytes": info["aof_current_size"],
    }


def measure(traffic, client, store, proxy):
    before = totals(client, store, proxy)
    costs = {"replica CPU, µs": traffic.run_units(SESSIONS * STEPS_EACH)}
    costs |= {name: (now - before[name]) / traffic.units_done() for name, now in totals(client, store, proxy).items()}
    held = sum(client.memory_usage(key, samples=0) for key in set(client.scan_iter(count=SESSIONS)))
    return costs | {"store memory per session, bytes": held / SESSIONS}


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workload = Workload("2x128", folder)
        store = stack.enter_context(Store(folder, "--auto-aof-rewrite-percentage", "0"))
        store.wait()
        replica = stack.enter_context(Launcher(folder, None)).gruserve(workload.bundle, "--store", store.url)
        proxy = stack.enter_context(Haproxy(folder, stack.enter_context(Nameserver("gruserve", [HOST])), replica.port))
        proxy.wait()
        server = replace(replica, port=proxy.port)
        client = stack.enter_context(redis.Redis(store.host, store.port))
        for kind, sizes in ((JsonSteps, (SESSIONS, 64)), (ManySteps, (SESSIONS // ManySteps.units,))):
            client.flushall()
            costs = measure(kind(server, workload, *sizes), client, store, proxy)
            print(kind.__name__, *(f"  {name}: {cost:.1f}" for name, cost in costs.items()), sep="\n")


if __name__ == "__main__":
    main()
