"""Request bodies: their limits, and where they are parsed."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

from starlette.requests import ClientDisconnect, Request

from gruserve.api.held import NO_ROOM, HeldBytes, Hold
from gruserve.api.inflate import plain_body
from gruserve.api.parser_process import ParserProcess
from gruserve.api.requests import parse_json
from gruserve.engine.memory import give_back
from gruserve.errors import BadInput, Overloaded, TooLarge
from gruserve.settings import Settings

T = TypeVar("T")
# Parsing this much JSON takes about a millisecond.
SMALL_BODY_BYTES = 2**18
HELD_BODIES = 8
MIN_HELD_BYTES = 2**28
PARSER_IDLE_S = 10.0
SILENCE_S = 60.0


class Document(Protocol):
    """A parsed request, here or in the parser process."""

    async def apply(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(document, *arguments)`. All of them must be picklable."""


class SmallDocument:
    def __init__(self, body: bytes) -> None:
        self._value = parse_json(body)

    async def apply(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self._value, *arguments)


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self.max_bytes = settings.max_body_bytes
        self.held = HeldBytes(settings.max_held_bytes or max(MIN_HELD_BYTES, HELD_BODIES * self.max_bytes))
        self._parser = ParserProcess()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[list[bytes]]:
        """The inflated body in chunks, which count against the server's memory until the block ends."""
        stated = request.headers.get("content-length", "")
        self._check_size(int(stated) if stated.isdecimal() and len(stated) < 30 else 0)
        chunks, size, silence = [], 0, asyncio.timeout(SILENCE_S)
        hold = Hold(self.held, lambda: None if silence.expired() else silence.reschedule(0))
        try:
            try:
                async with silence:
                    async for chunk in plain_body(request):
                        self._check_size(size := size + len(chunk))
                        chunks.append(chunk)
                        hold.set(size)
                        if hold.dropped:
                            break
                        silence.reschedule(asyncio.get_running_loop().time() + SILENCE_S)
            except (ClientDisconnect, TimeoutError):
                if not hold.dropped:
                    raise BadInput("the body stopped before its end; send it again") from None
            if hold.dropped:
                raise Overloaded(NO_ROOM)
            hold.set(0, working=size)
            yield chunks
        finally:
            hold.set(0)
            chunks.clear()

    @asynccontextmanager
    async def parse(self, chunks: Sequence[bytes]) -> AsyncIterator[Document]:
        if sum(map(len, chunks)) <= SMALL_BODY_BYTES:
            yield SmallDocument(b"".join(chunks))
            return
        async with self._parser.lock:
            await self._parser.load(chunks)
            yield self._parser

    @asynccontextmanager
    async def document(self, request: Request) -> AsyncIterator[Document]:
        async with self.read(request) as chunks, self.parse(chunks) as document:
            yield document

    async def sweep(self) -> None:
        """Returns the memory that large bodies and replies took, once they have stopped coming."""
        held = self.held
        held.watch_replies()
        if held.freed_at is None or time.monotonic() - held.freed_at < PARSER_IDLE_S or self._parser.lock.locked():
            return
        held.freed_at = None
        async with self._parser.lock:
            await self._parser.stop()
        await asyncio.to_thread(give_back)

    async def close(self) -> None:
        await self._parser.stop()

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise TooLarge(f"the body is larger than the limit of {self.max_bytes} bytes; send it in parts")
