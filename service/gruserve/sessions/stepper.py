"""Applies steps: each session's one at a time and in order, and those of different sessions in batches."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from xxhash import xxh3_64_digest

from gruserve.engine.batches import Result
from gruserve.engine.model import Model
from gruserve.engine.scheduler import QUICK_S, Scheduler
from gruserve.errors import GruserveError, Overloaded
from gruserve.sessions.group import Group
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing
from gruserve.sessions.record import Session
from gruserve.sessions.step import UNNUMBERED, Step, replay
from gruserve.sessions.stores.base import Store
from gruserve.sessions.versions import Versions

STEPS_PER_TURN = 256

# A group, with the step of each of its sessions.
Work: TypeAlias = tuple[Group, Sequence[Step]]


class Stepper:
    """A turn loads the sessions of the steps that are ready, runs them in groups, commits, and only then answers.

    Nothing is awaited, locked or timed for a single step. A submitted step goes through even if its caller leaves.
    """

    def __init__(self, store: Store, versions: Versions, scheduler: Scheduler, max_queue: int, replay_window: int):
        self._store = store
        self._versions = versions
        self._scheduler = scheduler
        self._max_queue = max_queue
        self._replay_window = replay_window
        # A key is here while its session is being worked on, with whatever waits behind.
        self._lines: dict[str, deque[Step | asyncio.Future[None]] | None] = {}
        self._ready: list[Step] = []
        self._driving = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.depth = 0
        store.busy = self._lines.keys()

    def submit(self, steps: Sequence[Step]) -> None:
        self._admit(len(steps))
        lines, ready = self._lines, self._ready
        for step in steps:
            if step.key in lines:
                self._wait(step.key, step)
            else:
                lines[step.key] = None
                ready.append(step)
        self._wake()

    async def apply(self, step: Step) -> Step:
        """Submits one step, waits for it, and raises its error."""
        done = asyncio.Event()
        step.done = lambda _: done.set()
        self.submit([step])
        await done.wait()
        if step.error is None:
            return step
        try:
            raise step.error
        finally:
            step.error = None

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        """Has the session to itself, after the steps that came earlier."""
        self._admit(1)
        if key in self._lines:
            called = asyncio.get_running_loop().create_future()
            self._wait(key, called)
            try:
                await called
            except asyncio.CancelledError:
                self.depth -= 1
                if not called.cancelled():
                    self._release(key)
                raise
        else:
            self._lines[key] = None
        try:
            yield
        finally:
            self.depth -= 1
            self._release(key)

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _admit(self, count: int) -> None:
        if self.depth + count > self._max_queue:
            raise Overloaded(f"the queue of steps is at its limit of {self._max_queue}; try again shortly")
        self.depth += count

    def _wait(self, key: str, waiter: Step | asyncio.Future[None]) -> None:
        if (line := self._lines[key]) is None:
            line = self._lines[key] = deque()
        line.append(waiter)

    def _release(self, key: str) -> None:
        line = self._lines[key]
        while line:
            waiter = line.popleft()
            if isinstance(waiter, Step):
                self._again([waiter])
                return
            if not waiter.cancelled():
                waiter.set_result(None)
                return
        del self._lines[key]

    def _again(self, steps: Sequence[Step]) -> None:
        self._ready += steps
        self._wake()

    def _wake(self) -> None:
        if self._ready and not self._driving:
            self._driving = True
            self._spawn(self._drive())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _drive(self) -> None:
        try:
            while self._ready:
                steps, self._ready = self._ready[:STEPS_PER_TURN], self._ready[STEPS_PER_TURN:]
                await self._advance(steps)
                if self._ready:
                    await asyncio.sleep(0)
        finally:
            self._driving = False

    async def _advance(self, steps: list[Step]) -> None:
        try:
            found = await self._store.load([step.key for step in steps])
        except Exception as error:
            # Those that queued meanwhile would only wait for the same failure.
            waiting, self._ready = self._ready, []
            self._fail(steps + waiting, error)
            return
        pending = self._sort(steps, found)
        applied: list[Step] = []
        sessions: list[Session] = []
        spent_s = 0.0
        while pending:
            group, own = pending.pop()
            seconds = group.seconds
            if spent_s + seconds > QUICK_S or self._scheduler.runs_steps_like(group.model, group.packing.most_frames):
                self._spawn(self._run_aside(group, own))
                continue
            spent_s += seconds
            try:
                self._apply(group, own, self._scheduler.run_now(group.model, group.batch()) if group.runs else None)
            except Exception as error:
                pending += self._narrow(group, own, error)
            else:
                applied += own
                sessions += group.sessions
        if applied:
            await self._commit(applied, sessions)

    def _sort(self, steps: list[Step], found: Sequence[Any]) -> list[Work]:
        """Answers retries and refusals at once, and groups the rest.

        This loop is most of what a step costs, so what it looked up for one step is first tried on the next.
        """
        lifetime = self._store.lifetime
        idle_since = lifetime.clock() - lifetime.idle_timeout_s
        groups: dict[Hashable, tuple[Model, Layout, Packing, list[Any]]] = {}
        layout: Any = None
        name = version = window = last_key = None
        for step, session in zip(steps, found, strict=False):
            try:
                if type(session) is not Session or session.used_at <= idle_since or session.expired:
                    lifetime.require_live(step.key, session)
                if session.version != version or session.model != name or session.window != window:
                    if (pinned := self._versions.if_loaded(session)) is None:
                        self._spawn(self._fetch_version(step, session))
                        continue
                    (model, layout), name, version, window = pinned, session.model, session.version, session.window
                step.layout = layout
                if step.read is not None:
                    packing, data, number = step.read(layout, step.body)
                    if number is not None:
                        step.number = number
                elif (packing := layout.raw_sizes.get(len(data := step.body))) is None:
                    packing, data = layout.read_raw(data)
                digest = xxh3_64_digest(data, packing.seed)
                if step.number != session.step and (step.number != UNNUMBERED or session.doubtful):
                    replay(step, session, digest)
                    self._finish([step])
                    continue
                if window:
                    packing, data = layout.slide(session.state, packing, data)
            except Exception as error:
                self._fail([step], error)
                continue
            key: Hashable = packing if layout.batches else step.key
            if session.given:
                key = key, session.given[: layout.given.tag_size]
            if key is not last_key:
                last_key = key
                members = groups.setdefault(key, (model, layout, packing, []))[-1]
            members.append((step, session, data, digest))
        return [_work(*group) for group in groups.values()]

    async def _fetch_version(self, step: Step, session: Session) -> None:
        try:
            await self._versions.of(session)
        except Exception as error:
            self._fail([step], error)
        else:
            self._again([step])

    async def _run_aside(self, group: Group, steps: Sequence[Step]) -> None:
        try:
            result = await self._scheduler.submit(group.model, group.batch(), steps=True) if group.runs else None
            self._apply(group, steps, result)
        except Exception as error:
            for half in self._narrow(group, steps, error):
                self._spawn(self._run_aside(*half))
        else:
            await self._commit(steps, group.sessions)

    def _apply(self, group: Group, steps: Sequence[Step], result: Result | None) -> None:
        pipelined = [step.pipelined for step in steps]
        packings, outputs = group.apply(result, pipelined, self._store.lifetime.clock(), self._replay_window)
        for step, session, packing, data in zip(steps, group.sessions, packings, outputs, strict=True):
            step.applied, step.packing, step.outputs = session.step - 1, packing, data

    def _narrow(self, group: Group, steps: Sequence[Step], error: Exception) -> list[Work]:
        """Halving finds the steps at fault, and lets the others through."""
        if middle := len(steps) // 2:
            return [(group.part(half), steps[half]) for half in (slice(middle), slice(middle, None))]
        self._fail(steps, error)
        return []

    async def _commit(self, steps: Sequence[Step], sessions: Sequence[Session]) -> None:
        try:
            lost = await self._store.commit([step.key for step in steps], sessions)
        except Exception as error:
            self._fail(steps, error)
            return
        if lost:
            self._again([step for step in steps if step.key in lost])
            steps = [step for step in steps if step.key not in lost]
        self._finish(steps)

    def _fail(self, steps: Sequence[Step], error: Exception) -> None:
        if isinstance(error, GruserveError):
            # A traceback leads back to the steps, and that cycle would hold their bodies until the next collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        for step in steps:
            step.error = error
        self._finish(steps)

    def _finish(self, steps: Sequence[Step]) -> None:
        lines = self._lines
        self.depth -= len(steps)
        for step in steps:
            if lines[step.key]:
                self._release(step.key)
            else:
                del lines[step.key]
            try:
                step.done(step)
            except Exception as error:
                # Its reply could not be written. The caller must still hear something, and the others their replies.
                step.error = error
                asyncio.get_running_loop().call_soon(step.done, step)


def _work(model: Model, layout: Layout, packing: Packing, members: list[Any]) -> Work:
    steps, sessions, inputs, digests = zip(*members, strict=True)
    return Group(model, layout, packing, sessions, inputs, digests), steps
