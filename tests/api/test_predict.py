import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gruserve.engine import batches
from gruserve.engine.model import Model
from tests.support import zoo
from tests.support.servers import assert_close, to_json
from tests.support.zoo import frames, gru

BINARY = {"Content-Type": "application/octet-stream"}
# Any origin sends a request through FastAPI, rather than the direct path.
THROUGH_THE_APP = {"Origin": "http://localhost", "Host": "localhost"}
ROW = [[0.5, 1, -2]]


def binary_body(header, *arrays):
    text = json.dumps(header).encode()
    return struct.pack("<I", len(text)) + text + b"".join(array.tobytes() for array in arrays)


def split_binary(body):
    end = 4 + struct.unpack_from("<I", body)[0]
    return json.loads(body[4:end]), np.frombuffer(body, "<f4", offset=end)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 99))
def test_rows_of_any_lengths_give_what_the_source_gives_each_alone(server, lengths, seed):
    rows = [frames(1, length, seed + index)[0] for index, length in enumerate(lengths)]
    reply = server.predict("gru", rows, return_state=True)
    for row, output, state in zip(rows, reply["outputs"]["y"], reply["state"]["h"], strict=True):
        assert_close(output, gru(row))
        assert_close(state, gru(row)[-1])


@pytest.mark.parametrize("headers", [{}, THROUGH_THE_APP, {"Connection": "close"}])
def test_every_way_in_gives_the_same_reply(server, headers):
    x = frames()
    reply = server.post("/predict", {"model": "gru", "inputs": {"x": x}}, headers).body
    assert list(reply) == ["model", "version", "outputs"]
    assert_close(reply["outputs"]["y"], [gru(row) for row in x])


def test_the_caller_carries_the_state(server):
    x = frames(2, 7)
    first = server.predict("gru", [x[0, :2], x[1, :4]], return_state=True)
    second = server.predict("gru", [x[0, 2:], x[1, 4:]], state=first["state"], version=first["version"])
    assert "state" not in second
    for row, start, end in zip(x, first["outputs"]["y"], second["outputs"]["y"], strict=True):
        assert_close(start + end, gru(row))


def test_rows_that_are_out_of_phase_get_their_own_frames(server):
    x = frames(2, 9)
    first = server.predict("strided", [x[0, :1], x[1, :4]], return_state=True)
    second = server.predict("strided", [x[0, 1:4], x[1, 4:7]], state=first["state"], version=first["version"])
    assert first["outputs"]["y"][0] == []
    assert_close(second["outputs"]["y"][0], x[0, 2:3])
    assert_close(second["outputs"]["y"][1], x[1, 4:7:2])


def test_tensors_keep_the_layout_order_and_precision_of_the_source(server):
    ids, gain = np.array([[1, 2, 4], [0, 3, 3]]), np.array([[1 + 1e-12, 2], [3, 4]])
    outputs = server.predict("tokens", {"gain": gain, "ids": ids.astype(float)})["outputs"]
    assert list(outputs) == ["sums", "last"]
    for got, wanted in zip(outputs.values(), zoo.tokens(ids, gain), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-14)


def test_a_model_without_a_batch_axis_runs_as_given(server):
    x, keep = frames()[0], np.array([True, False, True, True, False])
    assert_close(server.predict("alone", {"x": x, "keep": keep})["outputs"]["y"], zoo.alone(x, keep)[0])


def test_processing_take_raw_values_by_name_and_give_labels(server):
    scaled = frames(1).astype(float)
    rows = [[dict(zip("abc", frame, strict=True)) for frame in scaled[0] * zoo.SPREAD + zoo.CENTER]]
    reply = server.predict("sensors", rows)
    assert_close(reply["outputs"]["y"], [gru(scaled[0]) * 2 + 10])
    assert reply["labels"] == {"y": [["nesw"[index] for index in gru(scaled[0]).argmax(1)]]}


