"""Saves a Keras model in each container, as a user would."""

import zipfile

import numpy as np

from gruserve.conversion.importers.request import Request


def randomise(model, seed=0):
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            values = random.normal(0, 0.4, weight.shape)
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    return model


def save(model, container, folder, **options):
    import tensorflow as tf

    architecture = None
    match container:
        case "h5" | "keras":
            model.save(source := folder / f"model.{container}")
        case "unzipped":
            model.save(folder / "model.keras")
            zipfile.ZipFile(folder / "model.keras").extractall(source := folder / "unzipped")
        case "saved_model":
            model.save(source := folder / "saved", save_traces=False)
        case "weights":
            model.save_weights(source := folder / "model.weights.h5")
        case "old_weights":
            model.save_weights(source := folder / "old.h5")
        case "shards":
            model.save_weights(source := folder / "model.weights.json", max_shard_size=600 / 2**30)
        case "checkpoint":
            tf.train.Checkpoint(net=model, step=tf.Variable(7)).save(str(folder / "run" / "ckpt"))
            source = folder / "run"
    if container in ("weights", "old_weights", "shards", "checkpoint") and "architecture" not in options:
        (architecture := folder / "architecture.json").write_text(model.to_json())
    return Request(source, **{"architecture": architecture} | options)
