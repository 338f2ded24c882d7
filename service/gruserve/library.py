"""A model inside your own process, with the server's checks, processing and numbers.

```python
model = load("models/weather.keras")
forecast = model.predict(readings).output
stream = model.stream()
forecast = stream.step(new_readings).output
```
"""

import math
import sys
from collections.abc import Mapping
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gruserve.arguments import read_extras
from gruserve.bundle import is_bundle
from gruserve.catalog.catalog import Catalog
from gruserve.engine import model as engine
from gruserve.engine.answer import Answer
from gruserve.engine.device import choose_device
from gruserve.engine.limits import Limits
from gruserve.engine.scheduler import Scheduler, complete
from gruserve.errors import Refusal, VersionMismatch
from gruserve.results import Result, State
from gruserve.service import Service
from gruserve.sessions.layout import Layout
from gruserve.sessions.stores.base import Lifetime
from gruserve.sessions.stores.memory import MemoryStore
from gruserve.sessions.versions import Versions

__all__ = ["Model", "Result", "State", "Stream", "load"]

# A server's limits keep one caller from harming another; here there is no other.
_UNLIMITED = Limits(sys.maxsize, sys.maxsize, sys.maxsize, sys.maxsize, sys.maxsize, generated=10**7)
_FOR_EVER = Lifetime(math.inf, 0, sys.maxsize)
_KEY = "-/stream"


def load(
    path: str | PathLike[str],
    *,
    device: str = "auto",
    allow_code: bool = False,
    bundle_dir: str | PathLike[str] | None = None,
) -> "Model":
    """Loads a bundle, or converts and loads a checkpoint with its `model.toml`.

    device: "auto", "cpu" or "cuda[:N]".
    allow_code: whether a `model.toml` may name Python files, which are then run.
    bundle_dir: where converted checkpoints are kept for the next time; by default, the user's cache.
    """
    source = Path(path)
    try:
        chosen = choose_device(device)
    except ValueError as error:
        raise Refusal(f"device {device!r}: {error}") from error
    if is_bundle(source):
        return Model(engine.load_model(source.resolve().name, source, chosen))
    folder = None if bundle_dir is None else Path(bundle_dir)
    catalog = Catalog([source], bundle_dir=folder, device=chosen, allow_code=allow_code)
    try:
        catalog.load()
    finally:
        catalog.close()
    names = sorted({model.name for model in catalog.models()} | set(catalog.problems()))
    if len(names) != 1:
        raise Refusal(f"{source} holds {len(names)} models {names}; name one checkpoint or bundle")
    return Model(catalog.models()[0])


class _OnlyModel:
    """In the place of a catalog."""

    def __init__(self, model: engine.Model) -> None:
        self.current = self.loaded = self.fetch = lambda *name_and_version: model
        self.loaded_number = self.fetch_number = self.fetch

    def numbers(self, name: str) -> list[int]:
        return []


