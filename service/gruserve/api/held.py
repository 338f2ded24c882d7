"""The one cap on the bytes that are held for clients: requests on their way in, and replies on their way out."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from time import monotonic

# So much is never counted, so small requests cost nothing here and are served whatever others hold.
UNCOUNTED_BYTES = 2**16
STALLED_S = 1.0
# A number of a reply, in an array and in JSON.
VALUE_BYTES = 16
SHARE_FOR_BUILDING = 4
NO_ROOM = "the server holds as many bytes as it may (--max-held-bytes); send it again shortly"


class HeldBytes:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self.holds: set[Hold] = set()
        # When a hold last ended, until someone has returned that memory to the system.
        self.freed_at: float | None = None
        self._building = 0
        self._next, self._built = asyncio.Lock(), asyncio.Event()

    def building(self, values: int) -> AbstractAsyncContextManager[None]:
        """A reply is held only once it is whole, so a large one waits to be begun while others fill their share."""
        return self._build(values * VALUE_BYTES) if values > UNCOUNTED_BYTES else nullcontext()

    def watch_replies(self) -> None:
        for hold in self.holds:
            if hold.unsent is not None:
                hold.note_progress(hold.unsent())

    def make_room(self, newest: "Hold") -> None:
        """Drops what has stalled, and then the rest. Of each, requests go first, since none of them was applied."""
        self.watch_replies()
        stalled_at = monotonic() - STALLED_S
        for hold in sorted(self.holds, key=lambda each: (each.moved_at > stalled_at, bool(each.unsent), each.moved_at)):
            if self.total > self.limit and hold.waiting and not (hold is newest and hold.unsent):
                hold.set(0, hold.size - hold.waiting)
                hold.dropped = True
                hold.drop()

    @asynccontextmanager
    async def _build(self, size: int) -> AsyncIterator[None]:
        async with self._next:
            while self._building and self._building + size > self.limit // SHARE_FOR_BUILDING:
                self._built.clear()
                await self._built.wait()
            self._building += size
        try:
            yield
        finally:
            self._building -= size
            self._built.set()


class Hold:
    """The bytes of one client in one direction.

    drop: frees the bytes that are waiting, and lets the client know.
    unsent: for replies, how much of them has yet to leave.
    """

    def __init__(self, held: HeldBytes, drop: Callable[[], object], unsent: Callable[[], int] | None = None) -> None:
        self._held = held
        self.drop = drop
        self.unsent = unsent
        self.size = self.waiting = self._mark = 0
        self.moved_at = 0.0
        self.dropped = False

    def set(self, waiting: int, working: int = 0) -> None:
        """Work that has begun can't be dropped. If the total passes the cap, any hold may be, this one too."""
        held, old_size = self._held, self.size
        self.waiting = waiting if waiting > UNCOUNTED_BYTES else 0
        self.size = self.waiting + (working if working > UNCOUNTED_BYTES else 0)
        held.total += self.size - old_size
        self.note_progress(self.waiting)
        if self.size:
            held.holds.add(self)
        elif old_size:
            held.holds.remove(self)
            held.freed_at = monotonic()
        if self.size > old_size and held.total > held.limit:
            held.make_room(self)

    def reserve(self, size: int) -> bool:
        """Only if no one has to give way."""
        if fits := self._held.total + size <= self._held.limit:
            self.set(size)
        return fits

    def note_progress(self, position: int) -> None:
        """A trickle is no progress."""
        if (mark := position // UNCOUNTED_BYTES) != self._mark:
            self._mark, self.moved_at = mark, monotonic()
