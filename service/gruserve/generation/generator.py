"""Generates for all callers, in short bursts off the event loop, so that none waits long for another."""

import asyncio
import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from gruserve.arguments import Extras
from gruserve.bundle import ONNX_GRAPH, Array
from gruserve.bundle.processing import Generate, Scores
from gruserve.bundle.scores import scores_in
from gruserve.engine.batches import Batch, Result
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.engine.scheduler import MAX_BATCH_ROWS, Scheduler
from gruserve.errors import BadInput, Overloaded, TooLarge
from gruserve.generation.burst import Recipe, Row, advance
from gruserve.generation.feedback import Feedback, cannot
from gruserve.generation.sampling import Sampling

# What has been worked out for a model: each Feedback by its arguments, and each output's kind of scores by its name.
_known_of: WeakKeyDictionary[Model, dict[Hashable, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Generated:
    """For each row: its new frames, and its inputs and state after them, as a batch of one.

    streamed: whether that state was carried. keep: whether the caller wants to go on from there.
    input: the tensor that they belong to.
    """

    frames: list[Array]
    feeds: list[dict[str, Array]]
    streamed: bool
    keep: bool
    input: str


@dataclass(eq=False)
class _Job:
    rows: list[Row]
    is_gone: Callable[[], bool]
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Generator:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._jobs: list[_Job] = []
        self._driving = False

    async def generate(
        self,
        model: Model,
        codec: Codec,
        extras: Extras,
        batches: list[Batch],
        results: list[Result],
        window: int,
        is_session: bool,
    ) -> list[Generated]:
        """Goes on from what the graph gave for each batch. window: 0 for none."""
        asked = with_defaults(extras.generate, codec)
        known, choice = _known_of.setdefault(model, {}), (asked.input, asked.output, asked.feedback)
        feedback = known.get(choice) or known.setdefault(choice, Feedback(codec, *choice))
        frames = _frames_of(asked, codec, sum(batch.rows for batch in batches), feedback)
        window = window or feedback.fixed_length or 0
        for batch in batches:
            _check_start(model, batch, is_windowed=bool(window))
        if is_session and not (window or feedback.streams):
            raise cannot(f"a step brings frames for other inputs than {feedback.input.name!r} too", "use /predict")
        recipe = Recipe(model, feedback, window or (None if feedback.streams else sys.maxsize))
        sampling = await self._sampling(model, feedback, asked)
        stop, given = _stop_ids(asked, feedback), feedback.read_known(asked.known, frames)
        by_batch = [
            [Row(recipe, sampling, stop, *start, _draws(asked, frames), given) for start in _starts(recipe, *each)]
            for each in zip(batches, results, strict=True)
        ]
        self._jobs.append(job := _Job(rows := [row for own in by_batch for row in own], extras.is_gone))
        if not self._driving:
            self._driving = True
            self._scheduler.spawn(self._drive())
        try:
            await job.done.wait()
        finally:
            job.is_gone = lambda: True
        if error := next((row.error for row in rows if row.error), None):
            raise error
        if not all(row.is_done for row in rows):
            raise Overloaded("generation was given up, since its caller has gone or the server is stopping")
        shape = () if feedback.picks else feedback.frame_shape
        return [
            Generated(
                [np.concatenate(row.made).reshape(-1, *shape) for row in own],
                [row.feeds for row in own],
                recipe.window is None,
                bool(asked.keep),
                feedback.input.name,
            )
            for own in by_batch
        ]

    async def _drive(self) -> None:
        try:
            while self._jobs:
                await self._scheduler.aside(advance, self._next_rows())
                for job in self._jobs:
                    if job.is_gone() or any(row.error for row in job.rows) or all(row.is_done for row in job.rows):
                        job.done.set()
                self._jobs = [job for job in self._jobs if not job.done.is_set()]
        finally:
            self._driving = False
            while self._jobs:
                self._jobs.pop().done.set()

    def _next_rows(self) -> list[Row]:
        """Those that can run with the job that has waited longest. Their jobs go to the back."""
        likeness = next(row for row in self._jobs[0].rows if not row.is_done).likeness
        rows, served = list[Row](), set[_Job]()
        for job in self._jobs:
            for row in job.rows:
                if len(rows) < MAX_BATCH_ROWS and not row.is_done and row.likeness == likeness:
                    rows.append(row)
                    served.add(job)
        self._jobs.sort(key=served.__contains__)
        return rows

    async def _sampling(self, model: Model, feedback: Feedback, asked: Generate) -> Sampling:
        if not feedback.picks and (asked.temperature or asked.stop):
            raise BadInput(
                f'{feedback.input.name!r} takes values, so nothing is picked; for classes, set feedback = "one_hot"'
            )
        scores: Scores | None = asked.scores
        if asked.temperature and scores is None:
            known, name = _known_of[model], feedback.output.name
            if name not in known and model.manifest.runtime == "onnx":
                known[name] = await self._scheduler.aside(scores_in, model.folder / ONNX_GRAPH, name)
            if (scores := known.get(name)) is None:
                problem = f"its graph does not show whether {name!r} holds logits or probabilities"
                raise cannot(
                    problem, 'say so with scores = "logits" or "probabilities", under [generate] in model.toml'
                )
        return Sampling(asked.temperature or 0, asked.top_k or math.inf, asked.top_p or 1, scores == "probabilities")


def with_defaults(asked: Generate | None, codec: Codec) -> Generate:
    given = {name: value for name, value in msgspec.structs.asdict(asked or Generate()).items() if value is not None}
    return msgspec.structs.replace(codec.manifest.processing.generate or Generate(), **given)


def _frames_of(asked: Generate, codec: Codec, rows: int, feedback: Feedback) -> int:
    if asked.frames is None:
        raise BadInput('generate needs "frames", the number of new frames')
    if asked.frames > (limit := codec.limits.generated):
        raise TooLarge(f"{asked.frames} frames to generate are more than the limit of {limit}; ask for them in parts")
    values = rows * asked.frames * (1 if feedback.picks else feedback.width)
    if rows * asked.frames > codec.limits.frames or values > codec.limits.output_values:
        raise TooLarge(f"{asked.frames} frames for each of {rows} rows are more than a reply may hold; send fewer rows")
    return asked.frames


def _check_start(model: Model, batch: Batch, is_windowed: bool) -> None:
    signature = model.signature
    if batch.rows > 1 and not signature.batches:
        raise cannot("its rows depend on each other", "send one row")
    if is_windowed and any(batch.feeds[tensor.name].any() for tensor in signature.state):
        raise cannot(
            "it has a window, and a state does not hold the frames of that", "send the frames, or use a session"
        )
    for tensor in signature.inputs:
        if tensor.counts and batch.feeds[tensor.name].min() < np.iinfo(tensor.dtype).max:
            raise cannot(f"{tensor.name!r} ends the rows", "leave that input out")


def _stop_ids(asked: Generate, feedback: Feedback) -> frozenset[int]:
    tokens, ids = feedback.codec.tokens.get(feedback.input.name, ()) if asked.stop else (), []
    for each in asked.stop or ():
        if each not in (tokens if isinstance(each, str) else range(feedback.classes)):
            raise BadInput(
                f"stop has {each!r:.40}, which is none of the model's {feedback.classes} ids or their tokens"
            )
        ids.append(tokens.index(each) if isinstance(each, str) else each)
    return frozenset(ids)


def _draws(asked: Generate, frames: int) -> Array:
    return np.random.default_rng(asked.seed).random((frames, 1)) if asked.temperature else np.zeros((frames, 1))


def _starts(recipe: Recipe, batch: Batch, result: Result) -> list[tuple[dict[str, Array], Array]]:
    """Each row's feeds, and its last output. A stream has no use for the frames that it has had."""
    feedback, signature, feeds = recipe.feedback, recipe.model.signature, batch.feeds
    tensors = list(signature.inputs + signature.state)
    if recipe.window is None:
        feeds = feeds | result.state
        tensors = [tensor for tensor in tensors if tensor.time_axis is None]
    output, axis = result.outputs[feedback.output.name], feedback.output.batch_axis or 0
    if isinstance(output, list):
        lasts = [feedback.last_of(np.expand_dims(row, axis), 1)[0] for row in output]
    else:
        lasts = list(feedback.last_of(output, batch.rows))
    return [
        ({t.name: feeds[t.name].take([row], t.batch_axis) if batch.rows > 1 else feeds[t.name] for t in tensors}, last)
        for row, last in enumerate(lasts)
    ]
