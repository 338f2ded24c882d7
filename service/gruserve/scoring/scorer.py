"""Runs a file's rows through a model: as streams or windows, as whole series, or each by itself."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from gruserve.arguments import UNNUMBERED, Extras, window_of
from gruserve.bundle import Array
from gruserve.bundle.axes import axis_in
from gruserve.engine.batches import Batch, rows_of
from gruserve.engine.scheduler import complete
from gruserve.errors import BadInput, NonFiniteResult, Refusal, TooLarge
from gruserve.library import Model
from gruserve.scoring.columns import OutputColumns, input_columns
from gruserve.scoring.generated import GeneratedColumns
from gruserve.scoring.lines import TextFile
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Record
from gruserve.sessions.layout import Layout, WindowLayout
from gruserve.sessions.steps import Outcome, Reply

MAX_CHUNK_ROWS = 1024
MAX_CHUNK_VALUES = 2**21

Scored: TypeAlias = tuple[Record, list[str | None]]


class Scorer:
    """last: whether only a series' end is wanted."""

    def __init__(self, model: Model, window: Any, *, last: bool, extras: Extras | None) -> None:
        self._model, self._codec, self._new_service = model._loaded, model._codec, model._service
        self._last = last
        self.inputs, self.outputs = (
            input_columns(self._codec),
            OutputColumns(self._codec, extras.top if extras else None),
        )
        self._extras = extras
        self._generated = GeneratedColumns(self._codec, extras.generate) if extras and extras.generate else None
        self.titles = (self._generated or self.outputs).titles
        self._framed = [column for column in self.inputs if column.axis is not None]
        self._fixed = [column for column in self.inputs if column.axis is None]
        window = window_of(self._model.manifest, window) or (self._fixed_length() if window is None else 0)
        self._window = window
        if window and not (self._framed or self._generated):
            raise Refusal("a window needs a model whose input is made of frames")
        steps = self._framed and (window or model.streams)
        self._layout = model._versions.layout(self._model, window) if steps else None
        frame_for_frame = all(t.time_axis is not None and not t.pace for t in self._model.signature.outputs)
        self._row_by_row = not last and bool(window or not frame_for_frame)
        width = self.inputs[-1].part.stop + len(self.outputs.titles)
        self._chunk_rows = max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_VALUES // (width * (window or 1))))

    def score(self, file: TextFile, records: Iterable[Record], scratch: Scratch) -> Iterator[Scored]:
        """Only the rows that have an answer."""
        if self._generated:
            yield from self._generate(file, records, scratch, self._generated)
        elif not self._framed:
            for chunk in self._chunks(records):
                yield from self._score_rows(file, chunk)
        elif self._layout is None:
            yield from self._score_whole(file, records, scratch)
        else:
            for chunk in self._chunks(records):
                try:
                    scored = self._score_steps(file, self._layout, chunk, scratch)
                except Refusal:
                    for record in chunk:  # To name the first line at fault.
                        self._score_steps(file, self._layout, [record], scratch)
                    raise
                if self._last:
                    scratch.put("last", ((record.series, (record, cells)) for record, cells in scored))
                else:
                    places = {record.row: place for place, record in enumerate(chunk)}
                    yield from sorted(scored, key=lambda pair: places[pair[0].row])
            yield from ((Record(*record), cells) for record, cells in scratch.values("last"))

    def _fixed_length(self) -> int:
        fixed = [c.tensor.shape[c.tensor.frame_axis] for c in self._framed if c.tensor.frame_axis is not None]
        return next((length for length in fixed if isinstance(length, int)), 0)

    def _chunks(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        rest = iter(records)
        return iter(lambda: list(islice(rest, self._chunk_rows)), [])

    def _score_steps(self, file: TextFile, layout: Layout, chunk: list[Record], scratch: Scratch) -> list[Scored]:
        """The chunk is one message of steps, to sessions that live only as long as that takes."""
        series: dict[str, list[Record]] = {}
        for record in chunk:
            series.setdefault(record.series, []).append(record)
        service = self._new_service()
        kept: dict[str, Any] = {}
        keys: list[str] = []
        steps, inputs = [], []
        for name, rows in series.items():
            given, state, fixed = scratch.get("state", name) or self._start(file, layout, rows[0])
            self._check_fixed(file, fixed, rows)
            for step in [[record] for record in rows] if self._row_by_row else [rows]:
                # A stream's steps follow one another, but windows can all run at once, in a session each.
                if layout.window or step[0] is rows[0]:
                    complete(service.open(key := str(len(keys)), self._model, layout, given, state))
                with _blaming(file, step[0]):
                    values = [record.values for record in step]
                    read = layout.read_values({column.tensor.name: column.value(values) for column in self._framed})
                    if isinstance(layout, WindowLayout):
                        packing, [data], _ = layout.prepare(read[0], [read[1]])
                        state = layout.slide(state, packing, data)[1]
                keys.append(key)
                steps.append(step)
                inputs.append(lambda layout, session, read=read: read)
            kept[name] = key, given, fixed
        outcomes: list[Outcome] = []
        service.submit(keys, [UNNUMBERED] * len(keys), inputs, outcomes.extend, pipelined=False)
        scored = []
        for step, outcome in zip(steps, outcomes, strict=True):
            if not isinstance(outcome, Reply):
                with _blaming(file, step[0]):
                    raise outcome
            scored += self._answered(step, outcome.arrays())
        for name, (key, given, fixed) in kept.items():
            kept[name] = given, complete(service.peek(key)).state, fixed
        scratch.put("state", kept.items())
        return scored

    def _start(self, file: TextFile, layout: Layout, first: Record) -> tuple[bytes, bytes, list[Any]]:
        with _blaming(file, first):
            given, state = layout.read_start({c.tensor.name: c.value([first.values]) for c in self._fixed})
        return given, state, self._fixed_values(first)

    def _fixed_values(self, record: Record) -> list[Any]:
        return [record.values[column.part] for column in self._fixed]

    def _check_fixed(self, file: TextFile, first: list[Any], rows: list[Record]) -> None:
        for column, values in zip(self._fixed, first, strict=True):
            for record in rows:
                if record.values[column.part] != values:
                    problem = f"input {column.tensor.name!r} has no time axis, but changes within a series"
                    raise file.mistake(record.line, f"{problem}; tell the series apart with --id")

    def _answered(self, rows: list[Record], outputs: Mapping[str, Array]) -> list[Scored]:
        rows = rows[-1:] if self._last else rows
        table = self.outputs.cells(outputs, len(rows)) if outputs else []
        return [(record, cells) for record, cells in zip(rows, table, strict=False) if any(cells)]

    def _whole_series(self, file: TextFile, records: Iterable[Record], scratch: Scratch) -> Iterator[list[Record]]:
        for record in records:
            scratch.append(record.series, record)
        for saved in scratch.appended():
            rows = [Record(*record) for record in saved]
            self._check_fixed(file, self._fixed_values(rows[0]), rows)
            yield rows

    def _generate(
        self, file: TextFile, records: Iterable[Record], scratch: Scratch, columns: GeneratedColumns
    ) -> Iterator[Scored]:
        for rows in self._whole_series(file, records, scratch) if self._framed else ([each] for each in records):
            with _blaming(file, rows[0], "in the series that starts here, "):
                batches, service = self._read([rows[-self._window :]]), self._new_service()
                answer = complete(service.predict(self._model, batches, extras=self._extras, window=self._window))
            yield from ((rows[-1], cells) for cells in columns.rows(answer))

    def _score_whole(self, file: TextFile, records: Iterable[Record], scratch: Scratch) -> Iterator[Scored]:
        for rows in self._whole_series(file, records, scratch):
            with _blaming(file, rows[0], "in the series that starts here, "):
                outputs = self._predict([rows])[0]
            for tensor in self._model.signature.outputs:
                if tensor.time_axis is None or self._last:
                    continue
                array = outputs[tensor.name]
                if (frames := array.shape[axis_in(tensor, tensor.time_axis, array.ndim)]) != len(rows):
                    problem = f"output {tensor.name!r} has {frames} frames for the {len(rows)} rows of this series"
                    raise file.mistake(rows[0].line, f"{problem}; pass --last or --window, or use the library")
            yield from self._answered(rows, outputs)

    def _score_rows(self, file: TextFile, chunk: list[Record]) -> Iterator[Scored]:
        inputs = self._model.manifest.processing.inputs
        # Such a layer pads to the longest text of a call, and one row must not change another's answer.
        pads_to_longest = any(given.vectorizer and not given.vectorizer.length for given in inputs)
        results = None
        if self._model.signature.batches and not pads_to_longest:
            with suppress(BadInput, NonFiniteResult, TooLarge):
                results = self._predict([[record] for record in chunk])
        for index, record in enumerate(chunk):
            with _blaming(file, record):
                outputs = results[index] if results else self._predict([[record]])[0]
            yield record, self.outputs.cells(outputs, 1)[0]

    def _read(self, series: Sequence[list[Record]]) -> list[Batch]:
        inputs = {}
        for column in self.inputs:
            values, axis = [column.value([r.values for r in rows]) for rows in series], column.tensor.batch_axis
            inputs[column.tensor.name] = (
                values if column.whole_text else values[0] if axis is None else np.stack(values, axis)
            )
        return self._codec.read_request(inputs)

    def _predict(self, series: Sequence[list[Record]]) -> list[dict[str, Array]]:
        outputs = complete(self._new_service().predict(self._model, self._read(series))).outputs
        found: list[dict[str, Array]] = [{} for _ in series]
        for tensor in self._model.signature.outputs:
            rows = outputs[tensor.name]
            for own, row in zip(found, [rows] if tensor.batch_axis is None else rows_of(tensor, rows), strict=True):
                own[tensor.name] = np.asarray(row)
        return found


@contextmanager
def _blaming(file: TextFile, record: Record, lead: str = "") -> Iterator[None]:
    try:
        yield
    except (BadInput, NonFiniteResult) as error:
        raise file.mistake(record.line, f"{lead}{error}") from error
