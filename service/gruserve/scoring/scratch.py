"""What scoring must remember about each series, kept on disk so that memory does not grow with the file."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec


class Scratch:
    def __init__(self) -> None:
        # An empty name gives a temporary database, which spills to a file and is removed on closing.
        self._database = sqlite3.connect("")
        self._database.executescript(
            """
            CREATE TABLE latest (kind TEXT, series TEXT, value BLOB, UNIQUE (kind, series));
            CREATE TABLE series (name TEXT UNIQUE);
            CREATE TABLE rows (series INTEGER, value BLOB);
            CREATE INDEX by_series ON rows (series);
            CREATE TABLE times (series TEXT, time REAL, line INTEGER PRIMARY KEY, value BLOB);
            """
        )

    def get(self, kind: str, series: str) -> Any:
        query = "SELECT value FROM latest WHERE kind = ? AND series = ?"
        found = self._database.execute(query, (kind, series)).fetchone()
        return found and msgspec.msgpack.decode(found[0])

    def put(self, kind: str, values: Iterable[tuple[str, Any]]) -> None:
        self._database.executemany(
            "INSERT INTO latest VALUES (?, ?, ?) ON CONFLICT (kind, series) DO UPDATE SET value = excluded.value",
            ((kind, series, msgspec.msgpack.encode(value)) for series, value in values),
        )

    def values(self, kind: str) -> Iterator[Any]:
        """In the order in which their series first came."""
        for (value,) in self._database.execute("SELECT value FROM latest WHERE kind = ? ORDER BY rowid", (kind,)):
            yield msgspec.msgpack.decode(value)

    def append(self, series: str, value: Any) -> None:
        self._database.execute("INSERT OR IGNORE INTO series VALUES (?)", (series,))
        query = "INSERT INTO rows SELECT rowid, ? FROM series WHERE name = ?"
        self._database.execute(query, (msgspec.msgpack.encode(value), series))

    def appended(self) -> Iterator[list[Any]]:
        """What was appended to each series, in the order in which the series first came."""
        rows = self._database.execute("SELECT series, value FROM rows ORDER BY series, rowid")
        for _, values in groupby(rows, lambda row: row[0]):
            yield [msgspec.msgpack.decode(value) for _, value in values]

    def keep_times(self, rows: Iterable[tuple[str, float, int, Any]]) -> None:
        """The series, time, line and value of each, in the place of those that were kept before."""
        self._database.execute("DELETE FROM times")
        encoded = ((*row[:3], msgspec.msgpack.encode(row[3])) for row in rows)
        self._database.executemany("INSERT INTO times VALUES (?, ?, ?, ?)", encoded)

    def first_disorder(self, in_file_order: bool) -> tuple[int, int, bool] | None:
        """Two lines of a series whose times don't rise, and whether they are the same."""
        query = f"""
            SELECT before, line, time = earlier FROM (
                SELECT line, time, lag(line) OVER own AS before, lag(time) OVER own AS earlier FROM times
                WINDOW own AS (PARTITION BY series ORDER BY {"line" if in_file_order else "time, line"})
            ) WHERE time <= earlier ORDER BY line LIMIT 1"""
        found: tuple[int, int, bool] | None = self._database.execute(query).fetchone()
        return found

    def has_several_times(self) -> bool:
        return bool(self._database.execute("SELECT max(time) > min(time) FROM times").fetchone()[0])

    def by_time(self) -> Iterator[Any]:
        for (value,) in self._database.execute("SELECT value FROM times ORDER BY time, line"):
            yield msgspec.msgpack.decode(value)

    def close(self) -> None:
        self._database.close()
