"""Applies steps: each session's one at a time and in order, and those of different sessions in batches."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import chain, repeat
from typing import Any

from xxhash import xxh3_64_digest

from gruserve.arguments import UNNUMBERED
from gruserve.engine.scheduler import QUICK_S, Scheduler
from gruserve.errors import GruserveError, Overloaded, TooLarge
from gruserve.sessions.group import Group
from gruserve.sessions.record import Session
from gruserve.sessions.replay import replay
from gruserve.sessions.steps import Message, Outcome, Step
from gruserve.sessions.stores.base import Store
from gruserve.sessions.versions import Versions

STEPS_PER_TURN = 256


class Stepper:
    """A turn loads the sessions of the steps that are ready, runs them in groups, commits, and only then answers.

    Nothing is awaited, locked or timed for a single step. A submitted step goes through even if its caller leaves.
    """

    def __init__(self, store: Store, versions: Versions, scheduler: Scheduler) -> None:
        self._store = store
        self._versions = versions
        self._limits = versions.limits
        self._scheduler = scheduler
        # A key is here while its session is being worked on, with whatever waits behind.
        self._lines: dict[str, deque[Step | asyncio.Future[None]] | None] = {}
        self._ready: list[Step] = []
        self._driving = False
        self.stopping = False
        self.depth = 0
        store.busy = self._lines.keys()

    def submit(
        self,
        keys: Sequence[str],
        numbers: Sequence[int],
        inputs: Sequence[Any],
        done: Callable[[list[Outcome]], None],
        pipelined: bool = True,
        final: bool = False,
    ) -> None:
        """Takes steps as columns, with inputs for `Layout.read`. `done` gets their outcomes once all have one.

        pipelined: whether earlier replies must be kept too, since they may not have arrived.
        final: whether a step ends its session, and so may be the retry of one that did.
        """
        self._admit(count := len(keys))
        message = Message(done, pipelined, final, [None] * count, count)
        lines, ready = self._lines, self._ready
        for step in zip(keys, numbers, inputs, repeat(message), range(count), strict=False):
            if (key := step[0]) in lines:
                self._wait(key, step)
            else:
                lines[key] = None
                ready.append(step)
        self._wake()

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

    def _admit(self, count: int) -> None:
        if self.stopping:
            raise Overloaded("the server is stopping; try again shortly")
        if self.depth + count > self._limits.queue:
            raise Overloaded(f"the queue of steps is at its limit of {self._limits.queue}; try again shortly")
        self.depth += count

    def _wait(self, key: str, waiter: Step | asyncio.Future[None]) -> None:
        if (line := self._lines[key]) is None:
            line = self._lines[key] = deque()
        line.append(waiter)

    def _release(self, key: str) -> None:
        line = self._lines[key]
        while line:
            waiter = line.popleft()
            if isinstance(waiter, tuple):
                self._again(waiter)
                return
            if not waiter.cancelled():
                waiter.set_result(None)
                return
        del self._lines[key]

    def _again(self, step: Step) -> None:
        self._ready.append(step)
        self._wake()

    def _wake(self) -> None:
        if self._ready and not self._driving:
            self._driving = True
            self._scheduler.spawn(self._drive())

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
            self._store.require_writable()
            found = await self._store.load([step[0] for step in steps])
        except Exception as error:
            # Those that queued meanwhile would only wait for the same failure.
            waiting, self._ready = self._ready, []
            self._fail(steps + waiting, error)
            return
        pending, applied, spent_s = self._sort(steps, found), [], 0.0
        while pending:
            group = pending.pop()
            seconds = group.seconds
            if spent_s + seconds > QUICK_S or self._scheduler.runs_steps_like(group.model, group.packing.most_frames):
                self._scheduler.spawn(self._run_aside(group))
                continue
            spent_s += seconds
            try:
                result = self._scheduler.run_now(group.model, group.batch()) if group.runs else None
                group.apply(result, self._store.lifetime.clock(), self._limits.replay_window)
            except Exception as error:
                pending += self._narrow(group, error)
            else:
                applied.append(group)
        if applied:
            await self._commit(applied)

    def _sort(self, steps: list[Step], found: Sequence[Any]) -> list[Group]:
        """Answers retries and refusals at once, and groups the rest.

        This loop is most of what a step costs, so what it looked up for one step is first tried on the next.
        """
        lifetime, max_values = self._store.lifetime, self._limits.output_values
        idle_since = lifetime.clock() - lifetime.idle_timeout_s
        groups: dict[Hashable, tuple[Any, Any, Any, list[Any]]] = {}
        layout: Any = None
        name = version = window = shapes = last_alike = None
        for step, session in zip(steps, found, strict=False):
            key, number, data, message, _ = step
            try:
                if type(session) is not Session or session.used_at <= idle_since or session.expired:
                    lifetime.require_live(key, session, number if message.final else None)
                if (
                    session.version != version
                    or session.model != name
                    or session.window != window
                    or session.shapes != shapes
                ):
                    if (loaded := self._versions.loaded(session.model, session.version)) is None:
                        self._scheduler.spawn(self._fetch_version(step, session))
                        continue
                    model, layout = loaded, self._versions.layout_for(loaded, session)
                    name, version, window, shapes = session.model, session.version, session.window, session.shapes
                if type(data) is not bytes or (packing := layout.raw_sizes.get(len(data))) is None:
                    packing, data = layout.read(data, session)
                digest = xxh3_64_digest(data, packing.seed)
                if window:
                    packing, data = layout.slide(session.state, packing, data)
                alike: Hashable = packing if layout.batches else key
                if session.given:
                    alike = alike, session.given[: layout.given.tag_size]
                if alike is not last_alike:
                    last_alike, values = alike, layout.reply_values(packing)
                    members = groups.setdefault(alike, (model, layout, packing, []))[-1]
                # The limit holds for the whole message, or a small one could ask for any amount of memory.
                message.values += values
                if message.values > max_values:
                    problem = f"the message's replies would hold more than the limit of {max_values} numbers"
                    raise TooLarge(f"{problem}; send this step in another")
                if number == session.step or (number == UNNUMBERED and not session.doubtful):
                    members.append((step, session, data, digest))
                else:
                    layout.check_values(packing.unpack(data))
                    self._finish([step], [replay(session, layout, number, digest)])
            except Exception as error:
                self._fail([step], error)
        return [Group(*kind, *zip(*members, strict=True)) for *kind, members in groups.values() if members]

    async def _fetch_version(self, step: Step, session: Session) -> None:
        try:
            await self._versions.fetch(session.model, session.version)
        except Exception as error:
            self._fail([step], error)
        else:
            self._again(step)

    async def _run_aside(self, group: Group) -> None:
        try:
            result = await self._scheduler.run(group.model, group.batch(), steps=True) if group.runs else None
            group.apply(result, self._store.lifetime.clock(), self._limits.replay_window)
        except Exception as error:
            for half in self._narrow(group, error):
                self._scheduler.spawn(self._run_aside(half))
        else:
            await self._commit([group])

    def _narrow(self, group: Group, error: Exception) -> list[Group]:
        """Halving finds the steps at fault, and lets the others through."""
        if middle := len(group.steps) // 2:
            return [group.part(slice(middle)), group.part(slice(middle, None))]
        self._fail(group.steps, error)
        return []

    async def _commit(self, groups: Sequence[Group]) -> None:
        steps = list(chain.from_iterable([group.steps for group in groups]))
        sessions = list(chain.from_iterable([group.sessions for group in groups]))
        try:
            lost = await self._store.commit([step[0] for step in steps], sessions)
        except Exception as error:
            self._fail(steps, error)
            return
        for group in groups:
            if not lost:
                self._finish(group.steps, group.replies)
                continue
            for step, reply in zip(group.steps, group.replies, strict=True):
                key, _, _, message, _ = step
                if key in lost:
                    message.values -= group.layout.reply_values(group.packing)
                    self._again(step)
                else:
                    self._finish([step], [reply])

    def _fail(self, steps: Sequence[Step], error: Exception) -> None:
        if isinstance(error, GruserveError):
            # A traceback leads back to the steps, and that cycle would hold their bodies until the next collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        self._finish(steps, repeat(error))

    def _finish(self, steps: Sequence[Step], outcomes: Iterable[Outcome]) -> None:
        lines = self._lines
        self.depth -= len(steps)
        for (key, _, _, message, place), outcome in zip(steps, outcomes, strict=False):
            if lines[key]:
                self._release(key)
            else:
                del lines[key]
            message.outcomes[place] = outcome
            message.left -= 1
            if not message.left:
                try:
                    message.done(message.outcomes)
                except Exception as error:
                    # Its reply could not be written. Its caller must still hear something, and the others go on.
                    message.outcomes = [error] * len(message.outcomes)
                    asyncio.get_running_loop().call_soon(message.done, message.outcomes)
