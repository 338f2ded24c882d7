"""What every store of sessions promises."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

from gruserve.errors import GruserveError, SessionExpired, TooManySessions, UnknownSession
from gruserve.sessions.record import Session


@dataclass(frozen=True)
class Lifetime:
    """remember_expired_s: for how long after its expiry a session answers 410, rather than 404."""

    idle_timeout_s: float
    remember_expired_s: float
    max_sessions: int
    clock: Callable[[], float] = time.time

    def require_live(self, key: str, found: Session | GruserveError | None, final_step: int | None = None) -> Session:
        """A session that has ended is still there for a retry of its `final_step`."""
        if isinstance(found, GruserveError):
            raise found
        name = key.partition("/")[2][:200]
        if found is not None and found.ended and final_step == found.step - 1:
            return found
        if found is not None and not found.ended:
            idle_s = self.clock() - found.used_at
            if idle_s < self.idle_timeout_s and not found.expired:
                return found
            if idle_s < self.idle_timeout_s + self.remember_expired_s:
                raise SessionExpired(f"session {name!r} expired after {self.idle_timeout_s:g} s idle; create a new one")
        raise UnknownSession(f"there is no session {name!r}; create one with POST /sessions")

    def is_live(self, session: Session) -> bool:
        return not session.expired and self.clock() - session.used_at < self.idle_timeout_s

    def full(self) -> TooManySessions:
        problem = f"the limit of {self.max_sessions} sessions is reached"
        return TooManySessions(f"{problem}; delete some, wait for them to expire, or raise --max-sessions")


class Store(ABC):
    """A key is a session's owner and its id. The caller works on one key at a time, but other replicas may too.

    busy: the keys that the caller is working on. Any method may raise StoreUnavailable.
    on_slow: is called when some of the keys of a call hold it up, and `lanes_of` has begun to tell those apart.
    confirms: whether what is loaded may not be durable yet, so that a retry is answered only after a commit.
    """

    confirms = False

    def __init__(self, lifetime: Lifetime) -> None:
        self.lifetime = lifetime
        self.busy: Set[str] = frozenset()
        self.on_slow: Callable[[], None] = lambda: None
        self.expired_total = 0
        self.errors_total = 0

    def count_error(self) -> None:
        self.errors_total += 1

    def require_writable(self) -> None:  # noqa: B027
        """For a store that writes steps after they are answered: refuses them while that fails."""

    def lanes_of(self, keys: Sequence[str]) -> Sequence[Hashable] | None:
        """While parts of the store are slow: for each key, which of them has it, or None."""
        return None

    @property
    @abstractmethod
    def live(self) -> int:
        """The number of live sessions, as of the last sweep or later."""

    @abstractmethod
    async def load(self, keys: Sequence[str]) -> Sequence[Session | GruserveError | None]:
        """Expired sessions too. An error stands for a session that can't be read."""

    @abstractmethod
    async def commit(self, keys: Sequence[str], sessions: Sequence[Session]) -> Mapping[str, GruserveError | None]:
        """Keeps loaded sessions that steps have changed in place.

        Gives the keys for which that failed, each with why, or with None if another replica wrote first.
        """

    @abstractmethod
    async def create(self, key: str, old: Session | None, new: Session) -> bool:
        """`old` is the expired session that was loaded, if any. False if another replica wrote first."""

    @abstractmethod
    async def replace(self, key: str, old: Session, new: Session | None) -> bool:
        """None deletes, and an expired one frees its place likewise. False if another replica wrote first."""

    @abstractmethod
    async def sweep(self) -> None:
        """Periodic work, such as freeing what has expired."""

    @abstractmethod
    def pins(self, model: str, version: str) -> bool:
        """Whether this process must keep the version loaded."""

    @abstractmethod
    async def close(self) -> None: ...
