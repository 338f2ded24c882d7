"""The asyncio client. The blocking one runs this same code."""

import asyncio
import secrets
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

import httpx
from websockets.asyncio.client import connect

from gruserve.client._link import DEFAULT_URL, Link, Request, Socket
from gruserve.client._values import decode, encode, result_of
from gruserve.errors import SessionExists, SessionExpired, StepConflict, UnknownModel, UnknownSession, VersionMismatch
from gruserve.results import Result, State

# What a session remembers, to send again to a server that crashed and came back with an older state.
REPLAY_STEPS = 10_000
REPLAY_BYTES = 8 * 2**20
_UNLISTED: dict[str, Any] = {"outputs": [], "state": []}


class _AsyncLink(Link):
    def _open(self, headers: dict[str, str]) -> None:
        timeout = httpx.Timeout(self._timeout_s, pool=None)
        self._http = httpx.AsyncClient(base_url=self._url, headers=headers, timeout=timeout)

    async def _over_http(self, request: Request) -> httpx.Response:
        return await self._http.request(request.method, request.path, content=request.body)

    async def _over_socket(self, socket: Socket, body: bytes) -> Any:
        if socket.connection is None:
            socket.connection = await socket.enter_async_context(connect(socket.url, **self._socket_options))
        await socket.connection.send(body, text=True)
        async with asyncio.timeout(self._timeout_s):
            return await socket.connection.recv()

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def close(self) -> None:
        await super().close()
        await self._http.aclose()


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. Tasks of one event loop may share it."""

    _link_type: type[Link] = _AsyncLink

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, timeout_s: float = 60, retry_for_s: float = 30
    ) -> None:
        self._link = self._link_type(url, api_key, timeout_s, retry_for_s)
        self._listings: dict[tuple[str, str], dict[str, Any]] = {}

    async def models(self) -> list[dict[str, Any]]:
        return list(await self._link.request(Request("GET", "/models")))

    async def model(self, name: str) -> dict[str, Any]:
        return dict(await self._link.request(Request("GET", f"/models/{quote(name, safe='')}")))

    async def predict(
        self,
        inputs: Any,
        *,
        model: str | None = None,
        version: str | int | None = None,
        state: State | None = None,
        return_state: bool = False,
        generate: Mapping[str, Any] | None = None,
        top: int | None = None,
    ) -> Result:
        body = encode(
            model=model,
            inputs=inputs,
            return_state=return_state or None,
            generate=generate,
            top=top,
            **_pinned(version, state),
        )
        reply = await self._link.request(Request("POST", "/predict", body))
        listing = await self._listing(reply["model"], reply["version"])
        after = State(reply["version"], decode(reply["state"], listing["state"], True)) if return_state else None
        return result_of(reply, listing["outputs"], reply["version"], after)

    async def session(
        self,
        model: str | None = None,
        *,
        id: str | None = None,
        version: str | int | None = None,
        inputs: Any = None,
        state: State | None = None,
        window: int | None = None,
        websocket: bool = False,
    ) -> "AsyncSession":
        members = {"model": model, "inputs": inputs, "window": window} | _pinned(version, state)
        return await self._open("/sessions", id, websocket, members)

    async def resume(self, id: str, *, websocket: bool = False) -> "AsyncSession":
        return await self._session_of(await self._link.request(Request("GET", _session_path(id))), websocket)

    async def close(self) -> None:
        await self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _listing(self, name: str, version: str) -> dict[str, Any]:
        """Replies hold no dtypes, so they come from the model's description."""
        if (name, version) not in self._listings:
            with suppress(UnknownModel):
                self._listings[name, version] = _UNLISTED | await self.model(name)
        return self._listings.get((name, version), _UNLISTED)

    async def _open(self, path: str, id: str | None, websocket: bool, members: dict[str, Any]) -> "AsyncSession":
        """The client chooses the id, so that a retry finds the session that a lost reply would have named."""
        if id is None:
            id = secrets.token_hex(16)
        else:
            with suppress(UnknownSession, SessionExpired):
                await self._link.request(Request("GET", _session_path(id)))
                raise SessionExists(f"session {id!r} exists; go on with it through resume(), or choose another id")
        try:
            reply = await self._link.request(Request("POST", path, encode(id=id, **members)))
        except SessionExists as error:
            if not error.details.get("earlier_try_may_have_applied"):
                raise
            return await self.resume(id, websocket=websocket)
        return await self._session_of(reply, websocket)

    async def _session_of(self, reply: dict[str, Any], websocket: bool) -> "AsyncSession":
        model, version = reply["model"], reply["version"]
        listing = await self._listing(model, version)
        return AsyncSession(self, Stream(reply["id"], model, version, reply["step"], listing, websocket))


