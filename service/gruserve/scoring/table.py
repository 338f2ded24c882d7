"""Reads the columns that a model needs from a CSV file, a row at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gruserve.errors import Refusal
from gruserve.scoring.header import ONE_COLUMN, Header, Wanted, find_header
from gruserve.scoring.lines import TextFile, logger
from gruserve.scoring.numbers import parse_number, possible_marks, reads_either_way

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal", "average"}


class Record(NamedTuple):
    """`row` counts rows of data from 1; `line` counts the file's lines."""

    row: int
    line: int
    values: list[float | str]
    copied: list[str]


def read_records(
    file: TextFile, wanted: Wanted, is_text: Sequence[bool], decimal: str | None = None, header_line: int | None = None
) -> Iterator[Record]:
    """`is_text` tells, for each wanted column, whether it stays text. What the user doesn't say is worked out."""
    header = find_header(file, wanted, header_line)
    if wanted.count > 1 and not wanted.names and any(header.titles):
        taken = ", ".join(header.titles[place].strip() for place in header.places)
        logger.warning("the model's features have no names, so they are taken in the file's order: %.200s", taken)
    numeric = [place for place, text in zip(header.places, is_text, strict=True) if not text]
    mark = decimal or _decimal_mark(file, header, numeric)
    trust_groups = decimal is not None or (mark == "." and header.delimiter == ",")
    row = 0
    for row, (line, cells) in enumerate(_data_rows(file, header), 1):
        values: list[float | str] = []
        for place, text in zip(header.places, is_text, strict=True):
            try:
                values.append(cells[place] if text else parse_number(cells[place], mark, trust_groups))
            except ValueError as error:
                raise file.mistake(line, f"{_cell(header, cells, place)} {error}") from error
        yield Record(row, line, values, [cells[place].strip() for place in header.copied])
    if not row:
        raise Refusal(f"{file.name} has no rows of data below its header on line {header.line}")


def _cell(header: Header, cells: list[str], place: int) -> str:
    title = header.titles[place].strip()
    column = f"column {title!r}" if title else f"column {place + 1}"
    return f"{cells[place][:40]!r} in {column}" if cells[place].strip() else column


def _data_rows(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    width = len(header.titles)
    line = first_total = 0
    for line, cells in file.rows(header.delimiter, header.line):
        if header.delimiter == ONE_COLUMN and not cells[0].strip(",; \t"):
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            cause = "; a cell with a comma in it needs quotes" if len(cells) > width and header.delimiter == "," else ""
            raise file.mistake(line, f"the row has {len(cells)} cells, not {width}{cause}")
        if 0 not in header.places and cells[0].strip(" :").lower() in _TOTALS:
            first_total = first_total or line
        yield line, cells
    if first_total and first_total == line:
        raise file.mistake(line, "the last row is a total, not a frame; remove it")


def _decimal_mark(file: TextFile, header: Header, places: list[int]) -> str:
    """Reads on until a number shows which mark the file uses, which is most often in its first row."""
    doubt: tuple[int, str] | None = None
    for line, cells in _data_rows(file, header) if places else ():
        for place in places:
            cell = cells[place]
            if "." not in cell and "," not in cell:
                continue
            if len(marks := possible_marks(cell)) == 1:
                return marks[0]
            plain_csv = "." in cell and header.delimiter in (",", ONE_COLUMN)
            if doubt is None and reads_either_way(cell) and not plain_csv:
                doubt = line, _cell(header, cells, place)
    if doubt:
        problem = "may be a fraction or a thousand times more; pass --decimal point or --decimal comma"
        raise file.mistake(doubt[0], f"{doubt[1]} {problem}")
    return "."
