"""The rows of a delimited text file, whatever its encoding and line ends."""

import codecs
import csv
import io
import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from gruserve.errors import Refusal

MAX_LINE_CHARS = 16 * 2**20
_BLOCK_BYTES = 2**20
_BOMS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}

logger = logging.getLogger("gruserve.scoring")


class TextFile:
    """`name` is what messages call the file. `position` is how many bytes the latest pass has read."""

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.path, self.name = path, name
        self.position = 0
        self.encoding = encoding or self._detect_encoding()
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError) as error:
            raise Refusal(f"--encoding {encoding} is not known; try utf-8, utf-16 or cp1252") from error

    def mistake(self, line: int, problem: str) -> Refusal:
        return Refusal(f"{self.name}, line {line}: {problem}")

    def rows(self, delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank after the first `skip` lines, with the line on which it starts."""
        csv.field_size_limit(MAX_LINE_CHARS)
        reader = csv.reader(islice(self.lines(), skip, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        line = skip + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise self.mistake(line, f'its quotes do not pair up ({error}); write a quote in a cell as ""') from error

    def lines(self) -> Iterator[str]:
        number = 0
        with self.path.open("rb") as raw, io.TextIOWrapper(raw, self.encoding, newline="") as text:
            try:
                for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARS), ""), 1):
                    if len(line) == MAX_LINE_CHARS or "\0" in line:
                        raise self.mistake(number, "this is not a line of text; save the file as CSV")
                    if number % 256 == 0:
                        self.position = raw.tell()
                    # Joined files carry a byte order mark inside, and DOS ended a file with Ctrl-Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a")
            except UnicodeError as error:
                problem = f"the text from about here on is not {self.encoding}; name its encoding with --encoding"
                raise self.mistake(number + 1, problem) from error
            self.position = raw.tell()

    def _detect_encoding(self) -> str:
        with self.path.open("rb") as file:
            head = file.read(4096)
            for magic, kind in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise Refusal(f"{self.name} is {kind}; save it as a CSV file")
            for marks, encoding in _BOMS:
                if head.startswith(marks):
                    return encoding
            if head.count(0) > len(head) // 8:
                return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
            file.seek(0)
            try:
                for _ in codecs.iterdecode(iter(partial(file.read, _BLOCK_BYTES), b""), "utf-8"):
                    pass
            except UnicodeDecodeError:
                logger.warning("%s is not UTF-8, so it is read as Windows-1252; --encoding names another", self.name)
                return "cp1252"
        return "utf-8"
