"""A child process for work on an unknown graph, which may abort onnxruntime, fill the memory or never end."""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from gruserve.process import ONE_THREAD, Child, ChildFailed, OutOfTime, limited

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
        seconds, memory_bytes = limits_for(self.weight_bytes, self._cpu_seconds)
        try:
            result: Result = self._child.call(_within, seconds, memory_bytes, partial(function, *args, **kwargs))
            return result
        except OutOfTime:
            raise NeverEnds(f"one small input took more than {seconds:.0f} s of CPU time") from None
        except ChildFailed as failure:
            raise Failed(
                failure.text or failure.kind or f"it crashes the process that runs it, which {failure}"
            ) from None

    def close(self) -> None:
        if self._child:
            self._child.close()


def limits_for(weight_bytes: int, cpu_seconds: float = CPU_SECONDS) -> tuple[float, int]:
    """The CPU time and the memory that one run of a model from a file may take."""
    return cpu_seconds + CPU_SECONDS_PER_BYTE * weight_bytes, MEMORY_BYTES + 8 * weight_bytes


def _within(seconds: float, memory_bytes: int, task: Callable[[], Result]) -> Result:
    with limited(seconds, memory_bytes):
        return task()
