"""Each how-to's own code blocks, run in their order on a model that its framework has just made."""

import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import MinMaxScaler

from tests.support import bundles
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
    rows = [f"{hour},{p},roof,{t},{h}\n" for hour, (t, h, p) in enumerate(readings)]
    Path("readings.csv").write_text("hour,pressure,station,temperature,humidity\n" + "".join(reversed(rows)))

    def degrees(window):
        scaled = model.layers[1](model.layers[0](scaler.transform(window)[None].astype("float32")))
        return scaler.inverse_transform(np.tile(scaled, 3))[0, :1]

    names, replies = follow("how-to-forecast.md", "forecast", model=model, scaler=scaler, readings=readings)
    assert_close(names["forecast"], degrees(readings[-24:]))
    assert_close(*replies[1]["outputs"].values(), degrees([[21.5, 60, 1009]]))
    frames = list(readings)
    for _ in range(6):
        frames.append([*degrees(frames[-24:]), 70, 1005])
    assert_close(names["six_hours"], np.array(frames)[-6:, 0])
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

    names, _ = follow("how-to-stream-audio.md", "keywords", model=model, microphones=microphones)
    assert_close([np.concatenate([result.output for result in own]) for own in names["results"]], scores)
    heard = [label for result in names["results"][0] for label in result.label]
    assert heard == [["silence", "speech", "wake"][index] for index in scores[0].argmax(1)]


def next_token_model(count):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.gru = torch.nn.Embedding(count, 6), torch.nn.GRU(6, 8, batch_first=True)
            self.fc = torch.nn.Linear(8, count, bias=False)

        def forward(self, x):
            return self.fc(self.gru(self.table(x))[0][:, -1])

    torch.manual_seed(0)
    model = Net()
    return {"model": model, "example": torch.zeros(2, 5).long()}, lambda ids: model(torch.tensor([ids]))[0]


@pytest.mark.torch
def test_generating_text(follow):
    letters = " abcdefghijklmnopqrstuvwxyz."
    given, scores = next_token_model(len(letters))

    def written_on(text):
        for _ in range(10):
            text += letters[scores([letters.index(letter) for letter in text]).argmax()]
        return text[-10:]

    names, [reply] = follow("how-to-generate-text.md", "unused", **given)
    assert names["first"] == written_on("once upon")
    assert names["second"] == written_on(f"once upon{names['first']} and")
    assert len(reply["text"][0]) == 40 or reply["text"][0].endswith(".")


@pytest.mark.torch
def test_recommending(follow):
    items = [f"sku-{number}" for number in range(300)]
    given, scores = next_token_model(len(items))
    names, _ = follow("how-to-recommend.md", "unused", items=items, **given)
    assert names["best"] == [items[index] for index in scores([17, 4]).topk(5).indices]


def test_moving_in(follow):
    for number in 1, 2:
        Path(f"repo/fc/{number}").mkdir(parents=True)
        Path(f"repo/fc/{number}/model.onnx").write_bytes(bundles.graph(number))
    config = 'sequence_batching { state [{ input_name: "h" output_name: "h_next" }] }'
    Path("repo/fc/config.pbtxt").write_text(config)
    x = bundles.frames(1, 5)
    names, (listed, first) = follow("moving-in.md", "unused", chunks=[x[:, :3], x[:, 3:]])
    assert listed["versions"] == ["1", "2"]
    assert_close(first["predictions"], bundles.evaluate(1, np.array([[[0.5, 1, 2]]])))
    assert_close(names["y"], bundles.evaluate(2, x)[:, 3:])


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
