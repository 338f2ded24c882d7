"""What an importer is asked for, and what it hands back."""

from dataclasses import dataclass, field
from pathlib import Path

from gruserve.bundle import Origin
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.graph.saved import SavedKeras


@dataclass(frozen=True)
class Request:
    """architecture: a JSON file, or a Python file together with `function`.

    inputs, outputs: the tensors at which to cut a foreign graph.
    state_pairs: (input, output) of a foreign graph that carries its own state.
    """

    source: Path
    architecture: Path | None = None
    function: str | None = None
    custom_objects: Path | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    state_pairs: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Imported:
    """A saved Keras model goes on to become a canonical graph; a foreign graph arrives as a finished program."""

    origin: Origin
    model: SavedKeras | Program
    references: list[Reference] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