def test_text_is_tokenised(server):
    reply = server.predict("words", {"ids": ["Good film!", "bad bad"], "gain": np.ones((2, 2))})
    assert_close(reply["outputs"]["last"], zoo.tokens(np.array([[1, 3], [2, 2]]), np.ones((2, 2)))[1])


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        ("gru", [[[1, 2]]], ["'x'", "[batch, time, 3]", "[1, 1, 2]"]),
        ("gru", ROW, ["'x'", "[batch, time, 3]", "[1, 3]"]),
        ("gru", [[[1, 2, 3], [1, 2]]], ["'x'", "a list of 2 at [0, 1]"]),
        ("gru", [[[1, 2, [3]]]], ["'x'", "a list at [0, 0, 2]"]),
        ("gru", [], ["'x'", "no rows"]),
        ("gru", [[]], ["'x'", "no frames"]),
        ("gru", [ROW, []], ["'x'", "row 1", "no frames"]),
        ("gru", [[[4, None, 3]]], ["'x'", "null"]),
        ("gru", [[[4, "1.5", 3]]], ["'x'", "a string"]),
        ("gru", [[[4, True, 3]]], ["'x'", "true or false"]),
        ("gru", [[[4, float("nan"), 3]]], ["'x'", "nan"]),
        ("gru", [[[4, float("-inf"), 3]]], ["'x'", "-inf"]),
        ("gru", [[[4, 1e39, 3]]], ["'x'", "float32", "1e+39"]),
        ("gru", [[[4, 10**400, 3]]], ["'x'", "float32"]),
        ("gru", "text", ["'x'", "a string"]),
        ("gru", {"z": [ROW]}, ["'z'", "'x'"]),
        ("gru", None, ["'x'", "missing"]),
        ("ahead", [ROW], ["'x'", "at least 2 frames"]),
        ("tokens", [[1]], ["ids", "gain"]),
        ("tokens", {"ids": [[5]], "gain": [[1, 1]]}, ["'ids'", "0 to 4", "has 5"]),
        ("tokens", {"ids": [[-1]], "gain": [[1, 1]]}, ["'ids'", "has -1"]),
        ("tokens", {"ids": [[1.5]], "gain": [[1, 1]]}, ["'ids'", "whole", "1.5"]),
        ("tokens", {"ids": [[2**32 + 1]], "gain": [[1, 1]]}, ["'ids'", "int32"]),
        ("tokens", {"ids": [[1], [1]], "gain": [[1, 1]]}, ["same number of rows"]),
        ("tokens", {"ids": [[1], [1, 2]], "gain": [[1, 1]] * 2}, ["'sums'", "different lengths"]),
        ("alone", {"x": ROW, "keep": [True, False]}, ["'keep'", "equally long"]),
        ("alone", {"x": ROW, "keep": [1]}, ["'keep'", "true or false"]),
    ],
)
def test_bad_input_is_refused_with_the_tensor_and_the_fault(server, model, inputs, words):
    reply = server.post("/predict", {"model": model, "inputs": inputs})
    assert reply.problem == (422, "bad_input")
    assert [word for word in words if word not in reply.body["detail"]] == [], reply.body["detail"]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (b'{"inputs": [', (422, "bad_input")),
        (b"\xff\xfe\xfd", (422, "bad_input")),
        (b"[1]", (422, "bad_input")),
        (b'{"model": "gru", "inputs": {"\\ud800": 1}}', (422, "bad_input")),
        (b'{"\\ud800": 1}', (422, "bad_input")),
        (b'{"model": "gru", "inputs": ' + b"[" * 50 + b"]" * 50 + b"}", (413, "too_large")),
        (b"[" * 100_000, (413, "too_large")),
        ({"model": "gru", "inputs": [ROW], "retrun_state": True}, (422, "bad_input")),
        ({"model": 3, "inputs": [ROW]}, (422, "bad_input")),
        ({"model": "absent", "inputs": [ROW]}, (404, "unknown_model")),
        ({"inputs": [ROW]}, (404, "unknown_model")),
        ({"model": "gru", "version": "0" * 16, "inputs": [ROW]}, (409, "version_mismatch")),
        ({"model": "gru", "version": "../gru", "inputs": [ROW]}, (409, "version_mismatch")),
        ({"model": "gru", "inputs": [ROW], "state": {"h": [[0] * 4]}}, (422, "bad_input")),
        ({"model": "ahead", "inputs": [ROW * 2], "return_state": True}, (422, "not_streamable")),
        ({"model": "ahead", "inputs": [[[3e38] * 3] * 2]}, (422, "non_finite_result")),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_request_gets_its_code(server, body, problem):
    assert server.post("/predict", body).problem == problem


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read(server, encoding):
    body = to_json({"model": "gru", "inputs": [ROW]}).encode(encoding)
    assert_close(server.ok("POST", "/predict", body)["outputs"]["y"], [gru(ROW)])


def test_a_request_that_fails_in_the_graph_does_not_harm_its_batch(server):
    model = server.context.catalog.current("picky")
    read = server.context.service.versions.codec(model).read_request
    queued = [read({"ids": [[token]], "gain": [[1, 1]]})[0] for token in (1, 99, 3)]
    first, second, third = batches.run_together(model, queued)
    assert isinstance(second, Exception)
    assert_close([first.outputs["last"][0], third.outputs["last"][0]], zoo.TABLE[[1, 3]])


