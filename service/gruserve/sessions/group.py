"""Steps of different sessions that run as one batch, held as columns. A lone step is a group of one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import attrgetter

from xxhash import xxh3_64_digest

from gruserve.arguments import Extras
from gruserve.bundle import Array, Tensor
from gruserve.engine.answer import Answer
from gruserve.engine.batches import Batch, Result, rows_of
from gruserve.engine.model import Model
from gruserve.generation.generator import Generated
from gruserve.sessions.answers import WHOLE_ANSWER, pack_answer
from gruserve.sessions.layout import Layout, WindowLayout
from gruserve.sessions.packing import NOTHING, Packing
from gruserve.sessions.record import Session
from gruserve.sessions.replay import ANSWERED, EXTENDED, UNANSWERED, latest_replies
from gruserve.sessions.steps import Labels, Outcome, Reply, Steps, pick

# Above this, replies are dropped before they leave the replay window.
MAX_REPLAY_BYTES = 2**20

_step_of = attrgetter("step")


@dataclass(slots=True)
class Group:
    """For each step, its session and its inputs.

    Once it is prepared, those are what the model runs on, and each step has the digest of the ones that it brought.
    """

    model: Model
    layout: Layout
    packing: Packing
    steps: Steps
    sessions: Sequence[Session]
    inputs: Sequence[bytes]
    digests: Sequence[bytes] = ()
    feeds: dict[str, Array] | None = None
    replies: list[Outcome] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.model.seconds(len(self.sessions), self.packing.most_frames)

    @property
    def runs(self) -> bool:
        """A window may not yet hold as many frames as the model needs."""
        return self.packing.frames >= self.layout.min_frames

    @property
    def extras(self) -> Extras | None:
        """Steps share a group only if they want the same, and never if they generate."""
        return self.steps.messages[0].extras

    def pick(self, indexes: Sequence[int]) -> "Group":
        """The indexes rise."""
        if len(indexes) == len(self.sessions):
            return self
        columns = pick(self.sessions, indexes), pick(self.inputs, indexes), self.digests and pick(self.digests, indexes)
        return Group(self.model, self.layout, self.packing, self.steps.pick(indexes), *columns)

    def prepared(self) -> list["Group"]:
        """Windows that hold different numbers of frames can't share a batch."""
        layout = self.layout
        brought, inputs, feeds = layout.prepare(self.packing, self.inputs)
        digests = list(map(xxh3_64_digest, inputs, repeat(brought.seed)))
        if extras := self.extras:
            digests = [xxh3_64_digest(digest + extras.identity) for digest in digests]
        if not isinstance(layout, WindowLayout):
            return [Group(self.model, layout, brought, self.steps, self.sessions, inputs, digests, feeds)]
        packings, held = zip(*[layout.slide(each.state, brought, data) for each, data in zip(self.sessions, inputs)])
        windows = Group(self.model, layout, brought, self.steps, self.sessions, held, digests)
        return [
            replace(windows, packing=packing).pick([index for index, own in enumerate(packings) if own is packing])
            for packing in dict.fromkeys(packings)
        ]

    def batch(self) -> Batch:
        layout, sessions, count = self.layout, self.sessions, len(self.sessions)
        feeds = self.feeds or self.packing.stack(self.inputs)
        states = [bytes(layout.state.size)] * count if layout.window else [session.state for session in sessions]
        feeds |= layout.state.stack_stored(states)
        if layout.given.tensors:
            given = [session.given[layout.given.tag_size :] for session in sessions]
            feeds |= layout.given.tagged(sessions[0].given).stack_stored(given)
        return Batch(feeds, count, self.packing.most_frames)

    def apply(self, result: Result | None, now: float, replay_window: int, generated: Generated | None = None) -> None:
        """Changes every session and fills in `replies`, or raises before changing any."""
        layout, count = self.layout, len(self.sessions)
        packings, outputs, mark, states = [NOTHING] * count, [b""] * count, UNANSWERED, self.inputs
        labels = None
        if result is not None:
            if generated and generated.keep and layout.window:
                states = [layout.inputs.pack(_unbatched(layout.inputs.tensors, generated.feeds[0]))[1]]
            elif generated and generated.keep:
                result.state = {name: generated.feeds[0][name] for name in result.state}
            layout.codec.finish(result, with_state=not layout.window)
            if self.extras:
                packings, outputs, mark = [WHOLE_ANSWER] * count, self._answers(result, generated), EXTENDED
            else:
                (packings, outputs), mark = layout.outputs.unstack(result.outputs, count), ANSWERED
            if not layout.window:
                states = layout.state.unstack(result.state, count)
            if layout.codec.has_labels and layout.rows_come_first:
                labels = Labels(layout.codec, result.outputs)
        join, steps = b"".join, map(_step_of, self.sessions)
        self.replies = list(map(Reply, steps, repeat(layout), packings, outputs, repeat(labels), range(count)))
        columns = zip(self.steps.messages, self.sessions, self.digests, states, packings, outputs)
        for message, session, digest, state, packing, data in columns:
            if not message.pipelined:
                session.older_replies = earlier = b""
            elif not session.step % replay_window:
                session.older_replies, earlier = session.replies, b""
            elif len(earlier := session.replies) > MAX_REPLAY_BYTES:
                session.older_replies, earlier = b"", latest_replies(earlier, layout, MAX_REPLAY_BYTES)
            session.replies = join((earlier, digest, mark, packing.tag, data))
            session.step += 1
            session.state = state
            session.used_at = now
            if session.doubtful:
                session.doubtful = False

    def _answers(self, result: Result, generated: Generated | None) -> list[bytes]:
        signature, whole = self.model.signature, Answer(dict(result.outputs))
        if self.extras and self.extras.top:
            whole.keep_top(signature, self.extras.top)
        answers = [Answer({}) for _ in self.sessions]
        for tensor in signature.outputs:
            columns = whole.top.get(tensor.name) or [whole.outputs[tensor.name]]
            rows = [[column] if tensor.batch_axis is None else rows_of(tensor, column) for column in columns]
            for answer, *own in zip(answers, *rows):
                if tensor.name in whole.top:
                    answer.top[tensor.name] = own[0], own[1]
                else:
                    answer.outputs[tensor.name] = own[0]
        if generated:
            answers[0].generated, answers[0].fed = generated.frames[0], generated.input
        return list(map(pack_answer, answers))


def _unbatched(tensors: Sequence[Tensor], feeds: dict[str, Array]) -> dict[str, Array]:
    return {t.name: feeds[t.name] if t.batch_axis is None else feeds[t.name].squeeze(t.batch_axis) for t in tensors}
