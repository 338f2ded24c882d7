"""Sessions in Redis or Valkey, shared by replicas. Every command and script names one key, as a cluster requires.

A session is one string, changed only by compare-and-set on its revision. Sorted sets count the sessions for
--max-sessions; steps don't touch them, so a member's score is only the time at which to look at its session again.
One server has one such index. A cluster has many, and a session's is on its own node, and is its birth's first byte.
"""

import os
import random
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

from gruserve.errors import GruserveError
from gruserve.sessions import record
from gruserve.sessions.record import REVISION_OFFSET, REVISION_SIZE, Session
from gruserve.sessions.stores.base import Lifetime, Store
from gruserve.sessions.stores.redis.address import read_address
from gruserve.sessions.stores.redis.link import Failed, Link, Script
from gruserve.sessions.stores.redis.node import packed
from gruserve.sessions.stores.redis.topology import topology_of

PREFIX = b"gruserve:session:"
INDEX = b"gruserve:sessions"
CLUSTER_INDEXES = [b"%b:%d" % (INDEX, number) for number in range(256)]
CHECKS_PER_TURN = 256
# A member whose session never appears, because its replica died while creating it, holds a place for this long.
CREATION_S = 30.0
MAX_WITNESSED = 100_000

_IF_UNCHANGED = f"""
local revision = redis.call('GETRANGE', KEYS[1], {REVISION_OFFSET}, {REVISION_OFFSET + REVISION_SIZE - 1})
if revision ~= ARGV[1] then return 0 end
"""
SWAP = Script(f"{_IF_UNCHANGED}redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1")
# A full store lets a script add data only once it has removed some.
SHRINK = Script(f"""{_IF_UNCHANGED}redis.call('DEL', KEYS[1])
if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end return 1""")
POSTPONE = Script("if redis.call('ZREM', KEYS[1], ARGV[2]) == 1 then redis.call('ZADD', KEYS[1], ARGV[1], ARGV[2]) end")
RESERVE = Script("""
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
return redis.call('ZADD', KEYS[1], ARGV[2], ARGV[3])
""")
# Formatting costs half of what a packer does.
_GET = b"*2\r\n$3\r\nGET\r\n$%d\r\n%b\r\n"


