"""Trains the demo character model on a text, and writes opticks.keras and its model.toml beside this file.

pip install ".[tensorflow]" && python models/train_opticks.py Isaac.Newton-Opticks.txt
"""

import json
import re
import string
import sys
from pathlib import Path

import keras
import numpy as np

HERE = Path(__file__).parent
CHARACTERS = " " + string.ascii_letters + string.digits + ".,;:?!'()-"
LENGTH = 96
UNITS = 160
EPOCHS = 8
HELD_OUT_EVERY = 20

MODEL_TOML = f"""\
[input]
vocabulary = {json.dumps(CHARACTERS)}

[generate]
temperature = 0.6
"""


def read_pieces(file: Path) -> np.ndarray:
    """[pieces, LENGTH + 1] ids, of the text as one line."""
    known = (each for each in file.read_text("utf-8") if each in CHARACTERS or each.isspace())
    ids = np.array([CHARACTERS.index(each) for each in re.sub(r"\s+", " ", "".join(known))], "int32")
    return ids[: len(ids) - len(ids) % (LENGTH + 1)].reshape(-1, LENGTH + 1)


def build() -> keras.Model:
    text = keras.Input((None,), dtype="int32", name="text")
    embedded = keras.layers.Embedding(len(CHARACTERS), 24, name="embedding")(text)
    memory = keras.layers.GRU(UNITS, return_sequences=True, name="gru")(embedded)
    return keras.Model(text, keras.layers.Dense(len(CHARACTERS), name="next")(memory), name="opticks")


def main() -> None:
    keras.utils.set_random_seed(0)
    pieces = read_pieces(Path(sys.argv[1]))
    train, test = np.delete(pieces, np.s_[::HELD_OUT_EVERY], 0), pieces[::HELD_OUT_EVERY]
    trainee, batch_size = build(), 32
    rate = keras.optimizers.schedules.CosineDecay(0.012, EPOCHS * -(-len(train) // batch_size))
    trainee.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    trainee.fit(train[:, :-1], train[:, 1:], batch_size=batch_size, epochs=EPOCHS, verbose=2)
    # A model that was never compiled is saved without the optimizer's slots.
    model = build()
    model.set_weights(trainee.get_weights())
    model.save(HERE / "opticks.keras")
    (HERE / "opticks.model.toml").write_text(MODEL_TOML)
    shares = (np.bincount(train.ravel(), minlength=len(CHARACTERS)) + 1) / train.size
    bits = trainee.evaluate(test[:, :-1], test[:, 1:], verbose=0) / np.log(2)
    by_frequency = -np.log2(shares[test[:, 1:]]).mean()
    print(f"{test[:, 1:].size} held-out characters: {bits:.2f} bits each; {by_frequency:.2f} by their frequency")


if __name__ == "__main__":
    main()
