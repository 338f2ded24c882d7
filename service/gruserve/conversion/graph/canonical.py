"""A whole model in canonical form."""

from dataclasses import dataclass

from gruserve.bundle.processing import TextVectorizer
from gruserve.conversion.graph.core import Graph


@dataclass(frozen=True)
class CanonicalModel:
    """layers: the class of each of the source's layers, by name.

    fixed_frames: for an input that has frames but no free length, their axis and the layer that fixes it.
    """

    graph: Graph
    layers: dict[str, str]
    fixed_frames: dict[str, tuple[int, str]]
    vectorizers: dict[str, TextVectorizer]
    warnings: tuple[str, ...]
