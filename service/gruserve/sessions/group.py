"""Steps of different sessions that can run as one batch."""

from dataclasses import dataclass, field

from gruserve.engine.batches import Batch, Result
from gruserve.engine.model import Model
from gruserve.sessions.layout import Layout, WindowLayout
from gruserve.sessions.packing import NOTHING, Packing
from gruserve.sessions.record import Session
from gruserve.sessions.step import ANSWERED, UNANSWERED, Step

# Above this, replies are dropped before they leave the replay window.
MAX_REPLAY_BYTES = 2**20


@dataclass(slots=True)
class Group:
    """members: each step with its session, the inputs that it runs on, and the digest of those that it brought."""

    model: Model
    layout: Layout
    packing: Packing
    members: list[tuple[Step, Session, bytes, bytes]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.model.seconds(len(self.members), self.packing.most_frames)

    @property
    def runs(self) -> bool:
        """A window may not yet hold as many frames as the model needs."""
        return not isinstance(self.layout, WindowLayout) or self.packing.frames >= self.layout.min_frames

    def halves(self) -> list["Group"]:
        middle = len(self.members) // 2
        parts = self.members[:middle], self.members[middle:]
        return [Group(self.model, self.layout, self.packing, members) for members in parts]

    def batch(self) -> Batch:
        layout, members = self.layout, self.members
        if len(members) == 1:
            layout.check_step(self.packing, members[0][2])
        feeds = self.packing.stack([member[2] for member in members])
        if len(members) > 1:
            layout.check_batch(feeds)
        if isinstance(layout, WindowLayout):
            feeds |= layout.state.stack([layout.model_state] * len(members))
        else:
            feeds |= layout.state.stack([member[1].state for member in members])
        if layout.given.tensors:
            start = layout.given.tag_size
            feeds |= layout.given.tagged(members[0][1].given).stack([member[1].given[start:] for member in members])
        return Batch(feeds, len(members), self.packing.most_frames)

    def apply(self, result: Result | None, now: float, replay_window: int) -> None:
        """Changes every session, or raises before changing any."""
        layout, members = self.layout, self.members
        count = len(members)
        packings, outputs, mark = [NOTHING] * count, [b""] * count, UNANSWERED
        if result is not None:
            layout.codec.finish(result, with_state=not layout.window)
            (packings, outputs), mark = layout.outputs.unstack(result.outputs, count), ANSWERED
        if result is None or layout.window:
            states = [member[2] for member in members]
        else:
            states = layout.state.unstack(result.state, count)
        join = b"".join
        for (step, session, _, digest), state, packing, data in zip(members, states, packings, outputs, strict=True):
            step.applied = number = session.step
            step.packing = packing
            step.outputs = data
            session.step = number + 1
            session.state = state
            session.used_at = now
            session.doubtful = False
            if not step.pipelined:
                session.older_replies = earlier = b""
            elif len(earlier := session.replies) > MAX_REPLAY_BYTES or not number % replay_window:
                session.older_replies, earlier = earlier, b""
            session.replies = join((earlier, digest, mark, packing.tag, data))
