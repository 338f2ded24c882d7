"""Runs a file's rows through a model: as streams or windows, as whole series, or each by itself."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, TypeAlias

import numpy as np

from gruserve.bundle import Array
from gruserve.engine.batches import rows_of, run_alone
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.errors import BadInput, NonFiniteResult, Refusal, TooLarge
from gruserve.scoring.columns import OutputColumns, frames_of, input_columns
from gruserve.scoring.lines import TextFile
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Record
from gruserve.sessions.local import LocalStreams, Move

MAX_CHUNK_ROWS = 1024
MAX_CHUNK_VALUES = 2**21

Scored: TypeAlias = tuple[Record, list[str | None]]


@dataclass(slots=True)
class _Series:
    """`fixed` are the values of the inputs that have no frames, as the series' first row has them."""

    given: bytes
    state: bytes
    fixed: list[Any]


class Scorer:
    """by_id: whether a record's first copied cell names its series. last: whether only a series' end is wanted."""

    def __init__(self, model: Model, codec: Codec, window: int | None, *, by_id: bool, last: bool) -> None:
        self._model, self._codec, self._by_id, self._last = model, codec, by_id, last
        self.inputs, self.outputs = input_columns(codec), OutputColumns(codec)
        self._framed = [column for column in self.inputs if column.axis is not None]
        self._fixed = [column for column in self.inputs if column.axis is None]
        if window and not self._framed:
            raise Refusal("--window needs a model whose input is made of frames")
        if window is None:
            window = model.manifest.processing.window or self._fixed_length()
        steps = self._framed and (window or model.signature.streams)
        self._streams = LocalStreams(model, codec, window or False) if steps else None
        frame_for_frame = all(tensor.time_axis is not None and not tensor.pace for tensor in model.signature.outputs)
        self._row_by_row = not last and bool(window or not frame_for_frame)
        width = self.inputs[-1].part.stop + len(self.outputs.titles)
        self._chunk_rows = max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_VALUES // (width * (window or 1))))

    def score(self, file: TextFile, records: Iterable[Record], scratch: Scratch) -> Iterator[Scored]:
        """Only the rows that have an answer."""
        if not self._framed:
            for chunk in self._chunks(records):
                yield from self._score_rows(file, chunk)
        elif self._streams is None:
            yield from self._score_whole(file, records, scratch)
        else:
            for chunk in self._chunks(records):
                scored = self._score_steps(file, self._streams, chunk, scratch)
                if self._last:
                    scratch.put("last", ((self._series_of(record), (record, cells)) for record, cells in scored))
                else:
                    yield from sorted(scored, key=lambda pair: pair[0].row)
            yield from ((Record(*record), cells) for record, cells in scratch.values("last"))

    def _fixed_length(self) -> int:
        fixed = [c.tensor.shape[c.tensor.frame_axis] for c in self._framed if c.tensor.frame_axis is not None]
        return next((length for length in fixed if isinstance(length, int)), 0)

    def _chunks(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        rest = iter(records)
        return iter(lambda: list(islice(rest, self._chunk_rows)), [])

    def _series_of(self, record: Record) -> str:
        return record.copied[0] if self._by_id else ""

    def _score_steps(
        self, file: TextFile, streams: LocalStreams, chunk: list[Record], scratch: Scratch
    ) -> list[Scored]:
        rows: dict[str, list[Record]] = {}
        for record in chunk:
            rows.setdefault(self._series_of(record), []).append(record)
        series = {name: self._resume(file, streams, scratch.get("state", name), own) for name, own in rows.items()}
        steps = [[[record] for record in own] if self._row_by_row else [own] for own in rows.values()]
        # A stream's steps follow one another, but windows can all run at once.
        rounds = [[step for own in steps for step in own]] if streams.layout.window else zip_longest(*steps)
        scored = []
        for some in rounds:
            scored += self._run_round(file, streams, [step for step in some if step], series)
        scratch.put("state", ((name, (one.given, one.state, one.fixed)) for name, one in series.items()))
        return scored

    def _resume(self, file: TextFile, streams: LocalStreams, saved: Any, rows: list[Record]) -> _Series:
        if saved:
            series = _Series(*saved)
        else:
            with _blaming(file, rows[0]):
                given = streams.layout.read_given({c.tensor.name: c.value([rows[0].values]) for c in self._fixed})
            series = _Series(given, streams.layout.zero_state, self._fixed_values(rows[0]))
        self._check_fixed(file, series.fixed, rows)
        return series

    def _fixed_values(self, record: Record) -> list[Any]:
        return [record.values[column.part] for column in self._fixed]

    def _check_fixed(self, file: TextFile, first: list[Any], rows: list[Record]) -> None:
        for column, values in zip(self._fixed, first, strict=True):
            for record in rows:
                if record.values[column.part] != values:
                    problem = f"input {column.tensor.name!r} has no time axis, but changes within a series"
                    raise file.mistake(record.line, f"{problem}; tell the series apart with --id")

    def _run_round(
        self, file: TextFile, streams: LocalStreams, steps: list[list[Record]], series: Mapping[str, _Series]
    ) -> list[Scored]:
        owners = [series[self._series_of(step[0])] for step in steps]
        moves, before = [], []
        for step, owner in zip(steps, owners, strict=True):
            before.append(owner.state)
            try:
                moves.append(self._prepare(streams, owner.given, owner.state, step))
            except BadInput:
                self._find_fault(file, streams, owner.given, owner.state, step)
                raise
            owner.state = moves[-1].state
        try:
            results = streams.run(moves)
        except (BadInput, NonFiniteResult):
            for step, owner, state in zip(steps, owners, before, strict=True):
                self._find_fault(file, streams, owner.given, state, step)
            raise
        scored = []
        for step, owner, move, outputs in zip(steps, owners, moves, results, strict=True):
            owner.state = move.state
            scored += self._answered(step, outputs)
        return scored

    def _prepare(self, streams: LocalStreams, given: bytes, state: bytes, step: list[Record]) -> Move:
        values = [record.values for record in step]
        return streams.prepare(given, state, {column.tensor.name: column.value(values) for column in self._framed})

    def _find_fault(
        self, file: TextFile, streams: LocalStreams, given: bytes, state: bytes, step: list[Record]
    ) -> None:
        """Goes over a step that failed a row at a time, to name the line."""
        for record in step:
            with _blaming(file, record):
                move = self._prepare(streams, given, state, [record])
                streams.run([move])
            state = move.state

    def _answered(self, rows: list[Record], outputs: Mapping[str, Array]) -> list[Scored]:
        rows = rows[-1:] if self._last else rows
        table = self.outputs.cells(outputs, len(rows)) if outputs else []
        return [(record, cells) for record, cells in zip(rows, table, strict=False) if any(cells)]

    def _score_whole(self, file: TextFile, records: Iterable[Record], scratch: Scratch) -> Iterator[Scored]:
        for record in records:
            scratch.append(self._series_of(record), record)
        for saved in scratch.appended():
            rows = [Record(*record) for record in saved]
            self._check_fixed(file, self._fixed_values(rows[0]), rows)
            with _blaming(file, rows[0], "in the series that starts here, "):
                outputs = self._predict([rows])[0]
            for tensor in self._model.signature.outputs:
                frames = frames_of(tensor, outputs[tensor.name])
                if tensor.time_axis is not None and frames != len(rows) and not self._last:
                    problem = f"output {tensor.name!r} has {frames} frames for the {len(rows)} rows of this series"
                    raise file.mistake(rows[0].line, f"{problem}; pass --last or --window, or use the library")
            yield from self._answered(rows, outputs)

    def _score_rows(self, file: TextFile, chunk: list[Record]) -> Iterator[Scored]:
        inputs = self._model.manifest.processing.inputs
        # Such a layer pads to the longest text of a call, and one row must not change another's answer.
        pads_to_longest = any(around.vectorizer and not around.vectorizer.length for around in inputs)
        results = None
        if self._model.signature.batches and not pads_to_longest:
            with suppress(BadInput, NonFiniteResult, TooLarge):
                results = self._predict([[record] for record in chunk])
        for index, record in enumerate(chunk):
            with _blaming(file, record):
                outputs = results[index] if results else self._predict([[record]])[0]
            yield record, self.outputs.cells(outputs, 1)[0]

    def _predict(self, series: Sequence[list[Record]]) -> list[dict[str, Array]]:
        inputs = {}
        for column in self.inputs:
            values, axis = [column.value([r.values for r in rows]) for rows in series], column.tensor.batch_axis
            inputs[column.tensor.name] = (
                values if column.text else values[0] if axis is None else np.stack(values, axis)
            )
        batches = self._codec.read_request(inputs)
        result = self._codec.gather(batches, [run_alone(self._model, batch) for batch in batches], with_state=False)
        found: list[dict[str, Array]] = [{} for _ in series]
        for tensor in self._model.signature.outputs:
            rows = result.outputs[tensor.name]
            for own, row in zip(found, [rows] if tensor.batch_axis is None else rows_of(tensor, rows), strict=True):
                own[tensor.name] = np.asarray(row)
        return found


@contextmanager
def _blaming(file: TextFile, record: Record, lead: str = "") -> Iterator[None]:
    try:
        yield
    except (BadInput, NonFiniteResult) as error:
        raise file.mistake(record.line, f"{lead}{error}") from error
