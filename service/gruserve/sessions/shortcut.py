"""Applies a whole message of steps as columns, with no object for each step."""

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

from xxhash import xxh3_64_digest

from gruserve.engine.scheduler import QUICK_S, Scheduler
from gruserve.sessions.group import Group
from gruserve.sessions.packing import Packing
from gruserve.sessions.record import Session
from gruserve.sessions.step import UNNUMBERED
from gruserve.sessions.stores.memory import MemoryStore
from gruserve.sessions.versions import Versions

# Fewer steps gain more from sharing a batch with those of other callers.
MIN_STEPS = 16

_kind_of = attrgetter("model", "version", "window", "doubtful")
_number_of, _used_at = attrgetter("step"), attrgetter("used_at")


class Applied(NamedTuple):
    numbers: Sequence[int]
    packings: Sequence[Packing]
    outputs: Sequence[bytes]


class Shortcut:
    """For the usual message: the next step, of one size, for each of many idle sessions of one model, in memory."""

    def __init__(self, store: MemoryStore, versions: Versions, scheduler: Scheduler, replay_window: int) -> None:
        self._store = store
        self._versions = versions
        self._scheduler = scheduler
        self._replay_window = replay_window

    def apply(self, keys: Sequence[str], numbers: tuple[int, ...], bodies: Sequence[bytes]) -> Applied | None:
        """None if anything is unusual or fails. Then nothing has changed, and the stepper takes the steps."""
        count = len(keys)
        if count < MIN_STEPS or (sessions := self._store.all_idle(keys)) is None:
            return None
        expected = tuple(map(_number_of, sessions))
        if numbers != expected and numbers.count(UNNUMBERED) != count:
            return None
        now = self._store.lifetime.clock()
        if now - min(map(_used_at, sessions)) >= self._store.lifetime.idle_timeout_s:
            return None
        if (group := self._group(sessions, bodies)) is None or group.seconds > QUICK_S:
            return None
        try:
            result = self._scheduler.run_now(group.model, group.batch())
            packings, outputs = group.apply(result, repeat(True), now, self._replay_window)
        except Exception:
            return None
        self._store.renew(keys)
        return Applied(expected, packings, outputs)

    def _group(self, sessions: list[Session], bodies: Sequence[bytes]) -> Group | None:
        first = sessions[0]
        if first.doubtful or list(map(_kind_of, sessions)).count(_kind_of(first)) != len(sessions):
            return None
        if (pinned := self._versions.if_loaded(first)) is None or len(set(map(len, bodies))) > 1:
            return None
        model, layout = pinned
        packing = layout.raw_sizes.get(len(bodies[0]))
        if packing is None or layout.window or layout.given.free_axes or not layout.batches:
            return None
        return Group(model, layout, packing, sessions, bodies, list(map(xxh3_64_digest, bodies, repeat(packing.seed))))
