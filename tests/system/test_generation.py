"""`generate` and `top` at every door. Expected values come from the loop, written in PyTorch or Keras."""

import csv
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gruserve
from gruserve.cli import main
from gruserve.client import Client
from gruserve.engine.top import top_of
from gruserve.generation import generator
from gruserve.generation.sampling import Sampler, Sampling
from tests.support.servers import assert_close, eventually, serving, to_json

pytestmark = pytest.mark.torch
LETTERS, ITEMS = "abcdefg ", [f"item {number}" for number in range(8)]
MEAN, STD = np.array([15.0, 70, 1000]), np.array([8.0, 15, 6])
READINGS = np.random.default_rng(0).normal(MEAN, STD, (5, 3))
KNOWN = [{"a": 10 + hour, "c": 990} for hour in range(20)]


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    """Each module by name, and under "folder", their bundles."""
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, first, gives, last=lambda y: y, both_ways=False):
            super().__init__()
            self.first, self.gru = first, nn.GRU(6, 12, batch_first=True, bidirectional=both_ways)
            self.fc, self.last = nn.Linear(12 * (1 + both_ways), gives), last

        def forward(self, x):
            return self.last(self.fc(self.gru(self.first(x))[0]))

    torch.manual_seed(3)
    ids, values, folder = torch.zeros(2, 5).long(), torch.zeros(2, 5, 3), tmp_path_factory.mktemp("models")
    sensors = {"features": ["a", "b", "c"], "scaler": {"mean": MEAN, "std": STD}, "output_scaler": {"columns": ["b"]}}
    made = {
        "letters": (Net(nn.Embedding(8, 6), 8), ids, {"vocabulary": LETTERS}),
        "items": (
            Net(nn.Embedding(8, 6), 8, lambda y: y[:, -1].softmax(1)),
            ids,
            {"vocabulary": ITEMS, "labels": ITEMS},
        ),
        "unclear": (Net(nn.Embedding(8, 6), 8, torch.tanh), ids, {}),
        "hot": (Net(nn.Linear(8, 6), 8), torch.zeros(2, 5, 8), {"generate": {"feedback": "one_hot"}}),
        "ahead": (Net(nn.Embedding(8, 6), 8, both_ways=True), ids, {}),
        "all": (Net(nn.Linear(3, 6), 3), values, {}),
        "sensors": (Net(nn.Linear(3, 6), 1), values, sensors),
        "windowed": (Net(nn.Linear(3, 6), 1, lambda y: y[:, -1]), values, sensors | {"window": 7}),
        "classes": (Net(nn.Embedding(8, 6), 2), ids, {}),
    }
    for name, (net, example, keywords) in made.items():
        for weight in net.parameters():
            weight.data *= 1 if example is values else 3
        gruserve.export(net.eval(), example, folder / name, **keywords)
    return {name: net for name, (net, _, _) in made.items()} | {"folder": folder}


@pytest.fixture(scope="module")
def server(nets, store):
    with serving(nets["folder"], **store) as running:
        yield running


def last_output(net, x):
    import torch

    x = torch.tensor(np.array(x))[None]
    y = net(x.float() if x.is_floating_point() else x)[0].detach().numpy()
    return y[-1] if y.ndim == 2 else y


def tokens_by_loop(net, start, frames, as_input=lambda ids: ids):
    ids = list(start)
    for _ in range(frames):
        ids.append(int(last_output(net, as_input(ids)).argmax()))
    return ids[len(start) :]


def readings_by_loop(net, start, known, window=10**6):
    frames = list(start)
    for number, entry in enumerate(known):
        seen = np.array(frames[-window:] if number else frames)
        frames.append([entry["a"], last_output(net, (seen - MEAN) / STD)[0] * STD[1] + MEAN[1], entry["c"]])
    return np.array(frames[len(start) :])


