"""A process that parses large JSON bodies. In a thread, a parser would hold the interpreter, and stall every step."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gruserve.api.requests import parse_json
from gruserve.errors import GruserveError, Overloaded
from gruserve.process import ONE_THREAD, Child, ChildFailed

T = TypeVar("T")
NICENESS = 5

log = logging.getLogger("gruserve.api")
# In the parser process: the document, once it has been parsed.
_held: list[Any] = []


class ParserProcess:
    """Holds one document at a time, for whoever holds `lock`. It starts when first needed."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "gruserve-parser")
        self._child: Child | None = None

    async def load(self, chunks: Sequence[bytes]) -> None:
        await self._in_thread(self._load, chunks)

    async def apply(self, function: Callable[..., T], *arguments: Any) -> T:
        assert self._child
        return await self._in_thread(self._child.call, _apply, function, *arguments)

    async def stop(self) -> None:
        if self._child:
            self._child.kill()  # Otherwise the thread would first finish its document.
            await self._in_thread(self._child.close)

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        except (ChildFailed, OSError) as failure:
            if isinstance(failure, ChildFailed) and failure.kind:
                raise GruserveError(f"reading a large body raised {failure.kind}") from None
            log.warning("the process that parses large bodies is lost: %s", failure)
            raise Overloaded(
                "the server ran out of room to parse so large a body; try again, or send it in parts"
            ) from None

    def _load(self, chunks: Sequence[bytes]) -> None:
        if self._child is None or not self._child.is_running:
            self._child = Child(ONE_THREAD)
            self._child.call(_prepare)
        self._child.call(_parse, payload=chunks)


def _prepare() -> None:
    # The collector would walk a growing document again and again.
    gc.freeze()
    gc.disable()
    if sys.platform != "win32":
        os.nice(NICENESS)


def _parse(body: bytes) -> None:
    _held.clear()
    gc.collect()
    _held.append(parse_json(body))


def _apply(function: Callable[..., T], *arguments: Any) -> T:
    return function(_held[0], *arguments)
