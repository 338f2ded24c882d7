"""Which process has a key, as redis-py finds out: the only one, the primary that Sentinel names, or a cluster's."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from gruserve.sessions.stores.redis.address import Address
from gruserve.sessions.stores.redis.node import Node

ASKING_TIMEOUT_S = 0.5
ASK_EVERY_S = 0.5
# Without a word from any sentinel for so long, the primary may have been replaced.
TRUSTED_FOR_S = 5.0
FAILURES = (RedisError, RedisClusterException, OSError)


class Topology:
    """One server. `on_slow` is told when a node gets slow, if there are others that need not wait for it."""

    is_sharded = False
    _least_pause_s = 0.1

    def __init__(self, address: Address) -> None:
        self.on_slow: Callable[[], None] = lambda: None
        self.problem: Exception = RedisConnectionError("it is not known yet where the sessions are")
        self._address = address
        self._nodes: dict[str, Node] = {}
        self._asking: asyncio.Task[None] | None = None
        self._asked_at_s = -math.inf
        self._only = None if address.kind else Node("the server", address.pool(), lambda: None)

    @property
    def nodes(self) -> list[Node]:
        """Those that have sessions."""
        return [self._only] if self._only else []

    def nodes_of(self, keys: Sequence[bytes]) -> list[Node | None]:
        return [self._only] * len(keys)

    def is_trusted(self, node: Node) -> bool:
        return True

    def redirected(self, error: str) -> Node | None:
        """To where a MOVED or an ASK leads, if those are followed."""
        return None

    def refresh(self) -> asyncio.Future[None]:
        """Asks again, unless that has only just been done. A failure becomes the `problem`."""
        if self._asking is None or (self._asking.done() and monotonic() > self._asked_at_s + self._least_pause_s):
            self._asking = asyncio.create_task(self._ask_and_note())
        return asyncio.shield(self._asking)

    async def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        for node in {*self.nodes, *self._nodes.values()}:
            node.close()

    async def _ask(self) -> None:
        pass

    async def _ask_and_note(self) -> None:
        try:
            await self._ask()
        except FAILURES as error:
            self.problem = error
        self._asked_at_s = monotonic()

    def _node(self, host: str, port: int) -> Node:
        if (name := f"{host}:{port}") not in self._nodes:
            self._nodes[name] = Node(name, self._address.pool(host, port), lambda: self.on_slow())
        return self._nodes[name]


class Cluster(Topology):
    is_sharded = True
    _least_pause_s = ASK_EVERY_S

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._client = RedisCluster(
            startup_nodes=[ClusterNode(*host) for host in address.hosts],
            require_full_coverage=False,
            dynamic_startup_nodes=False,
            retry=Retry(NoBackoff(), 0),
            **address.client_options(ASKING_TIMEOUT_S),
        )
        self._owners: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._primaries: list[Node] = []

    @property
    def nodes(self) -> list[Node]:
        return self._primaries

    def nodes_of(self, keys: Sequence[bytes]) -> list[Node | None]:
        return list(map(self._owners.__getitem__, map(key_slot, keys)))

    def redirected(self, error: str) -> Node | None:
        kind, slot, place = error.split()[:3]
        host, _, port = place.rpartition(":")
        node = self._node(host or self._address.hosts[0][0], int(port))
        if kind == "MOVED":
            self._owners[int(slot)] = node
            if node not in self._primaries:
                self._primaries.append(node)
                self.refresh()
        return node

    async def close(self) -> None:
        await super().close()
        with suppress(*FAILURES):
            await self._client.nodes_manager.aclose("startup_nodes")
            await self._client.nodes_manager.aclose()
        await self._client.aclose()

    async def _ask(self) -> None:
        manager = self._client.nodes_manager
        await manager.initialize()
        nodes = {name: self._node(each.host, int(each.port)) for name, each in manager.nodes_cache.items()}
        slots = map(manager.slots_cache.get, range(REDIS_CLUSTER_HASH_SLOTS))
        self._owners = [nodes[each[0].name] if each else None for each in slots]
        self._primaries = list(filter(None, set(self._owners)))
        self.problem = RedisConnectionError("the cluster has no primary for some of its slots")


class Watched(Topology):
    """A planned failover leaves the old primary writable for seconds, so it is left as soon as one begins."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        options = address.client_options(ASKING_TIMEOUT_S) | {"retry": Retry(NoBackoff(), 0)}
        self._sentinel = Sentinel(address.hosts, sentinel_kwargs=options)
        self._listening: list[asyncio.Task[None]] = []
        self._heard_at_s = -math.inf
        self._failovers = 0

    def nodes_of(self, keys: Sequence[bytes]) -> list[Node | None]:
        return [self._only if monotonic() < self._heard_at_s + TRUSTED_FOR_S else None] * len(keys)

    def is_trusted(self, node: Node) -> bool:
        return self.nodes_of([b""]) == [node]

    async def close(self) -> None:
        for task in self._listening:
            task.cancel()
        await super().close()
        await asyncio.gather(*self._listening, self._sentinel.aclose(), return_exceptions=True)

    async def _ask(self) -> None:
        if not self._listening:
            self._listening = [asyncio.create_task(self._listen(each)) for each in self._sentinel.sentinels]
        service, failovers = self._address.service, self._failovers
        asked = [each.sentinel_masters() for each in self._sentinel.sentinels]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        states = [each[service] for each in answers if isinstance(each, dict) and service in each]
        if not states:
            errors = [each if isinstance(each, BaseException) else ResponseError("No such master") for each in answers]
            raise min(errors, key=lambda error: type(error) is RedisConnectionError)
        newest = max(states, key=lambda state: state["config-epoch"])
        is_changing = failovers != self._failovers or any(
            "failover_in_progress" in state["flags"]
            for state in states
            if state["config-epoch"] == newest["config-epoch"]
        )
        self._only = None if is_changing else self._node(newest["ip"], int(newest["port"]))
        self._heard_at_s, self.problem = monotonic(), RedisConnectionError("a failover is under way")

    async def _listen(self, sentinel: Any) -> None:
        while True:
            with suppress(*FAILURES):
                async with sentinel.pubsub() as events:
                    await events.subscribe("+try-failover", "+switch-master")
                    while True:
                        event = await events.get_message(ignore_subscribe_messages=True, timeout=ASK_EVERY_S)
                        if event and self._address.service.encode() in event["data"].split()[:2]:
                            self._only, self._failovers = None, self._failovers + 1
                        self.refresh()
            self.refresh()
            await asyncio.sleep(ASK_EVERY_S)


def topology_of(address: Address) -> Topology:
    return {"": Topology, "cluster": Cluster, "sentinel": Watched}[address.kind](address)
