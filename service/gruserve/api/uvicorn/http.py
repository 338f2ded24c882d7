"""Uvicorn's HTTP connection, answering ordinary steps and predictions itself: ASGI alone costs more than a step.

Anything unusual about a request (a refusal by the guard, an origin, a large or encoded body) sends it on to the app.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence, Sized
from http import HTTPStatus
from time import perf_counter
from typing import Any, NamedTuple

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gruserve.api import binary, problems, replies
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.context import Context
from gruserve.api.guard import IS_GONE, Guard, by_name
from gruserve.api.held import NO_ROOM, UNCOUNTED_BYTES, Hold
from gruserve.api.http import answers
from gruserve.api.replies import JSON
from gruserve.api.requests import read_step
from gruserve.arguments import ID_PATTERN, UNNUMBERED
from gruserve.errors import GruserveError, Overloaded
from gruserve.sessions.steps import Outcome, Reply

STATE_KEY = "gruserve.direct"
MAX_HEAD_BYTES = 2**16
MAX_KEPT_HEADS = 1024
MAX_KEPT_HEAD_BYTES = 2048
# About what uvicorn makes of a pipelined request, however short.
QUEUED_REQUEST_BYTES = 4096
UNUSUAL_HEADERS = frozenset({"origin", "transfer-encoding", "content-encoding", "expect", "upgrade"})

_match_steps = re.compile(f"/sessions/({ID_PATTERN})/steps".encode()).fullmatch


def _head(status: int, media_type: str) -> bytes:
    extra = "".join(f"{name}: {value}\r\n" for name, value in problems.HEADERS.get(status, {}).items())
    line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
    return f"{line}content-type: {media_type}\r\n{extra}content-length: %d\r\n%b\r\n%b".encode()


JSON_HEAD, BINARY_HEAD = _head(200, JSON), _head(200, binary.MEDIA_TYPE)


class Caller(NamedTuple):
    owner: str
    is_binary: bool
    held_bytes: int
    may_be_http_1_0: bool


class DirectRoutes:
    """What all connections share. A client sends the same headers again and again, so their verdict is kept."""

    def __init__(self, context: Context, guard: Guard) -> None:
        self.context = context
        self.held = context.bodies.held
        self.callers: dict[tuple[tuple[bytes, bytes], ...], Caller] = {}
        self.count_step = context.metrics.meter("/sessions/{id}/steps").count
        self.count_prediction = context.metrics.meter("/predict").count
        self._guard = guard
        self._max_bytes = min(SMALL_BODY_BYTES, context.bodies.max_bytes)

    def admit(self, lines: tuple[tuple[bytes, bytes], ...]) -> Caller | None:
        headers = by_name(lines)
        if not UNUSUAL_HEADERS.isdisjoint(headers) or (size := int(headers.get("content-length", 0))) > self._max_bytes:
            return None
        try:
            owner = self._guard.admit(headers)
        except GruserveError:
            return None
        is_binary = answers.is_binary(headers.get("content-type", ""))
        # HTTP/1.0 stays alive only by a header, and the parser is slow to tell the version.
        asks_to_stay = "connection" in headers or "proxy-connection" in headers
        caller = Caller(owner, is_binary, size * (size > UNCOUNTED_BYTES), asks_to_stay)
        if sum(len(name) + len(value) for name, value in lines) <= MAX_KEPT_HEAD_BYTES:
            if len(self.callers) >= MAX_KEPT_HEADS:
                self.callers.clear()
            self.callers[lines] = caller
        return caller


class Exchange:
    """Stands where uvicorn expects its own request cycle, so that pipelining and shutdown work as ever."""

    def __init__(self) -> None:
        self.response_complete = True
        self.response_started = self.disconnected = self.more_body = False
        self.keep_alive = True
        self.message_event = asyncio.Event()


class PipelineFlow(FlowControl):
    """Reads no further while requests wait. Uvicorn reads on after each reply, so a flood of them would pile up."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not len(self._pipeline):
            super().resume_reading()

    async def drain(self) -> None:
        """A reply goes to the transport whole, where it is counted. It is the next request that waits."""