@pytest.mark.parametrize("name", ["letters", "items", "ahead"])
def test_tokens_are_those_of_the_loop_at_every_door(nets, server, name):
    rows, asked = [[1, 2, 3], [4], [5, 0, 6]], {"frames": 37}
    wanted = [tokens_by_loop(nets[name], row, 37) for row in rows]
    reply, plain = server.predict(name, rows, generate=asked), server.predict(name, rows)
    assert reply["generated"] == wanted and reply["outputs"] == plain["outputs"]
    assert gruserve.load(nets["folder"] / name).predict(rows, generate=asked).generated.tolist() == wanted
    with Client(f"http://127.0.0.1:{server.port}") as client:
        assert client.predict(rows, model=name, generate=asked).generated.tolist() == wanted
        for websocket in (False, True) if name != "ahead" else ():
            session = client.session(name, websocket=websocket)
            session.step(rows[0][:1])
            assert session.step(rows[0][1:], generate=asked).generated.tolist() == wanted[0]


def test_text_goes_in_and_comes_out_and_a_stop_is_included(nets, server):
    wanted = "".join(LETTERS[i] for i in tokens_by_loop(nets["letters"], [1, 0, 3], 20))
    assert server.predict("letters", ["bad"], generate={"frames": 20})["text"] == [wanted]
    for stop in (wanted[5], LETTERS.index(wanted[5])):
        reply = server.step(server.session("letters"), "bad", generate={"frames": 20, "stop": [stop]})
        assert reply["text"] == wanted[: wanted.index(wanted[5]) + 1]


def test_one_hot_rows_and_values_are_fed_back(nets, server):
    wanted = tokens_by_loop(nets["hot"], [1, 2], 20, lambda ids: np.eye(8)[ids])
    assert server.predict("hot", [np.eye(8)[[1, 2]]], generate={"frames": 20})["generated"] == [wanted]
    frames = list(READINGS / MEAN)
    for _ in range(20):
        frames.append(last_output(nets["all"], frames))
    assert_close(server.predict("all", [frames[:5]], generate={"frames": 20})["generated"], [frames[5:]])


@pytest.mark.parametrize(("name", "window"), [("sensors", 10**6), ("windowed", 7)])
def test_a_forecast_runs_on_with_what_is_known_and_is_kept_only_if_asked(nets, server, name, window):
    wanted, asked = readings_by_loop(nets[name], READINGS, KNOWN, window), {"frames": 20, "known": KNOWN}
    assert_close(server.predict(name, [READINGS], generate=asked)["generated"], [wanted])
    for keep, past in ((False, READINGS), (True, np.r_[READINGS, wanted])):
        session = server.session(name)
        assert_close(server.step(session, READINGS, generate=asked | {"keep": keep})["generated"], wanted)
        then = readings_by_loop(nets[name], np.r_[past, READINGS[:1]][-window:], KNOWN[:1] * 3, window)
        assert_close(server.step(session, READINGS[:1], generate={"frames": 3, "known": KNOWN[:1]})["generated"], then)


@pytest.mark.parametrize("keep", [False, True])
def test_a_retried_step_gives_the_same_frames(server, keep):
    session, asked = server.session("letters"), {"frames": 60, "temperature": 3, "keep": keep}
    messages = [{"step": number, "inputs": "ab", "generate": asked} for number in range(3)]
    with server.socket(session + "/stream") as socket:
        replies = [(socket.send(to_json(message)), json.loads(socket.recv()))[1] for message in messages * 2]
    assert replies[:3] == replies[3:] and len({reply["text"] for reply in replies}) == 3
    assert server.ok("POST", session + "/steps", messages[2]) == replies[2]
    assert server.post(session + "/steps", messages[2] | {"generate": asked | {"frames": 9}}).status == 409


def test_a_seed_gives_the_same_row_alone_or_among_other_callers(server):
    def generated(seed, rows=("abc",)):
        asked = {"frames": 100, "temperature": 1 + seed % 2, "seed": seed, "top_k": seed % 5}
        return server.predict("letters", rows, generate=asked)["text"][-1]

    alone = list(map(generated, range(12)))
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(generated, range(12))) == alone
    assert generated(3, ["g", "fed", "abc"]) == alone[3] and len(set(alone)) > 8


