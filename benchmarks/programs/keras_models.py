"""Keras's part: `write FOLDER` saves the benchmark's models, and `export FILE OUTPUT` is its own way to ONNX."""

import sys
from pathlib import Path

import keras
import numpy as np

SIZES = {"1x32": [32], "2x128": [128, 128], "2x512": [512, 512], "2x1024": [1024, 1024]}


def stack(frames, units: list[int], outputs: int = 8):
    for number, width in enumerate(units, 1):
        frames = keras.layers.GRU(width, return_sequences=number < len(units), bias_initializer="random_normal")(frames)
    return keras.layers.Dense(outputs, bias_initializer="random_normal", name="y")(frames)


def write(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    frames = np.load(folder / "frames.npy").reshape(-1, 32)
    for size, units in SIZES.items():
        x = keras.Input((None, 32), name="x")
        model = keras.Model(x, stack(x, units))
        model.save(folder / f"{size}.keras")
        np.savez(folder / f"{size}.npz", *model.get_weights())
        # The same model behind a table of all the frames, so that a token stands for one.
        tokens = keras.Input((None,), dtype="int32", name="x")
        looking_up = keras.Model(tokens, stack(keras.layers.Embedding(*frames.shape)(tokens), units))
        looking_up.set_weights([frames, *model.get_weights()])
        looking_up.save(folder / f"{size}-tokens.keras")
    for classes in 96, 50_000:
        tokens, table = keras.Input((None,), dtype="int32", name="x"), frames[:classes]
        model = keras.Model(tokens, stack(keras.layers.Embedding(*table.shape)(tokens), SIZES["2x128"], classes))
        model.set_weights([table, *model.get_weights()[1:]])
        model.save(folder / f"2x128-{classes}.keras")
        np.savez(folder / f"2x128-{classes}.npz", *model.get_weights()[1:])
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    model = keras.Model(tokens, stack(keras.layers.Embedding(400_000, 128)(tokens), [128]))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)  # As after training: its slots make the file three times as large.
    model.save(folder / "embedding.keras")


def export(file: str, output: str) -> None:
    model = keras.saving.load_model(file)
    model(np.zeros((1, 2, 32), "float32"))  # Keras exports only a model that has been called.
    model.export(output, format="onnx", input_signature=[keras.InputSpec("float32", (None, None, 32), name="x")])


if __name__ == "__main__":
    write(Path(sys.argv[2])) if sys.argv[1] == "write" else export(*sys.argv[2:])
