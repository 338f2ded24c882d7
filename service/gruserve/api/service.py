"""What the server does, apart from how it is asked. Every protocol's routes call this."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gruserve.api import requests
from gruserve.api.binary import Plan
from gruserve.api.bodies import Bodies, Document
from gruserve.api.metrics import Metrics
from gruserve.api.schemas import ID_PATTERN, CreateRequest, ForkRequest, PredictRequest, State
from gruserve.bundle import Array
from gruserve.catalog.catalog import Catalog
from gruserve.engine.batches import Batch, Result, Rows
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.engine.scheduler import Scheduler
from gruserve.errors import BadInput, GruserveError, Overloaded, VersionMismatch
from gruserve.sessions.layout import Layout
from gruserve.sessions.manager import Sessions
from gruserve.sessions.packing import Packing
from gruserve.sessions.record import Session
from gruserve.sessions.shortcut import Shortcut
from gruserve.sessions.step import UNNUMBERED, Step, doubt
from gruserve.sessions.stepper import Stepper
from gruserve.sessions.stores.base import Lifetime, Store
from gruserve.sessions.stores.folder import FolderStore
from gruserve.sessions.stores.memory import MemoryStore
from gruserve.sessions.versions import Versions
from gruserve.settings import Settings

SWEEP_S = 0.5
SMALL_RESULT_FRAMES = 4096

log = logging.getLogger("gruserve.api")


class Prediction(NamedTuple):
    model: Model
    outputs: dict[str, Rows]
    state: dict[str, Array] | None

    def as_reply(self) -> dict[str, Any]:
        reply = {"model": self.model.name, "version": self.model.version, "outputs": self.outputs}
        return reply if self.state is None else reply | {"state": self.state}


def open_store(settings: Settings, clock: Callable[[], float]) -> Store:
    lifetime = Lifetime(settings.idle_timeout, settings.remember_expired, settings.max_sessions, clock)
    if settings.store != "memory":
        from gruserve.sessions.stores.redis import RedisStore

        return RedisStore(lifetime, settings.store)
    return MemoryStore(lifetime) if settings.state_dir is None else FolderStore(lifetime, settings.state_dir)


class Service:
    """`owner` is the prefix that a caller's key puts before the ids of its sessions."""

    def __init__(self, settings: Settings, catalog: Catalog, clock: Callable[[], float] = time.time) -> None:
        self.settings = settings
        self.catalog = catalog
        self.store = open_store(settings, clock)
        self.bodies = Bodies(settings)
        self.versions = Versions(catalog, settings.limits)
        self.metrics = Metrics(self.store, self.bodies.held, lambda: self.stepper.depth + self._predictions)
        self._scheduler = Scheduler(self.metrics.batch_rows.observe)
        self.stepper: Stepper = Stepper(
            self.store, self.versions, self._scheduler, settings.max_queue, settings.replay_window
        )
        self.shortcut = None
        if isinstance(self.store, MemoryStore):
            self.shortcut = Shortcut(self.store, self.versions, self._scheduler, settings.replay_window)
        self.sessions = Sessions(self.store, self.stepper)
        self.plans: dict[bytes, Plan] = {}
        self._predictions: int = 0
        self._stopping = asyncio.Event()
        self._sweeper: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._sweeper is None:
            self._sweeper = asyncio.create_task(self._keep_sweeping())
            self.catalog.watch()

    async def close(self, patience_s: float) -> None:
        """Finishes the steps that were accepted, and saves."""
        self._stopping.set()
        try:
            await asyncio.wait([asyncio.create_task(self.stepper.drain())], timeout=patience_s)
            if self._sweeper is not None:
                await self._sweeper
            await self.store.close()
        finally:
            self._scheduler.close()
            await self.bodies.close()
            await asyncio.to_thread(self.catalog.close)

    async def sweep(self) -> None:
        await self.bodies.sweep()
        self.plans.clear()
        self.versions.sweep(self.store)
        await self.store.sweep()

    async def choose(self, request: PredictRequest | CreateRequest) -> Model:
        if request.state and request.version is None:
            raise BadInput('a state must come with the "version" that made it')
        return await self.versions.choose(request.model, request.version)

    async def predict(self, document: Document) -> Prediction:
        request = await document.apply(requests.read_head, PredictRequest)
        model = await self.choose(request)
        codec = self.versions.codec(model)
        batches = await document.apply(requests.read_batches, codec)
        document.release()
        return await self.run(model, codec, batches, with_state=bool(request.return_state))

    async def run(self, model: Model, codec: Codec, batches: list[Batch], *, with_state: bool) -> Prediction:
        if self._predictions >= self.settings.max_queue:
            raise Overloaded(
                f"the queue of predictions is at its limit of {self.settings.max_queue}; try again shortly"
            )
        results: list[Result] = []
        frames = 0
        self._predictions += 1
        try:
            # One length at a time, so that a request of many lengths takes turns with the others.
            for batch in batches:
                results.append(await self._scheduler.submit(model, batch))
                frames += batch.rows * batch.frames
        finally:
            self._predictions -= 1
        if frames <= SMALL_RESULT_FRAMES:
            result = codec.gather(batches, results, with_state=with_state)
        else:
            result = await asyncio.to_thread(codec.gather, batches, results, with_state=with_state)
        return Prediction(model, result.outputs, result.state if with_state else None)

    async def create(self, owner: str, document: Document) -> dict[str, Any]:
        request = await document.apply(requests.read_head, CreateRequest)
        session_id = _new_id(request.id)
        model = await self.choose(request)
        pinned = self.versions.pin(model, window_for(model, request.window))
        given, state = await document.apply(requests.read_creation, pinned.layout)
        document.release()
        return _describe(session_id, await self.sessions.create(owner + session_id, pinned, given, state))

    async def describe(self, owner: str, session_id: str) -> dict[str, Any]:
        return _describe(session_id, await self.sessions.get(owner + session_id))

    async def step(
        self, owner: str, session_id: str, document: Document, number: int = UNNUMBERED, *, pipelined: bool = False
    ) -> Step:
        """The general way in, for any document. A small JSON or binary body can go straight to the stepper."""
        session = await self.sessions.peek(owner + session_id)
        layout = (await self.versions.of(session)).layout
        tag, data, stated = await document.apply(requests.read_portable_step, layout)
        document.release()

        def read(current: Layout, body: bytes) -> tuple[Packing, bytes, int | None]:
            if (current.codec.manifest.version, current.window) != (session.version, session.window):
                raise _replaced(session_id)
            return current.inputs.tagged(tag), body, stated

        return await self.stepper.apply(Step(owner + session_id, data, number, pipelined, read=read))

    async def reset(self, owner: str, session_id: str) -> dict[str, Any]:
        session = await self.sessions.set_state(
            owner + session_id, lambda old: bytes(0 if old.window else len(old.state))
        )
        return _describe(session_id, session)

    async def fork(self, owner: str, session_id: str, document: Document) -> dict[str, Any]:
        new_id = _new_id((await document.apply(requests.read_head, ForkRequest)).id)
        document.release()
        return _describe(new_id, await self.sessions.fork(owner + session_id, owner + new_id))

    async def get_state(self, owner: str, session_id: str) -> dict[str, Any]:
        session = await self.sessions.get(owner + session_id)
        if session.doubtful:
            raise doubt(session)
        layout = (await self.versions.of(session)).layout
        return {"version": session.version, "state": layout.show_state(session.state)}

    async def put_state(self, owner: str, session_id: str, document: Document) -> dict[str, Any]:
        request = await document.apply(requests.read_head, State)
        session = await self.sessions.peek(owner + session_id)
        if request.version != session.version:
            problem = f"the state is from version {request.version!r:.100}, but the session runs {session.version}"
            raise VersionMismatch(f"{problem}; create a session with that version and state")
        layout = (await self.versions.of(session)).layout
        state = await document.apply(requests.read_state, layout)
        document.release()

        def state_for(current: Session) -> bytes:
            if (current.version, current.window) != (session.version, session.window):
                raise _replaced(session_id)
            return state

        await self.sessions.set_state(owner + session_id, state_for)
        return {"version": session.version, "state": layout.show_state(state)}

    async def _keep_sweeping(self) -> None:
        last_problem = ""
        while not self._stopping.is_set():
            try:
                await self.sweep()
                last_problem = ""
            except GruserveError as error:
                if str(error) != last_problem:
                    log.warning("sessions can't be swept: %s", last_problem := str(error))
            except Exception:
                log.exception("the sweep failed")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), SWEEP_S)


def window_for(model: Model, wanted: float | None) -> int:
    """0 for a session that carries the model's state."""
    if wanted is None:
        return model.manifest.processing.window or 0
    return 0 if wanted is False else requests.whole_number("window", wanted, 1)


def _new_id(wanted: str | None) -> str:
    if wanted is None:
        return secrets.token_hex(12)
    if not re.fullmatch(ID_PATTERN, wanted) or wanted in (".", ".."):
        raise BadInput(f"id {wanted!r:.140} must be 1 to 128 letters, digits or any of . _ ~ : @ + = -")
    return wanted


def _describe(session_id: str, session: Session) -> dict[str, Any]:
    described = {"id": session_id, "model": session.model, "version": session.version, "step": session.step}
    return described | {"window": session.window} if session.window else described


def _replaced(session_id: str) -> VersionMismatch:
    return VersionMismatch(f"session {session_id!r} was replaced by one of another model while this request was read")
