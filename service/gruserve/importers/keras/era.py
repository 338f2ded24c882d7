"""Which Keras wrote a checkpoint. It decides the slope of hard_sigmoid and the rules of masking."""

import json
import re
from typing import Any

from gruserve.graph.saved import Era
from gruserve.importers.keras.documents import Damaged

KERAS_1 = Era((1, 2, 2))
SOME_TF_KERAS = Era((2, 0, 0), tf_keras=True)
KERAS_3 = Era((3, 0, 0))
_DEPENDS_ON_ERA = re.compile(r'"hard_sigmoid"|"mask_zero": true|"Masking"|"mask": [\[{]')


def parse_stamp(stamp: str, backend: str | None = None) -> Era:
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", stamp)
    if found is None or not 1 <= int(found[1]) <= 3:
        raise Damaged(f"was saved with Keras {stamp[:40]!r}, and only Keras 1 to 3 are known")
    version = (int(found[1]), int(found[2]), int(found[3] or 0))
    # From 2.4 on, the keras package was tf.keras.
    tf_keras = version[0] == 2 and ("tf" in stamp or version >= (2, 4, 0))
    return Era(version, tf_keras, backend or "tensorflow")


def era_of_architecture(entry: dict[str, Any]) -> Era | None:
    if stamp := entry.get("keras_version"):
        return parse_stamp(str(stamp), entry.get("backend"))
    text = json.dumps(entry)
    if re.search(r'"__keras_tensor__"|"batch_shape"|"DTypePolicy"|"keras\.src\.models', text):
        return KERAS_3
    return SOME_TF_KERAS if '"time_major"' in text else None


def unstamped_era(entry: dict[str, Any]) -> Era:
    """For a model whose files don't say. Any era will do, unless the answers depend on it."""
    if found := _DEPENDS_ON_ERA.search(json.dumps(entry)):
        what = "hard_sigmoid" if "hard" in found[0] else "masking"
        raise Damaged(
            f"uses {what}, which differs between Keras versions, and neither it nor the weights say which one wrote "
            'them (a top-level key such as "keras_version": "2.15.0" would)'
        )
    return SOME_TF_KERAS


def same_rules(one: Era, other: Era) -> bool:
    return (one.major, one.tf_keras) == (other.major, other.tf_keras)


def describe(era: Era) -> str:
    version = ".".join(map(str, era.version)) if era.is_exact else era.major
    return f"{'tf.keras' if era.tf_keras else 'Keras'} {version}"
