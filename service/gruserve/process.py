"""The one way to start a child process: a new interpreter that runs the functions it is sent, one at a time.

A child inherits no file, socket, lock or server setting, imports nothing from the working directory, and ends with
its parent. Its temporary files are removed however it ends.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from gruserve.errors import GruserveError

T = TypeVar("T")
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
MAX_CAUSE_CHARACTERS = 600
_OUT_OF_CPU_TIME = 87

_is_child = False
_cpu_deadline_s = math.inf


class ChildFailed(Exception):
    """Its message ends the sentence "the process ...". `kind` and `text` are of the function's error, if it raised."""

    def __init__(self, message: str, kind: str = "", text: str = "") -> None:
        super().__init__(message)
        self.kind, self.text = kind, text


class OutOfTime(ChildFailed):
    pass


class Child:
    """One thread at a time may use it, but any may call `kill`."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        # The server's settings hold its keys and the store's password.
        variables = {key: value for key, value in os.environ.items() if not key.upper().startswith("GRUSERVE_")}
        variables |= {"PYTHONPATH": _import_path(), "PYTHONIOENCODING": "utf-8", **(environment or {})}
        self._cleanup = ExitStack()
        with suppress(OSError):
            scratch = tempfile.TemporaryDirectory(prefix="gruserve-", ignore_cleanup_errors=True)
            variables["TMPDIR"] = self._cleanup.enter_context(scratch)
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve()"]
        pipe = subprocess.PIPE
        # Its own process group spares it the terminal's Ctrl-C, and takes in all that it starts.
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, start_new_session=not _is_child
        )
        assert process.stdin and process.stdout
        self._process = process
        self._orders, self._replies = map(self._cleanup.enter_context, [process.stdin, process.stdout])
        self._last_line: deque[bytes] = deque([b""], maxlen=1)
        self._listener = threading.Thread(target=self._listen, args=[process.stderr], daemon=True)
        self._listener.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        if self._process.poll() is not None:
            self.close()
        return self._process.returncode is None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        payload: Sequence[bytes] | None = None,
        timeout_s: float | None = None,
    ) -> T:
        """`function(*arguments)`, all picklable. A GruserveError crosses as itself, and anything else as ChildFailed.

        payload: the parts of a further argument of bytes, which is too large to be joined and pickled here.
        """
        started_s, timer = time.monotonic(), threading.Timer(timeout_s or 0, self.kill)
        if timeout_s is not None:
            timer.start()
        try:
            size = None if payload is None else sum(map(len, payload))
            pickle.dump((function, arguments, size), self._orders, pickle.HIGHEST_PROTOCOL)
            self._orders.writelines(payload or ())
            self._orders.flush()
            result: T
            error, result = pickle.load(self._replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise self._ending(timeout_s is not None and time.monotonic() - started_s >= timeout_s) from None
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()
        if error:
            raise error
        return result

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform != "win32" and not _is_child and self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):
            self._cleanup.close()

    def _ending(self, is_late: bool) -> ChildFailed:
        """Its pipes close a moment before it has ended."""
        self._listener.join(5)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.close()
        status = self._process.returncode
        if is_late or status == _OUT_OF_CPU_TIME:
            return OutOfTime("ran out of time")
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        last_line = _one_line(self._last_line[0].decode(errors="replace"))
        return ChildFailed(f"{ending} ({last_line})" if last_line else ending)

    def _listen(self, printed: IO[bytes]) -> None:
        with printed:
            self._last_line.extend(filter(bytes.strip, printed))


@contextmanager
def limited(cpu_s: float, memory_bytes: int) -> Iterator[None]:
    """In a child: it ends if the block takes more CPU time, and on Linux it is refused more memory."""
    global _cpu_deadline_s
    with ExitStack() as undo:
        if _is_child and sys.platform == "linux":
            import resource

            with suppress(ValueError, OSError):
                before = resource.getrlimit(resource.RLIMIT_DATA)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, before[1]))
                undo.callback(resource.setrlimit, resource.RLIMIT_DATA, before)
        _cpu_deadline_s = time.process_time() + cpu_s
        try:
            yield
        finally:
            _cpu_deadline_s = math.inf


def _import_path() -> str:
    """Ours, less the folders that Python adds unasked: the working directory and the script's may hold models."""

    def is_among(entry: str, *folders: Path) -> bool:
        with suppress(OSError):
            return any(map(Path(entry).samefile, folders))
        return False

    script, home = Path(getattr(sys.modules["__main__"], "__file__", None) or ""), Path(__file__).parents[1]
    kept = [entry for entry in sys.path if is_among(entry, home) or not is_among(entry, Path(), script.parent)]
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *(str(entry or ".") for entry in kept)]))


def _one_line(text: str) -> str:
    return " ".join(text.split())[:MAX_CAUSE_CHARACTERS]


def _serve() -> None:
    global _is_child
    _is_child = True
    # The functions may read and print as they like.
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 1)
    parent = os.getppid()

    def watch() -> None:
        """An orphan's status is read by nobody."""
        while time.process_time() < _cpu_deadline_s and os.getppid() == parent:
            time.sleep(0.1)
        os._exit(_OUT_OF_CPU_TIME)

    threading.Thread(target=watch, daemon=True).start()
    while orders.peek():
        function, arguments, size = pickle.load(orders)
        reply: tuple[Exception | None, Any]
        try:
            reply = None, function(*arguments, *([] if size is None else [orders.read(size)]))
        except GruserveError as error:
            reply = error, None
        except Exception as error:
            kind, text = type(error).__name__, _one_line(str(error))
            reply = ChildFailed(f"failed ({kind}: {text})", kind, text), None
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del arguments, reply
