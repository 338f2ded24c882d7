"""Keeps TensorFlow and PyTorch out of the caller's process.

Code that needs one calls `require` before importing it. Outside a worker for that framework this raises
`NeedsFramework`, and conversion starts over in such a worker.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from importlib.util import find_spec
from typing import TypeVar

from gruserve.errors import Incomplete, Refusal
from gruserve.process import Child, ChildFailed

T = TypeVar("T")
WORKER_VARIABLE = "_GRUSERVE_FRAMEWORK"
_callers_own: ContextVar[str] = ContextVar("framework", default="")


class Framework(Enum):
    """KERAS2 and KERAS3 differ in what `tf.keras` means. TENSORFLOW is content with either."""

    KERAS2 = "keras2"
    KERAS3 = "keras3"
    TENSORFLOW = "tensorflow"
    TORCH = "torch"

    @property
    def extra(self) -> str:
        return "torch" if self is Framework.TORCH else "tensorflow"

    @property
    def modules(self) -> tuple[str, ...]:
        return ("torch",) if self is Framework.TORCH else ("tensorflow", "keras", "tf_keras", "tf2onnx")

    @property
    def environment(self) -> dict[str, str]:
        return {
            WORKER_VARIABLE: self.value,
            "TF_USE_LEGACY_KERAS": "1" if self is Framework.KERAS2 else "0",
            "KERAS_BACKEND": "tensorflow",
            "CUDA_VISIBLE_DEVICES": "-1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "TF_ENABLE_ONEDNN_OPTS": "0",
            "PYTHONDONTWRITEBYTECODE": "1",
        } | ({"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"} if self is Framework.TORCH else {})


class NeedsFramework(BaseException):
    """Its argument is the Framework. Not an Exception, so that handlers for damaged files let it through."""


def require_installed(framework: Framework, purpose: str) -> None:
    if not all(find_spec(module) for module in framework.modules):
        raise Incomplete(
            f"{purpose} needs the {framework.extra} extra; "
            f'in a checkout of gruserve, run: pip install ".[{framework.extra}]"'
        )


def require(framework: Framework, purpose: str) -> None:
    """`purpose` starts the sentence of a refusal, such as "reading a SavedModel"."""
    require_installed(framework, purpose)
    current = _callers_own.get() or os.environ.get(WORKER_VARIABLE)
    if current != framework.value and not (framework is Framework.TENSORFLOW and current):
        raise NeedsFramework(framework)


@contextmanager
def in_this_process(framework: Framework) -> Iterator[None]:
    """For a caller that has imported the framework itself."""
    token = _callers_own.set(framework.value)
    try:
        yield
    finally:
        _callers_own.reset(token)


def run_with_frameworks(task: Callable[[], T]) -> T:
    """Runs a picklable task here, or again in a worker if it turns out to need a framework."""
    tried: list[Framework] = []
    outcome = _attempt(task)
    while isinstance(outcome, Framework):
        framework = outcome
        if framework in tried:
            raise Refusal("this model needs Keras 2 and Keras 3 at once; save it again with one of them")
        tried.append(framework)
        try:
            with Child(framework.environment) as worker:
                outcome = worker.call(_attempt, task)
        except ChildFailed as failure:
            raise Refusal(f"the {framework.extra} process {failure}") from None
    return outcome


def _attempt(task: Callable[[], T]) -> T | Framework:
    try:
        return task()
    except NeedsFramework as need:
        return Framework(need.args[0])
