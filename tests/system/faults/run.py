"""The fault run: sessions stream through two replicas and a store while things break.

    python -m tests.system.faults.run [--store one|cluster|sentinel] [--sessions 200] [--rounds 8] [--seed 0]

The seed fixes the inputs and the order of the faults. The moment at which each one strikes is the machine's.
"""

import argparse
import json
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from tqdm import tqdm

from tests.client.proxy import Proxy
from tests.support import bundles
from tests.support.servers import Client
from tests.system.deploy.processes import Replica, Store
from tests.system.faults.groups import GROUPS
from tests.system.faults.streams import streaming

ROUND = {
    "kill_replica": 2,
    "stop_replica": 1,
    "freeze_replica": 1,
    "drop_connections": 4,
    "lose_replies": 4,
    "kill_store": 1,
    "stop_store": 1,
    "replace_model": 2,
}
# On a store of several processes, these go with each of its own faults.
BESIDE_A_GROUP = {"kill_replica": 1, "drop_connections": 2, "lose_replies": 2}
REPLIES_LOST_AT_ONCE = 3
FROZEN_S = 0.7
PAUSE_PER_SESSION_S = 0.004


class Wire(Proxy):
    """The network between the clients and one replica."""

    request_queue_size = 1024

    def __init__(self, port):
        super().__init__(port)
        self.connections = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)

    def server_close(self):
        self.shutdown()
        super().server_close()

    def cut(self):
        count = 0
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
                count += 1
        return count


class Faults:
    """Each one waits for traffic to strike, and returns once it is mended."""

    def __init__(self, folder, store, wires, traffic, rng):
        self.folder, self.store, self.wires, self.traffic, self.rng = folder, store, wires, traffic, rng

    def kill_replica(self):
        self._restart_replica(signal.SIGKILL, -signal.SIGKILL)

    def stop_replica(self):
        self._restart_replica(signal.SIGTERM, 0)

    def freeze_replica(self):
        """It wakes with steps in hand that the other replica has applied since, and must not commit them."""
        replica, wire = self._busy_replica()
        replica.process.send_signal(signal.SIGSTOP)
        for _ in range(10):
            time.sleep(FROZEN_S / 10)
            wire.cut()
        replica.process.send_signal(signal.SIGCONT)

    def drop_connections(self):
        self.traffic.until(lambda: sum(wire.cut() for wire in self.wires.values()))

    def lose_replies(self):
        _, wire = self._busy_replica()
        enough = wire.lost + REPLIES_LOST_AT_ONCE
        wire.loses = lambda reply: wire.lost < enough and answers_a_step(reply)
        self.traffic.until(lambda: wire.lost >= enough)

    def kill_store(self):
        self._restart_store(signal.SIGKILL)

    def stop_store(self):
        self._restart_store(signal.SIGTERM)

    def replace_model(self):
        seed = self.traffic.newest_written = self.traffic.newest_written + 1
        bundles.write_bundle(self.folder / "models/gru", seed)
        for replica in self.wires:
            client = Client(replica.port)
            self.traffic.until(lambda c=client: c.ok("GET", "/models/gru")["version"] == bundles.version(seed))
        self.traffic.oldest_served = seed

    def _busy_replica(self):
        replica, wire = self.rng.choice(list(self.wires.items()))
        self.traffic.until(lambda: wire.connections)
        return replica, wire

    def _restart_replica(self, how, status):
        replica, wire = self._busy_replica()
        assert replica.stop(how) == status, replica.printed()
        # Its old port is free for anyone now. Port 0 refuses.
        wire.port = 0
        replica.start()
        wire.port = replica.port

    def _restart_store(self, how):
        self._busy_replica()
        self.store.stop(how)
        time.sleep(self.rng.uniform(0, 0.4))
        self.store.start()


def answers_a_step(reply):
    binary_message = b"\x82"
    return reply.startswith(binary_message) or b'"outputs"' in reply


def plan_of(kind, rounds, seed):
    each = ROUND if kind == "one" else BESIDE_A_GROUP | dict.fromkeys(GROUPS[kind].FAULTS, 1)
    rng, faults = random.Random(seed), list(Counter(each).elements())
    return [fault for _ in range(rounds) for fault in rng.sample(faults, len(faults))]


def fault_run(folder, sessions, plan, seed=0, store_options=(), kind="one"):
    """Gives its counts, or raises at the first wrong reply."""
    bundles.write_bundle(folder / "models/gru")
    with ExitStack() as stack:
        store = stack.enter_context(Store(folder, *store_options) if kind == "one" else GROUPS[kind](folder, seed))
        waits = {"store_replicas": int(kind != "one")}
        replicas = [stack.enter_context(Replica(folder, name, store, **waits)) for name in ("first", "second")]
        for process in (store, *replicas):
            process.wait()
        wires = {replica: stack.enter_context(Wire(replica.port)) for replica in replicas}
        ports = [wire.server_address[1] for wire in wires.values()]
        traffic = stack.enter_context(streaming(ports, seed, PAUSE_PER_SESSION_S * sessions))
        faults = Faults(folder, store, wires, traffic, random.Random(seed))
        traffic.grow_to(sessions / 2)
        traffic.let_every_session_step()
        for done, fault in enumerate(tqdm(plan, unit="fault", disable=None)):
            # The other half start during the first half of the faults, and so on later versions.
            traffic.grow_to(sessions * min(1, 1 / 2 + (done + 1) / len(plan)))
            if hasattr(faults, fault):
                getattr(faults, fault)()
            else:
                # Steps must have got through since the last one, or this would strike an idle store.
                before = sum(writer.rounds for writer in traffic.writers)
                traffic.until(lambda before=before: sum(writer.rounds for writer in traffic.writers) > before + 3)
                getattr(store, fault)()
        counts = traffic.finish()
    for replica in replicas:
        assert "Traceback" not in replica.log.read_text(), replica.log.read_text()
    return counts + Counter(plan) + Counter(faults=len(plan))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", choices=["one", *GROUPS], default="one")
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=8, help=f"of {sum(ROUND.values())} faults, or of 10 on a group")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            plan = plan_of(options.store, options.rounds, options.seed)
            counts = fault_run(Path(folder), options.sessions, plan, options.seed, kind=options.store)
        except Exception:
            for log in Path(folder).glob("*.log"):
                print(f"The end of {log.name}:", *log.read_text().splitlines()[-20:], sep="\n")
            raise
    print(json.dumps(dict(sorted(counts.items())), indent=2))


if __name__ == "__main__":
    main()
