"""What goes into the stepper, and what comes out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from gruserve.bundle import Array
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing

T = TypeVar("T")


class Reply(msgspec.Struct, gc=False):
    """Of a step that is committed."""

    step: int
    layout: Layout
    packing: Packing
    outputs: bytes

    def arrays(self) -> dict[str, Array]:
        return self.packing.unpack(self.outputs)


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