@pytest.mark.parametrize("name", ["letters", "items"])
@pytest.mark.parametrize("narrowing", [{}, {"top_k": 3}, {"top_p": 0.7}, {"top_k": 4, "top_p": 0.8}])
def test_samples_follow_the_models_probabilities(nets, name, narrowing):
    scores = last_output(nets[name], [1, 2]).astype(float)
    weights = np.exp((np.log(scores) if name == "items" else scores) / 2)
    order = np.argsort(-weights)[: narrowing.get("top_k")]
    kept = order[: 1 + np.searchsorted(weights[order].cumsum() / weights[order].sum(), narrowing.get("top_p", 2))]
    wanted = np.bincount(kept, weights[kept], 8) / weights[kept].sum()
    model, asked = gruserve.load(nets["folder"] / name), {"frames": 1, "temperature": 2} | narrowing
    found = np.bincount(model.predict(np.tile([1, 2], (4000, 1)), generate=asked).generated[:, 0], minlength=8) / 4000
    assert np.abs(found - wanted).max() < 0.05 and not found[wanted == 0].any()


@pytest.mark.parametrize(
    ("name", "asked", "status", "message"),
    [
        ("letters", {}, 422, '"frames"'),
        ("letters", {"frames": 10**6}, 413, "limit of 10000"),
        ("letters", {"frames": 2, "warmth": 1}, 422, "warmth"),
        ("letters", {"frames": 2, "stop": [8]}, 422, "stop has 8"),
        ("unclear", {"frames": 2, "temperature": 1}, 422, "logits or probabilities"),
        ("classes", {"frames": 2}, 422, "scores 2 classes, but 'x' takes 8 ids"),
        ("sensors", {"frames": 2}, 422, "does not predict a, c"),
        ("sensors", {"frames": 2, "known": KNOWN[:3]}, 422, "3 entries"),
        ("sensors", {"frames": 2, "known": [{"a": 1}]}, 422, "exactly a, c"),
        ("sensors", {"frames": 2, "known": [{"a": 1, "c": None}]}, 422, "null"),
        ("all", {"frames": 2, "temperature": 1}, 422, "one_hot"),
    ],
)
def test_what_cannot_be_generated_is_refused_and_not_applied(server, name, asked, status, message):
    inputs, session = READINGS if name in ("sensors", "all") else [1, 2], server.session(name)
    for path, body in (("/predict", {"model": name, "inputs": [inputs]}), (session + "/steps", {"inputs": inputs})):
        reply = server.post(path, body | {"generate": asked})
        assert reply.status == status and message in reply.body["detail"], reply.body
    assert server.ok("GET", session)["step"] == 0


@pytest.mark.parametrize("header", ["", "Origin: http://127.0.0.1\r\n"], ids=["direct", "through the app"])
@pytest.mark.parametrize("is_step", [False, True])
def test_steps_go_on_beside_a_generation_and_a_caller_that_leaves_stops_it(server, monkeypatch, header, is_step):
    bursts = []
    monkeypatch.setattr(generator, "advance", bursts.append)  # So that it never gets to its end.
    session = server.session("letters")
    body = {"inputs": "ab"} if is_step else {"model": "letters", "inputs": ["ab"]}
    text = json.dumps(body | {"generate": {"frames": 5, "keep": True}})
    head = f"POST {session + '/steps' if is_step else '/predict'} HTTP/1.1\r\nHost: 127.0.0.1\r\n{header}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
        eventually(lambda: bursts)
        assert server.step(server.session("letters"), "ab")["step"] == 0
    eventually(lambda: not server.context.service.depth)
    assert server.ok("GET", session)["step"] == 0


def test_top_gives_a_recommenders_own_ids(nets, server):
    scores = last_output(nets["items"], [3, 1])
    best, session = np.argsort(-scores)[:3], server.session("items")
    step = server.step(session, ["item 3", "item 1"], top=3, step=0)
    assert step == server.step(session, ["item 3", "item 1"], top=3, step=0)
    whole = server.predict("items", [["item 3", "item 1"]], top=3)
    in_process = gruserve.load(nets["folder"] / "items").stream().step(["item 3", "item 1"], top=3)
    for top in step["top"]["output"], {k: v[0] for k, v in whole["top"]["output"].items()}, in_process.top["output"]:
        assert list(top["indices"]) == best.tolist() and top["labels"] == [ITEMS[i] for i in best]
        assert_close(top["scores"], scores[best])
    assert step["outputs"] == {} and step["labels"] == {"output": ITEMS[best[0]]}
    assert "top" not in server.predict("items", [[3, 1]], top=8)


