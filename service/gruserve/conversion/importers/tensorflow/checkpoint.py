"""Reads a TensorFlow checkpoint, which needs an architecture from elsewhere."""

from pathlib import Path

from gruserve.checkpoints.discovery import tf_prefix
from gruserve.conversion.frameworks import Framework, require
from gruserve.conversion.graph.saved import Era
from gruserve.conversion.importers.keras.documents import reading
from gruserve.conversion.importers.keras.era import KERAS_3, SOME_TF_KERAS
from gruserve.conversion.importers.keras.stored import Stored, Weights


def read_tf_checkpoint(source: Path) -> Stored:
    require(Framework.TENSORFLOW, f"{source} is a TensorFlow checkpoint; reading it")
    with reading(source):
        return Stored("TensorFlow checkpoint", None, *read_variables(tf_prefix(source)), needs_tensorflow=True)


def read_variables(prefix: Path, saved_model: Path | None = None) -> tuple[Weights, Era | None]:
    from gruserve.conversion.importers.tensorflow.named_variables import NamedVariables
    from gruserve.conversion.importers.tensorflow.variables import GRAPH_KEY, Reader, Variables
    from gruserve.conversion.importers.tensorflow.word_tables import WordTables

    if GRAPH_KEY not in (reader := Reader(prefix)).shapes:
        return NamedVariables(reader), None
    variables = Variables(reader, WordTables(saved_model) if saved_model else None)
    return variables, KERAS_3 if variables.by_keras_3 else SOME_TF_KERAS
