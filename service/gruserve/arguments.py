"""The one meaning, at every door, of a session's id, a step's number and a window."""

import re
import secrets
from typing import Any

import msgspec
import numpy as np

from gruserve.bundle import Manifest
from gruserve.errors import BadInput

ID_PATTERN = r"[A-Za-z0-9._~:@+=-]{1,128}"
MAX_STEP = 2**62
UNNUMBERED = -1


def new_id(wanted: str | None) -> str:
    if wanted is None:
        return secrets.token_hex(12)
    if not re.fullmatch(ID_PATTERN, wanted) or wanted in (".", ".."):
        raise BadInput(f"id {wanted!r:.140} must be 1 to 128 letters, digits or any of . _ ~ : @ + = -")
    return wanted


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is bool or not isinstance(value, (int, float)) or not 0 <= value <= MAX_STEP or value % 1:
        raise BadInput(f"{name} must be a whole number from 0 up, but is {value!r:.40}")
    return int(value)


def parse_number(text: str) -> Any:
    """A number in a URL or a flag, as JSON writes it. Any other text is given back, for `whole_number` to refuse."""
    try:
        return msgspec.json.decode(re.sub(r"^0+(?=\d)", "", text), type=int | float | bool)
    except (msgspec.DecodeError, UnicodeError):
        return text


def window_of(manifest: Manifest, wanted: Any) -> int:
    """None asks for the model's default."""
    return (manifest.processing.window or 0) if wanted is None else window_length(wanted)


def window_length(wanted: Any) -> int:
    """0 or False, like the result 0, means a stream that carries its state."""
    return 0 if wanted is False or wanted is np.False_ else whole_number("window", wanted)
