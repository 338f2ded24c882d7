"""Lists of tokens or labels, as people keep them."""

import re
from collections import Counter
from typing import Any

import msgspec

from gruserve.errors import BadInput


def read_vocabulary(text: str) -> Any:
    """A file's JSON, or else its lines. A file of one line is a string of characters."""
    try:
        if isinstance(found := msgspec.json.decode(text), list | dict | str):
            return found
    except (msgspec.DecodeError, RecursionError) as error:
        if re.match(r'(\s|(```|//|#).*\n)*(\[\s*["\d]|\{\s*")[^\n]', text):
            raise ValueError(f"starts as JSON, but is not valid ({error})") from error
    lines = re.split(r"\r\n?|\n", text.rstrip("\r\n"))
    if len(lines) > 1 and separator_of(stripped := tuple(line.strip(" \t") for line in lines)):
        lines = "\n".join(stripped).rstrip("\n").split("\n")
    elif len(lines) > 1:  # Among characters, a space is one too.
        lines = [token or line[:1] for token, line in zip(stripped, lines, strict=True)]
    if len(lines) > 1 and "" in lines:
        raise ValueError(f"has a blank line {lines.index('') + 1}, which would shift every id; remove it, or use JSON")
    return lines if len(lines) > 1 else lines[0]


def tokens_of(given: Any) -> tuple[str, ...]:
    """Each at its id; an id that an object leaves out gets "". Raises ValueError."""
    if isinstance(given, dict):
        if all(isinstance(token, str) for token in given.values()) and all(map(str.isdecimal, given)):
            pairs = [(token, int(place)) for place, token in given.items()]
        else:
            pairs = list(given.items())
        ids = [place for _, place in pairs]
        if not all(type(place) is int and 0 <= place < len(ids) + 1000 for place in ids) or len(set(ids)) < len(ids):
            raise ValueError("must give each token an id of its own, counted from 0 with few gaps")
        by_id = {place: token for token, place in pairs}
        given = [by_id.get(place, "") for place in range(max(ids, default=-1) + 1)]
    if not all(type(token) in (str, int) for token in given) or len(given) < 2:
        raise ValueError("must hold at least two entries, each a string or a whole number")
    tokens = tuple(map(str, given))
    for token, count in Counter(filter(None, tokens)).most_common(1):
        if count > 1:
            raise ValueError(f"is wrong: {token!r:.40} appears {count} times")
    return tokens


def separator_of(tokens: tuple[str, ...]) -> str:
    """Nothing between characters, beside which there may be marks such as <pad> or [UNK]."""
    return "" if all(len(token) <= 1 or token[0] + token[-1] in ("<>", "[]") for token in tokens) else " "


class VocabularyEncoder:
    def __init__(self, name: str, tokens: tuple[str, ...]) -> None:
        self._name, self._separator = name, separator_of(tokens)
        self._ids = {token: place for place, token in enumerate(tokens) if token}

    def __call__(self, row: Any) -> list[int] | None:
        """The ids of a text, or of a list of tokens. None for a row that is neither."""
        if isinstance(row, list) and len(row) == 1 and isinstance(row[0], str) and row[0] not in self._ids:
            row = row[0]
        if isinstance(row, str):
            row = ([row] if row in self._ids else row.split()) if self._separator else list(row)
        elif not (isinstance(row, list) and row and isinstance(row[0], str)):
            return None
        for token in row:
            if not isinstance(token, str) or token not in self._ids:
                raise BadInput(
                    f"input {self._name!r} has {token!r:.80}, which is not in its vocabulary", tensor=self._name
                )
        return [self._ids[token] for token in row]
