"""Streams inside the caller's process: a session's checks and windows, with no store and no event loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gruserve.bundle import Array
from gruserve.engine.batches import run_alone
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.errors import BadInput
from gruserve.sessions.layout import WindowLayout, layout_of
from gruserve.sessions.packing import Packing


@dataclass(slots=True)
class Move:
    """One step of one stream. `state` is that before the step until it has run; for a window, always that after it."""

    given: bytes
    state: bytes
    packing: Packing
    data: bytes


class LocalStreams:
    """`window` is None for the model's default, and False to carry state whatever the default."""

    def __init__(self, model: Model, codec: Codec, window: int | None) -> None:
        if window is None:
            window = model.manifest.processing.window or False
        if window is not False and (window is True or not isinstance(window, int) or window < 1):
            raise BadInput(f"window must be a number of frames from 1 up, or False for none, but is {window!r}")
        self._model = model
        self.layout = layout_of(codec, int(window))

    def prepare(self, given: bytes, state: bytes, inputs: Any) -> Move:
        packing, data = self.layout.read_step(inputs)
        if isinstance(self.layout, WindowLayout):
            packing, data = self.layout.slide(state, packing, data)
            state = data
        return Move(given, state, packing, data)

    def run(self, moves: Sequence[Move]) -> list[dict[str, Array]]:
        """The outputs of each move; none for a window that does not yet hold the frames that the model needs."""
        layout = self.layout
        groups: dict[object, list[int]] = {}
        for index, move in enumerate(moves):
            if move.packing.frames >= layout.min_frames:
                shapes = move.packing.tag, move.given[: layout.given.tag_size]
                groups.setdefault(shapes if layout.batches else index, []).append(index)
        outputs: list[dict[str, Array]] = [{} for _ in moves]
        for places in groups.values():
            for place, found in zip(places, self._run_alike([moves[place] for place in places]), strict=True):
                outputs[place] = found
        return outputs

    def _run_alike(self, moves: list[Move]) -> list[dict[str, Array]]:
        layout, first, count = self.layout, moves[0], len(moves)
        feeds = first.packing.stack([move.data for move in moves])
        result = run_alone(self._model, layout.batch(first.packing, feeds, moves))
        layout.codec.finish(result, with_state=not layout.window)
        if not layout.window:
            for move, state in zip(moves, layout.state.unstack(result.state, count), strict=True):
                move.state = state
        return [
            packing.unpack(data) for packing, data in zip(*layout.outputs.unstack(result.outputs, count), strict=True)
        ]
