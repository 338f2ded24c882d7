"""Uvicorn's WebSocket connection, carrying a channel's messages with no task, queue or ASGI event for each."""

import asyncio
import struct
from collections import deque
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request

from gruserve.api.websocket.channels import Channel
from gruserve.api.websocket.routes import DIRECT

# Parsing a whole read of tiny messages at once would stall the other connections.
PARSED_AT_ONCE = 2**14
CLOSE_TIMEOUT_S = 2.0
TEXT_FRAME, BINARY_FRAME = 0x81, 0x82

_short_head, _medium_head, _long_head = (struct.Struct(layout).pack for layout in ("!BB", "!BBH", "!BBQ"))


class DirectSocket(WebSocketsSansIOProtocol):
    """It reads on only when every message so far is answered and the replies have left, so a flood grows nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.close_timeout = CLOSE_TIMEOUT_S
        self._channel: Channel | None = None
        self._unparsed = memoryview(b"")
        self._inbox: deque[tuple[bytes, bool]] = deque()
        self._answering = False
        self._stopping = False
        self._ended = asyncio.Event()

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["extensions"][DIRECT] = self._carry  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if self.close_sent or not self.handshake_initiated:
            super().data_received(data)
            return
        if len(data) <= PARSED_AT_ONCE and not (self._unparsed or self._inbox) and self.writable.is_set():
            super().data_received(data)
        else:
            self._unparsed = memoryview(bytes(self._unparsed) + data)
        self._move_on()

    def handle_cont(self, event: Frame) -> None:
        """One growing buffer, since a list of tiny fragments could outgrow any limit on their total size."""
        if not isinstance(self.frames[0], bytearray):
            self.frames[0] = bytearray(self.frames[0])  # type: ignore[call-overload]
        self.frames[0] += event.data
        if event.fin:
            self.send_receive_event_to_app()

    def send_receive_event_to_app(self) -> None:
        frames, self.frames = self.frames, []
        if not self.close_sent:
            self._inbox.append((b"".join(frames), self.curr_msg_data_type == "text"))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._move_on()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._ended.set()

    def shutdown(self) -> None:
        if self.close_sent or not self.handshake_initiated:
            super().shutdown()
        else:
            self._stopping = True
            self._move_on()

    async def _carry(self, channel: Channel) -> None:
        """Returns when the connection is gone, or when the server is stopping and all that was read is answered."""
        self._channel = channel
        channel.reply = self._reply
        self._move_on()
        await self._ended.wait()
        self._channel = None
        self._inbox.clear()
        if self._unparsed and not self.transport.is_closing():
            # The parser must stay in step, to find the peer's closing frame.
            super().data_received(bytes(self._unparsed))
        self._unparsed = memoryview(b"")

    def _reply(self, data: bytes, text: bool) -> None:
        self._answering = False
        if self.transport.is_closing():
            return
        kind, size = TEXT_FRAME if text else BINARY_FRAME, len(data)
        if size < 126:
            self.transport.write(_short_head(kind, size) + data)
        elif size < 2**16:
            self.transport.write(_medium_head(kind, 126, size) + data)
        else:
            self.transport.writelines([_long_head(kind, 127, size), data])
        if self._inbox or self._unparsed or self._stopping:
            self._move_on()

    def _move_on(self) -> None:
        channel, inbox = self._channel, self._inbox
        if self.transport.is_closing():
            return
        if channel is not None and not self._answering and self.writable.is_set() and not self._ended.is_set():
            while self._unparsed and not inbox and not self._stopping and not self.transport.is_closing():
                piece, self._unparsed = self._unparsed[:PARSED_AT_ONCE], self._unparsed[PARSED_AT_ONCE:]
                super().data_received(bytes(piece))
            if inbox:
                self._answering = True
                channel.take(*inbox.popleft())
            elif self._stopping:
                self._ended.set()
        pause = bool(inbox or self._unparsed or self._stopping)
        if pause != self.read_paused and not self.transport.is_closing():
            self.read_paused = pause
            (self.transport.pause_reading if pause else self.transport.resume_reading)()