class RedisStore(Store):
    """It remembers how far it has taken each session, to notice when Redis loses steps that were answered."""

    def __init__(self, lifetime: Lifetime, url: str, replicas: int = 0) -> None:
        super().__init__(lifetime)
        self.topology = topology_of(read_address(url))
        self.topology.on_slow = lambda: self.on_slow() if self.topology.is_sharded else None
        self.confirms = replicas > 0
        self._link = Link(self.topology, [SWAP, SHRINK, POSTPONE, RESERVE], replicas, self.count_error)
        self._indexes = CLUSTER_INDEXES if self.topology.is_sharded else [INDEX]
        self._counts = [0] * len(self._indexes)
        self._witnessed: dict[str, tuple[bytes, int]] = {}
        self._keep_ms = keep = b"%d" % max(1, 1000 * (lifetime.idle_timeout_s + lifetime.remember_expired_s))
        sized = b"$%d\r\n%b\r\n"
        self._swap = b"*7\r\n%b$1\r\n1\r\n%b%b" % (SWAP.by_digest, sized * 3, sized % (len(keep), keep))

    @property
    def live(self) -> int:
        return sum(self._counts)

    def lanes_of(self, keys: Sequence[str]) -> Sequence[Hashable] | None:
        if not (self.topology.is_sharded and any(node.is_slow for node in self.topology.nodes)):
            return None
        return [node if node and node.is_slow else None for node in self.topology.nodes_of(_names(keys))]

    async def load(self, keys: Sequence[str]) -> list[Session | GruserveError | None]:
        names = _names(keys)
        values = await self._link.call(names, [_GET % (len(name), name) for name in names], repeatable=True)
        if not self.topology.is_sharded and values and all(isinstance(value, Failed) for value in values):
            raise values[0]
        return [self._read(key, value) if type(value) is bytes else value for key, value in zip(keys, values)]

    async def commit(self, keys: Sequence[str], sessions: Sequence[Session]) -> Mapping[str, GruserveError | None]:
        names, commands, swap, encode = _names(keys), [], self._swap, record.encode
        revisions = os.urandom(REVISION_SIZE * len(keys))
        for start, name, session in zip(range(0, len(revisions), REVISION_SIZE), names, sessions):
            expected, session.revision = session.revision, revisions[start : start + REVISION_SIZE]
            value = encode(session)
            commands.append(swap % (len(name), name, len(expected), expected, len(value), value))
        refused = {}
        for key, session, reply in zip(keys, sessions, await self._link.call(names, commands, durable=True)):
            if reply == 1:
                self._witnessed[key] = session.birth, session.step
            else:
                refused[key] = reply or None
        return refused

    async def create(self, key: str, old: Session | None, new: Session) -> bool:
        number = self._index_beside(PREFIX + key.encode())
        new.birth = bytes([number] * self.topology.is_sharded) + os.urandom(REVISION_SIZE - self.topology.is_sharded)
        if not await self._reserve(number, key, new):
            await self._check_due()
            await self._recount()
            if not await self._reserve(number, key, new):
                raise self.lifetime.full()
        if not (written := await self._write(key, old, new)):
            await self._release(key, new)
        return written

    async def replace(self, key: str, old: Session, new: Session | None) -> bool:
        written = await self._write(key, old, new)
        if written and (new is None or new.expired):
            await self._release(key, old)
        return written

    async def sweep(self) -> None:
        for key in list(islice(self._witnessed, max(0, len(self._witnessed) - MAX_WITNESSED))):
            del self._witnessed[key]
        while await self._check_due():
            pass
        await self._recount()

    def pins(self, model: str, version: str) -> bool:
        """A replica loads an old version again from the bundle folder when one of its sessions comes."""
        return False

    async def close(self) -> None:
        await self.topology.close()

    async def try_every_command(self) -> list[Failed]:
        """On names that no session can have, enough of them to reach each node. It leaves nothing behind."""
        self._link.is_quiet, member = True, b" " * 2 * REVISION_SIZE + b"trial"
        names, index = [b"%btrial %d" % (PREFIX, number) for number in range(32)], self._indexes[0]
        trial = names[0] + os.urandom(8).hex().encode()
        commands = [
            (trial, SWAP.call(trial, b"", b"x", 10_000)),
            (index, RESERVE.call(index, 2**53, 0, member)),
            (index, POSTPONE.call(index, 0, member)),
            (index, packed(b"ZRANGEBYSCORE", index, 0, 0)),
            (index, packed(b"ZREM", index, member)),
            (trial, SHRINK.call(trial, b"", b"", 1)),
        ]
        replies = await self._link.call(names, [_GET % (len(name), name) for name in names])
        for key, command in commands if Failed not in map(type, replies) else ():
            replies += await self._link.call([key], [command], durable=command is commands[0][1])
        return [reply for reply in replies if isinstance(reply, Failed)]

    async def _one(self, key: bytes, command: bytes, durable: bool = False) -> Any:
        [reply] = await self._link.call([key], [command], durable=durable)
        if isinstance(reply, Failed):
            raise reply
        return reply

    def _index_beside(self, name: bytes) -> int:
        """So that a session needs no other node than its own."""
        numbers = range(len(self._indexes))
        for number in random.sample(numbers, min(len(numbers), 8)) + list(numbers):
            if len(set(self.topology.nodes_of([name, self._indexes[number]]))) == 1:
                return number
        return random.choice(numbers)

    def _index_of(self, session: Session) -> int:
        return session.birth[0] if self.topology.is_sharded else 0

    async def _reserve(self, number: int, key: str, session: Session) -> bool:
        """The other indexes count as they were last seen."""
        room = self.lifetime.max_sessions - self.live + self._counts[number]
        due, index = session.used_at + min(CREATION_S, self.lifetime.idle_timeout_s), self._indexes[number]
        self._counts[number] += 1
        if not (has_room := bool(await self._one(index, RESERVE.call(index, room, due, _member(key, session))))):
            self._counts[number] -= 1
        return has_room

    async def _release(self, key: str, session: Session) -> None:
        """If this fails, a sweep does it."""
        index = self._indexes[number := self._index_of(session)]
        self._counts[number] = max(0, self._counts[number] - 1)
        await self._link.call([index], [packed(b"ZREM", index, _member(key, session))], repeatable=True)

    async def _recount(self) -> None:
        commands = [packed(b"ZCARD", index) for index in self._indexes]
        counts = await self._link.call(self._indexes, commands, repeatable=True)
        self._counts = [old if isinstance(new, Failed) else new for old, new in zip(self._counts, counts)]

    async def _write(self, key: str, old: Session | None, new: Session | None) -> bool:
        name, expected = PREFIX + key.encode(), old.revision if old else b""
        if new is not None:
            new.revision = os.urandom(REVISION_SIZE)
        script, value = SHRINK if new is None or new.expired else SWAP, b"" if new is None else record.encode(new)
        if swapped := await self._one(name, script.call(name, expected, value, self._keep_ms), durable=True):
            self._witnessed.pop(key, None)
        return bool(swapped)

    def _read(self, key: str, value: bytes) -> Session | GruserveError:
        try:
            session = record.decode(value)
        except GruserveError as error:
            return error
        if not value.startswith(session.revision, REVISION_OFFSET) or len(session.revision) != REVISION_SIZE:
            # No compare-and-set of it could ever succeed.
            return record.damaged("its revision is not in its place")
        if (seen := self._witnessed.get(key)) is not None and session.step < seen[1] and session.birth == seen[0]:
            # Redis has gone back to older data.
            session.doubtful = True
        return session

    async def _check_due(self) -> bool:
        """Gives whether more may be due. What fails is left for the next time."""
        lifetime, call = self.lifetime, self._link.call
        now, most = lifetime.clock(), max(8, CHECKS_PER_TURN // len(self._indexes))
        queries = [packed(b"ZRANGEBYSCORE", each, b"-inf", now, b"LIMIT", 0, most) for each in self._indexes]
        listed = zip(self._indexes, await call(self._indexes, queries, repeatable=True))
        due = [(index, member) for index, members in listed if isinstance(members, list) for member in members]
        keys = [member[2 * REVISION_SIZE :].decode() for _, member in due]
        changes, expiring, stuck = list[tuple[bytes, bytes]](), [], 0
        for (index, member), key, found in zip(due, keys, await self.load(keys)):
            if isinstance(found, Failed):
                stuck += 1
                continue
            if not (isinstance(found, Session) and lifetime.is_live(found)):
                self._witnessed.pop(key, None)
            removal = index, packed(b"ZREM", index, member)
            if isinstance(found, GruserveError):
                changes.append((index, POSTPONE.call(index, now + lifetime.idle_timeout_s, member)))
            elif found is None or found.expired or _member(key, found) != member:
                changes.append(removal)
            elif lifetime.is_live(found) or key in self.busy:
                again = max(found.used_at + lifetime.idle_timeout_s, now + 0.001)
                changes.append((index, POSTPONE.call(index, again, member)))
            else:
                expiring.append((PREFIX + key.encode(), self._bury(key, found, now), removal))
        swapped = await call([name for name, _, _ in expiring], [command for _, command, _ in expiring])
        buried = [removal for (_, _, removal), reply in zip(expiring, swapped) if reply == 1]
        self.expired_total += len(buried)
        changes += buried
        changed = await call([index for index, _ in changes], [command for _, command in changes], repeatable=True)
        return len(due) >= most and not stuck and Failed not in map(type, changed + swapped)

    def _bury(self, key: str, session: Session, now: float) -> bytes:
        tombstone = session.tombstone()
        tombstone.revision = os.urandom(REVISION_SIZE)
        left_ms = 1000 * (session.used_at + self.lifetime.idle_timeout_s + self.lifetime.remember_expired_s - now)
        return SHRINK.call(PREFIX + key.encode(), session.revision, record.encode(tombstone), int(max(1, left_ms)))


def _names(keys: Sequence[str]) -> list[bytes]:
    return [PREFIX + key.encode() for key in keys]


def _member(key: str, session: Session) -> bytes:
    """Its birth tells a session from an earlier one of the same id."""
    return (session.birth.hex() + key).encode()
