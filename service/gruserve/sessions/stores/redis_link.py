"""Pipelines of commands to Redis. redis-py makes the connections; its own pipeline costs more than a step does."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hiredis import pack_command
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, RedisError, ResponseError

from gruserve.errors import Refusal, StoreUnavailable

TIMEOUT_S = 2.0
MAX_CONNECTIONS = 16
READ_SIZE = 2**18

Command: TypeAlias = tuple[Any, ...]

log = logging.getLogger("gruserve.sessions")


def script_digest(script: str) -> bytes:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest().encode()


class RedisLink:
    def __init__(self, url: str, scripts: Sequence[str], count_error: Callable[[], None]) -> None:
        try:
            self._pool = ConnectionPool.from_url(url, socket_timeout=None, socket_read_size=READ_SIZE, protocol=2)
            self._idle: list[AbstractConnection] = [self._pool.make_connection()]  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError) as error:
            raise Refusal(f"--store is not a usable Redis address: {error}") from None
        self._load_scripts: list[Command] = [("SCRIPT", "LOAD", script) for script in scripts]
        self._free = asyncio.Semaphore(MAX_CONNECTIONS)
        self._up = True
        self._count_error = count_error

    async def call(self, commands: Sequence[Command], *, repeatable: bool = False) -> list[Any]:
        """One round trip. Only commands that are `repeatable` get a second try when a connection turns out dead."""
        connection = None
        try:
            async with asyncio.timeout(TIMEOUT_S), self._free:
                connection = self._idle.pop() if self._idle else self._pool.make_connection()  # type: ignore[no-untyped-call]
                was_connected = connection.is_connected
                try:
                    replies = await self._exchange(connection, commands)
                except (RedisError, OSError):
                    if not (repeatable and was_connected):
                        raise
                    await connection.disconnect(nowait=True)
                    replies = await self._exchange(connection, commands)
        except (RedisError, OSError) as error:
            if connection is not None:
                await connection.disconnect(nowait=True)
            await self.close()
            raise self._unavailable(error) from error
        self._idle.append(connection)
        if not self._up:
            self._up = True
            log.info("the session store is back")
        return replies

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            await connection.disconnect(nowait=True)

    async def _exchange(self, connection: AbstractConnection, commands: Sequence[Command]) -> list[Any]:
        await connection.send_packed_command([b"".join(map(pack_command, commands))], check_health=False)
        replies = []
        unknown = []
        for index in range(len(commands)):
            try:
                replies.append(await connection.read_response())
            except NoScriptError:
                replies.append(None)
                unknown.append(index)
            except ResponseError:
                await connection.disconnect(nowait=True)
                raise
        if unknown:
            again = await self._exchange(connection, self._load_scripts + [commands[index] for index in unknown])
            for index, reply in zip(unknown, again[len(self._load_scripts) :], strict=True):
                replies[index] = reply
        return replies

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        self._count_error()
        if self._up:
            self._up = False
            log.error("the session store is unavailable: %s", str(error) or f"no answer within {TIMEOUT_S:g} s")
        return StoreUnavailable("the session store is unavailable; try again, with the same step number")
