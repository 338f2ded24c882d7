"""What goes into the stepper, and what comes out."""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from gruserve.bundle import Array
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing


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


# A step's key, number and inputs, its message, and its place in that.
Step: TypeAlias = tuple[str, int, Any, Message, int]
