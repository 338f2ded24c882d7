"""`input.missing` and `input.other_keys`, at every door."""

import csv
import json
import struct

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton

import gruserve
from gruserve.cli import main
from gruserve.client import Client
from tests.processing.building import processing
from tests.support import bundles
from tests.support import zoo as models
from tests.support.servers import assert_close, read_reply, serving, stream_message, stream_replies, to_json

X = models.frames(1, 6)[0] * 2 + 5
X[[1, 2, 4, 4, 4], [0, 0, 0, 1, 2]] = np.nan
NULLS = [[None if np.isnan(value) else value for value in row] for row in X.tolist()]
INPUT = '[input]\nfeatures = ["a", "b", "c"]\nscaler = {mean = 5, std = 2}\n'
TOML = {
    "previous": INPUT + 'missing = "previous"\nother_keys = ["ts"]',
    "number": INPUT + "missing = 4\nother_keys = true",
    "list": INPUT + "missing = [1, 2.5, 3]",
    "strict": INPUT,
}
FILLED = {
    "previous": pd.DataFrame(X).ffill().to_numpy(),
    "number": np.where(np.isnan(X), 4, X),
    "list": np.where(np.isnan(X), [1, 2.5, 3], X),
}


def wanted(model, frames=slice(None)):
    return models.gru((FILLED[model][frames] - 5) / 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, scratch = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("toml")
    for seed, (name, text) in enumerate(TOML.items()):
        around = processing(scratch, text, bundles.SIGNATURE)
        bundles.write_bundle(folder / name, processing=around, version=bundles.version(seed))
    return folder


@pytest.fixture(scope="module")
def server(folder, store):
    with serving(folder, **store) as running:
        yield running


@pytest.mark.parametrize("model", FILLED)
def test_gaps_are_filled_within_a_call_and_across_steps(server, model):
    assert_close(server.predict(model, [NULLS])["outputs"]["y"][0], wanted(model))
    as_lists, by_name, binary, streamed = (server.session(model) for _ in range(4))
    with server.socket(binary + "/stream") as socket, server.socket("/stream") as stream:
        for number, (frame, y) in enumerate(zip(NULLS, wanted(model), strict=True)):
            assert_close(server.step(as_lists, [frame])["outputs"]["y"][0], y)
            assert_close(server.step(by_name, [dict(zip("abc", frame, strict=True))])["outputs"]["y"][0], y)
            socket.send(X[number].tobytes())
            assert_close(read_reply(socket.recv())[1][0], y)
            stream.send(stream_message([(streamed, number, X[number].tobytes())]))
            assert_close(read_reply(stream_replies(stream.recv())[0])[1][0], y)


@pytest.mark.parametrize("model", FILLED)
def test_a_window_keeps_what_was_filled_in(server, model):
    session = server.session(model, window=2)
    for number, frame in enumerate(NULLS):
        y = server.step(session, [frame])["outputs"]["y"]
        assert_close(y, wanted(model, slice(max(0, number - 1), number + 1)))


@pytest.mark.parametrize("model", FILLED)
def test_the_other_doors_fill_them_alike(server, folder, tmp_path, model):
    assert_close(gruserve.load(folder / model, device="cpu").predict(X[None]).output[0], wanted(model))
    with Client(f"http://127.0.0.1:{server.port}") as client:
        assert_close(client.predict(X[None], model=model).output[0], wanted(model))
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        tensor = triton.InferInput("x", [1, 6, 3], "FP32").set_data_from_numpy(X[None])
        assert_close(client.infer(model, [tensor]).as_numpy("y")[0], wanted(model))
    reply = server.ok("POST", f"/v1/models/{model}:predict", {"instances": [NULLS]})
    assert_close(reply["predictions"][0], wanted(model))
    pd.DataFrame(X, columns=list("abc")).to_csv(tmp_path / "in.csv")
    assert main(["predict", str(folder / model), str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")]) == 0
    assert_close(np.array(list(csv.reader((tmp_path / "out.csv").open()))[1:], float)[:, 1:], wanted(model))


def test_a_stream_that_starts_with_a_gap_is_refused_and_harms_no_other(server):
    early, fine = server.session("previous"), server.session("previous")
    with server.socket("/stream") as stream:
        stream.send(stream_message([(early, 0, X[1].tobytes()), (fine, 0, X[0].tobytes())]))
        refusal, answer = stream_replies(stream.recv())
    assert refusal == "bad_input"
    assert_close(read_reply(answer)[1], wanted("previous")[:1])
    server.ok("POST", fine + "/reset")
    assert "no previous one" in server.post(fine + "/steps", {"inputs": NULLS[1:2]}).body["detail"]


def test_the_last_value_travels_with_the_state(server):
    first = server.predict("previous", [NULLS[:2]], return_state=True)
    rest = server.predict("previous", [NULLS[2:]], state=first["state"], version=first["version"])
    assert_close(rest["outputs"]["y"][0], wanted("previous")[2:])


def test_by_default_a_gap_is_refused_with_the_way_out(server, folder, tmp_path, capsys):
    assert "input.missing" in server.post("/predict", {"model": "strict", "inputs": [NULLS]}).body["detail"]
    session = server.session("strict")
    for frame in NULLS[1], dict(zip("abc", NULLS[1], strict=True)):
        assert "input.missing" in server.post(session + "/steps", {"inputs": [frame]}).body["detail"]
    with server.socket(session + "/stream") as socket:
        socket.send(X[1].tobytes())
        assert "input.missing" in json.loads(socket.recv())["detail"]
    (tmp_path / "in.csv").write_text("a,b,c\n1,,3\n")
    assert main(["predict", str(folder / "strict"), str(tmp_path / "in.csv")]) == 2
    assert "input.missing" in capsys.readouterr().err


def test_infinity_is_no_gap(server):
    with server.socket(server.session("number") + "/stream") as socket:
        socket.send(struct.pack("<3f", np.inf, 1, 1))
        assert json.loads(socket.recv())["code"] == "bad_input"


@pytest.mark.parametrize(
    ("model", "key", "is_taken"),
    [("previous", "ts", True), ("previous", "site", False), ("number", "site", True), ("list", "ts", False)],
)
def test_keys_beside_the_features_are_taken_only_if_allowed(server, model, key, is_taken):
    frame = dict(zip("abc", NULLS[0], strict=True)) | {key: "2024-05-01"}
    reply = server.post(server.session(model) + "/steps", to_json({"inputs": [frame]}).encode())
    if is_taken:
        assert_close(reply.body["outputs"]["y"], wanted(model)[:1])
    else:
        assert key in reply.body["detail"] and "other_keys" in reply.body["detail"]
