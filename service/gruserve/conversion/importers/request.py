"""What an importer is asked for, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gruserve.bundle import Origin
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.graph.saved import SavedKeras
from gruserve.errors import Refusal


@dataclass(frozen=True)
class Request:
    """architecture: a JSON file, or a Python file together with `function`.

    inputs, outputs: the tensors at which to cut a foreign graph.
    state_pairs: (input, output) of a model that carries its own state.
    keeps_replies: whether those pairs are ours, for state that the model keeps inside. A request that is valid without
        them must then get a reply of the same shape.
    """

    source: Path
    architecture: Path | None = None
    function: str | None = None
    custom_objects: Path | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    state_pairs: tuple[tuple[str, str], ...] = ()
    keeps_replies: bool = False

    def refuse(self, options: Sequence[str], why: str) -> None:
        """Refuses any of these options that is given. `why` is the rest of a sentence about the source."""
        given = {
            "architecture": self.architecture,
            "custom-objects": self.custom_objects,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "state": self.state_pairs,
        }
        if flags := [f"--{option}" for option in options if given[option]]:
            raise Refusal(f"{self.source} {why}; drop {' and '.join(flags)}")


@dataclass(frozen=True)
class Imported:
    """A saved Keras model goes on to become a canonical graph; a foreign graph arrives as a finished program."""

    origin: Origin
    model: SavedKeras | Program
    references: list[Reference] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
