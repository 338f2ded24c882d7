"""Applies steps: each session's one at a time and in order, and those of different sessions in batches."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from functools import reduce
from itertools import count
from operator import iadd
from time import perf_counter
from typing import Any

from gruserve.arguments import UNNUMBERED, Extras
from gruserve.engine.scheduler import QUICK_S, Scheduler
from gruserve.errors import GruserveError, Overloaded, StepConflict, StoreUnavailable, TooLarge
from gruserve.generation.feedback import cannot
from gruserve.generation.generator import Generator
from gruserve.sessions.group import Group
from gruserve.sessions.record import Session
from gruserve.sessions.replay import replay
from gruserve.sessions.steps import Message, Outcome, Steps
from gruserve.sessions.stores.base import Store
from gruserve.sessions.versions import Versions

STEPS_PER_TURN = 256


class Lane:
    """Steps that are ready, as the columns of `Steps` in the pieces that they came in, and who is taking them."""

    def __init__(self) -> None:
        self.pieces: list[Sequence[Sequence[Any]]] = []
        self.driver: object = None

    def take(self, most: int) -> Steps:
        pieces, self.pieces = self.pieces or [((),) * len(Steps._fields)], []
        columns = pieces[0] if len(pieces) == 1 else [reduce(iadd, column, []) for column in zip(*pieces)]
        if len(columns[0]) > most:
            self.pieces.append([column[most:] for column in columns])
            columns = [column[:most] for column in columns]
        return Steps._make(columns)


class Stepper:
    """A turn loads the sessions of the steps that are ready, runs them in groups, commits, and only then answers.

    Nothing is awaited, locked or timed for a single step. A submitted step goes through even if its caller leaves.
    """

    def __init__(self, store: Store, versions: Versions, scheduler: Scheduler, generator: Generator) -> None:
        self._store = store
        self._generator = generator
        self._versions = versions
        self._limits = versions.limits
        self._scheduler = scheduler
        # The keys whose sessions are being worked on, and for some of them, what waits behind.
        self._busy: set[str] = set()
        self._lines: defaultdict[str, deque[Steps | asyncio.Future[None]]] = defaultdict(deque)
        self._ready = Lane()
        # Steps for a slow part of the store take their turns apart.
        self._slow: defaultdict[Hashable, Lane] = defaultdict(Lane)
        self._max_depth = versions.limits.queue
        self.depth = 0
        store.busy, store.on_slow = self._busy, self._overtake

    def submit(
        self,
        keys: Sequence[str],
        numbers: Sequence[int],
        inputs: Sequence[Any],
        done: Callable[[list[Outcome]], None],
        pipelined: bool = True,
        final: bool = False,
        extras: Extras | None = None,
    ) -> None:
        """Takes steps as columns, with inputs for `Layout.read`. `done` gets their outcomes once all have one.

        pipelined: whether earlier replies must be kept too, since they may not have arrived.
        final: whether a step ends its session, and so may be the retry of one that did.
        """
        if self.depth + (size := len(keys)) > self._max_depth:
            raise self._no_room()
        self.depth += size
        message = Message(done, pipelined, final, [None] * size, size, extras, perf_counter())
        self._queue(keys, numbers, inputs, (message,) * size, range(size))

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        """Has the session to itself, after the steps that came earlier."""
        if self.depth >= self._max_depth:
            raise self._no_room()
        self.depth += 1
        if key in self._busy:
            self._lines[key].append(called := asyncio.get_running_loop().create_future())
            try:
                await called
            except asyncio.CancelledError:
                self.depth -= 1
                if not called.cancelled():
                    self._release([key])
                raise
        self._busy.add(key)
        try:
            yield
        finally:
            self.depth -= 1
            self._release([key])

    def stop_admitting(self) -> None:
        self._max_depth = 0

    def _no_room(self) -> Overloaded:
        problem = f"the queue of steps is at its limit of {self._max_depth}"
        return Overloaded(f"{problem if self._max_depth else 'the server is stopping'}; try again shortly")

    def _queue(
        self, keys: Sequence[str], numbers: Sequence[int], inputs: Sequence[Any], messages: Any, places: Sequence[int]
    ) -> None:
        if self._busy.isdisjoint(keys) and (len(keys) == 1 or len(set(keys)) == len(keys)):
            self._busy.update(keys)
            self._ready.pieces.append((keys, numbers, inputs, messages, places))
            if self._ready.driver is None:
                self._start(self._ready)
        elif len(keys) == 1:
            self._lines[keys[0]].append(Steps(keys, numbers, inputs, messages, places))
        else:
            for key, number, data, message, place in zip(keys, numbers, inputs, messages, places):
                self._queue([key], [number], [data], [message], [place])

    def _again(self, steps: Steps) -> None:
        self._busy.difference_update(steps.keys)
        self._queue(*steps)

    def _release(self, keys: Sequence[str]) -> None:
        self._busy.difference_update(keys)
        for key in keys if self._lines else ():
            while key in self._lines and key not in self._busy:
                waiter = self._lines[key].popleft()
                if not self._lines[key]:
                    del self._lines[key]
                if isinstance(waiter, Steps):
                    self._queue(*waiter)
                elif not waiter.cancelled():
                    self._busy.add(key)
                    waiter.set_result(None)

    def _start(self, lane: Lane) -> None:
        lane.driver = driver = object()
        self._scheduler.spawn(self._drive(lane, driver))

    def _overtake(self) -> None:
        """A turn that waits for a slow part of the store is left to finish by itself."""
        self._start(self._ready)

    async def _drive(self, lane: Lane, driver: object) -> None:
        try:
            while lane.pieces and lane.driver is driver:
                steps = lane.take(STEPS_PER_TURN)
                if lane is self._ready and (lanes := self._store.lanes_of(steps.keys)):
                    steps = self._without_slow(steps, lanes)
                await self._advance(steps, lane)
                if lane.pieces:
                    await asyncio.sleep(0)
        finally:
            if lane.driver is driver:
                lane.driver = None

    def _without_slow(self, steps: Steps, lanes: Sequence[Hashable]) -> Steps:
        for part in set(lanes) - {None}:
            self._slow[part].pieces.append(steps.pick([index for index, own in enumerate(lanes) if own is part]))
            if self._slow[part].driver is None:
                self._start(self._slow[part])
        return steps.pick([index for index, own in enumerate(lanes) if own is None])

    async def _advance(self, steps: Steps, lane: Lane) -> None:
        try:
            self._store.require_writable()
            found = await self._store.load(steps.keys)
            if lane is not self._ready and isinstance(found[0], StoreUnavailable):
                raise found[0]
        except Exception as error:
            # Those that queued meanwhile would only wait for the same failure.
            waiting = lane.take(self.depth)
            self._fail(steps, error)
            self._fail(waiting, error)
            return
        pending, applied, spent_s = self._sort(steps, found), [], 0.0
        while pending:
            group = pending.pop()
            if not group.digests:
                pending += self._prepare(group)
                continue
            seconds = group.seconds
            is_long = spent_s + seconds > QUICK_S or (group.extras and group.extras.generate)
            if is_long or self._scheduler.runs_steps_like(group.model, group.packing.most_frames):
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

    def _sort(self, steps: Steps, sessions: Sequence[Any]) -> list[Group]:
        """Answers retries and refusals at once, and groups the rest by what they bring.

        This loop is much of what a step costs, so what it looked up for one step is first tried on the next.
        """
        lifetime, max_values = self._store.lifetime, self._limits.output_values
        idle_since = lifetime.clock() - lifetime.idle_timeout_s
        inputs, retries = list(steps.inputs), []
        groups: dict[Hashable, tuple[Group, list[int]]] = {}
        layout: Any = None
        name = version = window = shapes = size = last_alike = None
        for index, session, number, data, message in zip(count(), sessions, steps.numbers, inputs, steps.messages):
            try:
                if type(session) is not Session or session.used_at <= idle_since or session.expired:
                    lifetime.require_live(steps.keys[index], session, number if message.final else None)
                if (
                    session.version != version
                    or session.model != name
                    or session.window != window
                    or session.shapes != shapes
                ):
                    if (loaded := self._versions.loaded(session.model, session.version)) is None:
                        self._scheduler.spawn(self._fetch_version(steps.pick([index]), session))
                        continue
                    model, layout, size = loaded, self._versions.layout_for(loaded, session), None
                    name, version, window, shapes = session.model, session.version, session.window, session.shapes
                if type(data) is not bytes or len(data) != size:
                    packing, inputs[index] = layout.read(data, session)
                    alike: Hashable = packing if layout.batches else index
                    if layout.given.tensors:
                        alike = alike, session.given[: layout.given.tag_size]
                    if extras := message.extras:
                        alike = alike, extras.top, extras.generate and str(index)
                    if alike is not last_alike:
                        last_alike, values = alike, layout.reply_values(packing)
                        if alike not in groups:
                            groups[alike] = Group(model, layout, packing, steps, sessions, inputs), []
                        members = groups[alike][1]
                        size = packing.size if layout.raw_sizes.get(packing.size) is alike else None
                # The limit holds for the whole message, or a small one could ask for any amount of memory.
                message.values += values
                if message.values > max_values:
                    problem = f"the message's replies would hold more than the limit of {max_values} numbers"
                    raise TooLarge(f"{problem}; send this step in another")
                if number == session.step or (number == UNNUMBERED and not session.doubtful):
                    members.append(index)
                else:
                    retries.append(groups[alike][0].pick([index]))
            except Exception as error:
                self._fail(steps.pick([index]), error, getattr(session, "model", ""))
        for retry in retries:
            self._replay(retry)
        return [turn.pick(members) for turn, members in groups.values() if members]

    def _prepare(self, group: Group) -> list[Group]:
        try:
            return group.prepared()
        except Exception as error:
            return self._narrow(group, error)

    def _replay(self, step: Group) -> None:
        try:
            [step] = step.prepared()
            step.replies = [replay(step.sessions[0], step.layout, step.steps.numbers[0], step.digests[0])]
        except StepConflict as conflict:
            # A primary that has been replaced would tell of an older step, but can't get a commit confirmed.
            step.replies = [conflict.with_traceback(None)]
        except Exception as error:
            self._fail(step.steps, error, step.model.name)
            return
        if self._store.confirms:
            self._scheduler.spawn(self._commit([step]))
        else:
            self._finish(step.steps, step.replies, step.model.name)

    async def _fetch_version(self, step: Steps, session: Session) -> None:
        try:
            await self._versions.fetch(session.model, session.version)
        except Exception as error:
            self._fail(step, error, session.model)
        else:
            self._again(step)

    async def _run_aside(self, group: Group) -> None:
        try:
            model, layout, extras, generated = group.model, group.layout, group.extras, None
            result = await self._scheduler.run(model, batch := group.batch(), steps=True) if group.runs else None
            if extras and extras.generate:
                if result is None:
                    raise cannot(f"its window needs {layout.min_frames} frames for an output", "send more")
                start = [batch], [result], layout.window
                [generated] = await self._generator.generate(model, layout.codec, extras, *start, is_session=True)
            group.apply(result, self._store.lifetime.clock(), self._limits.replay_window, generated)
        except Exception as error:
            for half in self._narrow(group, error):
                self._scheduler.spawn(self._run_aside(half))
        else:
            await self._commit([group])

    def _narrow(self, group: Group, error: Exception) -> list[Group]:
        """Halving finds the steps at fault, and lets the others through."""
        every = range(len(group.sessions))
        if middle := len(every) // 2:
            return [group.pick(every[:middle]), group.pick(every[middle:])]
        self._fail(group.steps, error, group.model.name)
        return []

    async def _commit(self, groups: Sequence[Group]) -> None:
        keys: list[str] = []
        sessions: list[Session] = []
        for group in groups:
            keys += group.steps.keys
            sessions += group.sessions
        try:
            lost = await self._store.commit(keys, sessions)
        except Exception as error:
            for group in groups:
                self._fail(group.steps, error, group.model.name)
            return
        for group in groups:
            if not lost:
                self._finish(group.steps, group.replies, group.model.name)
                continue
            for index, reply in enumerate(group.replies):
                if failure := lost.get((step := group.steps.pick([index])).keys[0]):
                    self._fail(step, failure, group.model.name)
                elif step.keys[0] in lost:
                    step.messages[0].values -= group.layout.reply_values(group.packing)
                    self._again(step)
                else:
                    self._finish(step, [reply], group.model.name)

    def _fail(self, steps: Steps, error: Exception, model: str = "") -> None:
        if isinstance(error, GruserveError):
            # A traceback leads back to the steps, and that cycle would hold their bodies until the next collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        self._finish(steps, [error] * len(steps.keys), model)

    def _finish(self, steps: Steps, outcomes: Sequence[Outcome], model: str) -> None:
        if model:
            first, seconds = outcomes[0], perf_counter() - steps.messages[0].start_s
            error = first if isinstance(first, Exception) else None
            self._scheduler.observer.answered(model, "step", error, len(steps.keys), seconds)
        self.depth -= len(steps.keys)
        self._release(steps.keys)
        for message, place, outcome in zip(steps.messages, steps.places, outcomes):
            message.outcomes[place] = outcome
            message.left -= 1
            if not message.left:
                try:
                    message.done(message.outcomes)
                except Exception as fault:
                    # Its reply could not be written. Its caller must still hear something, and the others go on.
                    message.outcomes = [fault] * len(message.outcomes)
                    asyncio.get_running_loop().call_soon(message.done, message.outcomes)
