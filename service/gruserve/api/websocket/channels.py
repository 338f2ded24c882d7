"""What the messages of the two WebSockets mean. A channel takes one message at a time, and answers each once."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any

from gruserve.api import binary, replies
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.http import answers
from gruserve.api.problems import problem_of, status_of
from gruserve.api.requests import read_json_step
from gruserve.api.service import Service
from gruserve.errors import BadInput, StepConflict, TooLarge
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing
from gruserve.sessions.step import UNNUMBERED, Step


class Channel(ABC):
    """reply: set by whoever carries the messages. It gets the data and whether that is text, never within `take`."""

    reply: Callable[[bytes, bool], None]

    def __init__(self, service: Service, owner: str, route: str) -> None:
        self._service = service
        self._owner = owner
        self._submit = service.stepper.submit
        self._max_bytes = service.bodies.max_bytes
        self._count = service.metrics.meter(route).count
        self._start_s = 0.0

    def take(self, data: bytes, text: bool) -> None:
        self._start_s = perf_counter()
        try:
            if len(data) > self._max_bytes:
                raise TooLarge(f"the message is larger than the limit of {self._max_bytes} bytes; send it in parts")
            self._begin(data, text)
        except Exception as error:
            asyncio.get_running_loop().call_soon(self._refuse, error)

    @abstractmethod
    def _begin(self, data: bytes, text: bool) -> None: ...

    def _answer(self, data: bytes, text: bool) -> None:
        self._count(200, perf_counter() - self._start_s)
        self.reply(data, text)

    def _refuse(self, error: Exception) -> None:
        problem = problem_of(error)
        self._count(problem.status, perf_counter() - self._start_s)
        self.reply(problem.body, True)


class SessionChannel(Channel):
    """The steps of one session. A refused message does not use up its number."""

    def __init__(self, service: Service, owner: str, session_id: str, number: int) -> None:
        super().__init__(service, owner, "/sessions/{id}/stream")
        self._id = session_id
        self._key = owner + session_id
        self._number = number
        self._message = b""
        self._owed = False
        self._task: asyncio.Task[None] | None = None

    def _begin(self, data: bytes, text: bool) -> None:
        # Otherwise a message already on its way would take the number of one that failed, and that one be lost.
        if self._owed and data != self._message and not (text and b'"step"' in data):
            problem = f"step {self._number} failed, and must be sent again before any other"
            raise StepConflict(problem, expected=self._number, step=self._number)
        self._message = data
        if not text:
            self._submit([Step(self._key, data, self._number, True, self._binary_done)])
        elif len(data) <= SMALL_BODY_BYTES:
            self._submit([Step(self._key, data, self._number, True, self._text_done, read_json_step)])
        else:
            self._spawn(self._take_large(data))

    def _binary_done(self, step: Step) -> None:
        if step.error is not None:
            self._refuse(step.error)
            return
        self._advance(step)
        self._answer(binary.step_reply(step), False)

    def _text_done(self, step: Step) -> None:
        if step.error is not None:
            self._refuse(step.error)
            return
        self._advance(step)
        if len(step.outputs) <= replies.SMALL_REPLY_BYTES:
            self._answer(replies.small_step_reply(step), True)
        else:
            self._spawn(self._answer_large(step))

    def _advance(self, step: Step) -> None:
        self._owed, self._message = False, b""
        if self._number != UNNUMBERED:
            self._number = step.applied + 1

    def _refuse(self, error: Exception) -> None:
        self._owed |= self._number != UNNUMBERED and status_of(error) >= 500
        super()._refuse(error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(work)

    async def _take_large(self, data: bytes) -> None:
        try:
            step = await answers.step_json(self._service, self._owner, self._id, [data], self._number, pipelined=True)
        except Exception as error:
            self._refuse(error)
        else:
            self._text_done(step)

    async def _answer_large(self, step: Step) -> None:
        self._answer(b"".join(await replies.step_reply(step)), True)


class StreamChannel(Channel):
    """Steps of many sessions in each message. Each succeeds or fails by itself."""

    def __init__(self, service: Service, owner: str) -> None:
        super().__init__(service, owner, "/stream")
        self._max_steps = min(service.settings.max_rows, service.settings.max_queue)
        self._steps: list[Step] = []
        self._left = 0
        self._max_values = service.settings.max_output_values
        self._values = 0

    def _begin(self, data: bytes, text: bool) -> None:
        if text:
            raise BadInput("/stream takes only binary messages; send JSON to /sessions/{id}/stream")
        columns = binary.read_stream_message(data, self._owner, self._max_steps)
        if (shortcut := self._service.shortcut) is not None and (applied := shortcut.apply(*columns)) is not None:
            asyncio.get_running_loop().call_soon(self._answer, binary.applied_reply(applied), False)
            return
        done, read, self._values = self._step_done, self._read, 0
        steps = [Step(key, body, number, True, done, read) for key, number, body in zip(*columns, strict=True)]
        self._submit(steps)
        self._steps, self._left = steps, len(steps)

    def _read(self, layout: Layout, data: bytes) -> tuple[Packing, bytes, None]:
        """The limit on a reply holds for the whole message, or a small one could ask for any amount of memory."""
        if (packing := layout.raw_sizes.get(len(data))) is None:
            packing, data = layout.read_raw(data)
        self._values += layout.codec.reply_values(1, layout.window or packing.most_frames)
        if self._values > self._max_values:
            problem = f"the message's replies would hold more than the limit of {self._max_values} numbers"
            raise TooLarge(f"{problem}; send this step in another")
        return packing, data, None

    def _step_done(self, step: Step) -> None:
        self._left -= 1
        if not self._left:
            steps, self._steps = self._steps, []
            self._answer(binary.stream_reply(steps), False)
