"""Uvicorn's WebSocket connection, carrying a channel's messages with no task, queue or ASGI event for each."""

import asyncio
import struct
from collections import deque
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.http11 import Request

from gruserve.api.held import NO_ROOM, Hold
from gruserve.api.uvicorn.http import STATE_KEY
from gruserve.api.websocket.channels import Channel
from gruserve.api.websocket.routes import DIRECT, STEP_FAILED

# Parsing a whole read of tiny messages at once would stall the other connections.
PARSED_AT_ONCE = 2**14
CLOSE_TIMEOUT_S = 2.0
TEXT_FRAME, BINARY_FRAME = 0x81, 0x82
STOPPING = Close(CloseCode.SERVICE_RESTART, "the server is stopping; reconnect")

_short_head, _medium_head, _long_head = (struct.Struct(layout).pack for layout in ("!BB", "!BBH", "!BBQ"))


class DirectSocket(WebSocketsSansIOProtocol):
    """It reads on only when every message so far is answered and the replies have left, so a flood grows nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.close_timeout = CLOSE_TIMEOUT_S
        self._channel: Channel | None = None
        self._unparsed = memoryview(b"")
        self._inbox: deque[tuple[bytes, bool]] = deque()
        self._answering: bytes | None = None
        # Once it is set, nothing more is read. It is sent when the inbox has been answered.
        self._closing_frame: bytes | None = None
        self._has_eof = False
        self._ended = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        held = self.app_state[STATE_KEY].held
        self._input = Hold(held, lambda: self._close(Close(CloseCode.TRY_AGAIN_LATER, NO_ROOM)))
        self._output = Hold(held, transport.abort, transport.get_write_buffer_size)

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["extensions"][DIRECT] = self._carry  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            super().data_received(data)
        elif self._closing_frame is None:
            if len(data) <= PARSED_AT_ONCE and not (self._unparsed or self._inbox) and self.writable.is_set():
                self._parse(data)
            else:
                self._unparsed = memoryview(bytes(self._unparsed) + data)
            if self._unparsed or self.frames or self.conn.reader.buffer:
                self._count_input()
            self._move_on()

    def handle_cont(self, event: Frame) -> None:
        """One growing buffer, since a list of tiny fragments could outgrow any limit on their total size."""
        if not isinstance(self.frames[0], bytearray):
            self.frames[0] = bytearray(self.frames[0])  # type: ignore[call-overload]
        self.frames[0] += event.data
        if event.fin:
            self.send_receive_event_to_app()

    def handle_close(self, event: Frame) -> None:
        """Uvicorn would close at once, and lose the messages that came before."""

    def send_receive_event_to_app(self) -> None:
        frames, self.frames = self.frames, []
        self._inbox.append((b"".join(frames), self.curr_msg_data_type == "text"))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._output.set(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._output.set(0)
        self._move_on()

    def eof_received(self) -> bool:  # type: ignore[override]
        self._closing_frame, self._has_eof = self._closing_frame or b"", True
        self._move_on()
        return not self.close_sent and self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        """A client that closed properly need not wait for its steps. One that was cut off will send them again."""
        super().connection_lost(exc)
        self._output.set(0)
        if self._closing_frame is None:
            self._parse(bytes(self._unparsed))
        if self.conn.close_rcvd is None or self._channel is None:
            self._close(STOPPING)
        self._move_on()

    def shutdown(self) -> None:
        if not self.handshake_initiated:
            super().shutdown()
        elif self._closing_frame is None:
            self._closing_frame = _frame_of(STOPPING)
            self._move_on()

    async def run_asgi(self) -> None:
        """Closing outright, while the client still sends, would reset the connection before it has read why."""
        await super().run_asgi()
        self._close(STOPPING)
        if not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()

    async def _carry(self, channel: Channel) -> None:
        """Returns when either side has closed, and all that was accepted is answered."""
        self._channel = channel
        channel.reply = self._reply
        channel.is_gone = lambda: self.disconnected or self._has_eof or self.conn.close_rcvd is not None
        self._move_on()
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            self._close(STOPPING)
        self._channel, self.close_sent = None, True
        if not self.transport.is_closing():
            self.transport.write(self._closing_frame or b"")
            self.close_timer = self.loop.call_later(self.close_timeout, self.transport.close)

    def _close(self, close: Close) -> None:
        """Drops the messages that wait. The one that is being applied is answered first."""
        self._closing_frame = _frame_of(close)
        self._unparsed, self.frames = memoryview(b""), []
        self._inbox.clear()
        self.conn.reader.discard()
        self._move_on()

    def _parse(self, data: bytes) -> None:
        self.conn.receive_data(data)
        if self.conn.eof_sent:
            self._closing_frame = b"".join(self.conn.data_to_send())
        self.handle_events()

    def _count_input(self) -> None:
        """Only the first message in the inbox can be large."""
        waiting = self._unparsed, self.conn.reader.buffer, *self.frames, self._inbox[0][0] if self._inbox else b""
        self._input.set(sum(map(len, waiting)), len(self._answering or b""))

    def _reply(self, data: bytes, text: bool) -> None:
        self._answering = None
        if not (self.close_sent or self.transport.is_closing()):
            kind, size = TEXT_FRAME if text else BINARY_FRAME, len(data)
            if size < 126:
                self.transport.write(_short_head(kind, size) + data)
            elif size < 2**16:
                self.transport.write(_medium_head(kind, 126, size) + data)
            else:
                self.transport.writelines([_long_head(kind, 127, size), data])
                if not self.writable.is_set():
                    self._output.set(size)
        if self._channel is not None and self._channel.broken:
            self._close(Close(CloseCode.TRY_AGAIN_LATER, STEP_FAILED))
        elif self.read_paused or self._input.size or self.disconnected:
            self._move_on()

    def _move_on(self) -> None:
        channel, inbox, transport = self._channel, self._inbox, self.transport
        if transport.is_closing() and not self.disconnected:
            return
        if channel is not None and self._answering is None and self.writable.is_set():
            while self._unparsed and not inbox and self._closing_frame is None:
                piece, self._unparsed = self._unparsed[:PARSED_AT_ONCE], self._unparsed[PARSED_AT_ONCE:]
                self._parse(bytes(piece))
            if inbox:
                self._answering, text = inbox.popleft()
                channel.take(self._answering, text)
            elif self._closing_frame is not None:
                self._ended.set()
        if self._input.size:
            self._count_input()
        pause = bool(inbox or self._unparsed) or (self._closing_frame is not None and not self.close_sent)
        if pause != self.read_paused and not transport.is_closing():
            self.read_paused = pause
            (transport.pause_reading if pause else transport.resume_reading)()


def _frame_of(close: Close) -> bytes:
    return Frame(Opcode.CLOSE, close.serialize()).serialize(mask=False)
