"""Batches the work of all callers. It never waits for a batch to fill: it takes what has come so far."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from gruserve.engine import batches
from gruserve.engine.batches import Batch, Result
from gruserve.engine.model import Model

T = TypeVar("T")

# Work below this stays on the event loop, where it costs less than a hand-over to a thread.
QUICK_S = 0.002
# A batch grows up to this. A job that takes longer by itself is long work, and runs in slices.
STEPS_BATCH_S = 0.05
PREDICTIONS_BATCH_S = 0.4
MAX_BATCH_ROWS = 256
# It takes this many passes of the event loop to write the last run's replies and read what the sockets already hold.
PASSES_BEFORE_A_TURN = 4
# While those keep bringing jobs, a turn is put off, so many times at most.
MAX_DELAYS = 8


class Observer:
    """Is told what each model does."""

    def ran(self, model: str, rows: int) -> None:
        pass

    def answered(self, model: str, kind: str, error: Exception | None, count: int, seconds: float) -> None:
        """kind: "step" or "prediction". Steps that end together are all given the time of the first."""


@dataclass(slots=True)
class Job:
    model: Model
    batch: Batch
    future: asyncio.Future[Result]


class Lane:
    """Queues of jobs that may share a run, served in turn, and one thread for the runs that aren't quick."""

    def __init__(self, name: str, batch_s: float, observer: Observer) -> None:
        self.batch_s = batch_s
        self._queues: dict[Hashable, deque[Job]] = {}
        self._thread = ThreadPoolExecutor(1, f"gruserve-{name}")
        self._observer = observer
        self._turn_due = False
        self._added = 0
        # The model and the frames of the run that has the thread.
        self.running: tuple[Model, int] | None = None

    def add(self, job: Job) -> None:
        key = _what_must_match(job)
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = deque()
        queue.append(job)
        self._added += 1
        self._ask_for_turn()

    def is_about_to_run(self, model: Model) -> bool:
        return self.running is None and any(queue[0].model is model for queue in self._queues.values())

    def close(self) -> None:
        self._queues.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _ask_for_turn(self) -> None:
        if self._queues and not self._turn_due and self.running is None:
            self._turn_due = True
            self._turn(PASSES_BEFORE_A_TURN, MAX_DELAYS, self._added)

    def _turn(self, passes: int, delays: int, added: int) -> None:
        if not passes and delays and added != self._added:
            passes, delays, added = PASSES_BEFORE_A_TURN, delays - 1, self._added
        if passes:
            asyncio.get_running_loop().call_soon(self._turn, passes - 1, delays, added)
            return
        self._turn_due = False
        spent_s = 0.0
        while self._queues and self.running is None and spent_s < QUICK_S:
            jobs, rows, seconds = self._choose()
            self._observer.ran(jobs[0].model.name, rows)
            run = partial(batches.run_together, jobs[0].model, [job.batch for job in jobs])
            if seconds <= QUICK_S:
                _record(jobs, run())
                spent_s += seconds
            else:
                self.running = jobs[0].model, jobs[0].batch.frames
                running = asyncio.get_running_loop().run_in_executor(self._thread, run)
                running.add_done_callback(partial(self._thread_done, jobs))
        self._ask_for_turn()

    def _choose(self) -> tuple[list[Job], int, float]:
        key = next(iter(self._queues))
        queue = self._queues.pop(key)
        jobs = [queue.popleft()]
        model, rows, frames = jobs[0].model, jobs[0].batch.rows, jobs[0].batch.frames
        while queue:
            more = rows + queue[0].batch.rows
            if more > MAX_BATCH_ROWS or model.seconds(more, frames) > self.batch_s:
                break
            rows = more
            jobs.append(queue.popleft())
        if queue:
            self._queues[key] = queue
        return jobs, rows, model.seconds(rows, frames)

    def _thread_done(self, jobs: list[Job], running: asyncio.Future[list[Result | Exception]]) -> None:
        self.running = None
        if not running.cancelled():
            _record(jobs, running.result())
            self._ask_for_turn()


class Scheduler:
    """Does all work at once, in the caller's thread: for a caller who has no event loop, and shares with no one."""

    observer = Observer()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        complete(work)

    def run_now(self, model: Model, batch: Batch) -> Result:
        """For a quick batch that the caller has gathered itself."""
        return batches.run(model, batch)

    def runs_steps_like(self, model: Model, frames: int) -> bool:
        """Then a few more should join the next batch: run now, they would read all the weights for themselves."""
        return False

    async def run(self, model: Model, batch: Batch, *, steps: bool = False) -> Result:
        return batches.run_alone(model, batch)

    async def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    async def close(self, patience_s: float) -> None:
        """Gives what was spawned so long to finish, and drops the rest."""


class SharedScheduler(Scheduler):
    """Steps, predictions and long work each have a thread of their own, so that none waits behind another kind."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._steps = Lane("steps", STEPS_BATCH_S, observer)
        self._predictions = Lane("predictions", PREDICTIONS_BATCH_S, observer)
        self._long_thread = ThreadPoolExecutor(1, "gruserve-long")
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.create_task(self._then_forget(work)))

    def run_now(self, model: Model, batch: Batch) -> Result:
        self.observer.ran(model.name, batch.rows)
        return batches.run(model, batch)

    def runs_steps_like(self, model: Model, frames: int) -> bool:
        return self._steps.running == (model, frames) or self._steps.is_about_to_run(model)

    async def run(self, model: Model, batch: Batch, *, steps: bool = False) -> Result:
        lane = self._steps if steps else self._predictions
        if model.seconds(batch.rows, batch.frames) > lane.batch_s:
            return await self._run_long(model, batch)
        job = Job(model, batch, asyncio.get_running_loop().create_future())
        lane.add(job)
        return await job.future

    async def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(function, *arguments)

    async def close(self, patience_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while self._tasks:
                    await asyncio.wait(self._tasks)
        for task in self._tasks:
            task.cancel()
        self._steps.close()
        self._predictions.close()
        self._long_thread.shutdown(wait=False, cancel_futures=True)

    async def _then_forget(self, work: Coroutine[Any, Any, None]) -> None:
        """A callback on the task would cost a further pass of the event loop."""
        try:
            await work
        finally:
            self._tasks.discard(asyncio.current_task())

    async def _run_long(self, model: Model, batch: Batch) -> Result:
        self.observer.ran(model.name, batch.rows)
        loop = asyncio.get_running_loop()
        slices = batches.run_in_slices(model, batch)
        while (result := await loop.run_in_executor(self._long_thread, batches.next_slice, slices)) is None:
            pass
        return result


def complete(work: Coroutine[Any, Any, T]) -> T:
    """Runs work that has a plain `Scheduler`, and so never waits. It needs no event loop, and may be called in one."""
    while True:
        try:
            work.send(None)
        except StopIteration as end:
            result: T = end.value
            return result


def _what_must_match(job: Job) -> Hashable:
    """Jobs share a run only if their rows have the same shapes, and never if a tensor has no batch axis."""
    key: list[Hashable] = [job.model]
    signature = job.model.signature
    for tensor in signature.inputs + signature.outputs:
        if "batch" not in tensor.shape:
            return job.future
    for tensor in signature.inputs:
        shape, axis = job.batch.feeds[tensor.name].shape, tensor.shape.index("batch")
        key.append(shape[:axis] + shape[axis + 1 :])
    return tuple(key)


def _record(jobs: list[Job], outcomes: list[Result | Exception]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
