"""A cell under a mask.

No ONNX node takes a mask, and the nodes that pack a row's real frames would hide from every analysis that the cell is
causal. So it is first written as one Scan, which carries just what the source's loop did, and stays that until the
graph is finished. Then `fuse_masked` puts the fused node in its place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from onnx import ModelProto

from gruserve.conversion.graph.frames import take_frames
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.ops.recurrent.cell import Cell
from gruserve.conversion.ops.recurrent.fused import run_fused, run_real_frames


class Role(Enum):
    """What a tensor holds after a frame. On a masked frame, all but ZEROED keep what they held."""

    HIDDEN = auto()
    MEMORY = auto()
    # Both hold the hidden state after a real frame.
    LAST_OUTPUT = auto()
    ZEROED = auto()


STATE_ROLES = (Role.HIDDEN, Role.MEMORY)


@dataclass(frozen=True)
class MaskedCell:
    """Its Scan takes a start [rows, units] for each of `carried`, x [time, rows, features] and a mask [time, rows, 1].

    It gives the end of each of `carried`, and then the `output` of every frame.
    """

    cell: Cell
    carried: tuple[Role, ...]
    output: Role

    def as_scan(self, b: Builder, starts: Sequence[str], x: str, mask: str) -> list[str]:
        body = b.inner()
        before = {role: body.takes(np.float32) for role in self.carried}
        frame, is_real = body.takes(np.float32), body.takes(bool)
        _, ends = run_fused(body, self.cell, body.unsqueeze(frame, 0), self._states(before))
        before[Role.ZEROED] = body.constant(0, np.float32)
        after = {role: body.op("Where", is_real, ends[role is Role.MEMORY], old) for role, old in before.items()}
        for role in (*self.carried, self.output):
            body.gives(after[role], np.float32, rank=2)
        edit.tidy(body.graph)
        return b.scan(body, starts, [x, mask])

    def as_fused(self, b: Builder, starts: Sequence[str], x: str, mask: str, present: str = "") -> list[str]:
        """Gives what `as_scan` does. present [time, rows]: false where a row is only padded to the longest."""

        def run(packed: str, states: list[str], lengths: str) -> tuple[str, list[str]]:
            outputs, ends = run_fused(b, self.cell, b.transpose(packed, 1, 0, 2), states, lengths)
            return b.transpose(outputs, 1, 0, 2), ends

        before, zero = dict(zip(self.carried, starts, strict=True)), b.constant(0, np.float32)
        real, first = b.transpose(b.squeeze(mask, 2), 1, 0), before.get(self.output, before[Role.HIDDEN])
        ends_real = b.pick(mask, -1)
        if present:
            present = b.transpose(present, 1, 0)
            count = b.reduce("ReduceSum", b.cast(present, np.int64), 1, keepdims=True)
            ends_real, real = take_frames(b, real, b.op("Sub", count, b.ints(1))), b.op("And", real, present)
        outputs, ends, has_frames = run_real_frames(b, run, b.transpose(x, 1, 0, 2), real, self._states(before), first)
        outputs = b.transpose(outputs, 1, 0, 2)
        after = dict(zip(STATE_ROLES, ends, strict=False))
        after[Role.LAST_OUTPUT] = b.op("Where", has_frames, ends[0], before.get(Role.LAST_OUTPUT, zero))
        after[Role.ZEROED] = b.op("Where", ends_real, ends[0], zero)
        if present and Role.ZEROED in before:
            after[Role.ZEROED] = b.op("Where", b.cast(count, bool), after[Role.ZEROED], before[Role.ZEROED])
        if self.output is Role.ZEROED:
            outputs = b.op("Where", mask, outputs, zero)
        return [*(after[role] for role in self.carried), outputs]

    def _states(self, by_role: Mapping[Role, str]) -> list[str]:
        return [by_role[role] for role in STATE_ROLES if role in by_role]


def fuse_masked(model: ModelProto, masked: Mapping[str, MaskedCell]) -> None:
    """masked: by the name of its Scan."""
    b = Builder.of(model)
    for node in [node for node in model.graph.node if node.op_type == "Scan" and node.name in masked]:
        cell = masked[node.name]
        b.replace(node, cell.as_fused(b, node.input[: len(cell.carried)], *node.input[len(cell.carried) :]))
        next(each for each in reversed(model.graph.node) if each.op_type in edit.FUSED).name = node.name
    edit.tidy(model.graph)
