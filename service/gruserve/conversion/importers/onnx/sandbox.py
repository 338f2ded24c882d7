"""A child process for work on an unknown graph, which may abort onnxruntime, fill the memory or never end."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ParamSpec, TypeVar

from gruserve.process import ONE_THREAD, Child, ChildFailed, OutOfTime

CPU_SECONDS = 10.0
CPU_SECONDS_PER_BYTE = 2e-6
MEMORY_BYTES = 4 * 2**30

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
        self._child: Child | None = None

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._child is None or not self._child.is_running:
            self._child = Child(ONE_THREAD)
        seconds = self._cpu_seconds + CPU_SECONDS_PER_BYTE * self.weight_bytes
        task = partial(_within_memory, MEMORY_BYTES + 8 * self.weight_bytes, partial(function, *args, **kwargs))
        try:
            return self._child.call(task, cpu_s=seconds)
        except OutOfTime:
            raise NeverEnds(f"one small input took more than {seconds:.0f} s of CPU time") from None
        except ChildFailed as failure:
            raise Failed(
                failure.text or failure.kind or f"it crashes the process that runs it, which {failure}"
            ) from None

    def close(self) -> None:
        if self._child:
            self._child.close()


def _within_memory(memory_bytes: int, task: Callable[[], Result]) -> Result:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    return task()
