"""What the messages of the two WebSockets mean. A channel takes one message at a time, and answers each once."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter

from gruserve.api import binary, replies, requests
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.context import Context
from gruserve.api.http import answers
from gruserve.api.problems import problem_of
from gruserve.arguments import UNNUMBERED
from gruserve.errors import BadInput, TooLarge
from gruserve.sessions.steps import Outcome, Reply


class Channel(ABC):
    """reply: set by whoever carries the messages. It gets the data and whether that is text, never within `take`.

    is_gone: likewise set; whether the client has left.
    broken: set before a reply after which no message may be taken, and the socket must close.
    """

    reply: Callable[[bytes, bool], None]
    is_gone: Callable[[], bool]

    def __init__(self, context: Context, route: str) -> None:
        self.broken = False
        self._context = context
        self._submit = context.service.submit
        self._max_bytes = context.bodies.max_bytes
        self._count = context.metrics.meter(route).count
        self._number = UNNUMBERED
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
        # The step may have been applied or not, so the messages behind it have no number that is sure to be theirs.
        self.broken = problem.status >= 500 and self._number != UNNUMBERED
        self._count(problem.status, perf_counter() - self._start_s)
        self.reply(problem.body, True)


class SessionChannel(Channel):
    """The steps of one session. A refused message does not use up its number."""

    def __init__(self, context: Context, key: str, number: int) -> None:
        super().__init__(context, "/sessions/{id}/stream")
        self._key = key
        self._number = number
        self._text = False
        self._task: asyncio.Task[None] | None = None

    def _begin(self, data: bytes, text: bool) -> None:
        self._text = text
        if text and len(data) > SMALL_BODY_BYTES:
            self._task = asyncio.create_task(self._take_large(data))
        else:
            number = self._number
            inputs, number, extras = requests.read_step(data, number, self.is_gone) if text else (data, number, None)
            self._submit((self._key,), (number,), (inputs,), self._done, True, False, extras)

    def _done(self, outcomes: list[Outcome]) -> None:
        if not isinstance(reply := outcomes[0], Reply):
            self._refuse(reply)
            return
        if self._number != UNNUMBERED:
            self._number = reply.step + 1
        if not self._text:
            self._answer(binary.step_reply(reply), False)
        elif len(reply.outputs) <= replies.SMALL_REPLY_BYTES:
            self._answer(replies.small_step_reply(reply), True)
        else:
            self._task = asyncio.create_task(self._answer_large(reply))

    async def _take_large(self, data: bytes) -> None:
        try:
            self._done(
                [await answers.step_json(self._context, self._key, [data], self._number, self.is_gone, pipelined=True)]
            )
        except Exception as error:
            self._refuse(error)

    async def _answer_large(self, reply: Reply) -> None:
        self._answer(b"".join(await replies.step_reply(reply, self._context.bodies.held)), True)


class StreamChannel(Channel):
    """Steps of many sessions in each message. Each succeeds or fails by itself."""

    def __init__(self, context: Context, owner: str) -> None:
        super().__init__(context, "/stream")
        self._owner = owner
        self._max_steps = min(context.settings.max_rows, context.settings.max_queue)

    def _begin(self, data: bytes, text: bool) -> None:
        if text:
            raise BadInput("/stream takes only binary messages; send JSON to /sessions/{id}/stream")
        self._submit(*binary.read_stream_message(data, self._owner, self._max_steps), self._done)

    def _done(self, outcomes: list[Outcome]) -> None:
        self._answer(binary.stream_reply(outcomes), False)