class Model:
    """Made by `load`. Threads may share it.

    inputs, outputs, state: each tensor's name, dtype and shape, as the server's `/models` lists them.
    streams: whether it can carry state from step to step. One that can't may still take a window.
    """

    def __init__(self, loaded: engine.Model) -> None:
        self._loaded = loaded
        self._versions = Versions(_OnlyModel(loaded), _UNLIMITED)
        self._codec = codec = self._versions.codec(loaded)
        self.name: str = loaded.name
        self.version: str = loaded.version
        self.device: str = loaded.device
        self.streams: bool = loaded.signature.streams
        self.inputs: list[dict[str, Any]] = [codec.describe(tensor) for tensor in loaded.signature.inputs]
        self.outputs: list[dict[str, Any]] = [codec.describe(tensor) for tensor in loaded.signature.outputs]
        self.state: list[dict[str, Any]] = [codec.describe(tensor) for tensor in loaded.signature.state]

    def predict(
        self,
        inputs: Any,
        *,
        state: State | None = None,
        return_state: bool = False,
        generate: Mapping[str, Any] | None = None,
        top: int | None = None,
    ) -> Result:
        """Runs whole sequences, from zeros or `state`. `inputs` is a dict by name, or the only input.

        Each has its batch axis. A list of rows may hold rows of different lengths.
        generate, top: as on a server, such as `{"frames": 24}` and 10.
        """
        batches = self._codec.read_request(_plain(inputs), self._tensors_of(state), continues=return_state)
        extras = read_extras(_plain(generate, inside_list=True), top)
        answer = complete(self._service().predict(self._loaded, batches, return_state=return_state, extras=extras))
        return self._result(answer)

    def stream(self, *, inputs: Any = None, state: State | None = None, window: int | None = None) -> "Stream":
        """Starts a stream. `inputs` are those without a time axis.

        window: answer on the last so many frames, from a zero state. 0 or False sets aside the model's default window.
        """
        stream = Stream(self, self._versions.layout(self._loaded, window), inputs)
        if state is not None:
            stream.restore(state)
        return stream

    def __repr__(self) -> str:
        return f"<gruserve model {self.name!r}, version {self.version}, on {self.device}>"

    def _service(self, store: MemoryStore | None = None) -> Service:
        """One for each call, so that threads share no queue, and an interrupted call leaves nothing waiting in it."""
        return Service(self._versions, store or MemoryStore(_FOR_EVER), Scheduler())

    def _result(self, answer: Answer, step: int | None = None) -> Result:
        members = self._codec.present(answer)
        members["state"] = None if answer.state is None else State(self.version, answer.state)
        return Result(version=self.version, step=step, **members)

    def _tensors_of(self, state: State | None) -> Any:
        if state is not None and state.version != self.version:
            raise VersionMismatch(f"the state was made by version {state.version}, but the model is {self.version}")
        return state and _plain(state.tensors)


class Stream:
    """Made by `Model.stream`. Its tensors have no batch axis. Use it from one thread at a time.

    next_step: how many steps have been applied.
    """

    def __init__(self, model: Model, layout: Layout, inputs: Any) -> None:
        self._model, self._layout, self._store = model, layout, MemoryStore(_FOR_EVER)
        complete(self._service().open(_KEY, model._loaded, layout, *layout.read_start(_plain(inputs))))
        self.next_step = 0

    def step(self, inputs: Any, *, generate: Mapping[str, Any] | None = None, top: int | None = None) -> Result:
        """Applies new frames. A step that raises changes nothing. `generate` and `top` are as for `Model.predict`."""
        extras = read_extras(_plain(generate, inside_list=True), top)
        step = self._service().step(_KEY, lambda layout, _: layout.read_values(_plain(inputs)), extras=extras)
        reply = complete(step)
        self.next_step += 1
        # A copy, since the arrays are views of what the session keeps.
        return self._model._result(deepcopy(reply.answer()), reply.step)

    def reset(self) -> None:
        """Goes back to a zero state, or an empty window. Steps keep counting."""
        complete(self._service().reset(_KEY))

    def state(self) -> State:
        """A copy of the state, which a session on a server with the same version takes too."""
        state = complete(self._service().state(_KEY))
        return State(state.version, {name: array.copy() for name, array in state.tensors.items()})

    def restore(self, state: State) -> None:
        """Puts back a state that the same version of the model made."""
        complete(self._service().restore(_KEY, self._layout, self._layout.read_state(self._model._tensors_of(state))))

    def fork(self) -> "Stream":
        """A new stream that goes on from this one's state."""
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), _store=MemoryStore(_FOR_EVER))
        complete(fork._service().add(_KEY, complete(self._service().describe(_KEY))))
        return fork

    def __copy__(self) -> "Stream":
        return self.fork()

    def _service(self) -> Service:
        return self._model._service(self._store)


def _plain(value: Any, inside_list: bool = False) -> Any:
    """Validation takes an array, or JSON's types throughout; callers mix them, as in a list of arrays."""
    if isinstance(value, str | int | float | None) and not isinstance(value, np.generic):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(item, inside_list) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, inside_list=True) for item in value]
    if not (isinstance(value, complex) or hasattr(value, "__array__")):
        return value
    array = np.asarray(value)
    if not inside_list:
        return array
    return (np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array).tolist()
