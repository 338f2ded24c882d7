"""Steps of different sessions that can run as one batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gruserve.engine.batches import Batch, Result
from gruserve.engine.model import Model
from gruserve.sessions.layout import Layout, WindowLayout
from gruserve.sessions.packing import NOTHING, Packing
from gruserve.sessions.record import Session
from gruserve.sessions.step import ANSWERED, UNANSWERED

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
        return not isinstance(self.layout, WindowLayout) or self.packing.frames >= self.layout.min_frames

    def part(self, some: slice) -> "Group":
        return Group(self.model, self.layout, self.packing, self.sessions[some], self.inputs[some], self.digests[some])

    def batch(self) -> Batch:
        layout, sessions = self.layout, self.sessions
        feeds = self.packing.stack(self.inputs)
        # A lone step's fault is told as its sender sees it, without a batch axis.
        layout.check_values(feeds if len(sessions) > 1 else self.packing.unpack(self.inputs[0]))
        if isinstance(layout, WindowLayout):
            feeds |= layout.state.stack([layout.model_state] * len(sessions))
        else:
            feeds |= layout.state.stack([session.state for session in sessions])
        if layout.given.tensors:
            start = layout.given.tag_size
            feeds |= layout.given.tagged(sessions[0].given).stack([session.given[start:] for session in sessions])
        return Batch(feeds, len(sessions), self.packing.most_frames)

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
            elif len(earlier := session.replies) > MAX_REPLAY_BYTES or not session.step % replay_window:
                session.older_replies, earlier = earlier, b""
            session.replies = join((earlier, digest, mark, packing.tag, data))
            session.step += 1
            session.state = state
            session.used_at = now
            session.doubtful = False
        return packings, outputs
