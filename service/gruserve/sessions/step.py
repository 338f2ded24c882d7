"""One step on its way through the server, and the memory of past steps that makes a retry harmless."""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from gruserve.bundle import Array
from gruserve.errors import StepConflict, VersionMismatch
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import NOTHING, Packing, misfit
from gruserve.sessions.record import Session

UNNUMBERED = -1
DIGEST_SIZE = 8
ANSWERED, UNANSWERED = b"\1", b"\0"

# From a step's body to its packed inputs, and the number that the body gives, if any.
Read: TypeAlias = Callable[[Layout, Any], tuple[Packing, bytes, int | None]]


class Step(msgspec.Struct):
    """`done` is called once: with `error` set, or with `applied` and `outputs` after the commit.

    read: None if the body is a binary message. The model is known only once the session has been loaded.
    pipelined: whether earlier replies must be kept too, since they may not have arrived.
    """

    key: str
    body: Any
    number: int
    pipelined: bool
    done: Callable[["Step"], None] = lambda step: None
    read: Read | None = None
    error: Exception | None = None
    layout: Any = None
    applied: int = UNNUMBERED
    packing: Packing = NOTHING
    outputs: bytes = b""

    def arrays(self) -> dict[str, Array]:
        return self.packing.unpack(self.outputs)


def conflict(problem: str, session: Session) -> StepConflict:
    return StepConflict(f"{problem}; the session expects step {session.step}", expected=session.step, step=session.step)


def doubt(session: Session) -> StepConflict:
    return conflict("a crash may have lost steps, so the next step must give its number", session)


def replay(step: Step, session: Session, digest: bytes) -> None:
    """Answers a step that is not the next one, as it was answered the first time."""
    if step.number == UNNUMBERED:
        raise doubt(session)
    if step.number > session.step:
        raise conflict(f"step {step.number} would leave a gap", session)
    past = _read_replies(session.older_replies + session.replies, step.layout)
    if session.step - step.number > len(past):
        raise conflict(f"step {step.number} was applied, and its reply is no longer kept", session)
    first_digest, step.packing, step.outputs = past[step.number - session.step]
    if first_digest != digest:
        raise conflict(f"step {step.number} was applied with other input", session)
    step.applied = step.number


def latest_replies(data: bytes, layout: Layout, size: int) -> bytes:
    """The fewest whole replies from the end that reach `size` bytes."""
    try:
        replies = _read_replies(data, layout)
    except VersionMismatch:
        # The sessions before this one in its batch have changed already, so its step must go through too.
        return b""
    start = 0
    for _, packing, _ in replies:
        end = start + DIGEST_SIZE + 1 + len(packing.tag) + packing.size
        if len(data) - end < size:
            break
        start = end
    return data[start:]


def _read_replies(data: bytes, layout: Layout) -> list[tuple[bytes, Packing, bytes]]:
    """Each is the digest of its inputs, then UNANSWERED, or ANSWERED with the outputs' tag and the outputs."""
    replies = []
    end = 0
    while end < len(data):
        digest, mark = data[end : end + DIGEST_SIZE], data[end + DIGEST_SIZE : end + DIGEST_SIZE + 1]
        end += DIGEST_SIZE + 1
        packing = layout.outputs.tagged(data, end) if mark == ANSWERED else NOTHING
        end += len(packing.tag) + packing.size
        if end > len(data):
            raise misfit()
        replies.append((digest, packing, data[end - packing.size : end]))
    return replies
