"""The asyncio client."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, Self

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from gruserve.client._exchange import DEFAULT_URL, Answer, Endpoint, Operation, Outcome, Pause, Request, Silence, T
from gruserve.client._operations import Server, SessionFacts, Stream
from gruserve.results import Result, State


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. Tasks of one event loop may share it."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, timeout_s: float = 60, retry_for_s: float = 30
    ) -> None:
        self._endpoint = Endpoint(url, api_key, timeout_s, retry_for_s)
        self._server = Server(self._endpoint)
        headers = self._endpoint.headers | {"Content-Type": "application/json"}
        self._http = httpx.AsyncClient(
            base_url=self._endpoint.url, headers=headers, timeout=httpx.Timeout(timeout_s, pool=None)
        )
        self._connected: set[AsyncSession] = set()

    async def models(self) -> list[dict[str, Any]]:
        return await _drive(self._server.models(), self._send)

    async def model(self, name: str) -> dict[str, Any]:
        return await _drive(self._server.model(name), self._send)

    async def predict(
        self,
        inputs: Any,
        *,
        model: str | None = None,
        version: str | None = None,
        state: State | None = None,
        return_state: bool = False,
    ) -> Result:
        return await _drive(self._server.predict(inputs, model, version, state, return_state), self._send)

    async def session(
        self,
        model: str | None = None,
        *,
        id: str | None = None,
        version: str | None = None,
        inputs: Any = None,
        state: State | None = None,
        window: int | None = None,
        websocket: bool = False,
    ) -> "AsyncSession":
        operation = self._server.create(id, websocket, version, state, model=model, inputs=inputs, window=window)
        return AsyncSession(self, await _drive(operation, self._send))

    async def resume(self, id: str, *, websocket: bool = False) -> "AsyncSession":
        return AsyncSession(self, await _drive(self._server.resume(id, websocket), self._send))

    async def close(self) -> None:
        for session in list(self._connected):
            await session._disconnect()
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, request: Request) -> Outcome:
        try:
            reply = await self._http.request(request.method, request.path, content=request.body)
        except httpx.TransportError as error:
            return Silence(error)
        return Answer(reply.status_code, reply.content, reply.headers.get("Retry-After", ""))


class AsyncSession(SessionFacts):
    """`Session` for asyncio. Steps apply in the order of their calls. Leaving its `async with` block deletes it."""

    def __init__(self, client: AsyncClient, stream: Stream) -> None:
        super().__init__(stream)
        self._client = client
        self._turn = asyncio.Lock()
        self._socket: ClientConnection | None = None
        self._closing = AsyncExitStack()

    async def step(self, inputs: Any) -> Result:
        return await self._run(self._stream.step(inputs))

    async def reset(self) -> None:
        await self._run(self._stream.reset())

    async def state(self) -> State:
        return await self._run(self._stream.state())

    async def restore(self, state: State) -> None:
        await self._run(self._stream.restore(state))

    async def fork(self, id: str | None = None) -> "AsyncSession":
        return AsyncSession(self._client, await self._run(self._stream.fork(id)))

    async def delete(self) -> None:
        async with self._turn:
            await self._disconnect()
        await self._run(self._stream.delete())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.delete()

    async def _run(self, operation: Operation[T]) -> T:
        async with self._turn:
            return await _drive(operation, self._send)

    async def _send(self, request: Request) -> Outcome:
        if request.socket is None:
            return await self._client._send(request)
        try:
            socket = self._socket or await self._connect(request.socket)
            await socket.send(request.body, text=True)
            async with asyncio.timeout(self._client._endpoint.timeout_s):
                return Answer(None, await socket.recv())
        except InvalidStatus:
            # A refused handshake may not say why. The same step over HTTP does, or gets through.
            return await self._client._send(request)
        except BaseException as error:
            # Its reply may still come, and must not be taken for that of the next step.
            await self._disconnect()
            if isinstance(error, OSError | WebSocketException):
                return Silence(error)
            raise

    async def _connect(self, path: str) -> ClientConnection:
        endpoint = self._client._endpoint
        self._socket = await self._closing.enter_async_context(
            connect(endpoint.socket_url(path), **endpoint.socket_options)
        )
        self._client._connected.add(self)
        return self._socket

    async def _disconnect(self) -> None:
        self._socket = None
        self._client._connected.discard(self)
        await self._closing.aclose()


async def _drive(operation: Operation[T], send: Callable[[Request], Awaitable[Outcome]]) -> T:
    outcome = None
    while True:
        try:
            wanted = operation.send(outcome)
        except StopIteration as done:
            result: T = done.value
            return result
        if isinstance(wanted, Pause):
            await asyncio.sleep(wanted.seconds)
        else:
            outcome = await send(wanted)
