"""Finds a file's delimiter and header, and in it the columns that a model needs."""

import csv
import difflib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from gruserve.errors import Refusal
from gruserve.scoring.lines import TextFile
from gruserve.scoring.numbers import GAPS, possible_marks

DELIMITERS = (",", ";", "\t", "|")
# Splits nothing, so that the commas in a file of one column stay in their cells.
ONE_COLUMN = "\x1f"
SEARCHED_LINES = 200
_SEARCHED_CHARS = 2**22
_WORDS_FOR_VALUES = {"true", "false", "inf", "-inf"} | GAPS - {""}


@dataclass(frozen=True)
class Wanted:
    """`count` columns for the model, by `names` or else in the file's order; `copied` ones go to the output."""

    count: int
    names: Sequence[str] = ()
    copied: Sequence[str] = ()
    text: bool = False


@dataclass(frozen=True)
class Header:
    """`line` is the last line before the data. `titles` are empty strings where the file has no header."""

    delimiter: str
    line: int
    titles: list[str]
    places: list[int]
    copied: list[int]


@dataclass(frozen=True)
class _Row:
    delimiter: str
    line: int
    last_line: int
    cells: list[str]


def find_header(file: TextFile, wanted: Wanted, header_line: int | None) -> Header:
    """`header_line` is where the user says that the header is, with 0 for none."""
    rows = list(_first_rows(file, header_line))
    if not rows:
        raise Refusal(f"{file.name} has no rows" + (f" from line {header_line} on" if header_line else ""))
    if header_line and rows[0].line != header_line:
        raise file.mistake(header_line, "the line is blank, so it can't be the header; check --header-line")
    if header_line == 0:
        if wanted.copied:
            raise Refusal("--id, --keep and --time name columns, so they need a header; remove --header-line 0")
        first = max((row for row in rows if row.line == rows[0].line), key=lambda row: _fit(row, wanted))
        return _by_position(file, wanted, None, first)
    if wanted.names:
        return _by_name(file, wanted, [row for row in rows if header_line in (None, row.line)])
    if wanted.text:
        return _text_column(file, wanted, [row for row in rows if header_line in (None, row.line)])
    if wanted.copied and header_line is None:
        key = _key(wanted.copied[0])
        header_line = next((row.line for row in rows if len(row.cells) > 1 and key in map(_key, row.cells)), None)
    data = [row for row in rows if row.line > (header_line or 0) and _number_count(row) >= wanted.count]
    if not data:
        best = max(rows, key=_number_count)
        raise file.mistake(best.line, f"found {_number_count(best)} numbers, but the model takes {wanted.count} a row")
    return _unnamed(file, wanted, rows, data, header_line)


