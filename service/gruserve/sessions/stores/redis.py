"""Sessions in Redis or Valkey, shared by replicas. Every command and script names one key, as a cluster requires.

A session is one string, changed only by compare-and-set on its revision. A sorted set counts the sessions for
--max-sessions; steps don't touch it, so a member's score is only the time at which to look at its session again.
"""

import os
from collections.abc import Container, Sequence
from itertools import islice

from gruserve.errors import GruserveError
from gruserve.sessions import record
from gruserve.sessions.record import REVISION_OFFSET, REVISION_SIZE, Session
from gruserve.sessions.stores.base import Lifetime, Store
from gruserve.sessions.stores.redis_link import Command, RedisLink, script_digest

PREFIX = b"gruserve:session:"
INDEX = b"gruserve:sessions"
CHECKS_PER_TURN = 256
# A member whose session never appears, because its replica died while creating it, holds a place for this long.
CREATION_S = 30.0
MAX_WITNESSED = 100_000

SWAP = f"""
local revision = redis.call('GETRANGE', KEYS[1], {REVISION_OFFSET}, {REVISION_OFFSET + REVISION_SIZE - 1})
if revision ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end
return 1
"""
RESERVE = """
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
return redis.call('ZADD', KEYS[1], ARGV[2], ARGV[3])
"""
SWAP_DIGEST, RESERVE_DIGEST = script_digest(SWAP), script_digest(RESERVE)


class RedisStore(Store):
    """It remembers how far it has taken each session, to notice when Redis loses steps that were answered."""

    def __init__(self, lifetime: Lifetime, url: str) -> None:
        super().__init__(lifetime)
        self._link = RedisLink(url, [SWAP, RESERVE], self.count_error)
        self._live = 0
        self._witnessed: dict[str, tuple[bytes, int]] = {}
        self._keep_ms = b"%d" % max(1, 1000 * (lifetime.idle_timeout_s + lifetime.remember_expired_s))

    @property
    def live(self) -> int:
        return self._live

    async def load(self, keys: Sequence[str]) -> list[Session | GruserveError | None]:
        values = await self._link.call([(b"GET", PREFIX + key.encode()) for key in keys], repeatable=True)
        return [None if value is None else self._read(key, value) for key, value in zip(keys, values, strict=True)]

    async def commit(self, keys: Sequence[str], sessions: Sequence[Session]) -> Container[str]:
        commands = []
        revisions = os.urandom(REVISION_SIZE * len(keys))
        for index, (key, session) in enumerate(zip(keys, sessions, strict=True)):
            expected = session.revision
            session.revision = revisions[REVISION_SIZE * index : REVISION_SIZE * (index + 1)]
            commands.append(_swap(key, expected, record.encode(session), self._keep_ms))
        swapped = await self._link.call(commands)
        lost = set()
        for key, session, won in zip(keys, sessions, swapped, strict=True):
            if won:
                self._witnessed[key] = session.birth, session.step
            else:
                lost.add(key)
        return lost

    async def create(self, key: str, old: Session | None, new: Session) -> bool:
        new.birth = os.urandom(REVISION_SIZE)
        due = new.used_at + min(CREATION_S, self.lifetime.idle_timeout_s)
        reserve = "EVALSHA", RESERVE_DIGEST, 1, INDEX, self.lifetime.max_sessions, due, _member(key, new)
        if not (await self._link.call([reserve]))[0]:
            await self._check_due()
            if not (await self._link.call([reserve]))[0]:
                raise self.lifetime.full()
        if await self._write(key, old, new):
            self._live += 1
            return True
        await self._link.call([("ZREM", INDEX, _member(key, new))], repeatable=True)
        return False

    async def replace(self, key: str, old: Session, new: Session | None) -> bool:
        written = await self._write(key, old, new)
        if written and (new is None or new.expired):
            await self._link.call([("ZREM", INDEX, _member(key, old))], repeatable=True)
            self._live = max(0, self._live - 1)
        return written

    async def sweep(self) -> None:
        for key in list(islice(self._witnessed, max(0, len(self._witnessed) - MAX_WITNESSED))):
            del self._witnessed[key]
        while await self._check_due() == CHECKS_PER_TURN:
            pass
        [self._live] = await self._link.call([("ZCARD", INDEX)], repeatable=True)

    def pins(self, model: str, version: str) -> bool:
        """A replica loads an old version again from the bundle folder when one of its sessions comes."""
        return False

    async def close(self) -> None:
        await self._link.close()

    async def _write(self, key: str, old: Session | None, new: Session | None) -> bool:
        if new is not None:
            new.revision = os.urandom(REVISION_SIZE)
        value = b"" if new is None else record.encode(new)
        [swapped] = await self._link.call([_swap(key, old.revision if old else b"", value, self._keep_ms)])
        if swapped:
            self._witnessed.pop(key, None)
        return bool(swapped)

    def _read(self, key: str, value: bytes) -> Session | GruserveError:
        try:
            session = record.decode(value)
        except GruserveError as error:
            return error
        if value[REVISION_OFFSET : REVISION_OFFSET + REVISION_SIZE] != session.revision:
            # No compare-and-set of it could ever succeed.
            return record.damaged("its revision is not in its place")
        if (seen := self._witnessed.get(key)) is not None and session.step < seen[1] and session.birth == seen[0]:
            # Redis has gone back to older data.
            session.doubtful = True
        return session

    async def _check_due(self) -> int:
        lifetime = self.lifetime
        now = lifetime.clock()
        query = ("ZRANGEBYSCORE", INDEX, "-inf", now, "LIMIT", 0, CHECKS_PER_TURN)
        [members] = await self._link.call([query], repeatable=True)
        if not members:
            return 0
        keys = [member[2 * REVISION_SIZE :].decode() for member in members]
        commands: list[Command] = []
        expiring = []
        for member, key, found in zip(members, keys, await self.load(keys), strict=True):
            if not (isinstance(found, Session) and lifetime.is_live(found)):
                self._witnessed.pop(key, None)
            if isinstance(found, GruserveError):
                commands.append(("ZADD", INDEX, "XX", now + lifetime.idle_timeout_s, member))
            elif found is None or found.expired or _member(key, found) != member:
                commands.append(("ZREM", INDEX, member))
            elif lifetime.is_live(found) or key in self.busy:
                due = max(found.used_at + lifetime.idle_timeout_s, now + 0.001)
                commands.append(("ZADD", INDEX, "XX", due, member))
            else:
                expiring.append((member, self._bury(key, found, now)))
        swapped = await self._link.call([swap for _, swap in expiring]) if expiring else []
        buried = [("ZREM", INDEX, member) for (member, _), won in zip(expiring, swapped, strict=True) if won]
        self.expired_total += len(buried)
        if commands or buried:
            await self._link.call(commands + buried, repeatable=True)
        return len(members)

    def _bury(self, key: str, session: Session, now: float) -> Command:
        tombstone = session.tombstone()
        tombstone.revision = os.urandom(REVISION_SIZE)
        left_s = session.used_at + self.lifetime.idle_timeout_s + self.lifetime.remember_expired_s - now
        return _swap(key, session.revision, record.encode(tombstone), b"%d" % max(1, 1000 * left_s))


def _member(key: str, session: Session) -> bytes:
    """Its birth tells a session from an earlier one of the same id."""
    return (session.birth.hex() + key).encode()


def _swap(key: str, expected: bytes, value: bytes, keep_ms: bytes) -> Command:
    return b"EVALSHA", SWAP_DIGEST, b"1", PREFIX + key.encode(), expected, value, keep_ms
