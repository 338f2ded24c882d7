"""All that can be done to a session besides a step. Each operation takes its turn among the session's steps."""

from collections.abc import Callable

from msgspec.structs import replace

from gruserve.errors import GruserveError, SessionExists
from gruserve.sessions.record import Session
from gruserve.sessions.stepper import Stepper
from gruserve.sessions.stores.base import Store
from gruserve.sessions.versions import Pinned


class Sessions:
    def __init__(self, store: Store, stepper: Stepper) -> None:
        self._store = store
        self._stepper = stepper
        self._lifetime = store.lifetime

    async def create(self, key: str, pinned: Pinned, given: bytes, state: bytes) -> Session:
        model, layout = pinned
        session = Session(b"", b"", model.name, model.version, layout.window, given, state, self._lifetime.clock())
        return await self._add(key, session)

    async def get(self, key: str) -> Session:
        """A copy, which later steps don't change."""
        async with self._stepper.turn(key):
            return replace(await self.peek(key))

    async def fork(self, key: str, new_key: str) -> Session:
        fork = replace(await self.get(key), replies=b"", older_replies=b"", used_at=self._lifetime.clock())
        return await self._add(new_key, fork)

    async def set_state(self, key: str, state_for: Callable[[Session], bytes]) -> Session:
        async with self._stepper.turn(key):
            while True:
                old = await self.peek(key)
                new = replace(old, state=state_for(old), doubtful=False, used_at=self._lifetime.clock())
                if await self._store.replace(key, old, new):
                    return replace(new)

    async def delete(self, key: str) -> None:
        async with self._stepper.turn(key):
            while not await self._store.replace(key, await self.peek(key), None):
                pass

    async def end(self, key: str) -> None:
        """Deletes it, but for the reply to its last step."""
        async with self._stepper.turn(key):
            while True:
                old = await self.peek(key)
                if await self._store.replace(key, old, replace(old, state=b"", expired=True)):
                    return

    async def ended(self, key: str) -> Session | None:
        [found] = await self._store.load([key])
        return found if isinstance(found, Session) and found.ended else None

    async def peek(self, key: str) -> Session:
        """Without waiting for a turn: for what never changes, such as its model."""
        [found] = await self._store.load([key])
        return self._lifetime.require_live(key, found)

    async def _add(self, key: str, session: Session) -> Session:
        async with self._stepper.turn(key):
            while True:
                [old] = await self._store.load([key])
                if isinstance(old, GruserveError) or (old is not None and self._lifetime.is_live(old)):
                    name = key.partition("/")[2]
                    raise SessionExists(f"session {name!r} exists already; use it, delete it, or choose another id")
                if await self._store.create(key, old, session):
                    return replace(session)
