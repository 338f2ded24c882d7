"""Converts in a child process, so that serving imports nothing of conversion and survives its crashes."""

import pkgutil
import re
from functools import cache
from pathlib import Path

from gruserve.checkpoints.discovery import digest_of
from gruserve.errors import GruserveError, Refusal
from gruserve.process import Child, ChildFailed, OutOfTime

TIME_LIMIT_S = 1800
MAX_MESSAGE_CHARACTERS = 8000
READING_OPTION = re.compile(r"--(architecture|custom-objects|inputs|outputs|state)\b")


class Converter:
    def __init__(self, allow_code: bool) -> None:
        self.allow_code = allow_code
        self._running: set[Child] = set()
        self._closed = False

    @property
    def identity(self) -> str:
        """A bundle made by other code, or with other permissions, may not be the one that we would make."""
        return f"{_own_code_digest()} {self.allow_code}"

    def convert(self, checkpoint: Path, output: Path) -> None:
        with Child() as child:
            self._running.add(child)
            try:
                if self._closed:
                    raise Refusal("the server is stopping")
                child.call(_convert, checkpoint, output, self.allow_code, timeout_s=TIME_LIMIT_S)
            except OutOfTime:
                raise Refusal(
                    f"converting {checkpoint} took over {TIME_LIMIT_S} s; "
                    "run gruserve convert on it, and serve the bundle"
                ) from None
            except ChildFailed as failure:
                raise Refusal(f"converting {checkpoint} {failure}; run gruserve convert on it to see more") from None
            finally:
                self._running.discard(child)

    def close(self) -> None:
        self._closed = True
        for child in self._running.copy():
            child.kill()


def _convert(checkpoint: Path, output: Path, allow_code: bool) -> None:
    """Runs in the child. Nothing of conversion may come back, not even the class of an error."""
    try:
        pkgutil.resolve_name("gruserve:convert_checkpoint")(checkpoint, output, allow_code=allow_code)
    except GruserveError as error:
        raise Refusal(str(error)[:MAX_MESSAGE_CHARACTERS] + _where_options_go(str(error))) from None


def _where_options_go(refusal: str) -> str:
    keys = sorted({flag.replace("-", "_") for flag in READING_OPTION.findall(refusal)})
    if not keys:
        return ""
    return (
        f"\nTo serve or load the checkpoint as it is, set {' or '.join(keys)} under [convert] in a model.toml "
        "beside it. Or run gruserve convert with that option, and use the bundle."
    )


@cache
def _own_code_digest() -> str:
    package = Path(__file__).parents[1]
    return digest_of(sorted(package.rglob("*.py")), package)
