"""One file scored from end to end."""

import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from gruserve.arguments import Extras
from gruserve.errors import Refusal
from gruserve.library import Model
from gruserve.scoring.header import Wanted
from gruserve.scoring.lines import TextFile
from gruserve.scoring.output import opened, write_table
from gruserve.scoring.scorer import Scorer
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Record, read_records

STANDARD_INPUT = Path("-")


@dataclass(frozen=True)
class Job:
    """As the flags of `gruserve predict`. A `window` of 0 sets aside the model's default."""

    file: Path
    output: Path | None = None
    id_column: str | None = None
    keep: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    window: object = None
    last: bool = False
    encoding: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    extras: Extras | None = None


def score_file(model: Model, job: Job) -> None:
    by_id = job.id_column is not None
    scorer = Scorer(model, job.window, by_id=by_id, last=job.last, extras=job.extras)
    wanted, is_text = _wanted(scorer, job)
    try:
        if job.output and job.output.exists() and job.file.exists() and job.output.samefile(job.file):
            raise Refusal(f"--output {job.output} is the file to be scored; choose another")
        with _rereadable(job.file) as path, closing(Scratch()) as scratch, opened(job.output) as output:
            file = TextFile(path, "standard input" if job.file == STANDARD_INPUT else str(job.file), job.encoding)
            # For a short file, a bar would only run into the rows on the same terminal.
            hidden = output.isatty() and path.stat().st_size < 2**16
            records = _watched(file, read_records(file, wanted, is_text, job.decimal, job.header_line), by_id, hidden)
            with closing(records):
                scored = scorer.score(file, records, scratch)
                rows = ([str(record.row), *record.copied, *cells] for record, cells in scored)
                if not write_table(output, ["row", *wanted.copied, *scorer.titles], rows):
                    raise Refusal(f"no series in {file.name} has as many rows as the model needs for an answer")
    except BrokenPipeError:
        raise
    except (OSError, sqlite3.Error) as error:
        raise Refusal(f"{job.file} could not be scored: {error}") from error


def _wanted(scorer: Scorer, job: Job) -> tuple[Wanted, list[bool]]:
    is_text = [column.text for column in scorer.inputs for _ in range(column.part.start, column.part.stop)]
    names = job.columns or [name for column in scorer.inputs for name in column.names]
    if job.columns and len(names) != len(is_text):
        raise Refusal(f"--columns names {len(names)} columns, but the model takes {len(is_text)}")
    copied = [*([] if job.id_column is None else [job.id_column]), *job.keep]
    return Wanted(len(is_text), names if len(names) == len(is_text) else (), copied, any(is_text)), is_text


def _watched(file: TextFile, records: Iterable[Record], by_id: bool, hidden: bool) -> Generator[Record, None, None]:
    size = file.path.stat().st_size
    with tqdm(total=size, unit="B", unit_scale=True, desc="scoring", disable=hidden or None) as bar:
        for record in records:
            if by_id and not record.copied[0]:
                raise file.mistake(record.line, "the id is empty, so the row belongs to no series; fill it in")
            if record.row % 256 == 0:
                bar.update(file.position - bar.n)
            yield record
        bar.update(size - bar.n)


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """A pipe is copied to a file first, since its top is read more than once."""
    if path != STANDARD_INPUT and path.is_file():
        yield path
        return
    with ExitStack() as stack:
        source = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input.csv"
        with copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        yield copy
