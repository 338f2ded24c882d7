"""Numbers as spreadsheets write them, with either decimal mark."""

import math
import re
import unicodedata

MARKS = {".": "point", ",": "comma"}
GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_OTHER = {".": ",", ",": "."}
# 1.234 is a thousand and more in one country, and little over one in the next.
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SIGNS = str.maketrans("−’．，－＋０１２３４５６７８９", "-'.,-+0123456789")


def _pattern(mark: str) -> re.Pattern[str]:
    group = f"[{_OTHER[mark]} ']"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})"
    return re.compile(rf"[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?")


_PATTERNS = {mark: _pattern(mark) for mark in MARKS}
_TO_PLAIN = {mark: str.maketrans(mark, ".", _OTHER[mark] + " '") for mark in MARKS}


def possible_marks(cell: str) -> list[str]:
    """The decimal marks under which the cell is a number."""
    text = _tidy(cell)
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]


def is_gap(cell: str) -> bool:
    return _tidy(cell).lower() in GAPS


def reads_either_way(cell: str) -> bool:
    return _EITHER_WAY.fullmatch(_tidy(cell)) is not None


def parse_number(cell: str, mark: str, trust_groups: bool) -> float:
    """`trust_groups`: whether 1.234 may be a grouped whole number. A ValueError completes a sentence on the cell."""
    if _OTHER[mark] not in cell and "_" not in cell:
        try:
            if math.isfinite(value := float(cell.replace(mark, "."))):
                return value
        except ValueError:
            pass
    text = _tidy(cell)
    if not text:
        raise ValueError("is empty")
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if not _PATTERNS[mark].fullmatch(text):
        other = f" with a decimal {MARKS[mark]}, as the file has elsewhere" if possible_marks(text) else ""
        raise ValueError(f"is not a number{other}")
    if not trust_groups and _OTHER[mark] in text and reads_either_way(text):
        raise ValueError(f"may be a fraction or a thousand times more; for the latter, pass --decimal {MARKS[mark]}")
    if not math.isfinite(value := float(text.translate(_TO_PLAIN[mark]))):
        raise ValueError("is too large")
    return value


def _tidy(cell: str) -> str:
    spaced = "".join(" " if unicodedata.category(c) == "Zs" else c for c in cell if unicodedata.category(c) != "Cf")
    return spaced.translate(_SIGNS).strip().removeprefix("'")
