"""Reads the columns that a model needs from a CSV file, a row at a time."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gruserve.errors import Refusal
from gruserve.scoring.header import ONE_COLUMN, Wanted, find_header
from gruserve.scoring.lines import TextFile, logger
from gruserve.scoring.numbers import is_gap, parse_number, possible_marks, reads_either_way

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal", "average"}


class Record(NamedTuple):
    """`row` counts rows of data from 1; `line` counts the file's lines. A value of None is a gap."""

    row: int
    line: int
    values: list[float | str | None]
    copied: list[str]
    series: str
    time: str


@dataclass(frozen=True)
class Reading:
    """What the user says of a file, as the flags of `gruserve predict`. All else is worked out."""

    id_column: str | None = None
    keep: Sequence[str] = ()
    columns: Sequence[str] = ()
    time: Sequence[str] = ()
    dates: str | None = None
    file_order: bool = False
    encoding: str | None = None
    decimal: str | None = None
    header_line: int | None = None


class Table:
    """kinds: of each of the model's columns: "text", "number", or "number or gap". names: theirs, if all have one."""

    def __init__(self, file: TextFile, kinds: Sequence[str], names: Sequence[str], reading: Reading) -> None:
        if reading.columns and len(reading.columns) != len(kinds):
            raise Refusal(f"--columns names {len(reading.columns)} columns, but the model takes {len(kinds)}")
        self.file, self.has_id = file, reading.id_column is not None
        self.copied = [*([] if reading.id_column is None else [reading.id_column]), *reading.keep]
        names = reading.columns or (names if len(names) == len(kinds) else ())
        wanted = Wanted(len(kinds), names, [*self.copied, *reading.time], "text" in kinds)
        self._header = header = find_header(file, wanted, reading.header_line)
        self.time_places = header.copied[len(self.copied) :]
        self._kinds, self._decimal = kinds, reading.decimal
        if wanted.count > 1 and not wanted.names and any(header.titles):
            taken = ", ".join(header.titles[place].strip() for place in header.places)
            logger.warning("the model's features have no names, so they are taken in the file's order: %.200s", taken)

    def records(self) -> Iterator[Record]:
        file, header, row = self.file, self._header, 0
        columns = list(zip(header.places, self._kinds, strict=True))
        mark = self._decimal or self._decimal_mark([place for place, kind in columns if kind != "text"])
        trust_groups = self._decimal is not None or (mark == "." and header.delimiter == ",")
        for row, (line, cells) in enumerate(self._rows(), 1):
            values: list[float | str | None] = []
            for place, kind in columns:
                try:
                    values.append(cells[place] if kind == "text" else parse_number(cells[place], mark, trust_groups))
                except ValueError as error:
                    if kind == "number" or not is_gap(cells[place]):
                        way_out = "; fill it in, or set input.missing in model.toml" * is_gap(cells[place])
                        raise file.mistake(line, f"{self._cell(cells, place)} {error}{way_out}") from error
                    values.append(None)
            if not (series := self._series(cells)) and self.has_id:
                raise file.mistake(line, "the id is empty, so the row belongs to no series; fill it in")
            copied = [cells[place].strip() for place in header.copied[: len(self.copied)]]
            yield Record(row, line, values, copied, series, _joined(cells, self.time_places))
        if not row:
            raise Refusal(f"{file.name} has no rows of data below its header on line {header.line}")

    def texts(self, places: Sequence[int]) -> Iterator[tuple[int, str, str]]:
        """Each row's line, its series, and those of its cells as one text."""
        return ((line, self._series(cells), _joined(cells, places)) for line, cells in self._rows())

    def unused_cells(self) -> dict[int, str]:
        """Those of the first row that are neither the model's nor the id."""
        used = {*self._header.places, *self._header.copied[: self.has_id]}
        _, cells = next(self._rows(), (0, []))
        return {
            place: cell.strip() for place, cell in enumerate(cells[: len(self._header.titles)]) if place not in used
        }

    def column(self, place: int) -> str:
        title = self._header.titles[place].strip()
        return f"column {title!r}" if title else f"column {place + 1}"

    def _series(self, cells: list[str]) -> str:
        return unicodedata.normalize("NFC", cells[self._header.copied[0]].strip()) if self.has_id else ""

    def _cell(self, cells: list[str], place: int) -> str:
        return f"{cells[place][:40]!r} in {self.column(place)}" if cells[place].strip() else self.column(place)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        file, header = self.file, self._header
        width = len(header.titles)
        line = first_total = 0
        for line, cells in file.rows(header.delimiter, header.line):
            if header.delimiter == ONE_COLUMN and not cells[0].strip(",; \t"):
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                needs_quotes = len(cells) > width and header.delimiter == ","
                cause = "; a cell with a comma in it needs quotes" * needs_quotes
                raise file.mistake(line, f"the row has {len(cells)} cells, not {width}{cause}")
            if 0 not in header.places and cells[0].strip(" :").lower() in _TOTALS:
                first_total = first_total or line
            yield line, cells
        if first_total and first_total == line:
            raise file.mistake(line, "the last row is a total, not a frame; remove it")

    def _decimal_mark(self, places: list[int]) -> str:
        """Reads on until a number shows which mark the file uses, which is most often in its first row."""
        doubt: tuple[int, str] | None = None
        for line, cells in self._rows() if places else ():
            for place in places:
                cell = cells[place]
                if "." not in cell and "," not in cell:
                    continue
                if len(marks := possible_marks(cell)) == 1:
                    return marks[0]
                plain_csv = "." in cell and self._header.delimiter in (",", ONE_COLUMN)
                if doubt is None and reads_either_way(cell) and not plain_csv:
                    doubt = line, self._cell(cells, place)
        if doubt:
            problem = "may be a fraction or a thousand times more; pass --decimal point or --decimal comma"
            raise self.file.mistake(doubt[0], f"{doubt[1]} {problem}")
        return "."


def _joined(cells: list[str], places: Sequence[int]) -> str:
    return " ".join(cells[place].strip() for place in places).strip() if places else ""
