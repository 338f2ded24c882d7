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
from gruserve.scoring.lines import TextFile
from gruserve.scoring.output import opened, write_table
from gruserve.scoring.reading import open_table, ordered_records
from gruserve.scoring.scorer import Scorer
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Reading, Record

STANDARD_INPUT = Path("-")


@dataclass(frozen=True)
class Job:
    """As the flags of `gruserve predict`. A `window` of 0 sets aside the model's default."""

    file: Path
    output: Path | None = None
    reading: Reading = field(default_factory=Reading)
    window: object = None
    last: bool = False
    extras: Extras | None = None


def score_file(model: Model, job: Job) -> None:
    scorer, reading = Scorer(model, job.window, last=job.last, extras=job.extras), job.reading
    try:
        if job.output and job.output.exists() and job.file.exists() and job.output.samefile(job.file):
            raise Refusal(f"--output {job.output} is the file to be scored; choose another")
        with _rereadable(job.file) as path, closing(Scratch()) as scratch, opened(job.output) as output:
            file = TextFile(path, "standard input" if job.file == STANDARD_INPUT else str(job.file), reading.encoding)
            # For a short file, a bar would only run into the rows on the same terminal.
            hidden = output.isatty() and path.stat().st_size < 2**16
            table = open_table(file, scorer.inputs, reading)
            records = _watched(file, ordered_records(table, scorer.inputs, reading, scratch), hidden)
            with closing(records):
                scored = scorer.score(file, records, scratch)
                rows = ([str(record.row), *record.copied, *cells] for record, cells in scored)
                if not write_table(output, ["row", *table.copied, *scorer.titles], rows):
                    raise Refusal(f"no series in {file.name} has as many rows as the model needs for an answer")
    except BrokenPipeError:
        raise
    except (OSError, sqlite3.Error) as error:
        raise Refusal(f"{job.file} could not be scored: {error}") from error


def _watched(file: TextFile, records: Iterable[Record], hidden: bool) -> Generator[Record, None, None]:
    size = file.path.stat().st_size
    with tqdm(total=size, unit="B", unit_scale=True, desc="scoring", disable=hidden or None) as bar:
        for record in records:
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