def test_concurrent_requests_good_and_bad_each_get_their_own_answer(server):
    def ask(seed):
        x = frames(1 + seed % 2, 2 + seed % 3, seed)
        if seed % 5 == 0:
            x[0, 0, 0] = np.nan
        return x, server.post("/predict", {"model": "gru", "inputs": x})

    with ThreadPoolExecutor(16) as pool:
        for seed, (x, reply) in enumerate(pool.map(ask, range(100))):
            if seed % 5 == 0:
                assert reply.status == 422
            else:
                assert_close(reply.body["outputs"]["y"], [gru(row) for row in x])


@pytest.mark.parametrize("model", ["gru", "strided", "ahead", "tokens"])
def test_long_work_is_sliced_without_changing_its_answer(server, monkeypatch, model):
    runs = []
    run = Model.run
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: rows * frames * self.costs.slice_s / 10)
    monkeypatch.setattr(Model, "run", lambda self, feeds: runs.append(1) or run(self, feeds))
    x = frames(70, 11)
    ids, gain = np.arange(770).reshape(70, 11) % 5, x[:, 0, :2].astype(float)
    inputs, wanted = {
        "gru": (x, [[gru(row) for row in x]]),
        "strided": (x, zoo.strided(x)),
        "ahead": (x, zoo.ahead(x)),
        "tokens": ({"ids": ids, "gain": gain}, zoo.tokens(ids, gain)),
    }[model]
    for got, expected in zip(server.predict(model, inputs)["outputs"].values(), wanted, strict=True):
        assert_close(got, expected)
    assert len(runs) >= 4


def test_a_large_body_is_parsed_aside_with_the_same_checks(server):
    x = frames(2, 8000)
    outputs = server.predict("ahead", [x[0], x[1, :5]])["outputs"]["y"]
    assert_close(outputs[0], zoo.ahead(x)[0][0])
    assert_close(outputs[1], zoo.ahead(x[:, :5])[0][1])
    x[1, 7000, 2] = np.nan
    reply = server.post("/predict", {"model": "gru", "inputs": x})
    assert reply.problem == (422, "bad_input")
    assert "[1, 7000, 2]" in reply.body["detail"]


@pytest.mark.parametrize("length", [6, 30_000])
def test_a_binary_body_carries_tensors_and_state(server, length):
    x, h = frames(2, length), frames(2, 4)[:, :, 0].copy()
    version = server.ok("GET", "/models/gru")["version"]
    header = {"model": "gru", "version": version, "inputs": x.shape, "state": {"h": h.shape}, "return_state": True}
    header, values = split_binary(server.post("/predict", binary_body(header, x, h), BINARY).body)
    assert header == {"model": "gru", "version": version, "outputs": {"y": [2, length, 4]}, "state": {"h": [2, 4]}}
    y = values[:-8].reshape(2, length, 4)
    assert_close(y[1, :6], gru(x[1, :6], h=h[1:]))
    assert_close(y[1, -1], gru(x[1, -300:], h=h[1:])[-1])
    assert_close(values[-8:].reshape(2, 4), y[:, -1])


def test_binary_bodies_with_the_same_header_are_each_read_and_checked(server):
    header = {"model": "gru", "inputs": [1, 5, 3]}
    for seed in range(3):
        x = frames(1, 5, seed)
        assert_close(split_binary(server.post("/predict", binary_body(header, x), BINARY).body)[1], gru(x[0]).ravel())
        for bad in x * np.nan, x[:, :4]:
            assert server.post("/predict", binary_body(header, bad), BINARY).problem == (422, "bad_input")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"model": "gru"}',
        binary_body({"model": "gru", "inputs": [1, 2, 3]}, frames(1, 1)),
        binary_body({"model": "gru", "inputs": [1, 2, 3]}, frames(1, 3)),
        binary_body({"model": "gru", "inputs": [1, 3, 2]}, frames(1, 2)),
        binary_body({"model": "gru", "inputs": [1, 0, 3]}),
        binary_body({"model": "gru", "inputs": [-1, -1, 3]}, frames(1, 1)),
        binary_body({"model": "gru", "inputs": [1, 1, 3]}, frames(1, 1) * np.nan),
    ],
    ids=range(8),
)
def test_a_bad_binary_body_is_refused(server, body):
    assert server.post("/predict", body, BINARY).problem == (422, "bad_input")
