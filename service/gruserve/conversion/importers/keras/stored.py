"""What a Keras checkpoint holds, in whichever container, before its weights are joined to an architecture."""

from dataclasses import dataclass
from typing import Any, Protocol

from gruserve.conversion.frameworks import Framework
from gruserve.conversion.graph.saved import Era, Network, SavedLayer, every_layer
from gruserve.conversion.importers.keras.documents import reading
from gruserve.conversion.importers.keras.draft import Shape
from gruserve.conversion.importers.keras.vocabularies import complete, has_vocabulary
from gruserve.conversion.importers.request import Request

WRONG_ARCHITECTURE = "give the --architecture of the model that these weights were saved from"


class Weights(Protocol):
    """A container's weights. Those left over or missing raise `Unreadable`."""

    def place(self, network: Network, era: Era) -> None:
        """Gives each layer its own."""

    def place_whole(self, model: SavedLayer, era: Era) -> None:
        """Gives a subclassed model its own. Its `inner` are its top-level layers."""

    def shapes(self) -> dict[str, dict[str, Shape]]:
        """By layer and by name."""


@dataclass(frozen=True)
class Stored:
    """architecture: None in a file of weights alone. era: None if the file doesn't show it."""

    format: str
    architecture: dict[str, Any] | None
    weights: Weights
    era: Era | None
    needs_tensorflow: bool = False


def framework_for(era: Era | None) -> Framework:
    return Framework.KERAS2 if era is not None and era.major < 3 else Framework.KERAS3


def place_weights(request: Request, weights: Weights, network: Network, era: Era) -> None:
    with reading(request.source, WRONG_ARCHITECTURE) if request.architecture else reading(request.source):
        weights.place(network, era)
        for layer in every_layer(network.layers):
            if has_vocabulary(layer):
                complete(layer, request.source)