@dataclass
class Stream:
    id: str
    model: str
    version: str
    next_step: int
    listing: dict[str, Any]
    websocket: bool


class SessionFacts:
    _stream: Stream

    @property
    def id(self) -> str:
        return self._stream.id

    @property
    def model(self) -> str:
        return self._stream.model

    @property
    def version(self) -> str:
        """The version of the model that the session stays on."""
        return self._stream.version

    @property
    def next_step(self) -> int:
        """The number that the next step gets, which is how many came before it."""
        return self._stream.next_step


class AsyncSession(SessionFacts):
    """`Session` for asyncio. Steps apply in the order of their calls. Leaving its `async with` block deletes it."""

    def __init__(self, client: AsyncClient, stream: Stream) -> None:
        self._client, self._link, self._stream = client, client._link, stream
        self._path = _session_path(self.id)
        self._socket = self._link.socket(f"{self._path}/stream") if stream.websocket else None
        self._turn = self._link.lock()
        # Each step with its number, and each reset or restore with that of the step after it.
        self._sent: deque[tuple[int, Request]] = deque()
        self._sent_bytes = 0
        self._first_seed = secrets.randbits(48)
        self._oldest_replayable = self.next_step

    async def step(self, inputs: Any, *, generate: Mapping[str, Any] | None = None, top: int | None = None) -> Result:
        async with self._turn:
            if generate is not None and generate.get("seed") is None:
                # If a crash makes this step run again, it must keep the same frames.
                seed = self._stream.listing.get("generate", {}).get("seed", self._first_seed + self.next_step)
                generate = {**generate, "seed": seed}
            body = encode(inputs=inputs, step=self.next_step, generate=generate, top=top)
            reply = await self._change(Request("POST", f"{self._path}/steps", body, self._socket))
            self._stream.next_step += 1
        return result_of(reply, self._stream.listing["outputs"], self.version)

    async def reset(self) -> None:
        async with self._turn:
            await self._change(Request("POST", f"{self._path}/reset"))

    async def state(self) -> State:
        async with self._turn:
            reply = await self._request(Request("GET", f"{self._path}/state"))
        return State(reply["version"], decode(reply["state"], self._stream.listing["state"], batched=False))

    async def restore(self, state: State) -> None:
        async with self._turn:
            await self._change(Request("PUT", f"{self._path}/state", encode(**_pinned(None, state))))

    async def fork(self, id: str | None = None) -> "AsyncSession":
        async with self._turn:
            while True:
                fork = await self._client._open(f"{self._path}/fork", id, self._stream.websocket, {})
                if fork.next_step == self.next_step:
                    return fork
                # The server had gone back to an older state, and forked that.
                await fork.delete()
                problem = f"session {self.id!r} is at step {fork.next_step} on the server, but at {self.next_step} here"
                await self._catch_up(StepConflict(problem, step=fork.next_step))

    async def delete(self) -> None:
        async with self._turn:
            if self._socket is not None:
                await self._link.disconnect(self._socket)
            with suppress(UnknownSession, SessionExpired):
                await self._link.request(Request("DELETE", self._path))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.delete()

    async def _change(self, request: Request) -> Any:
        reply = await self._request(request)
        self._sent.append((self.next_step, request))
        self._sent_bytes += len(request.body)
        while len(self._sent) > REPLAY_STEPS or self._sent_bytes > REPLAY_BYTES:
            step, forgotten = self._sent.popleft()
            self._sent_bytes -= len(forgotten.body)
            self._oldest_replayable = step + 1
        return reply

    async def _request(self, request: Request) -> Any:
        try:
            return await self._link.request(request)
        except StepConflict as conflict:
            await self._catch_up(conflict)
            return await self._link.request(request)

    async def _catch_up(self, conflict: StepConflict) -> None:
        """Sends again what the server has lost. Any other conflict means a second writer, and is raised."""
        expected = conflict.details.get("step")
        if not isinstance(expected, int) or not self._oldest_replayable <= expected <= self.next_step:
            raise conflict
        for step, request in self._sent:
            if step >= expected:
                await self._link.request(request)


def _session_path(id: str) -> str:
    return f"/sessions/{quote(id, safe='')}"


def _pinned(version: str | int | None, state: State | None) -> dict[str, Any]:
    if state is None:
        return {"version": version}
    if version not in (None, state.version):
        raise VersionMismatch(f"the state was made by version {state.version}, not {version}; leave the version out")
    return {"version": state.version, "state": state.tensors}
