"""Joins the weights in a Keras file to their architecture, with no framework."""

from pathlib import Path
from typing import Any

from gruserve.bundle import Origin
from gruserve.content import Kind
from gruserve.errors import Refusal
from gruserve.graph.saved import Era, Network, SavedKeras
from gruserve.importers.keras.documents import read_architecture, reading
from gruserve.importers.keras.era import KERAS_3, describe, era_of_architecture, same_rules, unstamped_era
from gruserve.importers.keras.listed_weights import place_listed
from gruserve.importers.keras.stock import every_layer
from gruserve.importers.keras.stored import Stored, read_stored
from gruserve.importers.keras.topology import read_network
from gruserve.importers.keras.tree_weights import Tree, place_tree
from gruserve.importers.request import Imported, Request

WRONG_ARCHITECTURE = "give the --architecture of the model that these weights were saved from"


def import_keras_file(request: Request, kind: Kind) -> Imported:
    with reading(request.source):
        stored = read_stored(request.source, kind)
    entry = read_architecture(request.architecture) if request.architecture else stored.architecture
    if entry is None:
        raise Refusal(f"{request.source} holds weights alone; give --architecture")
    with reading(request.architecture or request.source):
        network = read_network(entry)
        era, warnings = _choose_era(stored, entry)
    with reading(request.source, WRONG_ARCHITECTURE) if request.architecture else reading(request.source):
        if isinstance(stored.weights, Tree):
            place_tree(network, stored.weights, era)
        else:
            place_listed(network, stored.weights, era)
        complete_vocabularies(network, request.source)
    return Imported(Origin(stored.format, describe(era)), SavedKeras(network, era, warnings))


def _choose_era(stored: Stored, entry: dict[str, Any]) -> tuple[Era, tuple[str, ...]]:
    """The version that trained the weights decides what they mean, whichever wrote the architecture."""
    of_weights, of_architecture = stored.era, era_of_architecture(entry)
    if of_weights is None and isinstance(stored.weights, Tree) and stored.weights.by_keras_3:
        of_weights = KERAS_3
    if of_weights is None or of_architecture is None:
        return of_weights or of_architecture or unstamped_era(entry), ()
    if entry is stored.architecture or same_rules(of_weights, of_architecture):
        return of_weights, ()
    mixed = f"the architecture is from {describe(of_architecture)} and the weights from {describe(of_weights)}"
    return of_weights, (f"{mixed}, whose rules for hard_sigmoid and masks are followed",)


def complete_vocabularies(network: Network, source: Path) -> None:
    """A vocabulary that was given to the layer, not learnt, is in its config."""
    for layer in every_layer(network.layers):
        if layer.class_name != "TextVectorization" or layer.custom or layer.vocabulary is not None:
            continue
        words = layer.config.get("vocabulary")
        if not isinstance(words, list):
            raise Refusal(
                f"{source} lacks the vocabulary of layer {layer.name!r}; "
                "save the whole model as a .keras file, with the vocabulary learnt by adapt() or given as a list"
            )
        special = ["", "[UNK]"] if layer.config.get("output_mode", "int") == "int" else ["[UNK]"]
        layer.vocabulary = words if words[: len(special)] == special else special + words
