"""Takes rows that generate, of any callers, a few frames further in one batch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gruserve.bundle import Array, Tensor
from gruserve.bundle.axes import frame_axis
from gruserve.engine.model import Model
from gruserve.engine.tensors import is_finite
from gruserve.errors import NonFiniteResult
from gruserve.generation.feedback import Feedback
from gruserve.generation.sampling import Sampler, Sampling

BURST_S = 0.02
MAX_BURST_FRAMES = 16


@dataclass(frozen=True)
class Recipe:
    """window: so many of the last frames are run again for each new one. None for a stream, which has its state."""

    model: Model
    feedback: Feedback
    window: int | None


@dataclass(eq=False)
class Row:
    """feeds: its inputs so far and its state, as a batch of one. last: its last output.

    draws, known: for each frame that is still to come.
    """

    recipe: Recipe
    sampling: Sampling
    stop: frozenset[int]
    feeds: dict[str, Array]
    last: Array
    draws: Array
    known: dict[str, Array]
    made: list[Array] = field(default_factory=list)
    error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self.error is not None or not len(self.draws)

    @property
    def likeness(self) -> Hashable:
        """Rows share a batch only if this is the same."""
        return (self.recipe, *(x.shape for x in self.feeds.values())) if self.recipe.model.signature.batches else self


def advance(rows: Sequence[Row]) -> None:
    """If they fail together, each runs alone, so that only the one at fault fails."""
    try:
        _advance(rows)
    except Exception as error:
        if len(rows) == 1:
            rows[0].error = error
        for row in rows if len(rows) > 1 else ():
            advance([row])


@np.errstate(all="ignore")
def _advance(rows: Sequence[Row]) -> None:
    """A row that ends early runs on with the others, and what it makes after its end is dropped."""
    model, feedback, window = rows[0].recipe.model, rows[0].recipe.feedback, rows[0].recipe.window
    signature, fed, count = model.signature, feedback.input, len(rows)
    axes = {t.name: t.batch_axis or 0 for t in signature.inputs + signature.state if t.name in rows[0].feeds}
    feeds = {name: _joined([row.feeds[name] for row in rows], axis) for name, axis in axes.items()}
    each_s = model.seconds(count, 1 if window is None else feeds[fed.name].shape[frame_axis(fed) or 0])
    frames = min(MAX_BURST_FRAMES, int(BURST_S / each_s) + 1, max(len(row.draws) for row in rows))
    draws = _ahead([row.draws for row in rows], frames)
    known = {name: _ahead([row.known[name] for row in rows], frames) for name in rows[0].known}
    sampler, last = Sampler([row.sampling for row in rows]), np.array([row.last for row in rows])
    output, states = signature.outputs.index(feedback.output), [tensor.name for tensor in signature.state]
    made, is_sound, history = [], [], []
    for frame in range(frames):
        is_sound.append(np.ones(count, bool) if is_finite(last) else np.isfinite(last).all(1))
        if feedback.picks:
            new = sampler.pick(last, draws[frame])
        else:
            new = known[fed.name][frame] if fed.name in known else np.empty_like(last)
            new[:, feedback.predicted] = last
        feeds = dict(feeds)
        for tensor in fed, *feedback.beside:
            array = feedback.as_input(tensor, new if tensor is fed else known[tensor.name][frame])
            feeds[tensor.name] = array if window is None else _appended(tensor, feeds[tensor.name], array, window)
        results = model.run(feeds)
        if window is None:
            feeds.update(zip(states, results[len(signature.outputs) :], strict=True))
        last = feedback.last_of(results[output], count)
        made.append(new)
        history.append((feeds, last))
    by_row, sound_frames = np.stack(made, 1), np.cumprod(is_sound, axis=0).sum(0).tolist()
    for place, row in enumerate(rows):
        own = by_row[place, : len(row.draws)]
        stops = [at for at, token in enumerate(own.tolist()) if token in row.stop] if row.stop else []
        row.made.append(own := own[: stops[0] + 1] if stops else own)
        if sound_frames[place] < len(own):
            problem = f"the model's output {feedback.output.name!r} came out as NaN or infinity while it generated"
            row.error = NonFiniteResult(f"{problem}, so nothing was applied; ask for fewer frames")
        feeds, last = history[len(own) - 1]
        part = slice(place, place + 1) if count > 1 else slice(None)
        row.feeds = {name: feeds[name][(slice(None),) * axis + (part,)] for name, axis in axes.items()}
        row.last, row.draws = last[place], row.draws[len(row.draws) if stops else len(own) :]
        row.known = {name: values[len(own) :] for name, values in row.known.items()}


def _joined(arrays: list[Array], axis: int) -> Array:
    return np.concatenate(arrays, axis) if len(arrays) > 1 else arrays[0]


def _ahead(columns: list[Array], frames: int) -> Array:
    """[frames, rows, width], with zeros behind the end of a row."""
    found = np.zeros((frames, len(columns), columns[0].shape[1]), columns[0].dtype)
    for place, values in enumerate(columns):
        found[: len(values), place] = values[:frames]
    return found


def _appended(tensor: Tensor, held: Array, frame: Array, window: int) -> Array:
    axis = frame_axis(tensor) or 0
    start = max(0, held.shape[axis] + 1 - window)
    return np.concatenate([held[(slice(None),) * axis + (slice(start, None),)], frame], axis)
