"""Joins weights, from whichever container, to their architecture."""

import re
from pathlib import Path
from typing import Any

from gruserve.bundle import Origin
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.graph.saved import Era, Network, SavedKeras, every_layer
from gruserve.conversion.importers.keras.documents import read_architecture, reading
from gruserve.conversion.importers.keras.draft import refuse_weights_alone
from gruserve.conversion.importers.keras.era import describe, era_of_architecture, same_rules, unstamped_era
from gruserve.conversion.importers.keras.stock import is_code, needs_code
from gruserve.conversion.importers.keras.stored import Stored, framework_for, place_weights
from gruserve.conversion.importers.keras.topology import is_subclassed, read_network
from gruserve.conversion.importers.request import Imported, Request
from gruserve.errors import Refusal


def assemble(request: Request, stored: Stored) -> Imported:
    request.refuse(("inputs", "outputs"), "is read as Keras layers, and only a bare graph can be cut")
    weights, stamp = stored.weights, stored.era
    if request.function is not None:
        require(framework_for(stamp), f"calling {request.architecture}:{request.function}")
        from gruserve.conversion.importers.tensorflow.from_code import import_from_function

        return import_from_function(request, stored)
    entry = read_architecture(request.architecture) if request.architecture else stored.architecture
    if entry is None:
        raise refuse_weights_alone(request.source, weights.shapes(), stamp)
    with reading(request.architecture or request.source):
        era, warnings = _choose_era(stamp, entry, is_own=entry is stored.architecture)
        network = None if is_subclassed(entry) else read_network(entry)
    origin = Origin(stored.format, describe(era))
    if network is None:
        what = f"{request.architecture or request.source} holds a subclassed model, {entry['class_name']!r}"
        if request.custom_objects is None:
            raise Refusal(
                f"{what}, whose graph exists only as code; give --custom-objects FILE.py, with that class in its "
                "CUSTOM_OBJECTS, or --architecture FILE.py:FUNCTION"
            )
        require(framework_for(era), f"{what}; rebuilding it")
        from gruserve.conversion.importers.tensorflow.from_code import import_subclassed

        return import_subclassed(request, origin, weights, entry, era)
    _mark_users_classes(network, request.custom_objects)
    place_weights(request, weights, network, era)
    model = SavedKeras(network, era, warnings)
    code = [layer for layer in every_layer([call.layer for call in network.calls]) if is_code(layer)]
    if code and request.custom_objects is None:
        raise Refusal(needs_code(code[0]))
    if not code and not stored.needs_tensorflow:
        return Imported(origin, model)
    require(framework_for(era) if code else Framework.TENSORFLOW, f"running the code in {request.custom_objects}")
    from gruserve.conversion.importers.tensorflow.keras_runner import runner_for
    from gruserve.conversion.importers.tensorflow.reference import references_for

    return Imported(origin, model, references_for(network, runner_for(request, era)))


def _choose_era(stamp: Era | None, entry: dict[str, Any], is_own: bool) -> tuple[Era, tuple[str, ...]]:
    """The version that trained the weights decides what they mean, whichever wrote the architecture."""
    written_by = None if is_own and stamp and stamp.is_exact else era_of_architecture(entry)
    if stamp is None or written_by is None:
        return stamp or written_by or unstamped_era(entry), ()
    if same_rules(stamp, written_by):
        return (stamp if stamp.is_exact else written_by), ()
    mixed = f"the architecture is from {describe(written_by)} and the weights from {describe(stamp)}"
    return stamp, () if is_own else (f"{mixed}, whose rules for hard_sigmoid and masks are followed",)


def _mark_users_classes(network: Network, custom_objects: Path | None) -> None:
    """Old files record no module, so a class of the user's that has a stock name shows only in the user's file."""
    if custom_objects is None:
        return
    with reading(custom_objects, "give --custom-objects a Python file that defines CUSTOM_OBJECTS"):
        if not custom_objects.is_file():
            raise Refusal(f"{custom_objects} is not a file; give --custom-objects a file that defines CUSTOM_OBJECTS")
        defined = re.findall(r"^\s*class (\w+)", custom_objects.read_text(errors="replace"), re.MULTILINE)
    for layer in every_layer(network.layers):
        if layer.class_name in defined and "module" not in layer.entry and layer.network is None:
            layer.custom, layer.inner = True, []
