"""Each how-to's own code blocks, run in their order on a model that its framework has just made."""

import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import MinMaxScaler

from tests.support.manual import follow_page
from tests.support.servers import assert_close


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def follow(page, folder, **names):
        (tmp_path / folder).mkdir()
        return follow_page(f"docs/{page}", **names)

    return follow


def sequential(shape, *layers):
    import keras

    model, rng = keras.Sequential([keras.Input(shape), *layers]), np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.4, weight.shape) for weight in model.get_weights()])
    return model


def read_table(name):
    return list(csv.reader(Path(name).read_text().splitlines()))[1:]


@pytest.mark.tensorflow
def test_forecasting_from_sensor_readings(follow):
    from keras import layers

    readings = np.random.default_rng(0).normal([15, 70, 1000], [8, 15, 6], (30, 3))
    scaler, model = MinMaxScaler().fit(readings), sequential((24, 3), layers.GRU(5), layers.Dense(1))
    rows = [f"{p},roof,{t},{h}\n" for t, h, p in readings]
    Path("readings.csv").write_text("pressure,station,temperature,humidity\n" + "".join(rows))

    def degrees(window):
        scaled = model.layers[1](model.layers[0](scaler.transform(window)[None].astype("float32")))
        return scaler.inverse_transform(np.tile(scaled, 3))[0, :1]

    names, replies = follow("how-to-forecast.md", "forecast", model=model, scaler=scaler, readings=readings)
    assert_close(names["forecast"], degrees(readings[-24:]))
    assert_close(*replies[1]["outputs"].values(), degrees([[21.5, 60, 1009]]))
    table = read_table("forecasts.csv")
    assert len(table) == 30
    assert_close([float(table[26][2])], degrees(readings[3:27]))


@pytest.mark.tensorflow
def test_classifying_text(follow):
    from keras import layers
    from tf_keras.preprocessing.sequence import pad_sequences
    from tf_keras.preprocessing.text import Tokenizer

    texts = ["What a wonderful film!", "Dull, and far too long.", "a long film, " * 4 + "and a wonderful CAFÉ", "Eh?"]
    tokenizer = Tokenizer(num_words=9, oov_token="<unknown>")
    tokenizer.fit_on_texts(texts[:3])
    model = sequential((12,), layers.Embedding(9, 4), layers.GRU(5), layers.Dense(3, "softmax"))
    Path("reviews.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in texts), "utf-8")
    scores = np.asarray(model(pad_sequences(tokenizer.texts_to_sequences(texts), maxlen=12, padding="post")))
    labels = [["negative", "neutral", "positive"][index] for index in scores.argmax(1)]

    names, [reply] = follow("how-to-classify-text.md", "reviews", model=model, tokenizer=tokenizer, texts=texts)
    assert_close(names["scores"], scores)
    assert_close(*reply["outputs"].values(), scores[:2])
    table = read_table("labelled.csv")
    assert_close(np.array([row[3:] for row in table], float), scores)
    assert names["labels"] == [row[2] for row in table] == labels
    assert list(reply["labels"].values()) == [labels[:2]]


@pytest.mark.tensorflow
def test_streaming_audio_features(follow):
    from keras import layers

    stack = layers.Conv1D(6, 3, padding="causal"), layers.GRU(5, return_sequences=True), layers.Dense(3, "softmax")
    model = sequential((None, 13), *stack)
    recordings = np.random.default_rng(0).normal(size=(3, 20, 13)).astype("float32")
    microphones, scores = [np.split(one, [1, 3, 10]) for one in recordings], np.asarray(model(recordings))

    names, _ = follow("how-to-stream-audio.md", "keywords", model=model, chunks=microphones[0], microphones=microphones)
    assert_close(np.concatenate(names["scores"]), scores[0])
    assert names["heard"] == [["silence", "speech", "wake"][index] for index in scores[0].argmax(1)]
    assert_close([np.concatenate(pieces) for pieces in names["all_scores"]], scores)


@pytest.mark.torch
def test_serving_a_pytorch_model(follow):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.fc = torch.nn.GRU(3, 5, batch_first=True), torch.nn.Linear(5, 3)

        def forward(self, x):
            return self.fc(self.gru(x)[0][:, -1])

    model, scaler = Net(), MinMaxScaler().fit(np.random.default_rng(0).normal([0, 10, 0], 1, (30, 3)))
    _, [reply] = follow("how-to-serve-pytorch.md", "unused", model=model, example=torch.zeros(2, 5, 3), scaler=scaler)
    scores = model(torch.tensor(scaler.transform([[0.1, 9.7, 0.4], [0.3, 9.9, 0.2]])).float()[None]).detach()
    assert_close(reply["outputs"]["output"], scores)
    assert reply["labels"]["output"] == [["rest", "walk", "run"][scores.argmax()]]
