"""The one meaning, at every door, of a session's id, a step's number, a window, `generate` and `top`."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gruserve.bundle import Manifest
from gruserve.bundle.processing import Generate
from gruserve.errors import BadInput

ID_PATTERN = r"[A-Za-z0-9._~:@+=-]{1,128}"
MAX_STEP = 2**62
UNNUMBERED = -1


@dataclass(frozen=True)
class Extras:
    """What a request wants beside its outputs. is_gone: whether its caller has left, so that generating can stop."""

    generate: Generate | None
    top: int | None
    is_gone: Callable[[], bool]

    @property
    def identity(self) -> bytes:
        """A retry must ask for the same."""
        return msgspec.json.encode((self.generate, self.top), order="sorted")


def read_extras(generate: Any, top: Any, is_gone: Callable[[], bool] = bool) -> Extras | None:
    if generate is None and top is None:
        return None
    if top is not None and not (top := whole_number("top", top)):
        raise BadInput("top must be at least 1")
    if isinstance(generate, dict):
        generate = {key: _as_whole(value) if key != "known" else value for key, value in generate.items()}
    try:
        extras = Extras(msgspec.convert(generate, Generate | None), top, is_gone)
        _ = extras.identity
    except (msgspec.ValidationError, TypeError, UnicodeError, RecursionError) as error:
        keys = ", ".join(Generate.__struct_fields__)
        raise BadInput(f"generate is wrong: {error!s:.200}; expected an object with some of {keys}") from None
    return extras


def _as_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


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
