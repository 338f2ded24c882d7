"""`gruserve.export`, from the script that trained a model."""

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

import gruserve
from tests.conversion.graphs import random
from tests.support.servers import assert_close

X = random(3, 9, 3)
KEYWORDS = {"features": ["a", "b", "c"], "labels": ["low", "high"], "window": 4}
SCALER = StandardScaler().fit(random(50, 3) * 9 + 5)


def assert_serves_with_its_keywords(folder, run):
    model, raw = gruserve.load(folder), X * 9 + 5
    scaled = SCALER.transform(raw.reshape(-1, 3)).reshape(X.shape).astype("float32")
    result = model.predict([[dict(zip("abc", frame, strict=True)) for frame in row] for row in raw.tolist()])
    assert_close(result.output, run(scaled))
    assert result.label == [["low", "high"][place] for place in run(scaled).argmax(1)]
    assert_close(model.stream().step(raw[0]).output, run(scaled[:1, -4:])[0])


def net():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.fc = torch.nn.GRU(3, 4, batch_first=True), torch.nn.Linear(4, 2)
            self.norm, self.drop = torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5)

        def forward(self, x):
            self.last = self.gru(x)[0][:, -1]
            return self.fc(self.drop(self.norm(self.last)))

    return Net()


@pytest.mark.torch
def test_a_module_is_exported_in_mid_training_and_left_as_it_was(tmp_path):
    import torch

    model = net()
    model(torch.tensor(X)).sum().backward()
    model.norm.eval()
    last, weights = model.last, {name: x.clone() for name, x in model.state_dict().items()}
    gradient, generator, threads = model.fc.weight.grad.clone(), torch.get_rng_state(), torch.get_num_threads()

    report = gruserve.export(model, torch.tensor(X), tmp_path / "bundle", scaler=SCALER, **KEYWORDS)

    assert (model.training, model.drop.training, model.norm.training) == (True, True, False)
    assert model.last is last and torch.equal(model.fc.weight.grad, gradient) and model.fc.weight.requires_grad
    assert all(torch.equal(x, weights[name]) for name, x in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator) and torch.get_num_threads() == threads
    model(torch.tensor(X)).sum().backward()
    assert_serves_with_its_keywords(report.folder, lambda x: model.eval()(torch.tensor(x)).detach().numpy())


@pytest.mark.torch
def test_the_version_follows_the_weights(tmp_path):
    model = net()
    first, again = (gruserve.export(model, X, tmp_path / "bundle").version for _ in range(2))
    model.fc.bias.data += 1
    assert first == again != gruserve.export(model, X, tmp_path / "bundle").version


@pytest.mark.torch
@pytest.mark.parametrize(
    ("example", "keywords", "message"),
    [
        (X[..., :2], {}, "on its example failed"),
        (X, {"features": ["a", "b"]}, "features"),
        (X, {"scaler": StandardScaler()}, "fit"),
        (X, {"labels": ["a", "b", "c"]}, "labels"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, example, keywords, message):
    with pytest.raises(gruserve.Refusal, match=message):
        gruserve.export(net(), example, tmp_path / "bundle", **keywords)
    assert not list(tmp_path.iterdir())


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(gruserve.Refusal, match=r"not a str.*convert_checkpoint"):
        gruserve.export("model.pt", None, tmp_path / "bundle")


@pytest.mark.tensorflow
@pytest.mark.parametrize("kind", ["stock", "own layer", "Lambda", "subclassed"])
def test_a_keras_model_is_exported(keras, tmp_path, kind):
    class Doubled(keras.layers.Layer):
        def call(self, x):
            return x * 2

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru, self.dense = keras.layers.GRU(4), keras.layers.Dense(2)

        def call(self, x):
            return self.dense(self.gru(x))

    extra = {"own layer": [Doubled()], "Lambda": [keras.layers.Lambda(lambda x: x * 2)]}.get(kind, [])
    stack = keras.Sequential([keras.Input((None, 3)), *extra, keras.layers.GRU(4), keras.layers.Dense(2)])
    model = Own() if kind == "subclassed" else stack
    before = np.asarray(model(X))
    report = gruserve.export(model, X, tmp_path / "bundle", scaler=SCALER, **KEYWORDS)
    assert np.array_equal(model(X), before)
    assert_serves_with_its_keywords(report.folder, lambda x: np.asarray(model(x)))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("is_logit", "given", "warns"), [(True, {}, True), (True, {"threshold": 0}, False), (False, {}, False)]
)
def test_two_labels_on_a_logit_get_a_warning_unless_there_is_a_threshold(tmp_path, is_logit, given, warns):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.fc = torch.nn.GRU(3, 4, batch_first=True), torch.nn.Linear(4, 1)

        def forward(self, x):
            y = self.fc(self.gru(x)[0][:, -1])
            return y if is_logit else y.sigmoid()

    report = gruserve.export(Net(), torch.zeros(2, 5, 3), tmp_path / "out", labels=["no", "yes"], **given)
    assert any("is a logit" in warning for warning in report.warnings) == warns
