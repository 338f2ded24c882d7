"""Pipelines of commands to one Redis process. redis-py makes the connections; its reading costs more than a step."""

import asyncio
from collections.abc import Callable
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.exceptions import InvalidResponse

TIMEOUT_S = 2.0
SLOW_S = 0.1
MAX_CONNECTIONS = 16


def packed(*command: Any) -> bytes:
    data: bytes = hiredis.pack_command(command)
    return data


class _Pipe(asyncio.Protocol):
    """Takes over a connection that redis-py has opened and logged in on."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._transport: asyncio.Transport = connection._writer.transport
        self._transport.set_protocol(self)
        self._reader = hiredis.Reader(protocolError=InvalidResponse)
        self._replies: list[Any] = []
        self._wanted = 0
        self._done: asyncio.Future[list[Any]] | None = None

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def exchange(self, data: bytes, count: int) -> asyncio.Future[list[Any]]:
        self._replies, self._wanted, self._done = [], count, asyncio.get_running_loop().create_future()
        self._transport.write(data)
        return self._done

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                self._replies.append(reply)
        except InvalidResponse as error:
            self.connection_lost(error)
        if len(self._replies) >= self._wanted and self._done is not None and not self._done.done():
            self._done.set_result(self._replies)

    def connection_lost(self, error: Exception | None) -> None:
        self._connection._writer = self._connection._reader = None
        if self._done is not None and not self._done.done():
            self._done.set_exception(error or ConnectionResetError("it closed the connection"))


class Node:
    """is_slow: from the moment that a call has taken SLOW_S, until one takes less. on_slow: is told of the former."""

    def __init__(self, name: str, pool: ConnectionPool, on_slow: Callable[[], None]) -> None:
        self.name = name
        self.is_slow = False
        self._pool, self._on_slow = pool, on_slow
        self._idle: list[_Pipe] = []
        self._free = asyncio.Semaphore(MAX_CONNECTIONS)

    async def exchange(self, data: bytes, count: int, repeatable: bool) -> list[Any]:
        """One round trip. Only what is `repeatable` gets a second try when a connection turns out dead."""
        loop = asyncio.get_running_loop()
        watch = loop.call_at(slow_at := loop.time() + SLOW_S, self._slows_down)
        try:
            async with asyncio.timeout(TIMEOUT_S), self._free:
                while self._idle and not self._idle[-1].is_open:
                    self._idle.pop()
                was_open = bool(self._idle)
                try:
                    replies = await self._exchange(data, count)
                except OSError:
                    if not (repeatable and was_open):
                        raise
                    replies = await self._exchange(data, count)
        finally:
            watch.cancel()
        self.is_slow = loop.time() > slow_at
        return replies

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _exchange(self, data: bytes, count: int) -> list[Any]:
        pipe = self._idle.pop() if self._idle else await self._connect()
        try:
            replies = await pipe.exchange(data, count)
        except BaseException:
            pipe.close()
            self.close()
            raise
        self._idle.append(pipe)
        return replies

    async def _connect(self) -> _Pipe:
        connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
        try:
            await connection.connect()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return _Pipe(connection)

    def _slows_down(self) -> None:
        self.is_slow = True
        self._on_slow()