@pytest.mark.parametrize("width", [5, 400, 641, 2049, 50_000, 50_021])
def test_top_is_a_stable_sort(width):
    scores = np.random.default_rng(width).normal(size=(7, width)).astype("float32")
    scores[1], scores[2], scores[3], scores[4, -2:] = 0, scores[2].round(), np.arange(width), 9
    scores[5, 3:] = -np.inf
    for count in (1, 4, 20, 80, 500):
        indices, found = top_of(scores, count)
        assert np.array_equal(indices, np.argsort(-scores, axis=1, kind="stable")[:, :count])
        assert np.array_equal(found, np.take_along_axis(scores, indices, 1))


def test_the_command_generates_for_each_series(nets, tmp_path):
    def table(model, text, *flags):
        (tmp_path / "in.csv").write_text(text)
        files = nets["folder"] / model, tmp_path / "in.csv", "--output", tmp_path / "out.csv"
        assert main(["predict", *map(str, files), *flags]) == 0
        return list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))

    text = "a,b,c\n" + "".join(f"{a},{b},{c}\n" for a, b, c in READINGS)
    header, *rows = table("windowed", text, "--generate", json.dumps({"frames": 4, "known": KNOWN[:4]}))
    assert header == ["row", "ahead", "a", "b", "c"]
    assert_close(np.array(rows, float)[:, 2:], readings_by_loop(nets["windowed"], READINGS, KNOWN[:4], 7))
    written = "".join(LETTERS[i] for i in tokens_by_loop(nets["letters"], [1, 0, 3], 9))
    assert table("letters", "text\nbad\n", "--generate", "9") == [["row", "text"], ["1", written]]
    header, *rows = table("items", "text\nitem 3\nitem 1\n", "--top", "2")
    assert header[-4:] == ["output.top.1", "output.top.2", "output.score.1", "output.score.2"]
    assert rows[1][-4:-2] == [ITEMS[i] for i in np.argsort(-last_output(nets["items"], [3, 1]))[:2]]


@pytest.mark.tensorflow
def test_a_decoder_goes_on_behind_an_encoder_that_looks_ahead(tmp_path):
    import keras
    from keras import layers

    source, target = (keras.Input((None,), dtype="int32", name=name) for name in ("source", "target"))
    thought = layers.Bidirectional(layers.GRU(4))(layers.Embedding(11, 5)(source))
    decoded = layers.GRU(8, return_sequences=True)(layers.Embedding(7, 5)(target), initial_state=thought)
    model = keras.Model([source, target], layers.Dense(7, "softmax")(decoded))
    model.set_weights([np.random.default_rng(1).normal(0, 1, weight.shape) for weight in model.get_weights()])
    ids, inputs = [0], {"source": [[3, 9, 4, 1]], "target": [[0]]}
    for _ in range(9):
        ids.append(int(np.argmax(model([np.array(inputs["source"]), np.array([ids])])[0, -1])))
    served = gruserve.load(gruserve.export(model, None, tmp_path / "bundle").folder)
    for narrow in ({}, {"temperature": 1, "top_k": 1}):
        assert served.predict(inputs, generate={"frames": 9, "input": "target"} | narrow).generated.tolist() == [
            ids[1:]
        ]
    with pytest.raises(gruserve.BadInput, match=r"source.*target"):
        served.predict(inputs, generate={"frames": 9})


def test_a_tie_at_the_edge_of_top_k_keeps_the_lower_ids():
    sampler = Sampler([Sampling(1, 3, 1, False)] * 100)
    picked = sampler.pick(np.tile([0.0, 1, 0, 0, 0], (100, 1)), np.linspace(0, 0.999, 100)[:, None])
    assert set(picked) == {0, 1, 2}
