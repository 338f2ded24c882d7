"""Parses the usual prediction, whose inputs are rectangular lists of numbers, with no Python object for each number.

Nothing is refused here. Whatever is unusual or wrong gives None, and is left to the general parser and its messages.
"""

from itertools import chain
from typing import Any

import numpy as np

from gruserve.bundle import Array

try:
    import simdjson
except ImportError:  # It has no wheels for the newest Pythons.
    simdjson = None  # type: ignore[assignment]

# Below this, lists of floats cost no more.
MIN_BODY_BYTES = 4096
MAX_RANK = 8


def parse_floats(body: bytes) -> dict[str, Any] | None:
    """The document, with a float64 array in the place of each list. It may be inside one further object."""
    # The library's look-up of a key ends at an escaped NUL.
    if simdjson is None or len(body) < MIN_BODY_BYTES or b"\\" in body:
        return None
    reader = _Reader()
    try:
        parsed = simdjson.Parser().parse(body)
        document = reader.read_object(parsed, nests=True) if isinstance(parsed, simdjson.Object) else None
    except (ValueError, TypeError, IndexError, RuntimeError):
        return None
    # The library flattens whatever it finds, so a list in the place of a number shows only as a further bracket.
    brackets = np.count_nonzero(np.frombuffer(body, np.uint8) == ord("["))
    return document if brackets == reader.lists else None


class _Reader:
    def __init__(self) -> None:
        self.lists = 0

    def read_object(self, parsed: Any, *, nests: bool) -> dict[str, Any]:
        document: dict[str, Any] = {}
        for key in parsed:
            value = parsed[key]
            if key in document or key in ("generate", "top") or (isinstance(value, simdjson.Object) and not nests):
                raise ValueError
            if isinstance(value, simdjson.Array):
                value = self._read_array(value)
            elif isinstance(value, simdjson.Object):
                value = self.read_object(value, nests=False)
            document[key] = value
        return document

    def _read_array(self, parsed: Any) -> Array:
        numbers = np.frombuffer(parsed.as_buffer(of_type="d"), np.float64)
        shape: list[int] = []
        level = [parsed]
        while len(lengths := set(map(len, level))) == 1 and len(shape) < MAX_RANK:
            shape += lengths
            self.lists += len(level)
            if not isinstance(level[0][0], simdjson.Array):
                return numbers.reshape(shape)
            level = list(chain.from_iterable(level))
        raise ValueError
