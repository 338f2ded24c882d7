"""Runs `gruserve convert` in a process of its own, so that serving imports none of it and survives its crashes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

from gruserve.catalog.bundle_store import digest_of
from gruserve.errors import REFUSED, Refusal

TIME_LIMIT_S = 1800
MAX_MESSAGE_CHARACTERS = 8000
READING_OPTION = re.compile(r"--(architecture|custom-objects|inputs|outputs|state)\b")


class Converter:
    def __init__(self, allow_code: bool) -> None:
        self.flags = ["--allow-code"] if allow_code else []
        self._running: set[subprocess.Popen[str]] = set()
        self._lock = threading.Lock()
        self._closed = False

    @property
    def identity(self) -> str:
        """A bundle made by other code, or with other permissions, may not be the one that we would make."""
        return " ".join([_own_code_digest(), *self.flags])

    def convert(self, checkpoint: Path, output: Path) -> None:
        # -P keeps the working directory, which may be a folder of models, off the import path.
        command = [sys.executable, "-P", "-m", "gruserve", "convert", str(checkpoint), "--output", str(output)]
        process = self._start(command + self.flags)
        try:
            with process:
                try:
                    _, printed = process.communicate(timeout=TIME_LIMIT_S)
                except subprocess.TimeoutExpired:
                    _kill(process)
                    raise Refusal(
                        f"converting {checkpoint} took over {TIME_LIMIT_S} s; "
                        "run gruserve convert on it, and serve the bundle"
                    ) from None
        finally:
            with self._lock:
                self._running.discard(process)
        if process.returncode:
            raise Refusal(_explain(checkpoint, process.returncode, printed))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running:
                _kill(process)

    def _start(self, command: list[str]) -> subprocess.Popen[str]:
        # The server's settings hold its keys and the store's password.
        environment = {key: value for key, value in os.environ.items() if not key.upper().startswith("GRUSERVE_")}
        with self._lock:
            if self._closed:
                raise Refusal("the server is stopping")
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=environment | {"PYTHONIOENCODING": "utf-8"},
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
            self._running.add(process)
        return process


def _explain(checkpoint: Path, status: int, printed: str) -> str:
    _, found, refusal = f"\n{printed}".partition("\ngruserve: ")
    if status == REFUSED and found:
        return refusal.strip()[:MAX_MESSAGE_CHARACTERS] + _where_options_go(refusal)
    last_line = printed.strip().rpartition("\n")[2][:MAX_MESSAGE_CHARACTERS]
    ending = f"was killed by signal {-status}" if status < 0 else f"failed ({last_line})"
    return f"converting {checkpoint} {ending}; run gruserve convert on it to see more"


def _where_options_go(refusal: str) -> str:
    keys = sorted({flag.replace("-", "_") for flag in READING_OPTION.findall(refusal)})
    if not keys:
        return ""
    return (
        f"\nTo serve or load the checkpoint as it is, set {' or '.join(keys)} under [convert] in a model.toml "
        "beside it. Or run gruserve convert with that option, and use the bundle."
    )


def _kill(process: subprocess.Popen[str]) -> None:
    """With its group, since it may have started a worker for a framework."""
    with contextlib.suppress(ProcessLookupError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


@cache
def _own_code_digest() -> str:
    package = Path(__file__).parents[1]
    return digest_of(sorted(package.rglob("*.py")), package)
