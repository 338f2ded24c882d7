"""The models that requests name, the versions that sessions are pinned to, and how each reads its requests."""

import asyncio
import re
from contextlib import nullcontext
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from gruserve.arguments import window_of
from gruserve.checkpoints.discovery import is_number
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

    def numbers(self, name: str) -> list[int]: ...

    def loaded_number(self, name: str, number: int) -> Model | None: ...

    def fetch_number(self, name: str, number: int) -> Model: ...


class Versions:
    """renewed: the versions whose sessions have had their idle time renewed with no step, until someone takes them."""

    def __init__(self, models: Models, limits: Limits) -> None:
        self.loaded = models.loaded
        self.limits = limits
        self.renewed: set[str] = set()
        self._models = models
        self._codecs: WeakKeyDictionary[Model, Codec] = WeakKeyDictionary()
        self._layouts: WeakKeyDictionary[Model, dict[int, Layout]] = WeakKeyDictionary()
        self._fetching = asyncio.Lock()

    async def choose(self, name: str | None, version: str | int | None) -> Model:
        """version: a digest, or the number of one of the model's folders."""
        model = self._models.current(name)
        if version is None or version == model.version:
            return model
        version = str(version)
        numbers = self._models.numbers(model.name)
        if is_number(version) and (number := int(version)) in numbers:
            found = self._models.loaded_number(model.name, number)
            async with self._fetching if found is None else nullcontext():
                return found or await asyncio.to_thread(self._models.fetch_number, model.name, number)
        if not VERSION.fullmatch(version):
            has = f"it has {', '.join(map(str, numbers[-20:]))}" if numbers else f"it is at {model.version}"
            raise VersionMismatch(f"model {model.name!r} has no version {version[:100]!r}; {has}")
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
