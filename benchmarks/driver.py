"""A closed-loop client. It is written on bare sockets, because a client library would cost more CPU than the servers
do, and starve them of the load that fills their batches. Replies are only stored here, and checked afterwards.
"""

import asyncio
import gc
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import httptools
import uvloop

from benchmarks.servers import HOST, Server

TIME_LIMIT_S = 300
BINARY, PING, PONG = 0x82, 0x89, 0x8A


@dataclass
class Lane:
    """One connection's conversation. `request(n)` is its nth message, and `count` goes on from run to run.

    pace: the seconds to its first message and between two, if it is live. One that has to wait for a reply is late.
    """

    request: Callable[[int], bytes]
    websocket_path: Callable[[int], str] | None = None
    pace: tuple[float, float] | None = None
    count: int = 0
    replies: list[bytes] = field(default_factory=list)
    latencies_s: list[float] = field(default_factory=list)


def post(path: str, body: bytes, content_type: str = "application/json") -> bytes:
    lines = [f"POST {path} HTTP/1.1", f"Host: {HOST}", f"Content-Type: {content_type}", f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, "", ""]).encode() + body


def frame(payload: bytes, kind: int = BINARY) -> bytes:
    """Its mask is zero, which leaves the payload as it is here, and costs the server the same."""
    if len(payload) < 126:
        return struct.pack("!BBI", kind, 0x80 | len(payload), 0) + payload
    if len(payload) < 2**16:
        return struct.pack("!BBHI", kind, 0x80 | 126, len(payload), 0) + payload
    return struct.pack("!BBQI", kind, 0x80 | 127, len(payload), 0) + payload


class Connection(asyncio.Protocol):
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.parser = httptools.HttpResponseParser(self)
        self.received = b""
        self.upgraded = False
        self.waiting = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        if self.lane.websocket_path is None:
            self.waiting.set_result(None)
            return
        transport.write(
            f"GET {self.lane.websocket_path(self.lane.count)} HTTP/1.1\r\nHost: {HOST}\r\nUpgrade: websocket\r\n"
            f"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
        )

    def connection_lost(self, error: Exception | None) -> None:
        self.fail(f"the connection was closed ({error})")

    def talk(self, goes_on: Callable[[Lane], bool]) -> asyncio.Future:
        self.goes_on = goes_on
        self.waiting = asyncio.get_running_loop().create_future()
        self.start_s = time.perf_counter()
        self.send_when_due()
        return self.waiting

    def send_when_due(self) -> None:
        if (pace := self.lane.pace) is None:
            self.send()
        elif (early_s := self.start_s + pace[0] + pace[1] * len(self.lane.replies) - time.perf_counter()) > 0:
            asyncio.get_running_loop().call_later(early_s, self.send)
        else:
            self.send(-early_s)

    def send(self, late_s: float = 0) -> None:
        message = self.lane.request(self.lane.count)
        self.sent_s = time.perf_counter() - late_s
        self.transport.write(message)

    def data_received(self, data: bytes) -> None:
        if self.upgraded:
            self.received += data
            self.read_frames()
            return
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.upgraded, self.received = True, data[upgrade.args[0] :]
            self.waiting.set_result(None)

    def on_body(self, part: bytes) -> None:
        self.received += part

    def on_message_complete(self) -> None:
        body, self.received = self.received, b""
        status = self.parser.get_status_code()
        if status in (200, 201):
            self.answered(body)
        elif status != 101:
            self.fail(f"the reply was {status} {body[:500]!r}")

    def read_frames(self) -> None:
        while len(data := self.received) >= 2:
            start = {126: 4, 127: 10}.get(data[1], 2)
            end = start + (data[1] if start == 2 else int.from_bytes(data[2:start]))
            if len(data) < end:
                return
            self.received = data[end:]
            if data[0] == BINARY:
                self.answered(data[start:end])
            elif data[0] == PING:
                self.transport.write(frame(data[start:end], PONG))
            else:
                self.fail(f"the reply was {data[start:end][:500]!r}")

    def answered(self, reply: bytes) -> None:
        lane = self.lane
        lane.latencies_s.append(time.perf_counter() - self.sent_s)
        lane.replies.append(reply)
        lane.count += 1
        if self.goes_on(lane):
            self.send_when_due()
        else:
            self.waiting.set_result(None)

    def fail(self, problem: str) -> None:
        if not self.waiting.done():
            self.waiting.set_exception(RuntimeError(problem))


def drive(server: Server, lanes: list[Lane], goes_on: Callable[[Lane, float], bool]) -> float:
    """Each lane sends, and sends again while `goes_on(lane, seconds so far)`. Returns the server's CPU seconds."""

    async def run() -> float:
        connections = []
        try:
            for lane in lanes:
                lane.replies, lane.latencies_s = [], []
                connections.append(connection := Connection(lane))
                await asyncio.get_running_loop().create_connection(lambda made=connection: made, HOST, server.port)
                await connection.waiting
            # Lets the server finish accepting, which is not part of a request.
            await asyncio.sleep(0.02)
            before_s, start_s = server.cpu_s(), time.perf_counter()
            talks = [each.talk(lambda lane: goes_on(lane, time.perf_counter() - start_s)) for each in connections]
            await asyncio.gather(*talks)
            return server.cpu_s() - before_s
        except RuntimeError as error:
            raise RuntimeError(f"{server.name} failed: {error}") from None
        finally:
            for connection in connections:
                connection.waiting.cancel()
                if hasattr(connection, "transport"):
                    connection.transport.close()

    gc.disable()
    try:
        return uvloop.run(asyncio.wait_for(run(), TIME_LIMIT_S))
    finally:
        gc.enable()
