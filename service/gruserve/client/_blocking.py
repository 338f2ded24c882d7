"""The blocking client: the asyncio one on a link that blocks, so that its coroutines end with no event loop."""

import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Self, TypeVar, cast

import httpx
from websockets.sync.client import connect

from gruserve.client._asynchronous import AsyncClient, AsyncSession, SessionFacts, Stream
from gruserve.client._link import DEFAULT_URL, Link, Request, Socket
from gruserve.results import Result, State

T = TypeVar("T")


class _BlockingLink(Link):
    def _open(self, headers: dict[str, str]) -> None:
        self._http = httpx.Client(base_url=self._url, headers=headers, timeout=self._timeout_s)

    async def _over_http(self, request: Request) -> httpx.Response:
        return self._http.request(request.method, request.path, content=request.body)

    async def _over_socket(self, socket: Socket, body: bytes) -> Any:
        if socket.connection is None:
            socket.connection = socket.enter_context(connect(socket.url, **self._socket_options))
        socket.connection.send(body, text=True)
        return socket.connection.recv(self._timeout_s)

    async def _pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def lock(self) -> nullcontext[None]:
        """`Session` holds a lock for threads around each call."""
        return nullcontext()

    async def close(self) -> None:
        await super().close()
        self._http.close()


class _BlockingClient(AsyncClient):
    _link_type = _BlockingLink


class Client:
    """A connection to a server. Threads may share it.

    api_key: by default, the environment's GRUSERVE_API_KEY.
    timeout_s: how long one try waits for its answer.
    retry_for_s: how long to go on trying, after a request first fails to get through.
    """

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, timeout_s: float = 60, retry_for_s: float = 30
    ) -> None:
        self._client = _BlockingClient(url, api_key=api_key, timeout_s=timeout_s, retry_for_s=retry_for_s)

    def models(self) -> list[dict[str, Any]]:
        """Every model, as `/models` describes it."""
        return _finish(self._client.models())

    def model(self, name: str) -> dict[str, Any]:
        """One model, as `/models/{name}` describes it."""
        return _finish(self._client.model(name))

    def predict(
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
        """Runs whole sequences. `inputs` is a dict by name, or the only input, with its batch axis."""
        return _finish(
            self._client.predict(
                inputs, model=model, version=version, state=state, return_state=return_state, generate=generate, top=top
            )
        )

    def session(
        self,
        model: str | None = None,
        *,
        id: str | None = None,
        version: str | int | None = None,
        inputs: Any = None,
        state: State | None = None,
        window: int | None = None,
        websocket: bool = False,
    ) -> "Session":
        """Starts a stream. `inputs` are those without a time axis. With `websocket`, steps share one connection."""
        call = self._client.session(
            model, id=id, version=version, inputs=inputs, state=state, window=window, websocket=websocket
        )
        return Session(self, _finish(call)._stream)

    def resume(self, id: str, *, websocket: bool = False) -> "Session":
        """Goes on with a session that exists, from its `next_step`."""
        return Session(self, _finish(self._client.resume(id, websocket=websocket))._stream)

    def close(self) -> None:
        """Closes connections. Sessions stay on the server."""
        _finish(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session(SessionFacts):
    """One stream on the server. Leaving its `with` block deletes it."""

    def __init__(self, client: Client, stream: Stream) -> None:
        self._client, self._stream, self._session = client, stream, AsyncSession(client._client, stream)
        self._turn = threading.Lock()

    def step(self, inputs: Any, *, generate: Mapping[str, Any] | None = None, top: int | None = None) -> Result:
        """Applies new frames exactly once. `inputs` has no batch axis. After `Unreachable`, send the same again."""
        return self._run(partial(self._session.step, generate=generate, top=top), inputs)

    def reset(self) -> None:
        """Goes back to a zero state. Steps keep counting."""
        self._run(self._session.reset)

    def state(self) -> State:
        """Downloads the state."""
        return self._run(self._session.state)

    def restore(self, state: State) -> None:
        """Puts back a state that the same version of the model made."""
        self._run(self._session.restore, state)

    def fork(self, id: str | None = None) -> "Session":
        """A new session that goes on from this one's state."""
        return Session(self._client, self._run(self._session.fork, id)._stream)

    def delete(self) -> None:
        """Ends the session on the server."""
        self._run(self._session.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.delete()

    def _run(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        with self._turn:
            return _finish(method(*arguments))


def _finish(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise RuntimeError("the blocking client waited for an event loop")
