"""The vocabularies of TextVectorization and the lookup layers, from wherever a checkpoint keeps them."""

from pathlib import Path
from typing import Any

from gruserve.conversion.graph.saved import SavedLayer
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.errors import Refusal

LOOKUPS = ("IntegerLookup", "StringLookup")


def has_vocabulary(layer: SavedLayer) -> bool:
    return layer.class_name in ("TextVectorization", *LOOKUPS) and not layer.custom


def from_asset(layer: SavedLayer, text: bytes) -> list[str]:
    """Keras writes the file in the platform's encoding and line ending."""
    if b"\r\n" in text and text.count(b"\r\n") == text.count(b"\n"):
        text = text.replace(b"\r\n", b"\n")
    try:
        words = text.decode().split("\n")
    except UnicodeDecodeError:
        raise Unreadable("holds a vocabulary in a Windows code page that it doesn't name (set PYTHONUTF8=1)") from None
    return words[len(_reserved(layer)) :] if layer.class_name in LOOKUPS else words


def complete(layer: SavedLayer, source: Path) -> None:
    """A vocabulary that was given to the layer rather than learnt is in its config."""
    if layer.vocabulary is None and isinstance(given := layer.config.get("vocabulary"), list):
        layer.vocabulary = listed(layer, given)
    if layer.vocabulary is None:
        raise Refusal(
            f"{source} lacks the vocabulary of layer {layer.name!r}; "
            "save the whole model as a .keras file, with the vocabulary learnt by adapt() or given as a list"
        )
    if layer.class_name in LOOKUPS:
        size = len(_reserved(layer)) + len(layer.vocabulary)
        if layer.config.get("vocabulary_size") not in (None, size):
            raise Refusal(
                f"{source} holds {size} tokens for layer {layer.name!r}, whose config has "
                f"{layer.config['vocabulary_size']}; if a token has a line break, give the vocabulary as a list"
            )


def listed(layer: SavedLayer, tokens: list[Any]) -> list[str]:
    """As `SavedLayer.vocabulary` has it, from a list that may start with the reserved tokens."""
    words, reserved = list(map(as_word, tokens)), _reserved(layer)
    own = words[len(reserved) :] if words[: len(reserved)] == reserved else words
    return own if layer.class_name in LOOKUPS else reserved + own


def _reserved(layer: SavedLayer) -> list[str]:
    config: dict[str, Any] = {"mask_token": "", "oov_token": "[UNK]", "num_oov_indices": 1} | layer.config
    has_mask = config["mask_token"] is not None and config.get("output_mode", "int") == "int"
    return [as_word(config["mask_token"])] * has_mask + [as_word(config["oov_token"])] * config["num_oov_indices"]


def as_word(token: Any) -> str:
    if isinstance(token, dict) and token.get("class_name") == "__bytes__":
        return str(token["config"]["value"])
    return token.decode() if isinstance(token, bytes) else str(token)
