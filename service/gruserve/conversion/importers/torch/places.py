"""Which line of the user's code is running."""

import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

_TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]
_OUR_FOLDER = str(Path(__file__).parent)


@dataclass(frozen=True)
class Line:
    """may_read_values: whatever it makes of a tensor's values can't choose the answer, as in an assertion."""

    text: str
    may_read_values: bool = False


# Set while the code of a TorchScript or .pt2 file runs.
LINE_IN_FILE: ContextVar[Line | None] = ContextVar("line", default=None)


@contextmanager
def code_from_file() -> Iterator[None]:
    token = LINE_IN_FILE.set(LINE_IN_FILE.get())
    try:
        yield
    except Exception as error:
        if line := LINE_IN_FILE.get():
            error.add_note(line.text)
        raise
    finally:
        LINE_IN_FILE.reset(token)


def is_of_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH_FOLDER)


def current_line() -> Line:
    return LINE_IN_FILE.get() or _users_line(traceback.walk_stack(sys._getframe(1)))


def first_line(error: BaseException) -> str:
    """Of its message, with the user's line that raised it."""
    steps = list(traceback.walk_tb(error.__traceback__))[::-1]
    where = getattr(error, "__notes__", None) or [_users_line(steps).text]
    message = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__} in {where[0]}: {message}"


def _users_line(steps: Iterable[tuple[FrameType, int]]) -> Line:
    for frame, number in steps:
        file = frame.f_code.co_filename
        if file.startswith(_OUR_FOLDER):
            if frame.f_code.co_name == "call":
                break
        elif not is_of_torch(frame):
            is_assertion = linecache.getline(file, number).lstrip().startswith("assert ")
            return Line(f"{Path(file).name}, line {number}", is_assertion)
    return Line("a layer of torch.nn", True)
