"""One call of ModelStreamInfer: many sequences at once, each in its order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from gruserve.api.grpc.triton import StreamResponse, sequence_of

# So many requests, or bytes of them, may be unanswered before the stream is read no further.
MAX_IN_FLIGHT = 1024
MAX_BYTES_IN_FLIGHT = 2**24
# grpcio hands over one request at a time, however many have come, so each would run alone. One that comes while others
# are unanswered waits this long for more.
GATHER_S = 0.004


class InferStream:
    """answer: gives the reply to a request, or why it was refused. submit: does so as `plain.submit` does."""

    def __init__(
        self, call: Any, answer: Callable[[Any], Awaitable[Any]], submit: Callable[[Any, Callable[[Any], None]], bool]
    ) -> None:
        self._call, self._answer, self._submit = call, answer, submit
        self._lines: dict[Hashable, deque[tuple[Any, int]]] = {}
        self._replies: asyncio.Queue[tuple[Any, int] | None] = asyncio.Queue()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._in_flight = self._bytes_in_flight = 0
        self._has_room = asyncio.Event()
        self._gathered: list[Hashable] = []
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(lambda _: self._replies.put_nowait(None))

    def stop_reading(self) -> None:
        self._reading.cancel()

    async def run(self) -> bool:
        """Answers all that was read. Gives whether the client had no more to send."""
        try:
            while self._in_flight or not self._reading.done():
                if (item := await self._replies.get()) is not None:
                    await self._call.write(item[0])
                    self._in_flight -= 1
                    self._bytes_in_flight -= item[1]
                    self._has_room.set()
        finally:
            self._reading.cancel()
            # As over HTTP, steps that have come go through even if their caller has left.
            while self._lines:
                await self._replies.get()
        return not self._reading.cancelled() and self._reading.result() is None

    async def _read(self) -> None:
        with suppress(grpc.aio.BaseError):
            while (request := await self._call.read()) is not grpc.aio.EOF:
                self._in_flight += 1
                self._bytes_in_flight += (size := request.ByteSize())
                if (key := sequence_of(request) or object()) in self._lines:
                    self._lines[key].append((request, size))
                else:
                    self._lines[key] = deque([(request, size)])
                    self._gathered.append(key)
                    if self._in_flight == 1:
                        self._start_gathered()
                    elif len(self._gathered) == 1:
                        asyncio.get_running_loop().call_later(GATHER_S, self._start_gathered)
                while self._in_flight >= MAX_IN_FLIGHT or self._bytes_in_flight >= MAX_BYTES_IN_FLIGHT:
                    self._has_room.clear()
                    await self._has_room.wait()

    def _start_gathered(self) -> None:
        gathered, self._gathered = self._gathered, []
        for key in gathered:
            self._start(key)

    def _start(self, key: Hashable) -> None:
        if not self._submit(self._lines[key][0][0], partial(self._finish, key)):
            self._finish(key, None)

    def _finish(self, key: Hashable, answer: Any) -> None:
        request, size = (line := self._lines[key])[0]
        if answer is None:
            self._tasks.add(task := asyncio.ensure_future(self._answer(request)))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(
                lambda _: self._finish(key, "it was given up" if task.cancelled() else task.result())
            )
            return
        if isinstance(answer, str):
            reply = StreamResponse(error_message=answer, infer_response={"id": request.id})
        else:
            reply = StreamResponse(infer_response=answer)
        # Triton's clients tell the end of a request's replies by this.
        reply.infer_response.parameters["triton_final_response"].bool_param = True
        self._replies.put_nowait((reply, size))
        line.popleft()
        if line:
            self._start(key)
        else:
            del self._lines[key]
