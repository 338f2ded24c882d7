"""What gruserve does, apart from how it is asked. Every door calls this, and it knows no JSON or HTTP.

A door asks `versions` for a model and its codec or layout, reads the tensors with that wherever it costs least, and
hands them over. A key is a session's owner and its id.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from gruserve.arguments import UNNUMBERED, Extras, window_of
from gruserve.bundle import Array
from gruserve.engine.answer import Answer
from gruserve.engine.batches import Batch, Result
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.engine.scheduler import Scheduler
from gruserve.errors import BadInput, GruserveError, Overloaded, SessionExists, StoreUnavailable, VersionMismatch
from gruserve.generation.generator import Generated, Generator
from gruserve.results import State
from gruserve.sessions.layout import Layout
from gruserve.sessions.record import Session
from gruserve.sessions.replay import doubt
from gruserve.sessions.stepper import Stepper
from gruserve.sessions.steps import Outcome, Reply
from gruserve.sessions.stores.base import Store
from gruserve.sessions.versions import Versions

SMALL_RESULT_FRAMES = 4096
SMALL_TOP_VALUES = 2**18


class Service:
    """Whatever reads or changes a session's state takes its turn among its steps. Sessions are given out as copies."""

    def __init__(self, versions: Versions, store: Store, scheduler: Scheduler) -> None:
        self.versions = versions
        self.store = store
        self._scheduler = scheduler
        self._generator = Generator(scheduler)
        self._stepper = Stepper(store, versions, scheduler, self._generator)
        self._predictions = 0
        self.submit = self._stepper.submit

    @property
    def depth(self) -> int:
        """The steps and predictions that wait or run."""
        return self._stepper.depth + self._predictions

    async def predict(
        self,
        model: Model,
        batches: list[Batch],
        *,
        return_state: bool = False,
        extras: Extras | None = None,
        window: int | None = None,
    ) -> Answer:
        """window: that of generation, if not the model's default."""
        start_s, observer = perf_counter(), self._scheduler.observer
        try:
            answer = await self._predict(model, batches, return_state, extras, window)
        except Exception as error:
            observer.answered(model.name, "prediction", error, 1, perf_counter() - start_s)
            raise
        observer.answered(model.name, "prediction", None, 1, perf_counter() - start_s)
        return answer

    async def _predict(
        self, model: Model, batches: list[Batch], return_state: bool, extras: Extras | None, window: int | None
    ) -> Answer:
        if self._predictions >= (limit := self.versions.limits.queue):
            raise Overloaded(f"the queue of predictions is at its limit of {limit}; try again shortly")
        codec, results, generated, frames = self.versions.codec(model), [], list[Generated](), 0
        self._predictions += 1
        try:
            # One length at a time, so that a request of many lengths takes turns with the others.
            for batch in batches:
                results.append(await self._scheduler.run(model, batch))
                frames += batch.rows * batch.frames
            if extras and extras.generate:
                window = window_of(model.manifest, window)
                generated = await self._generator.generate(
                    model, codec, extras, batches, results, window, is_session=False
                )
        finally:
            self._predictions -= 1
        work = partial(_answer, codec, batches, results, generated, return_state, extras.top if extras else None)
        is_small = frames <= SMALL_RESULT_FRAMES and not (
            extras and codec.reply_values(frames, frames) > SMALL_TOP_VALUES
        )
        return work() if is_small else await self._scheduler.aside(work)

    async def open(self, key: str, model: Model, layout: Layout, given: bytes, state: bytes) -> Session:
        """`given` and `state` are as `Layout.read_start` gives them."""
        session = Session(b"", b"", model.name, model.version, layout.window, given, state, 0, shapes=layout.shapes)
        return await self.add(key, session)

    async def add(self, key: str, session: Session) -> Session:
        """Opens a session that goes on from another, without its past replies."""
        lifetime = self.store.lifetime
        session = replace(session, replies=b"", older_replies=b"", used_at=lifetime.clock())
        self.versions.renewed.add(session.version)
        async with self._stepper.turn(key):
            while True:
                [old] = await self.store.load([key])
                if isinstance(old, StoreUnavailable):
                    raise old
                if isinstance(old, GruserveError) or (old is not None and lifetime.is_live(old)):
                    # This may be the retry of a creation, whose caller goes on with the session.
                    if self.store.confirms and isinstance(old, Session) and await self.store.commit([key], [old]):
                        raise StoreUnavailable("the session store is unavailable; try again")
                    name = key.partition("/")[2]
                    raise SessionExists(f"session {name!r} exists already; use it, delete it, or choose another id")
                if await self.store.create(key, old, session):
                    return replace(session)

    async def step(
        self,
        key: str,
        inputs: Any,
        number: int = UNNUMBERED,
        extras: Extras | None = None,
        *,
        pipelined: bool = False,
        final: bool = False,
    ) -> Reply:
        """Submits one step, and waits for it."""
        outcomes: list[Outcome] = []
        done = asyncio.Event()

        def keep(found: list[Outcome]) -> None:
            outcomes.append(found.pop())
            done.set()

        self.submit([key], [number], [inputs], keep, pipelined, final, extras)
        await done.wait()
        if isinstance(outcomes[0], Reply):
            return outcomes[0]
        raise outcomes.pop()  # type: ignore[misc]

    async def describe(self, key: str) -> Session:
        async with self._stepper.turn(key):
            return await self.peek(key)

    async def peek(self, key: str) -> Session:
        """Without waiting for a turn: for what never changes, such as its model."""
        [found] = await self.store.load([key])
        return replace(self.store.lifetime.require_live(key, found))

    async def layout_of(self, session: Session) -> Layout:
        return self.versions.layout_for(await self.versions.fetch(session.model, session.version), session)

    async def fork(self, key: str, new_key: str) -> Session:
        return await self.add(new_key, await self.describe(key))

    async def reset(self, key: str) -> Session:
        return await self._set_state(key, lambda old: bytes(0 if old.window else len(old.state)))

    async def state(self, key: str) -> State:
        session = await self.describe(key)
        if session.doubtful:
            raise doubt(session)
        return State(session.version, (await self.layout_of(session)).show_state(session.state))

    async def layout_for_state(self, key: str, version: str) -> Layout:
        """What reads a state that `version` made, for `restore`."""
        session = await self.peek(key)
        if version != session.version:
            problem = f"the state is from version {version!r:.100}, but the session runs {session.version}"
            raise VersionMismatch(f"{problem}; create a session with that version and state")
        return await self.layout_of(session)

    async def restore(self, key: str, layout: Layout, state: bytes) -> Session:
        def fitting(old: Session) -> bytes:
            layout.require_fit(old)
            return state

        return await self._set_state(key, fitting)

    async def delete(self, key: str, *, keep_reply: bool = False) -> None:
        """keep_reply: so that a final step can be retried."""
        async with self._stepper.turn(key):
            while True:
                old = await self.peek(key)
                if await self.store.replace(key, old, replace(old, state=b"", expired=True) if keep_reply else None):
                    return

    async def close(self, patience_s: float) -> None:
        """Gives the accepted steps so long to finish, and saves. Raises StoreUnavailable if that can't be done."""
        self._stepper.stop_admitting()
        await self._scheduler.close(patience_s)
        await self.store.close()

    async def _set_state(self, key: str, state_for: Callable[[Session], bytes]) -> Session:
        async with self._stepper.turn(key):
            while True:
                old = await self.peek(key)
                self.versions.renewed.add(old.version)
                new = replace(old, state=state_for(old), doubtful=False, used_at=self.store.lifetime.clock())
                if await self.store.replace(key, old, new):
                    return replace(new)


def _answer(
    codec: Codec,
    batches: list[Batch],
    results: list[Result],
    generated: list[Generated],
    return_state: bool,
    top: int | None,
) -> Answer:
    rows: dict[int, Array] = {}
    for batch, result, own in zip(batches, results, generated, strict=False):
        rows.update(zip(batch.places or range(batch.rows), own.frames, strict=True))
        if own.keep and return_state:
            if not own.streamed:
                raise BadInput("a window leaves no state behind the generated frames; leave out keep or return_state")
            result.state = {name: np.concatenate([feeds[name] for feeds in own.feeds]) for name in result.state}
    gathered = codec.gather(batches, results, return_state)
    answer = Answer(gathered.outputs, gathered.state if return_state else None)
    if generated:
        frames = [rows[place] for place in sorted(rows)]
        answer.generated = np.stack(frames) if len(set(map(len, frames))) == 1 else frames
        answer.fed = generated[0].input
    if top:
        answer.keep_top(codec.signature, top)
    return answer
