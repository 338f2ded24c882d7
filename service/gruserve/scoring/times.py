"""Dates and times in a file: putting rows in their order, or checking that they are."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache

from dateutil import parser

from gruserve.scoring.lines import TextFile
from gruserve.scoring.scratch import Scratch
from gruserve.scoring.table import Record, Table

ORDERS = ("dmy", "mdy", "ymd")
_ALL_NUMBERS = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)(?!\d)")
_DATE = re.compile(
    r"\d{4}([./-])\d\d?\1\d\d?|^\d\d?([./-])\d\d?\2(\d{4}|\d\d)\b"
    r"|\d[ -][A-Za-z]{3,9}[ -]\d\d|[A-Za-z]{3,9} \d\d?, \d{4}"
)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?")
_START = datetime(2000, 1, 1)


@lru_cache(1024)
def moment_of(text: str, order: str) -> tuple[float, bool]:
    """Its seconds, and whether it has a time zone. A plain number stands for itself. Raises ValueError."""
    if re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?", text):
        return float(text.replace(",", ".")), False
    try:
        found = datetime.fromisoformat(text)
    except ValueError:
        # The library would read 2024/02/01 with the day first too.
        order = order if _ALL_NUMBERS.search(text) else ""
        with warnings.catch_warnings(action="error"):
            try:
                found = parser.parse(text, default=_START, dayfirst=order == "dmy", yearfirst=order == "ymd")
            except (OverflowError, ArithmeticError, Warning) as error:
                raise ValueError(str(error)) from error
    return found.replace(tzinfo=found.tzinfo or UTC).timestamp(), found.tzinfo is not None


def in_time_order(table: Table, records: Iterable[Record], order: str | None, scratch: Scratch) -> Iterator[Record]:
    """By the columns of --time."""
    file, places = table.file, table.time_places
    orders = [order] if order else _orders(file, table.texts(places), is_strict=True)
    zoned = None

    def timed(record: Record) -> tuple[str, float, int, Record]:
        nonlocal zoned
        try:
            seconds, has_zone = moment_of(record.time, orders[0])
        except ValueError:
            problem = f"{record.time[:40]!r} is not a date, a time or a number" if record.time else "the time is empty"
            raise file.mistake(record.line, f"{problem}; write it like 2024-01-31 13:00") from None
        if has_zone != (zoned := has_zone if zoned is None else zoned):
            raise file.mistake(record.line, "some times have a zone and some have none; give all of them one")
        return record.series, seconds, record.line, record

    scratch.keep_times(map(timed, records))
    if lines := scratch.first_disorder(in_file_order=False):
        way_out = "remove one, or add the time zone" if table.has_id else "if they are of different series, pass --id"
        raise file.mistake(lines[1], f"its time is that of line {lines[0]} too; {way_out}")
    return (Record(*each) for each in scratch.by_time())


def check_order(table: Table, scratch: Scratch) -> None:
    """Refuses rows whose dates run backwards or repeat within a series, however the dates are read."""
    cells, fault = table.unused_cells(), None
    clocks = [place for place, cell in cells.items() if _TIME_OF_DAY.fullmatch(cell)][:1]
    for place in (place for place, cell in cells.items() if len(cell) < 60 and _DATE.search(cell)):
        places = [place, *(clocks if ":" not in cells[place] else ())]
        for order in _orders(table.file, table.texts(places), is_strict=False):
            scratch.keep_times(_readable(table.texts(places), order))
            if not (lines := scratch.first_disorder(in_file_order=True)):
                if scratch.has_several_times():
                    return
            elif scratch.has_several_times():
                fault = fault or (place, *lines)
    if fault:
        place, before, line, is_repeat = fault
        problem = (
            f"the date in {table.column(place)} {'repeats that of' if is_repeat else 'is before that of'} line {before}"
        )
        ways_out = ["--time COLUMN to sort the rows", *["--id COLUMN to tell series apart"] * (not table.has_id)]
        raise table.file.mistake(
            line, f"{problem}; pass {', '.join(ways_out)}, or --file-order to take them as they are"
        )


def _readable(texts: Iterable[tuple[int, str, str]], order: str) -> Iterator[tuple[str, float, int, None]]:
    for line, series, text in texts:
        try:
            seconds = moment_of(text, order)[0]
        except ValueError:
            continue
        if math.isfinite(seconds):
            yield series, seconds, line, None


def _orders(file: TextFile, texts: Iterable[tuple[int, str, str]], is_strict: bool) -> list[str]:
    """The orders of day and month that fit all the dates. is_strict: just one must."""
    left, doubt = ["dmy", "mdy"], None
    for line, _, text in texts:
        if found := _ALL_NUMBERS.search(text):
            first, second = int(found[1]), int(found[3])
            # With dashes, two digits may be a year at either end.
            may_be_ymd = found[2] == "-" and len(found[4]) == 2
            fitting = [order for order in left if may_be_ymd or (second if order == "dmy" else first) <= 12]
            if not fitting and is_strict:
                raise file.mistake(line, f"{text[:40]!r} has day and month in another order than the dates above it")
            left = fitting or left
            doubt = doubt or ((line, text) if first != second or may_be_ymd else None)
    if doubt and len(left) > 1 and is_strict:
        problem = f"in {doubt[1][:40]!r}, the day can't be told from the month"
        raise file.mistake(doubt[0], f"{problem}; pass --dates {', '.join(ORDERS[:2])} or {ORDERS[2]}")
    return left if doubt else left[:1]
