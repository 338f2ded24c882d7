"""Which Keras wrote a checkpoint. It decides the slope of hard_sigmoid and the rules of masking."""

import json
import re
from dataclasses import replace
from typing import Any

from gruserve.conversion.graph.saved import Era
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.values import leaves

KERAS_1 = Era((1, 2, 2))
SOME_TF_KERAS = Era((2, 15, 0), tf_keras=True, is_exact=False)
KERAS_3 = Era((3, 0, 0), is_exact=False)
# What each minor version of Keras 3 began to write.
_KERAS_3_SIGNS = {
    4: '"DTypePolicy"|"NotEqual"',
    9: '"ragged"',
    13: '"optional"|"quantization_config"',
    15: '"input_axes"',
}
_SEQUENCE_LAYERS = ("GRU", "LSTM", "SimpleRNN", "RNN", "Bidirectional", "TimeDistributed")
_DEPENDS_ON_ERA = re.compile(r'"hard_sigmoid"|"mask_zero": true|"Masking"|"mask": [\[{]')


def parse_stamp(stamp: str, backend: str | None = None) -> Era:
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", stamp)
    if found is None or not 1 <= int(found[1]) <= 3:
        raise Unreadable(f"was saved with Keras {stamp[:40]!r}, and only Keras 1 to 3 are known")
    version = (int(found[1]), int(found[2]), int(found[3] or 0))
    # From 2.4 on, the keras package was tf.keras.
    tf_keras = version[0] == 2 and ("tf" in stamp or version >= (2, 4, 0))
    return Era(version, tf_keras, backend or "tensorflow")


def era_of_architecture(entry: dict[str, Any]) -> Era | None:
    if stamp := entry.get("keras_version"):
        return parse_stamp(str(stamp), entry.get("backend"))
    text = json.dumps(entry)
    if re.search(r'"__keras_tensor__"|"batch_shape"|"DTypePolicy"|"keras\.src\.models', text):
        minor = max([0, *(minor for minor, sign in _KERAS_3_SIGNS.items() if re.search(sign, text))])
        is_newer = minor == 15 and '"build_input_shape"' not in text and not _hands_masks_on(entry)
        return replace(KERAS_3, version=(3, minor + is_newer, 0))
    return SOME_TF_KERAS if '"time_major"' in text else None


def _hands_masks_on(entry: dict[str, Any]) -> bool:
    """Whether a functional model records a mask behind a sequence layer, which from Keras 3.16 on drops it."""
    layers = entry["config"].get("layers", [])
    sequence_layers = {layer.get("name") for layer in layers if layer["class_name"] in _SEQUENCE_LAYERS}
    nodes = [node for layer in layers for node in layer.get("inbound_nodes", [])]
    masked = [leaves(node["args"]) for node in nodes if any(leaves(node["kwargs"].get("mask")))]
    return any(sequence_layers.intersection(arguments) - {None} for arguments in masked)


def unstamped_era(entry: dict[str, Any]) -> Era:
    """For a model whose files don't say. Any era will do, unless the answers depend on it."""
    if found := _DEPENDS_ON_ERA.search(json.dumps(entry)):
        what = "hard_sigmoid" if "hard" in found[0] else "masking"
        raise Unreadable(
            f"uses {what}, which differs between Keras versions, and neither it nor the weights say which one wrote "
            'them (a top-level key such as "keras_version": "2.15.0" would)'
        )
    return SOME_TF_KERAS


def same_rules(one: Era, other: Era) -> bool:
    return (one.major, one.tf_keras) == (other.major, other.tf_keras)


def describe(era: Era) -> str:
    version = ".".join(map(str, era.version)) if era.is_exact else era.major
    return f"{'tf.keras' if era.tf_keras else 'Keras'} {version}"
