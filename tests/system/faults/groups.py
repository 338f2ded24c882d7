"""Stores of several real processes: a cluster of three primaries with a replica each, and the HA variant of deploy/."""

import random
import signal
import time
from contextlib import ExitStack, suppress

import redis
from redis.crc import key_slot

from tests.support.servers import eventually, free_port
from tests.system.deploy.processes import DEPLOY, SERVICES, Process, Store, program

DOWN_AFTER_MS = 700


def ask(node, *command):
    with redis.Redis(node.host, node.port, retry=None, socket_timeout=5, decode_responses=True, protocol=2) as client:
        return client.execute_command(*command)


def holds(condition):
    """Waits for it, while nodes come and go."""

    def now():
        time.sleep(0.03)
        with suppress(redis.RedisError, OSError):
            return condition()

    return eventually(now)


class Group(ExitStack):
    """Each fault returns once every primary has its replicas again."""

    def __init__(self, folder, seed=0):
        super().__init__()
        self.folder, self.rng, self.nodes = folder, random.Random(seed), []

    def of_role(self, role):
        return [node for node in self.nodes if ask(node, "ROLE")[0] == role]

    def kill_primary(self):
        """It comes back before it has been replaced, or after."""
        others = self.of_role("slave")
        (primary := self.rng.choice(self.of_role("master"))).stop(signal.SIGKILL)
        if self.rng.random() < 0.7:
            holds(lambda: any(ask(node, "ROLE")[0] == "master" for node in others))
        primary.start()
        self.wait()

    def kill_follower(self):
        (node := self.rng.choice(self.of_role("slave"))).stop(signal.SIGKILL)
        node.start()
        self.wait()

    def pause_node(self):
        (node := self.rng.choice(self.nodes)).process.send_signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(0.1, 2.5))
        node.process.send_signal(signal.SIGCONT)
        self.wait()

    def _are_linked(self, replicas):
        linked = [ask(node, "ROLE") for node in self.nodes]
        followers = [role for role in linked if role[0] == "slave" and role[3] == "connected"]
        online = sum(len(role[2]) for role in linked if role[0] == "master")
        return len(followers) == online == replicas


class Cluster(Group):
    FAULTS = ("kill_primary", "kill_follower", "pause_node", "plan_failover", "reshard")

    def __enter__(self):
        super().__enter__()
        for number in range(6):
            (folder := self.folder / f"node-{number}").mkdir()
            bus = free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-node-timeout", DOWN_AFTER_MS]
            options += ["--cluster-require-full-coverage", "no", "--repl-diskless-sync-delay", 0]
            options += ["--cluster-announce-ip", "127.0.0.9", "--cluster-replica-validity-factor", 0]
            self.nodes.append(node := self.enter_context(Store(folder, *options, "--appendfsync", "everysec")))
            node.wait()
            ask(self.nodes[0], "CLUSTER", "MEET", node.host, node.port, bus)
        for number, node in enumerate(self.nodes[:3]):
            ask(node, "CLUSTER", "ADDSLOTS", *range(16384 * number // 3, 16384 * (number + 1) // 3))
        for primary, node in zip(self.nodes[:3], self.nodes[3:], strict=True):
            holds(lambda p=primary, n=node: ask(n, "CLUSTER", "REPLICATE", ask(p, "CLUSTER", "MYID")))
        self.url = "redis+cluster://" + ",".join(f"{node.host}:{node.port}" for node in self.nodes)
        return self

    def wait(self):
        def agree():
            views = [ask(node, "CLUSTER", "NODES") for node in self.nodes]
            owners = {repr(sorted((row[:3] for row in ask(node, "CLUSTER", "SLOTS")), key=str)) for node in self.nodes}
            is_up = all("cluster_state:ok" in ask(node, "CLUSTER", "INFO") for node in self.nodes)
            return is_up and len(owners) == 1 and all(view.count("slave") == 3 and "fail" not in view for view in views)

        holds(lambda: self._are_linked(3) and agree())

    def primary_of(self, key):
        slot = key_slot(key.encode())
        port = next(row[2][1] for row in ask(self.nodes[0], "CLUSTER", "SLOTS") if row[0] <= slot <= row[1])
        return next(node for node in self.nodes if node.port == port)

    def plan_failover(self):
        node = self.rng.choice(self.of_role("slave"))
        ask(node, "CLUSTER", "FAILOVER")
        holds(lambda: ask(node, "ROLE")[0] == "master")
        self.wait()

    def reshard(self):
        """Moves slots that are in use, key by key, and leaves each half moved for a while."""
        source, target = self.rng.sample(self.of_role("master"), 2)
        source_id, target_id = (ask(node, "CLUSTER", "MYID") for node in (source, target))
        for slot in sorted({key_slot(key.encode()) for key in ask(source, "KEYS", "*")[:6]}):
            ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
            ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
            while keys := ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 1):
                ask(source, "MIGRATE", target.host, target.port, keys[0], 0, 5000)
            time.sleep(0.08)
            for node in target, source:
                ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)
        self.wait()


