"""Runs a conversion in a process that may import one framework."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gruserve.conversion.frameworks import Framework, NeedsFramework
from gruserve.errors import GruserveError, Refusal

T = TypeVar("T")


def run_with_frameworks(task: Callable[[], T]) -> T:
    """Runs a picklable task here, or again in a worker if it turns out to need a framework."""
    tried: list[Framework] = []
    outcome = _attempt(task)
    while isinstance(outcome, Framework):
        if outcome in tried:
            raise Refusal("this model needs Keras 2 and Keras 3 at once; save it again with one of them")
        tried.append(outcome)
        outcome = _in_worker(task, outcome)
    if isinstance(outcome, GruserveError):
        raise outcome
    return outcome


def _attempt(task: Callable[[], T]) -> T | Framework | GruserveError:
    try:
        return task()
    except NeedsFramework as need:
        return need.framework
    except GruserveError as error:
        return error


def _in_worker(task: Callable[[], T], framework: Framework) -> T | Framework | GruserveError:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        # -P keeps the current folder, which may be the checkpoint's, out of the import path.
        command = [sys.executable, "-P", "-m", __name__, str(result)]
        done = subprocess.run(
            command, input=pickle.dumps(task), env=os.environ | framework.environment, capture_output=True
        )
        if not result.exists():
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return Refusal(f"the {framework.extra} process ended with status {done.returncode}: {last_words}")
        outcome: T | Framework | GruserveError = pickle.loads(result.read_bytes())
        return outcome


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(_attempt(pickle.load(sys.stdin.buffer))))
    os._exit(0)  # Tearing a framework down takes a second or more.
