"""A model inside your own process, with the server's checks, processing and numbers.

```python
model = load("models/weather.keras")
forecast = model.predict(readings).output
stream = model.stream()
forecast = stream.step(new_readings).output
```
"""

import copy
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gruserve.bundle import is_bundle
from gruserve.catalog.catalog import Catalog
from gruserve.engine import model as engine
from gruserve.engine.batches import run_alone
from gruserve.engine.codec import Codec
from gruserve.engine.device import choose_device
from gruserve.engine.limits import Limits
from gruserve.errors import Refusal, VersionMismatch
from gruserve.results import Result, State
from gruserve.sessions.local import LocalStreams

__all__ = ["Model", "Result", "State", "Stream", "load"]

# A server's limits keep one caller from harming another; here there is no other.
_UNLIMITED = Limits(rows=sys.maxsize, frames=sys.maxsize, output_values=sys.maxsize, window=sys.maxsize)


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


class Model:
    """Made by `load`. Threads may share it.

    inputs, outputs, state: each tensor's name, dtype and shape, as the server's `/models` lists them.
    streams: whether it can carry state from step to step. One that can't may still take a window.
    """

    def __init__(self, loaded: engine.Model) -> None:
        self._loaded = loaded
        self._codec = codec = Codec(loaded.manifest, _UNLIMITED)
        self.name: str = loaded.name
        self.version: str = loaded.version
        self.device: str = loaded.device
        self.streams: bool = loaded.signature.streams
        self.inputs: list[dict[str, Any]] = [codec.describe(tensor) for tensor in loaded.signature.inputs]
        self.outputs: list[dict[str, Any]] = [codec.describe(tensor) for tensor in loaded.signature.outputs]
        self.state: list[dict[str, Any]] = [codec.describe(tensor) for tensor in loaded.signature.state]

    def predict(self, inputs: Any, *, state: State | None = None, return_state: bool = False) -> Result:
        """Runs whole sequences, from zeros or `state`. `inputs` is a dict by name, or the only input.

        Each has its batch axis. A list of rows may hold rows of different lengths.
        """
        tensors = None if state is None else self._tensors_of(state)
        batches = self._codec.read_request(_plain(inputs), tensors, continues=return_state)
        results = [run_alone(self._loaded, batch) for batch in batches]
        result = self._codec.gather(batches, results, with_state=return_state)
        after = State(self.version, result.state) if return_state else None
        return Result(result.outputs, version=self.version, labels=self._codec.labels(result.outputs), state=after)

    def stream(self, *, inputs: Any = None, state: State | None = None, window: int | None = None) -> "Stream":
        """Starts a stream. `inputs` are those without a time axis.

        window: answer on the last so many frames, from a zero state. False sets aside the model's default window.
        """
        stream = Stream(self, LocalStreams(self._loaded, self._codec, window), inputs)
        if state is not None:
            stream.restore(state)
        return stream

    def __repr__(self) -> str:
        return f"<gruserve model {self.name!r}, version {self.version}, on {self.device}>"

    def _tensors_of(self, state: State) -> Any:
        if state.version != self.version:
            raise VersionMismatch(f"the state was made by version {state.version}, but the model is {self.version}")
        return state.tensors


class Stream:
    """Made by `Model.stream`. Its tensors have no batch axis. Use it from one thread at a time.

    next_step: how many steps have been applied.
    """

    def __init__(self, model: Model, streams: LocalStreams, inputs: Any) -> None:
        self._model, self._streams, self._layout = model, streams, streams.layout
        self._given = self._layout.read_given(_plain(inputs))
        self._state = self._layout.zero_state
        self.next_step = 0

    def step(self, inputs: Any) -> Result:
        """Applies new frames. A step that raises changes nothing."""
        move = self._streams.prepare(self._given, self._state, _plain(inputs))
        outputs = {name: array.copy() for name, array in self._streams.run([move])[0].items()}
        labels = self._layout.codec.labels(outputs)
        self._state = move.state
        self.next_step += 1
        return Result(outputs, version=self._model.version, labels=labels, step=self.next_step - 1)

    def reset(self) -> None:
        """Goes back to a zero state, or an empty window. Steps keep counting."""
        self._state = self._layout.zero_state

    def state(self) -> State:
        """A copy of the state, which a session on a server with the same version takes too."""
        arrays = self._layout.show_state(self._state)
        return State(self._model.version, {name: array.copy() for name, array in arrays.items()})

    def restore(self, state: State) -> None:
        """Puts back a state that the same version of the model made."""
        tensors = self._model._tensors_of(state)
        # An empty window is the one state whose arrays hold nothing.
        listed = {name: value if np.size(value) else np.asarray(value).tolist() for name, value in tensors.items()}
        self._state = self._layout.read_state(listed)

    def fork(self) -> "Stream":
        """A new stream that goes on from this one's state."""
        return copy.copy(self)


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
