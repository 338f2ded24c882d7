"""Writes scores as CSV that is safe to open in a spreadsheet."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TextIO

# Also after a semicolon or a tab, where a spreadsheet set to that delimiter would start a new cell.
_FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])|^(?=[\t\r])""")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def as_text(cell: str | None) -> str | None:
    """An apostrophe in front of whatever a spreadsheet would run. A number stays a number."""
    if cell is None or _NUMBER.fullmatch(cell):
        return cell
    return _FORMULA_START.sub(r"\1'", cell)


def write_table(file: TextIO, titles: Sequence[str], rows: Iterable[Sequence[str | None]]) -> int:
    """Gives the number of rows. Nothing is written before the first is there, so most refusals leave no output."""
    # The csv module quotes a carriage return only if it is part of the line's end.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")), lineterminator="\r\n")
    count = 0
    for count, row in enumerate(rows, 1):
        if count == 1:
            writer.writerow(map(as_text, titles))
        writer.writerow(map(as_text, row))
    return count


@contextmanager
def opened(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that appears only once it is whole."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield sys.stdout
        sys.stdout.flush()
    elif path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
    else:
        path = path.resolve()
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("w", encoding="utf-8", newline="") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