def _first_rows(file: TextFile, header_line: int | None) -> Iterator[_Row]:
    """The top of the file under each delimiter. A row may start on any line, since a title follows no rules."""
    skipped, lines, size = max((header_line or 0) - 1, 0), [], 0
    for line in islice(file.lines(), skipped, skipped + SEARCHED_LINES):
        lines.append(line)
        if (size := size + len(line)) > _SEARCHED_CHARS:
            break
    stated = re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0], re.IGNORECASE) if lines else None
    for index in range(bool(stated), len(lines)):
        for delimiter in [stated[1]] if stated else DELIMITERS:
            reader = csv.reader(lines[index : index + 5], delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                cells = _without_trailing_blanks(next(reader))
                if re.sub(r"[\s,;|]", "", "".join(cells)):
                    yield _Row(delimiter, skipped + index + 1, skipped + index + reader.line_num, cells)


def _without_trailing_blanks(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def _key(title: str) -> str:
    folded = unicodedata.normalize("NFKC", title).casefold().lstrip("#")
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", folded)


def _is_value(cell: str) -> bool:
    """A gap counts too, so that its row is taken for data and refused, not skipped as a title."""
    return bool(possible_marks(cell)) or cell.strip().lower() in _WORDS_FOR_VALUES


def _number_count(row: _Row) -> int:
    return sum(map(_is_value, row.cells))


def _fit(row: _Row, wanted: Wanted) -> tuple[bool, bool, float]:
    """Under the right delimiter no cell holds another, and most are numbers."""
    clean = not any(mark in cell for cell in row.cells for mark in DELIMITERS[1:])
    return clean, len(row.cells) == wanted.count, _number_count(row) / len(row.cells)


def _place(file: TextFile, row: _Row, name: str) -> int:
    exact = [i for i, cell in enumerate(row.cells) if cell.strip() == name]
    places = exact or [i for i, cell in enumerate(row.cells) if _key(cell) == _key(name)]
    if len(places) > 1:
        raise file.mistake(row.line, f"columns {places[0] + 1} and {places[1] + 1} are both {name!r}; rename one")
    if not places:
        close = difflib.get_close_matches(name, row.cells[:1000], n=1)
        found = f"the closest is {close[0]!r}" if close else f"the header has {_listed(row.cells)}"
        raise file.mistake(row.line, f"there is no column {name!r}; {found}. Rename one, or pass --columns")
    return places[0]


def _listed(cells: list[str]) -> str:
    return ", ".join(repr(cell[:40]) for cell in cells[:20]) + (", ..." if len(cells) > 20 else "")


def _delimiter_of(file: TextFile, row: _Row) -> str:
    if len(row.cells) > 1:
        return row.delimiter
    line = next(islice(file.lines(), row.line - 1, None)).rstrip("\r\n ")
    return line[-1] if line.endswith(DELIMITERS) else ONE_COLUMN


def _by_name(file: TextFile, wanted: Wanted, rows: list[_Row]) -> Header:
    keys = {_key(name) for name in (*wanted.names, *wanted.copied)}
    # A title may be the one wanted name by itself, so among equals the widest row wins.
    row = max(rows, key=lambda row: (len(keys & set(map(_key, row.cells))), len(row.cells) > 1, -row.line))
    if not keys & set(map(_key, row.cells)):
        row = max(rows, key=lambda row: (len(row.cells) > 1, -row.line, len(row.cells)))
        if _number_count(row) == len(row.cells):
            problem = f"expected a header with {_listed(list(wanted.names))}"
            raise file.mistake(row.line, f"{problem}; if the columns stand in that order, pass --header-line 0")
    places = [_place(file, row, name) for name in wanted.names]
    if len(set(places)) < len(set(wanted.names)):
        raise file.mistake(row.line, f"one column matches two of {_listed(list(wanted.names))}; spell them exactly")
    copied = [_place(file, row, name) for name in wanted.copied]
    return Header(_delimiter_of(file, row), row.last_line, row.cells, places, copied)


def _text_column(file: TextFile, wanted: Wanted, rows: list[_Row]) -> Header:
    if wanted.count == 1 and any(_key(cell) == "text" for row in rows for cell in row.cells):
        return _by_name(file, Wanted(1, ["text"], wanted.copied), rows)
    problem = "there is no column 'text'; name the model's columns with --columns"
    raise file.mistake(rows[0].line, f"{problem}, or pass --header-line 0 for a file with one text on each line")


def _unnamed(file: TextFile, wanted: Wanted, rows: list[_Row], data: list[_Row], header_line: int | None) -> Header:
    """The data starts at the first row with enough numbers; a row as wide above it is the header."""
    first = max((row for row in data if row.line == data[0].line), key=lambda row: _fit(row, wanted))
    above = [row for row in rows if row.delimiter == first.delimiter and row.last_line < first.line]
    if header_line:
        return _by_position(file, wanted, above[0] if above else None, first)
    wide = [row for row in above if len(row.cells) == len(first.cells) or _number_count(row)]
    headers = [row for row in wide if len(row.cells) == len(first.cells) and not _number_count(row)]
    header = headers[-1] if headers else None
    # Rows with gaps at the top must not pass for a title, or they would be dropped without a word.
    skipped = [row for row in (above if header else wide) if row.line > (header.line if header else 0)]
    if skipped:
        raise file.mistake(skipped[0].line, "this is neither a header nor a whole row; mend it, or pass --header-line")
    if len(headers) > 1 and wanted.count > 1:
        problem = f"this line or line {headers[-1].line} may be the header; remove one, or pass --header-line"
        raise file.mistake(headers[-2].line, problem)
    if header is None and _may_be_header(first):
        raise file.mistake(first.line, f"this may be a header or data; pass --header-line {first.line}, or 0 for none")
    if header is None and len(first.cells) == 1 and "," in first.cells[0]:
        raise file.mistake(first.line, "this may be one number or two columns; add a header, or pass --header-line 0")
    return _by_position(file, wanted, header, first)


def _may_be_header(row: _Row) -> bool:
    """Titles may be numbers, as pandas's 0, 1, 2 are, or stand beside a word."""
    values = [cell.strip() for cell in row.cells if _is_value(cell)]
    has_word = any(cell.strip() and not _is_value(cell) and not re.search(r"\d", cell) for cell in row.cells)
    return has_word or (len(values) > 1 and values == [str(i) for i in range(len(values))])


def _by_position(file: TextFile, wanted: Wanted, header: _Row | None, first: _Row) -> Header:
    if header is None:
        if wanted.copied:
            raise file.mistake(first.line, f"there is no header above this row, so no column {wanted.copied[0]!r}")
        if wanted.text and wanted.count == 1:
            return Header(ONE_COLUMN, first.line - 1, [""], [0], [])
        titles, copied = [""] * len(first.cells), []
    else:
        titles, copied = header.cells, [_place(file, header, name) for name in wanted.copied]
    places = [i for i in range(min(len(titles), len(first.cells))) if i not in copied]
    if len(places) > wanted.count:
        # Dates and remarks are no numbers, and the index that pandas writes has no title.
        places = [i for i in places if _is_value(first.cells[i]) and (header is None or titles[i].strip())]
    if len(places) != wanted.count:
        problem = f"{len(places)} columns could go to the model, which takes {wanted.count}"
        raise file.mistake((header or first).line, f"{problem}; name them in a header, and pass --columns")
    if header is None:
        return Header(first.delimiter, first.line - 1, titles, places, [])
    return Header(_delimiter_of(file, header), header.last_line, titles, places, copied)
