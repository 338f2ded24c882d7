"""Sessions in this process's memory."""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, Sequence
from itertools import islice, takewhile

from gruserve.errors import GruserveError
from gruserve.sessions.record import Session
from gruserve.sessions.stores.base import Lifetime, Store

EXPIRIES_PER_TURN = 512
MIN_TOMBSTONES = 100_000


class MemoryStore(Store):
    """Both tables are in order of last use, so expiry only ever looks at their fronts."""

    def __init__(self, lifetime: Lifetime) -> None:
        super().__init__(lifetime)
        self._live: OrderedDict[str, Session] = OrderedDict()
        self._tombstones: OrderedDict[str, Session] = OrderedDict()
        self._pins: Counter[tuple[str, str]] = Counter()

    @property
    def live(self) -> int:
        return len(self._live)

    async def load(self, keys: Sequence[str]) -> list[Session | None]:
        found = list(map(self._live.get, keys))
        return found if all(found) else list(map(self._tombstones.get, keys, found))

    async def commit(self, keys: Sequence[str], sessions: Sequence[Session]) -> Mapping[str, GruserveError | None]:
        """Steps have changed the sessions themselves, so only their order is left to do."""
        deque(map(self._live.move_to_end, keys), maxlen=0)
        return {}

    async def create(self, key: str, old: Session | None, new: Session) -> bool:
        self._make_room(key)
        self._put(key, new)
        return True

    async def replace(self, key: str, old: Session, new: Session | None) -> bool:
        self._put(key, new)
        return True

    async def sweep(self) -> None:
        while self._expire_some() + self._forget_some():
            await asyncio.sleep(0)

    def pins(self, model: str, version: str) -> bool:
        return (model, version) in self._pins

    async def close(self) -> None:
        self._live.clear()

    def _make_room(self, key: str) -> None:
        if key in self._live:
            self._expire(key)
        if len(self._live) >= self.lifetime.max_sessions:
            self._expire_some()
            if len(self._live) >= self.lifetime.max_sessions:
                raise self.lifetime.full()

    def _put(self, key: str, session: Session | None) -> None:
        self._tombstones.pop(key, None)
        if (old := self._live.pop(key, None)) is not None:
            pin = old.model, old.version
            self._pins[pin] -= 1
            if not self._pins[pin]:
                del self._pins[pin]
        if session is None:
            return
        if session.expired:
            self._tombstones[key] = session
        else:
            self._live[key] = session
            self._pins[session.model, session.version] += 1

    def _expire(self, key: str) -> None:
        self._put(key, self._live[key].tombstone())
        self.expired_total += 1

    def _expire_some(self) -> int:
        idle = takewhile(lambda item: not self.lifetime.is_live(item[1]), self._live.items())
        keys = list(islice((key for key, _ in idle if key not in self.busy), EXPIRIES_PER_TURN))
        for key in keys:
            self._expire(key)
        return len(keys)

    def _forget_some(self) -> int:
        lifetime = self.lifetime
        before = lifetime.clock() - lifetime.idle_timeout_s - lifetime.remember_expired_s
        excess = len(self._tombstones) - max(MIN_TOMBSTONES, lifetime.max_sessions)
        oldest = enumerate(islice(self._tombstones.items(), EXPIRIES_PER_TURN))
        keys = [key for index, (key, session) in oldest if index < excess or session.used_at <= before]
        for key in keys:
            self._put(key, None)
        return len(keys)
