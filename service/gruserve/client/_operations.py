"""What the clients can do, written once and with no I/O."""

import secrets
from collections import deque
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from gruserve.client._exchange import Endpoint, Operation, Request
from gruserve.client._values import decode, encode
from gruserve.errors import SessionExists, SessionExpired, StepConflict, UnknownModel, UnknownSession, VersionMismatch
from gruserve.results import Result, State

# What a session remembers, to send again to a server that crashed and came back with an older state.
REPLAY_STEPS = 10_000
REPLAY_BYTES = 8 * 2**20
_UNLISTED: dict[str, Any] = {"outputs": [], "state": []}


class Server:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._listings: dict[tuple[str, str], dict[str, Any]] = {}

    def models(self) -> Operation[list[dict[str, Any]]]:
        reply = yield from self.endpoint.request(Request("GET", "/models"))
        return list(reply)

    def model(self, name: str) -> Operation[dict[str, Any]]:
        return dict((yield from self.endpoint.request(Request("GET", f"/models/{quote(name, safe='')}"))))

    def listing(self, name: str, version: str) -> Operation[dict[str, Any]]:
        """Replies hold no dtypes, so they come from the model's description."""
        if (name, version) not in self._listings:
            try:
                self._listings[name, version] = _UNLISTED | (yield from self.model(name))
            except UnknownModel:
                return _UNLISTED
        return self._listings[name, version]

    def predict(
        self, inputs: Any, model: str | None, version: str | None, state: State | None, return_state: bool
    ) -> Operation[Result]:
        body = encode(model=model, inputs=inputs, return_state=return_state or None, **_pinned(version, state))
        reply = yield from self.endpoint.request(Request("POST", "/predict", body))
        listing = yield from self.listing(reply["model"], reply["version"])
        after = State(reply["version"], decode(reply["state"], listing["state"], True)) if return_state else None
        outputs = decode(reply["outputs"], listing["outputs"], batched=True)
        return Result(outputs, version=reply["version"], labels=reply.get("labels"), state=after)

    def create(
        self, id: str | None, websocket: bool, version: str | None, state: State | None, **members: Any
    ) -> Operation["Stream"]:
        return (yield from self.open_new("/sessions", id, websocket, members | _pinned(version, state)))

    def open_new(self, path: str, id: str | None, websocket: bool, members: dict[str, Any]) -> Operation["Stream"]:
        """The client chooses the id, so that a retry finds the session that a lost reply would have named."""
        if id is None:
            id = secrets.token_hex(16)
        else:
            yield from self._check_unused(id)
        try:
            reply = yield from self.endpoint.request(Request("POST", path, encode(id=id, **members)))
        except SessionExists as error:
            if not error.details.get("earlier_try_may_have_applied"):
                raise
            return (yield from self.resume(id, websocket))
        return Stream(self, reply, (yield from self.listing(reply["model"], reply["version"])), websocket)

    def resume(self, id: str, websocket: bool) -> Operation["Stream"]:
        reply = yield from self.endpoint.request(Request("GET", _session_path(id)))
        return Stream(self, reply, (yield from self.listing(reply["model"], reply["version"])), websocket)

    def _check_unused(self, id: str) -> Operation[None]:
        try:
            yield from self.endpoint.request(Request("GET", _session_path(id)))
        except (UnknownSession, SessionExpired):
            return
        raise SessionExists(f"session {id!r} exists; go on with it through resume(), or choose another id")


@dataclass(frozen=True)
class _Sent:
    """A step numbered `step`, or a reset or restore just before that step."""

    step: int
    request: Request


class Stream:
    def __init__(self, server: Server, reply: dict[str, Any], listing: dict[str, Any], websocket: bool) -> None:
        self.id: str = reply["id"]
        self.model: str = reply["model"]
        self.version: str = reply["version"]
        self.next_step: int = reply["step"]
        self._server, self._listing, self._websocket = server, listing, websocket
        self._path = _session_path(self.id)
        self._sent: deque[_Sent] = deque()
        self._sent_bytes = 0
        self._oldest_replayable = self.next_step

    def step(self, inputs: Any) -> Operation[Result]:
        socket = f"{self._path}/stream" if self._websocket else None
        request = Request("POST", f"{self._path}/steps", encode(inputs=inputs, step=self.next_step), socket)
        reply = yield from self._change(request)
        self.next_step += 1
        outputs = decode(reply["outputs"], self._listing["outputs"], batched=False)
        return Result(outputs, version=self.version, labels=reply.get("labels"), step=reply["step"])

    def reset(self) -> Operation[None]:
        yield from self._change(Request("POST", f"{self._path}/reset"))

    def restore(self, state: State) -> Operation[None]:
        yield from self._change(Request("PUT", f"{self._path}/state", encode(**_pinned(None, state))))

    def state(self) -> Operation[State]:
        reply = yield from self._request(Request("GET", f"{self._path}/state"))
        return State(reply["version"], decode(reply["state"], self._listing["state"], batched=False))

    def fork(self, id: str | None) -> Operation["Stream"]:
        fork = yield from self._server.open_new(f"{self._path}/fork", id, self._websocket, {})
        if fork.next_step == self.next_step:
            return fork
        # The server had gone back to an older state, and forked that.
        yield from fork.delete()
        problem = f"session {self.id!r} is at step {fork.next_step} on the server, but at {self.next_step} here"
        yield from self._catch_up(StepConflict(problem, step=fork.next_step))
        return (yield from self.fork(id))

    def delete(self) -> Operation[None]:
        try:
            yield from self._server.endpoint.request(Request("DELETE", self._path))
        except (UnknownSession, SessionExpired):
            return

    def _change(self, request: Request) -> Operation[Any]:
        reply = yield from self._request(request)
        self._sent.append(_Sent(self.next_step, request))
        self._sent_bytes += len(request.body)
        while len(self._sent) > REPLAY_STEPS or self._sent_bytes > REPLAY_BYTES:
            forgotten = self._sent.popleft()
            self._sent_bytes -= len(forgotten.request.body)
            self._oldest_replayable = forgotten.step + 1
        return reply

    def _request(self, request: Request) -> Operation[Any]:
        try:
            return (yield from self._server.endpoint.request(request))
        except StepConflict as conflict:
            yield from self._catch_up(conflict)
            return (yield from self._server.endpoint.request(request))

    def _catch_up(self, conflict: StepConflict) -> Operation[None]:
        """Sends again what the server has lost. Any other conflict means a second writer, and is raised."""
        expected = conflict.details.get("step")
        if not isinstance(expected, int) or not self._oldest_replayable <= expected <= self.next_step:
            raise conflict
        for sent in self._sent:
            if sent.step >= expected:
                yield from self._server.endpoint.request(sent.request)


class SessionFacts:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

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


def _session_path(id: str) -> str:
    return f"/sessions/{quote(id, safe='')}"


def _pinned(version: str | None, state: State | None) -> dict[str, Any]:
    if state is None:
        return {"version": version}
    if version not in (None, state.version):
        raise VersionMismatch(f"the state was made by version {state.version}, not {version}; leave the version out")
    return {"version": state.version, "state": state.tensors}
