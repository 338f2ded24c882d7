"""Processing from the text of a model.toml."""

from gruserve.bundle import Signature, Tensor
from gruserve.processing.build import build_processing
from gruserve.processing.model_toml import read_model_toml
from gruserve.processing.processor import Processor


def signature(x=("batch", "time", 3), y=("batch", 1), dtype="float32", **details):
    return Signature((Tensor("x", dtype, x, **details),), (Tensor("y", "float32", y),))


SENSORS = signature()
WORDS = signature(("batch", "time"), dtype="int32", vocabulary=1000)


def processing(folder, text, model=SENSORS):
    (folder / "model.toml").write_text(text, encoding="utf-8")
    return build_processing(read_model_toml(folder / "model.h5"), model)


def processor(folder, text, model=SENSORS):
    return Processor(model, processing(folder, text, model))