class DirectHttp(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._routes: DirectRoutes = self.app_state[STATE_KEY]
        self._submit = self._routes.context.service.submit
        self._exchange: Any = Exchange()
        self._running: Any = self._exchange
        self._count = self._routes.count_step
        self._lines: list[tuple[bytes, bytes]] = []
        self._head_bytes: int | None = None
        self._plain_head = b""
        self._caller: Caller | None = None
        self._last_url = b""
        self._id = self._key = ""
        self._chunks: list[bytes] = []
        self._start_s = 0.0
        self._defaults: object = None
        self._default_lines = b""
        self._idle = False
        self._has_left = asyncio.Event()
        self._is_gone = self._has_left.is_set
        self._idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = PipelineFlow(transport, self.pipeline)
        held = self._routes.held
        self._body, self._queued = Hold(held, self._drop_body), Hold(held, self._drop_queued)
        self._output = Hold(held, transport.abort, transport.get_write_buffer_size)
        self._close_if_idle()

    def data_received(self, data: bytes) -> None:
        self._idle = False
        lines = self._lines
        if self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP.")
        except httptools.HttpParserUpgrade as upgrade:
            if self._plain_head:
                self._parse_again(data[upgrade.args[0] :])
            elif self._should_upgrade():
                self.handle_websocket_upgrade()
        # Only a read that lies wholly within one head counts: another may hold any number of requests.
        if self._head_bytes is not None and self._lines is lines:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")
        if self.pipeline:
            self._queued.set(len(data) + QUEUED_REQUEST_BYTES * len(self.pipeline))

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client that has shut its sending side still gets the reply to a whole request, unless that generates."""
        self._has_left.set()
        self.shutdown()
        return self._caller is None and not self._running.more_body and self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_left.set()
        self.cycle = self._running
        super().connection_lost(exc)
        self._let_go()

    def handle_websocket_upgrade(self) -> None:
        self._let_go()
        super().handle_websocket_upgrade()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._output.set(max(self._output.size, self.transport.get_write_buffer_size()))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._output.set(0)
        if self.pipeline and self._running.response_complete:
            self.on_response_complete()

    def on_response_complete(self) -> None:
        if self.flow.write_paused:
            self.pause_writing()
        super().on_response_complete()
        if not self.pipeline:
            self._queued.set(0)

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        if self.flow.write_paused:
            self.flow.pause_reading()
            self.pipeline.append((cycle, app))
        else:
            self._running = cycle
            cycle.scope[IS_GONE] = self._is_gone
            super()._start_asgi_task(cycle, app)

    def _drop_body(self) -> None:
        self._chunks.clear()
        self._exchange.keep_alive = False
        self._refuse(Overloaded(NO_ROOM))

    def _drop_queued(self) -> None:
        """The request that has begun is answered, and its reply says that no other will be."""
        self.flow.resume_reading = lambda: None  # type: ignore[method-assign]
        self.pipeline.clear()
        self.cycle = self._running
        self.shutdown()

    def _let_go(self) -> None:
        self.pipeline.clear()
        self._chunks.clear()
        for hold in self._body, self._queued, self._output:
            hold.set(0)
        if self._idle_timer is not None:
            self._idle_timer.cancel()

    def on_message_begin(self) -> None:
        self.url = b""
        self._lines = []
        self._head_bytes = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._lines.append((name, value))

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        url, parser = self.url, self.parser
        if url != self._last_url:
            steps = _match_steps(url)
            self._last_url, self._id = url, steps[1].decode() if steps else ""
        if (
            (self._id or url == b"/predict")
            and (self.cycle is None or self.cycle.response_complete)
            and parser.get_method() == b"POST"
            and parser.should_keep_alive()
            and not self.flow.write_paused
            and (caller := self._routes.callers.get(lines := tuple(self._lines)) or self._routes.admit(lines))
            and (not caller.may_be_http_1_0 or parser.get_http_version() == "1.1")
            and (not caller.held_bytes or self._body.reserve(caller.held_bytes))
        ):
            self._caller = caller
            self._key = self._id and caller.owner + self._id
            self._count = self._routes.count_step if self._id else self._routes.count_prediction
            self._start_s = perf_counter()
            self._exchange.response_complete = False
            self.cycle = self._running = self._exchange
            return
        super().on_message_begin()
        self.url = url
        for name, value in self._lines:
            super().on_header(name, value)
        if parser.should_upgrade() and not self._should_upgrade() and parser.get_method() != b"CONNECT":
            kept = b"".join(b"%b: %b\r\n" % line for line in self.headers if line[0] != b"upgrade")
            self._plain_head = b"%b %b HTTP/1.1\r\n%b\r\n" % (parser.get_method(), url, kept)
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._caller is None:
            super().on_body(body)
        else:
            self._chunks.append(body)

    def on_message_complete(self) -> None:
        caller, chunks, routes = self._caller, self._chunks, self._routes
        if caller is None:
            if not self._plain_head:
                super().on_message_complete()
            return
        self._caller, self._chunks = None, []
        if caller.held_bytes:
            self._body.set(0, working=caller.held_bytes)
        if not self._key:
            if caller.is_binary:
                self._spawn(BINARY_HEAD, answers.predict_binary, routes.context, chunks)
            else:
                self._spawn(JSON_HEAD, answers.predict_json, routes.context, chunks, self._is_gone)
            return
        try:
            inputs, number, extras = read_step(b"".join(chunks), UNNUMBERED, self._is_gone)
            self._submit((self._key,), (number,), (inputs,), self._step_done, False, False, extras)
        except GruserveError as error:
            self._refuse(error)

    def _parse_again(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with an Upgrade header, and the parser would skip the body of such a request."""
        head, self._plain_head = self._plain_head, b""
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _step_done(self, outcomes: list[Outcome]) -> None:
        if not isinstance(reply := outcomes[0], Reply):
            self._refuse(reply)
        elif len(reply.outputs) <= replies.SMALL_REPLY_BYTES:
            self._respond(200, JSON_HEAD, (replies.small_step_reply(reply),))
        else:
            self._spawn(JSON_HEAD, replies.step_reply, reply, self._routes.held)

    def _spawn(self, head: bytes, answer: Callable[..., Awaitable[list[bytes]]], *arguments: Any) -> None:
        self.tasks.add(self.loop.create_task(self._answer(head, answer, arguments)))

    async def _answer(self, head: bytes, answer: Callable[..., Awaitable[list[bytes]]], arguments: Any) -> None:
        try:
            pieces = await answer(*arguments)
        except Exception as error:
            self._refuse(error)
        else:
            self._respond(200, head, pieces)
        finally:
            self.tasks.discard(asyncio.current_task(self.loop))

    def _refuse(self, error: Exception) -> None:
        problem = problems.problem_of(error)
        self._respond(problem.status, _head(problem.status, problems.MEDIA_TYPE), (problem.body,))

    def _respond(self, status: int, head: bytes, pieces: Sequence[bytes]) -> None:
        self._count(status, perf_counter() - self._start_s)
        self._exchange.response_complete = True
        if self._body.size:
            self._body.set(0)
        if self.transport.is_closing():
            return
        if self._defaults is not (defaults := self.server_state.default_headers):
            self._defaults, self._default_lines = defaults, b"".join(b"%b: %b\r\n" % line for line in defaults)
        lines = self._default_lines if self._exchange.keep_alive else self._default_lines + b"connection: close\r\n"
        if len(pieces) == 1:
            self.transport.write(head % (len(pieces[0]), lines, pieces[0]))
        else:
            self.transport.writelines([head % (sum(map(len, pieces)), lines, b""), *pieces])
        if self.flow.write_paused:
            # The transport keeps all of a write until its last byte has left.
            self._output.set(sum(map(len, pieces)))
        if not self._exchange.keep_alive:
            self.transport.close()
        elif self.pipeline:
            self.on_response_complete()

    def _close_if_idle(self) -> None:
        """One timer for many requests, where uvicorn sets one after each, and none while a request is half sent."""
        if self.transport.get_protocol() is not self:
            return
        waits_for_client = self.cycle is None or self.cycle.response_complete or self._caller is not None
        if self._idle and waits_for_client:
            self.transport.close()
        else:
            self._idle = waits_for_client
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
