"""A session's memory of its past steps, which makes a retry harmless.

Each kept reply is the digest of its inputs, then UNANSWERED, or ANSWERED with the outputs' tag and the outputs,
or EXTENDED with a whole answer.
"""

from gruserve.arguments import UNNUMBERED
from gruserve.errors import StepConflict, VersionMismatch
from gruserve.sessions.answers import SIZE, WHOLE_ANSWER
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import NOTHING, Packing, misfit
from gruserve.sessions.record import Session
from gruserve.sessions.steps import Reply

DIGEST_SIZE = 8
UNANSWERED, ANSWERED, EXTENDED = b"\0", b"\1", b"\2"


def doubt(session: Session) -> StepConflict:
    return _conflict("a crash may have lost steps, so the next step must give its number", session)


def replay(session: Session, layout: Layout, number: int, digest: bytes) -> Reply:
    """Answers a step that is not the next one, as it was answered the first time."""
    if number == UNNUMBERED:
        raise doubt(session)
    if number > session.step:
        raise _conflict(f"step {number} would leave a gap", session)
    past = _read_replies(session.older_replies + session.replies, layout)
    if session.step - number > len(past):
        raise _conflict(f"step {number} was applied, and its reply is no longer kept", session)
    first_digest, packing, outputs = past[number - session.step]
    if first_digest != digest:
        raise _conflict(f"step {number} was applied with other input, or asked for something else", session)
    return Reply(number, layout, packing, outputs)


def latest_replies(data: bytes, layout: Layout, size: int) -> bytes:
    """The fewest whole replies from the end that reach `size` bytes."""
    try:
        replies = _read_replies(data, layout)
    except VersionMismatch:
        # The sessions before this one in its batch have changed already, so its step must go through too.
        return b""
    start = 0
    for _, packing, outputs in replies:
        end = start + DIGEST_SIZE + 1 + len(packing.tag) + len(outputs)
        if len(data) - end < size:
            break
        start = end
    return data[start:]


def _conflict(problem: str, session: Session) -> StepConflict:
    return StepConflict(f"{problem}; the session expects step {session.step}", expected=session.step, step=session.step)


def _read_replies(data: bytes, layout: Layout) -> list[tuple[bytes, Packing, bytes]]:
    replies = []
    end = 0
    while end < len(data):
        digest, mark = data[end : end + DIGEST_SIZE], data[end + DIGEST_SIZE : end + DIGEST_SIZE + 1]
        end += DIGEST_SIZE + 1
        packing = layout.outputs.tagged(data, end) if mark == ANSWERED else NOTHING
        size = packing.size
        if mark == EXTENDED:
            packing, size = WHOLE_ANSWER, SIZE.size + int.from_bytes(data[end : end + SIZE.size], "little")
        end += len(packing.tag) + size
        if end > len(data):
            raise misfit()
        replies.append((digest, packing, data[end - size : end]))
    return replies
