"""Steps of different sessions that can run as one batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gruserve.engine.batches import Batch, Result
from gruserve.engine.model import Model
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import NOTHING, Packing
from gruserve.sessions.record import Session
from gruserve.sessions.step import ANSWERED, UNANSWERED, latest_replies

# Above this, replies are dropped before they leave the replay window.
MAX_REPLAY_BYTES = 2**20


@dataclass(slots=True)
class Group:
    """For each session, the inputs that it runs on, and the digest of those that its step brought."""

    model: Model
    layout: Layout
    packing: Packing
    sessions: Sequence[Session]
    inputs: Sequence[bytes]
    digests: Sequence[bytes]

    @property
    def seconds(self) -> float:
        return self.model.seconds(len(self.sessions), self.packing.most_frames)

    @property
    def runs(self) -> bool:
        """A window may not yet hold as many frames as the model needs."""
        return self.packing.frames >= self.layout.min_frames

    def part(self, some: slice) -> "Group":
        return Group(self.model, self.layout, self.packing, self.sessions[some], self.inputs[some], self.digests[some])

    def batch(self) -> Batch:
        layout, sessions = self.layout, self.sessions
        feeds = self.packing.stack(self.inputs)
        # A lone step's fault is told as its sender sees it, without a batch axis.
        layout.check_values(feeds if len(sessions) > 1 else self.packing.unpack(self.inputs[0]))
        return layout.batch(self.packing, feeds, sessions)

    def apply(
        self, result: Result | None, pipelined: Iterable[bool], now: float, replay_window: int
    ) -> tuple[list[Packing], list[bytes]]:
        """Changes every session and gives its outputs, or raises before changing any."""
        layout, count = self.layout, len(self.sessions)
        packings, outputs, mark, states = [NOTHING] * count, [b""] * count, UNANSWERED, self.inputs
        if result is not None:
            layout.codec.finish(result, with_state=not layout.window)
            (packings, outputs), mark = layout.outputs.unstack(result.outputs, count), ANSWERED
            if not layout.window:
                states = layout.state.unstack(result.state, count)
        join = b"".join
        columns = zip(self.sessions, self.digests, pipelined, states, packings, outputs, strict=False)
        for session, digest, keeps, state, packing, data in columns:
            if not keeps:
                session.older_replies = earlier = b""
            elif not session.step % replay_window:
                session.older_replies, earlier = session.replies, b""
            elif len(earlier := session.replies) > MAX_REPLAY_BYTES:
                session.older_replies, earlier = b"", latest_replies(earlier, layout, MAX_REPLAY_BYTES)
            session.replies = join((earlier, digest, mark, packing.tag, data))
            session.step += 1
            session.state = state
            session.used_at = now
            session.doubtful = False
        return packings, outputs