class Member(Process):
    def __init__(self, folder, role, host, port, variables):
        self.host, self.port = host, port
        folder.mkdir()
        options = [*SERVICES["store"]["command"][1:], "--appendfsync", "everysec"] if role == "store" else []
        variables = variables | {"SELF": host, "BIND": host, "DATA": str(folder)}
        super().__init__(["sh", DEPLOY / "kubernetes/ha/start.sh", role, *options], folder / "log", variables)

    def is_ready(self):
        return ask(self, "PING")


class Watched(Group):
    FAULTS = ("kill_primary", "kill_follower", "pause_node", "plan_failover", "kill_sentinel")

    def __enter__(self):
        super().__enter__()
        program("valkey-server")
        hosts, port, own_port = [f"127.0.0.{21 + number}" for number in range(3)], free_port(), free_port()
        variables = {"FIRST": hosts[0], "SENTINELS": " ".join(hosts), "PORT": port, "SENTINEL_PORT": own_port}
        variables = {name: str(value) for name, value in variables.items()} | {"DOWN_AFTER_MS": str(DOWN_AFTER_MS)}
        self.sentinels, self.nodes = (
            [self.enter_context(Member(self.folder / f"{role}-{host}", role, host, at, variables)) for host in hosts]
            for role, at in (("sentinel", own_port), ("store", port))
        )
        self.url = f"redis+sentinel://{','.join(f'{host}:{own_port}' for host in hosts)}/gruserve"
        return self

    def wait(self):
        def agree():
            states = [ask(each, "SENTINEL", "MASTER", "gruserve") for each in self.sentinels]
            states = [dict(zip(state[::2], state[1::2], strict=True)) for state in states]
            found = {(each["ip"], each["flags"], each["num-slaves"], each["num-other-sentinels"]) for each in states}
            return [(node.host, "master", "2", "2") for node in self.of_role("master")] == list(found)

        # A sentinel asks what it watches only every ten seconds, and waits as long to demote an old primary.
        for each in self.sentinels:
            holds(lambda each=each: ask(each, "SENTINEL", "DEBUG", "info-period", 300, "publish-period", 200))
        holds(lambda: self._are_linked(2) and agree())

    def plan_failover(self):
        [old] = self.of_role("master")
        holds(lambda: ask(self.rng.choice(self.sentinels), "SENTINEL", "FAILOVER", "gruserve"))
        holds(lambda: ask(old, "ROLE")[0] == "slave")
        self.wait()

    def kill_sentinel(self):
        (sentinel := self.rng.choice(self.sentinels)).stop(signal.SIGKILL)
        sentinel.start()
        self.wait()


GROUPS = {"cluster": Cluster, "sentinel": Watched}
