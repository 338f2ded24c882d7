import gzip
import json
import random

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support import zoo as models
from tests.support.servers import assert_close, serving

X = models.frames(2, 9)
WANTED = np.stack([models.gru(row) for row in X])
GAIN = np.array([[2.0, -1.0]])


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def refused(status, cause, call, *arguments, **options):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        call(*arguments, **options)
    assert caught.value.status() == str(status)


def test_the_server_and_its_models_describe_themselves(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("gru", "1")
    assert not client.is_model_ready("gru", "2") and not client.is_model_ready("nothing")
    assert "sequence" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("gru")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1, 3]}]
    assert client.get_model_config("gru")["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 4]}]
    assert client.get_model_config("tokens")["max_batch_size"] == 0
    assert {"name": "gru", "version": "1", "state": "READY"} in client.get_model_repository_index()
    refused(404, "not served", client.unload_model, "gru")


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
def test_inference_gives_the_models_numbers(client, binary_in, binary_out):
    outputs = None if binary_out is None else [triton.InferRequestedOutput("y", binary_out)]
    result = client.infer("gru", tensors(binary_in, x=X), "1", outputs, request_id="mine")
    assert_close(result.as_numpy("y"), WANTED)
    assert result.get_response()["id"] == "mine"
    assert ("data" in result.get_output("y")) == (binary_out is False)


@pytest.mark.parametrize(("binary", "compression"), [(True, "gzip"), (False, "deflate")])
def test_a_large_compressed_request_is_answered(client, binary, compression):
    x = np.tile(X, (1, 1500, 1))
    y = client.infer("gru", tensors(binary, x=x), request_compression_algorithm=compression).as_numpy("y")
    assert y.shape == (2, 13_500, 4)
    assert_close(y[:, :9], WANTED)


@pytest.mark.parametrize("binary", [True, False])
def test_text_raw_values_and_class_labels_work(client, binary):
    result = client.infer("words", tensors(binary, ids=np.array([["Good film!"]], object), gain=GAIN))
    assert_close(result.as_numpy("last"), models.tokens([[1, 3]], GAIN)[1])
    wanted = [triton.InferRequestedOutput("y", binary, class_count=2)]
    best = client.infer("sensors", tensors(binary, x=X * models.SPREAD + models.CENTER), outputs=wanted).as_numpy("y")
    score, index, label = (best[0, -1, 0].decode() if binary else best[0, -1, 0]).split(":")
    assert (best.shape, int(index), label) == ((2, 9, 2), WANTED[0, -1].argmax(), "nesw"[int(index)])
    assert_close(float(score), WANTED[0, -1].max() * 2 + 10)


def test_interleaved_sequences_equal_one_long_call_and_end(client):
    ids, found = [7, "any text / at all"], [[], []]
    for start in range(0, 9, 3):
        for row, sequence in enumerate(ids):
            flags = {"sequence_id": sequence, "sequence_start": start == 0, "sequence_end": start == 6}
            found[row].append(client.infer("gru", tensors(x=X[[row], start : start + 3]), **flags).as_numpy("y")[0])
    assert_close([np.concatenate(pieces) for pieces in found], WANTED)
    refused(404, "has not started, or has ended", client.infer, "gru", tensors(x=X[:1]), sequence_id=7)


def test_retries_bad_steps_and_second_starts_leave_a_sequence_unharmed(client):
    def send(x, step=None, **flags):
        parameters = None if step is None else {"step": step}
        return client.infer("gru", tensors(x=x), sequence_id=8, parameters=parameters, **flags).as_numpy("y")

    refused(400, "finite", send, X[:1] * np.nan, sequence_start=True)
    for _ in range(2):
        assert_close(send(X[:1, :2], 0, sequence_start=True), WANTED[:1, :2])
    for _ in range(2):
        assert_close(send(X[:1, 2:4], 1), WANTED[:1, 2:4])
    refused(409, "second start", send, X[:1], sequence_start=True)
    refused(409, "expects step 2", send, X[:1], 5)
    refused(400, "finite", send, X[:1] * np.inf, sequence_end=True)
    refused(400, "no frames", send, X[:1, :0])
    refused(400, "batch of 1", send, X)
    refused(400, "no output 'z'", send, X[:1], outputs=[triton.InferRequestedOutput("z")])
    assert_close(send(X[:1, 4:], sequence_end=True), WANTED[:1, 4:])


def test_static_inputs_may_come_again_but_not_change(client):
    ids = np.array([[1, 4, 2]], "int32")
    client.infer("tokens", tensors(ids=ids[:, :1], gain=GAIN), sequence_id=8, sequence_start=True)
    client.infer("tokens", tensors(ids=ids[:, 1:2], gain=GAIN), sequence_id=8)
    refused(400, "must stay", client.infer, "tokens", tensors(ids=ids, gain=GAIN * 2), sequence_id=8)
    result = client.infer("tokens", tensors(ids=ids[:, 2:]), sequence_id=8, sequence_end=True)
    assert_close(result.as_numpy("sums"), models.tokens(ids, GAIN)[0][2:])


def test_a_sequence_of_a_model_that_looks_ahead_needs_a_window(client):
    start = {"sequence_id": 9, "sequence_start": True}
    refused(400, "future frames", client.infer, "ahead", tensors(x=X[:1]), **start)
    assert client.infer("ahead", tensors(x=X[:1, :1]), parameters={"window": 4}, **start).as_numpy("y") is None
    assert_close(client.infer("ahead", tensors(x=X[:1, 1:]), sequence_id=9).as_numpy("y"), models.ahead(X[:1, -4:])[0])


def test_keys_and_limits_hold(zoo):
    with (
        serving(zoo / "gru", api_keys=["a", "b"], max_body_bytes=10_000, max_sessions=1) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
    ):
        a, b = ({"headers": {"Authorization": f"Bearer {key}"}} for key in "ab")
        assert client.is_server_ready()
        refused(401, "API key", client.infer, "gru", tensors(x=X))
        client.infer("gru", tensors(x=X[:1]), sequence_id=1, sequence_start=True, **a)
        refused(404, "not started", client.infer, "gru", tensors(x=X[:1]), sequence_id=1, **b)
        refused(429, "session", client.infer, "gru", tensors(x=X[:1]), sequence_id=2, sequence_start=True, **a)
        zeros = tensors(x=np.zeros((1, 10**5, 3), "float32"))
        refused(413, "limit", client.infer, "gru", zeros, request_compression_algorithm="gzip", **a)


ONE = {"name": "x", "datatype": "FP32", "shape": [1, 1, 3], "data": [1, 2, 3]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": [1, "2", 3]}, "a string"),
        ({"data": [1, True, 3]}, "true or false"),
        ({"data": [1, 2]}, "shape"),
        ({"data": [1, 2, 1e39]}, "fit float32"),
        ({"data": None}, "either"),
        ({"data": None, "parameters": {"binary_data_size": 12}}, "states 12 bytes"),
        ({"shape": [1, 3]}, "shape"),
        ({"shape": [1, -1, 3]}, "shape"),
        ({"datatype": "FP8"}, "datatype"),
        ({"name": "z"}, "'z'"),
    ],
)
def test_a_wrong_tensor_gets_400_with_the_cause(server, changes, cause):
    reply = server.post("/v2/models/gru/infer", {"inputs": [ONE | changes]})
    assert (reply.status, reply.body["code"]) == (400, "bad_input")
    assert cause in reply.body["error"]


def test_data_may_be_nested_and_a_cut_gzip_body_is_refused(server):
    body = json.dumps({"inputs": [ONE | {"data": X[:1, :1].tolist()}]}).encode()
    assert_close(server.ok("POST", "/v2/models/gru/infer", body)["outputs"][0]["data"], WANTED[0, 0])
    assert server.post("/v2/models/gru/infer", gzip.compress(body)[:-4], {"Content-Encoding": "gzip"}).status == 400


def test_a_damaged_binary_request_gets_an_answer_or_a_refusal(server):
    arrays = tensors(ids=np.array([["good film"]], object), gain=GAIN)
    flags = {"sequence_id": 3, "sequence_start": True, "sequence_end": True}
    whole, size = triton.InferenceServerClient.generate_request_body(arrays, **flags)
    chance, statuses = random.Random(0), set()
    for _ in range(200):
        body = bytearray(whole)
        body[chance.randrange(len(body))] = chance.choice(b'0129-[]{}",\xff\0e')
        headers = {"Inference-Header-Content-Length": size + chance.choice([0] * 9 + [-1, 1, 999])}
        statuses.add(server.post("/v2/models/words/infer", bytes(body), headers).status)
    assert {200, 400} <= statuses <= {200, 400, 404, 409}
