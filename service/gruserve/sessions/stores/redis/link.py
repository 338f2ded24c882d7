"""Sends a batch of commands to the nodes that have their keys: one round trip to each, and all at once."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from hiredis import ReplyError

from gruserve.errors import StoreUnavailable
from gruserve.sessions.stores.redis.node import TIMEOUT_S, Node, packed
from gruserve.sessions.stores.redis.topology import FAILURES, Topology

WAIT_MS = 1000
MAX_TRIES = 4
# It counts as back once nothing has failed for so long. While it is full, it takes reads and refuses writes.
CALM_S = 5.0
ASKING = packed(b"ASKING")

log = logging.getLogger("gruserve.sessions")


class Script:
    def __init__(self, text: str) -> None:
        self.text = text.encode()
        self.digest = hashlib.sha1(self.text, usedforsecurity=False).hexdigest().encode()
        self.by_digest = b"$7\r\nEVALSHA\r\n$40\r\n%b\r\n" % self.digest
        self.by_text = b"$4\r\nEVAL\r\n$%d\r\n%b\r\n" % (len(self.text), self.text)

    def call(self, key: bytes, *arguments: Any) -> bytes:
        return packed(b"EVALSHA", self.digest, 1, key, *arguments)


class Failed(StoreUnavailable):
    """Stands in the place of a command's reply. Callers are told no more than that the store is unavailable."""

    def __init__(self, cause: Exception) -> None:
        super().__init__("the session store is unavailable; try again, with the same step number")
        self.cause = cause


class Link:
    """replicas: how many must have a change before its reply counts."""

    def __init__(
        self, topology: Topology, scripts: Sequence[Script], replicas: int, count_error: Callable[[], None]
    ) -> None:
        self._topology, self._scripts, self._replicas = topology, scripts, replicas
        self._wait = packed(b"WAIT", replicas, WAIT_MS)
        self._count_error = count_error
        self._failed_at_s: float | None = None
        self.is_quiet = False

    async def call(
        self, keys: Sequence[bytes], commands: Sequence[bytes], *, repeatable: bool = False, durable: bool = False
    ) -> list[Any]:
        """Each command names the one key that stands beside it. Gives a reply, or a `Failed`, for each."""
        nodes = self._topology.nodes_of(keys)
        if None in nodes and not self._topology.nodes:
            await self._topology.refresh()
            nodes = self._topology.nodes_of(keys)
        return await self._send(nodes, commands, repeatable, durable and self._replicas > 0, MAX_TRIES)

    async def _send(
        self, nodes: list[Node | None], commands: Sequence[bytes], repeatable: bool, waits: bool, tries: int
    ) -> list[Any]:
        if nodes and nodes.count(nodes[0]) == len(nodes):
            return await self._send_to(nodes[0], commands, repeatable, waits, tries)
        shares: dict[Node | None, list[bytes]] = {node: [] for node in nodes}
        for node, command in zip(nodes, commands, strict=True):
            shares[node].append(command)
        sent = (self._send_to(node, own, repeatable, waits, tries) for node, own in shares.items())
        replies = dict(zip(shares, map(iter, await asyncio.gather(*sent)), strict=True))
        return list(map(next, map(replies.__getitem__, nodes)))

    async def _send_to(
        self, node: Node | None, commands: Sequence[bytes], repeatable: bool, waits: bool, tries: int
    ) -> list[Any]:
        if node is None:
            return [self._failure(self._topology.problem, node)] * len(commands)
        # Only a second try puts anything before a command: ASKING, or the loading of its script.
        sizes = [_count(command) for command in commands] if tries < MAX_TRIES else ()
        try:
            data = b"".join([*commands, self._wait] if waits else commands)
            replies = await node.exchange(data, (sum(sizes) or len(commands)) + waits, repeatable)
        except FAILURES as error:
            return [self._failure(error, node)] * len(commands)
        have_it = replies.pop() if waits else self._replicas
        if sizes:
            end = 0
            replies = [replies[(end := end + size) - 1] for size in sizes]
        doubt: Exception | None = have_it if isinstance(have_it, ReplyError) else None
        if doubt is None and (have_it < self._replicas or not self._topology.is_trusted(node)):
            is_short = have_it < self._replicas
            doubt = OSError(
                f"{have_it} of {self._replicas} replicas have a change" if is_short else "it is being replaced"
            )
        if doubt is not None:
            failure = self._failure(doubt, node)
            replies = [reply if isinstance(reply, ReplyError) else failure for reply in replies]
        if ReplyError in map(type, replies):
            await self._mend(node, commands, replies, repeatable, waits, tries)
        elif self._failed_at_s is not None and monotonic() > self._failed_at_s + CALM_S:
            self._failed_at_s = None
            log.info("the session store is back")
        return replies

    async def _mend(
        self, node: Node, commands: Sequence[bytes], replies: list[Any], repeatable: bool, waits: bool, tries: int
    ) -> None:
        """A command that is redirected, or whose script is unknown, has done nothing and can be sent again."""
        again: dict[int, tuple[Node | None, bytes]] = {}
        failure = None
        for place, (command, reply) in enumerate(zip(commands, replies, strict=True)):
            if not isinstance(reply, ReplyError):
                continue
            kind = str(reply).partition(" ")[0] if tries > 1 else ""
            if kind in ("MOVED", "ASK") and (target := self._topology.redirected(str(reply))):
                again[place] = target, _Several((ASKING,) * (kind == "ASK"), _last_of(command))
            elif kind == "NOSCRIPT":
                again[place] = node, self._with_its_script(command)
            else:
                replies[place] = failure = failure or self._failure(reply, node)
        if again:
            nodes, changed = map(list, zip(*again.values(), strict=True))
            for place, reply in zip(again, await self._send(nodes, changed, repeatable, waits, tries - 1), strict=True):
                replies[place] = reply

    def _with_its_script(self, command: bytes) -> bytes:
        """The script is loaded first. If that has not helped, as behind some proxies, the command carries its text."""
        before, last = getattr(command, "before", ()), _last_of(command)
        script = next(each for each in self._scripts if each.by_digest in last[:100])
        load = packed(b"SCRIPT", b"LOAD", script.text)
        if load in before:
            return _Several(before[1:], last.replace(script.by_digest, script.by_text, 1))
        return _Several((load, *before), last)

    def _failure(self, cause: Exception, node: Node | None) -> Failed:
        self._count_error()
        self._topology.refresh()
        if self._failed_at_s is None and not self.is_quiet:
            where = f"{node.name}: " if node and self._topology.is_sharded else ""
            log.error("the session store is unavailable: %s%s", where, str(cause) or f"no answer in {TIMEOUT_S:g} s")
        self._failed_at_s = monotonic()
        return Failed(cause)


class _Several(bytes):
    """Commands of which only the last one's reply matters."""

    before: tuple[bytes, ...]
    last: bytes

    def __new__(cls, before: tuple[bytes, ...], last: bytes) -> "_Several":
        made = super().__new__(cls, b"".join((*before, last)))
        made.before, made.last = before, last
        return made


def _count(command: bytes) -> int:
    return 1 + len(getattr(command, "before", ()))


def _last_of(command: bytes) -> bytes:
    return getattr(command, "last", command)
