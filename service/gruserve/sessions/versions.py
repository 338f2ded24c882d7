"""The models that requests name, the versions that sessions are pinned to, and how each reads its requests."""

import asyncio
import re
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from gruserve.arguments import window_of
from gruserve.engine.codec import Codec
from gruserve.engine.limits import Limits
from gruserve.engine.model import Model
from gruserve.errors import VersionMismatch
from gruserve.sessions.layout import Layout, layout_of
from gruserve.sessions.record import Session

VERSION = re.compile(r"[0-9a-f]{16,64}")
MAX_KEPT_WINDOWS = 64


class Models(Protocol):
    """As a `Catalog` has them."""

    def current(self, name: str | None) -> Model: ...

    def loaded(self, name: str, version: str) -> Model | None: ...

    def fetch(self, name: str, version: str) -> Model: ...


class Versions:
    def __init__(self, models: Models, limits: Limits) -> None:
        self.loaded = models.loaded
        self.limits = limits
        self._models = models
        self._codecs: WeakKeyDictionary[Model, Codec] = WeakKeyDictionary()
        self._layouts: WeakKeyDictionary[Model, dict[int, Layout]] = WeakKeyDictionary()
        self._fetching = asyncio.Lock()

    async def choose(self, name: str | None, version: str | None) -> Model:
        model = self._models.current(name)
        if version is None or version == model.version:
            return model
        if not VERSION.fullmatch(version):
            raise VersionMismatch(f"model {model.name!r} has no version {version[:100]!r}; it is at {model.version}")
        return await self.fetch(model.name, version)

    async def fetch(self, name: str, version: str) -> Model:
        if (model := self.loaded(name, version)) is not None:
            return model
        async with self._fetching:
            return self.loaded(name, version) or await asyncio.to_thread(self._models.fetch, name, version)

    def codec(self, model: Model) -> Codec:
        return self._codecs.get(model) or self._codecs.setdefault(model, Codec(model.manifest, self.limits))

    def layout(self, model: Model, window: Any) -> Layout:
        """For a new session, with the window that its caller asks for."""
        return self._layout(model, window_of(model.manifest, window))

    def layout_for(self, model: Model, session: Session) -> Layout:
        layout = self._layout(model, session.window)
        layout.require_fit(session)
        return layout

    def _layout(self, model: Model, window: int) -> Layout:
        kept = self._layouts.get(model) or {}
        if (layout := kept.get(window)) is None:
            layout = layout_of(self.codec(model), window)
            self._layouts[model] = (kept if len(kept) < MAX_KEPT_WINDOWS else {}) | {window: layout}
        return layout
