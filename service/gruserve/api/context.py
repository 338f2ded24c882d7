"""What the doors of one server share: the service, and what only a server has around it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

from starlette.requests import HTTPConnection

from gruserve.api.binary import Plan
from gruserve.api.bodies import Bodies
from gruserve.api.metrics import Metrics
from gruserve.api.worker_metrics import WorkerMetrics
from gruserve.catalog.catalog import Catalog
from gruserve.engine.batches import Batch
from gruserve.engine.codec import Codec
from gruserve.engine.scheduler import SharedScheduler
from gruserve.errors import GruserveError
from gruserve.service import Service
from gruserve.sessions.stores.base import Lifetime, Store
from gruserve.sessions.stores.folder import FolderStore
from gruserve.sessions.stores.memory import MemoryStore
from gruserve.sessions.versions import Versions
from gruserve.settings import Settings

SWEEP_S = 0.5

log = logging.getLogger("gruserve.api")


def open_store(settings: Settings, clock: Callable[[], float]) -> Store:
    lifetime = Lifetime(settings.idle_timeout, settings.remember_expired, settings.max_sessions, clock)
    if settings.store != "memory":
        from gruserve.sessions.stores.redis.store import RedisStore

        return RedisStore(lifetime, settings.store, settings.store_replicas)
    return MemoryStore(lifetime) if settings.state_dir is None else FolderStore(lifetime, settings.state_dir)


def check_store(settings: Settings) -> None:
    """Refuses a shared store that can never work as it is set up. One that is only down may come back."""
    if settings.store != "memory":
        from gruserve.sessions.stores.redis import check, store

        check.check_store(store.RedisStore(Lifetime(1, 0, 1), settings.store, settings.store_replicas))


class Context:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        clock: Callable[[], float] = time.time,
        metrics_folder: Path | None = None,
    ) -> None:
        """metrics_folder: where the workers of one server add up their metrics."""
        self.settings = settings
        self.catalog = catalog
        self.store = open_store(settings, clock)
        self.bodies = Bodies(settings)
        self.metrics = Metrics(self.store, catalog, self.bodies.held, lambda: self.service.depth)
        scheduler = SharedScheduler(self.metrics)
        self.service: Service = Service(Versions(catalog, settings.limits), self.store, scheduler)
        self.plans: dict[bytes, Plan] = {}
        self.reading_a_table = asyncio.Lock()
        self.grpc_door: Any = None
        self._workers = metrics_folder and WorkerMetrics(metrics_folder)
        self._stopping = asyncio.Event()
        self._sweeper: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._sweeper is None:
            self._sweeper = asyncio.create_task(self._keep_sweeping())
            self.catalog.watch()

    def predicting(self, codec: Codec, batches: list[Batch]) -> AbstractAsyncContextManager[None]:
        """Around a prediction and the writing of its reply."""
        return self.bodies.held.building(sum([codec.reply_values(b.rows, b.rows * b.frames) for b in batches]))

    def render_metrics(self) -> bytes:
        own = self.metrics.render()
        return self._workers.render(own) if self._workers else own

    async def close(self, patience_s: float) -> None:
        self._stopping.set()
        try:
            if self._sweeper is not None:
                await self._sweeper
            await self.service.close(patience_s)
            await self._hold_bundles()
        finally:
            await self.bodies.close()
            await asyncio.to_thread(self.catalog.close)

    async def sweep(self) -> None:
        await self.bodies.sweep()
        self.plans.clear()
        if self._workers:
            self._workers.publish(self.metrics.render())
        await self._hold_bundles()
        self.catalog.unload_unused(lambda model: self.store.pins(model.name, model.version))
        await self.store.sweep()

    async def _hold_bundles(self) -> None:
        """A session outlives its last use by the idle timeout, and only a version that is loaded can be used."""
        renewed, self.service.versions.renewed = self.service.versions.renewed, set()
        if due := self.catalog.leases_due(renewed):
            await asyncio.to_thread(self.catalog.extend_leases, due, self.settings.idle_timeout)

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


def context_of(connection: HTTPConnection) -> Context:
    context: Context = connection.app.state.context
    return context
