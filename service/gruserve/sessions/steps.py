"""What goes into the stepper, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from gruserve.arguments import Extras
from gruserve.bundle import Array
from gruserve.engine.answer import Answer
from gruserve.engine.batches import Rows
from gruserve.engine.codec import Codec
from gruserve.sessions.answers import WHOLE_ANSWER, unpack_answer
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing

T = TypeVar("T")


class Labels:
    """Those of a batch of steps, found for all of them when a door first asks."""

    def __init__(self, codec: Codec, outputs: Mapping[str, Rows]) -> None:
        self._codec, self._outputs = codec, outputs

    def of(self, row: int) -> dict[str, Any]:
        return {name: rows[row] for name, rows in self._by_name.items()}

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        return self._codec.labels(self._outputs)


class Reply(msgspec.Struct, gc=False):
    """Of a step that is committed. labels: those of its batch, in which it is `row`, if that has any."""

    step: int
    layout: Layout
    packing: Packing
    outputs: bytes
    labels: Labels | None = None
    row: int = 0

    def arrays(self) -> dict[str, Array]:
        return self.packing.unpack(self.outputs)

    def answer(self) -> Answer:
        return unpack_answer(self.outputs) if self.packing is WHOLE_ANSWER else Answer(dict(self.arrays()))


Outcome: TypeAlias = Reply | Exception


class Message(msgspec.Struct):
    """Steps that came together, and are answered together.

    left: how many have no outcome yet. values: how many numbers their replies hold so far.
    """

    done: Callable[[list[Outcome]], None]
    pipelined: bool
    final: bool
    outcomes: list[Any]
    left: int
    extras: Extras | None
    start_s: float
    values: int = 0


class Steps(NamedTuple):
    """As columns, from the door to the commit. A place is that of a step in its message."""

    keys: Sequence[str]
    numbers: Sequence[int]
    inputs: Sequence[Any]
    messages: Sequence[Message]
    places: Sequence[int]

    def pick(self, indexes: Sequence[int]) -> "Steps":
        return Steps._make(pick(column, indexes) for column in self)


def pick(column: Sequence[T], indexes: Sequence[int]) -> list[T]:
    return [column[index] for index in indexes]
