"""A whole model in canonical form."""

from dataclasses import dataclass, field

from gruserve.bundle.processing import StringLookup, TextVectorizer
from gruserve.conversion.graph.core import Graph


@dataclass(frozen=True)
class CanonicalModel:
    """layers: the class of each of the source's layers, by name.

    fixed_frames: for an input that has frames but no free length, their axis and the layer that fixes it.
    stateful: for each such layer, whether it puts out its state on a masked frame. None if Keras's calls don't simply
        hand that state on, because the layer is shared or is given another.
    state_names: by layer, the names that its states take in turn, in place of their own.
    """

    graph: Graph
    layers: dict[str, str]
    fixed_frames: dict[str, tuple[int, str]]
    vectorizers: dict[str, TextVectorizer | StringLookup]
    warnings: tuple[str, ...]
    stateful: dict[str, bool | None] = field(default_factory=dict)
    state_names: dict[str, list[str]] = field(default_factory=dict)
