"""The models that requests name, and the versions that sessions are pinned to."""

import asyncio
import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gruserve.catalog.catalog import Catalog
from gruserve.engine.codec import Codec
from gruserve.engine.limits import Limits
from gruserve.engine.model import Model
from gruserve.errors import VersionMismatch
from gruserve.sessions.layout import Layout, layout_of
from gruserve.sessions.record import Session
from gruserve.sessions.stores.base import Store

VERSION = re.compile(r"[0-9a-f]{16,64}")


class Pinned(NamedTuple):
    model: Model
    layout: Layout


class Versions:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self.catalog = catalog
        self._pinned: dict[tuple[str, str, int], Pinned] = {}
        self._limits = limits
        self._codecs: WeakKeyDictionary[Model, Codec] = WeakKeyDictionary()
        self._fetching = asyncio.Lock()

    def codec(self, model: Model) -> Codec:
        if (codec := self._codecs.get(model)) is None:
            codec = self._codecs[model] = Codec(model.manifest, self._limits)
        return codec

    async def choose(self, name: str | None, version: str | None) -> Model:
        model = self.catalog.current(name)
        if version is None or version == model.version:
            return model
        if not VERSION.fullmatch(version):
            raise VersionMismatch(f"model {model.name!r} has no version {version[:100]!r}; it is at {model.version}")
        return await self.fetch(model.name, version)

    async def fetch(self, name: str, version: str) -> Model:
        if (model := self.catalog.loaded(name, version)) is not None:
            return model
        async with self._fetching:
            return self.catalog.loaded(name, version) or await asyncio.to_thread(self.catalog.fetch, name, version)

    def pin(self, model: Model, window: int) -> Pinned:
        key = model.name, model.version, window
        if (pinned := self._pinned.get(key)) is None or pinned.model is not model:
            pinned = self._pinned[key] = Pinned(model, layout_of(self.codec(model), window))
        return pinned

    def if_loaded(self, session: Session) -> Pinned | None:
        model = self.catalog.loaded(session.model, session.version)
        return None if model is None else self.pin(model, session.window)

    async def of(self, session: Session) -> Pinned:
        return self.pin(await self.fetch(session.model, session.version), session.window)

    def sweep(self, store: Store) -> None:
        # It would otherwise hold unloaded models, and a layout for every window that was ever asked for.
        self._pinned.clear()
        self.catalog.unload_unused(lambda model: store.pins(model.name, model.version))
