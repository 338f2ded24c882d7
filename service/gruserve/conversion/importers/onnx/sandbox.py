"""A child process for work on an unknown graph, which may abort onnxruntime, fill the memory or never end."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from gruserve.errors import Refusal

CPU_SECONDS = 10.0
CPU_SECONDS_PER_BYTE = 2e-6
MEMORY_BYTES = 4 * 2**30
_OUT_OF_TIME = 87

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Failed(Exception):
    """The call raised an error, or took its process down."""


class NeverEnds(Exception):
    """Not a kind of Failed, since trying other sizes would take as long again."""


class Sandbox:
    """The limits grow with `weight_bytes`. They count CPU time, so a busy machine refuses nothing."""

    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self.weight_bytes = 0
        self._cpu_seconds = cpu_seconds
        self._child: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._child is None:
            start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve()"
            pipe, quiet = subprocess.PIPE, os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            command = [sys.executable, "-c", start]
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=quiet)
        child = self._child
        assert child.stdin and child.stdout
        seconds = self._cpu_seconds + CPU_SECONDS_PER_BYTE * self.weight_bytes
        try:
            pickle.dump((seconds, MEMORY_BYTES + 8 * self.weight_bytes, function, args, kwargs), child.stdin)
            child.stdin.flush()
            result: Result
            error, result = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = child.wait()
            self.close()
            if status == _OUT_OF_TIME:
                raise NeverEnds(f"one small input took more than {seconds:.0f} s of CPU time") from None
            raise Failed(f"it crashes the process that runs it, with status {status}") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(OSError), child:
                pass


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    deadline = float("inf")

    def watch() -> None:
        while time.process_time() < deadline:
            time.sleep(0.1)
        os._exit(_OUT_OF_TIME)

    threading.Thread(target=watch, daemon=True).start()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        deadline = float("inf")
        seconds, memory_bytes, function, args, kwargs = pickle.load(sys.stdin.buffer)
        deadline = time.process_time() + seconds
        _limit_memory(memory_bytes)
        reply: tuple[Exception | None, Any]
        try:
            reply = None, function(*args, **kwargs)
        except Refusal as error:
            reply = Refusal(str(error)), None
        except Exception as error:
            reply = Failed(" ".join(str(error).split())[:600] or type(error).__name__), None
        pickle.dump(reply, replies)
        replies.flush()


def _limit_memory(memory_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
