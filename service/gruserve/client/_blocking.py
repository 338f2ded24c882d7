"""The blocking client."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import httpx
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from gruserve.client._exchange import DEFAULT_URL, Answer, Endpoint, Operation, Outcome, Pause, Request, Silence, T
from gruserve.client._operations import Server, SessionFacts, Stream
from gruserve.results import Result, State


class Client:
    """A connection to a server. Threads may share it.

    api_key: by default, the environment's GRUSERVE_API_KEY.
    timeout_s: how long one try waits for its answer.
    retry_for_s: how long to go on trying, after a request first fails to get through.
    """

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, timeout_s: float = 60, retry_for_s: float = 30
    ) -> None:
        self._endpoint = Endpoint(url, api_key, timeout_s, retry_for_s)
        self._server = Server(self._endpoint)
        headers = self._endpoint.headers | {"Content-Type": "application/json"}
        self._http = httpx.Client(base_url=self._endpoint.url, headers=headers, timeout=timeout_s)
        self._connected: set[Session] = set()

    def models(self) -> list[dict[str, Any]]:
        """Every model, as `/models` describes it."""
        return _drive(self._server.models(), self._send)

    def model(self, name: str) -> dict[str, Any]:
        """One model, as `/models/{name}` describes it."""
        return _drive(self._server.model(name), self._send)

    def predict(
        self,
        inputs: Any,
        *,
        model: str | None = None,
        version: str | None = None,
        state: State | None = None,
        return_state: bool = False,
    ) -> Result:
        """Runs whole sequences. `inputs` is a dict by name, or the only input, with its batch axis."""
        return _drive(self._server.predict(inputs, model, version, state, return_state), self._send)

    def session(
        self,
        model: str | None = None,
        *,
        id: str | None = None,
        version: str | None = None,
        inputs: Any = None,
        state: State | None = None,
        window: int | None = None,
        websocket: bool = False,
    ) -> "Session":
        """Starts a stream. `inputs` are those without a time axis. With `websocket`, steps share one connection."""
        operation = self._server.create(id, websocket, version, state, model=model, inputs=inputs, window=window)
        return Session(self, _drive(operation, self._send))

    def resume(self, id: str, *, websocket: bool = False) -> "Session":
        """Goes on with a session that exists, from its `next_step`."""
        return Session(self, _drive(self._server.resume(id, websocket), self._send))

    def close(self) -> None:
        """Closes connections. Sessions stay on the server."""
        for session in list(self._connected):
            session._disconnect()
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, request: Request) -> Outcome:
        try:
            reply = self._http.request(request.method, request.path, content=request.body)
        except httpx.TransportError as error:
            return Silence(error)
        return Answer(reply.status_code, reply.content, reply.headers.get("Retry-After", ""))


class Session(SessionFacts):
    """One stream on the server. Leaving its `with` block deletes it."""

    def __init__(self, client: Client, stream: Stream) -> None:
        super().__init__(stream)
        self._client = client
        self._turn = threading.Lock()
        self._socket: ClientConnection | None = None
        self._closing = ExitStack()

    def step(self, inputs: Any) -> Result:
        """Applies new frames exactly once. `inputs` has no batch axis. After `Unreachable`, send the same again."""
        return self._run(self._stream.step(inputs))

    def reset(self) -> None:
        """Goes back to a zero state. Steps keep counting."""
        self._run(self._stream.reset())

    def state(self) -> State:
        """Downloads the state."""
        return self._run(self._stream.state())

    def restore(self, state: State) -> None:
        """Puts back a state that the same version of the model made."""
        self._run(self._stream.restore(state))

    def fork(self, id: str | None = None) -> "Session":
        """A new session that goes on from this one's state."""
        return Session(self._client, self._run(self._stream.fork(id)))

    def delete(self) -> None:
        """Ends the session on the server."""
        with self._turn:
            self._disconnect()
        self._run(self._stream.delete())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.delete()

    def _run(self, operation: Operation[T]) -> T:
        with self._turn:
            return _drive(operation, self._send)

    def _send(self, request: Request) -> Outcome:
        if request.socket is None:
            return self._client._send(request)
        try:
            socket = self._socket or self._connect(request.socket)
            socket.send(request.body, text=True)
            return Answer(None, socket.recv(self._client._endpoint.timeout_s))
        except InvalidStatus:
            # A refused handshake may not say why. The same step over HTTP does, or gets through.
            return self._client._send(request)
        except BaseException as error:
            # Its reply may still come, and must not be taken for that of the next step.
            self._disconnect()
            if isinstance(error, OSError | WebSocketException):
                return Silence(error)
            raise

    def _connect(self, path: str) -> ClientConnection:
        endpoint = self._client._endpoint
        socket: ClientConnection = self._closing.enter_context(
            connect(endpoint.socket_url(path), **endpoint.socket_options)
        )
        self._socket = socket
        self._client._connected.add(self)
        return socket

    def _disconnect(self) -> None:
        self._socket = None
        self._client._connected.discard(self)
        self._closing.close()


def _drive(operation: Operation[T], send: Callable[[Request], Outcome]) -> T:
    outcome = None
    while True:
        try:
            wanted = operation.send(outcome)
        except StopIteration as done:
            result: T = done.value
            return result
        if isinstance(wanted, Pause):
            time.sleep(wanted.seconds)
        else:
            outcome = send(wanted)
