"""A process that parses large JSON bodies. In a thread, a parser would hold the interpreter, and stall every step."""

import asyncio
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, TypeVar, cast

from gruserve.api.requests import parse_json
from gruserve.errors import GruserveError, Overloaded

T = TypeVar("T")
NICENESS = 5


class ParserProcess:
    """Holds one document at a time, for whoever holds `lock`. It starts when first needed."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "gruserve-parser")
        self._process: subprocess.Popen[bytes] | None = None

    async def load(self, chunks: Sequence[bytes]) -> None:
        await self._call((None, sum(map(len, chunks))), chunks)

    async def apply(self, function: Callable[..., T], *arguments: Any) -> T:
        return cast(T, await self._call((function, arguments), ()))

    async def stop(self) -> None:
        if self._process is not None:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._stop)

    async def _call(self, order: Any, chunks: Sequence[bytes]) -> Any:
        answer = await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, order, chunks)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _exchange(self, order: Any, chunks: Sequence[bytes]) -> Any:
        try:
            if order[0] is None and (self._process is None or self._process.poll() is not None):
                self._stop()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,
                )
            if self._process is None or self._process.stdin is None or self._process.stdout is None:
                raise EOFError
            pickle.dump(order, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.writelines(chunks)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            return Overloaded("the server ran out of room to parse so large a body; try again, or send it in parts")

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process:
                self._process.kill()
            self._process = None


def serve(orders: IO[bytes], answers: IO[bytes]) -> None:
    document = None
    while True:
        function, arguments = pickle.load(orders)
        answer: Any = None
        try:
            if function is None:
                document = None
                gc.collect()
                document = parse_json(orders.read(arguments))
            else:
                answer = function(document, *arguments)
        except GruserveError as error:
            answer = error
        except Exception as error:
            answer = GruserveError(f"reading a large body raised {type(error).__name__}")
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    # The collector would walk a growing document again and again.
    gc.freeze()
    gc.disable()
    if sys.platform != "win32":
        os.nice(NICENESS)
    with suppress(EOFError, BrokenPipeError):
        serve(sys.stdin.buffer, sys.stdout.buffer)
