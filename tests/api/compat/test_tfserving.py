import base64

import numpy as np
import pytest

from gruserve.bundle import Signature, Tensor
from tests.support import zoo as models
from tests.support.servers import assert_close, serving

X = models.frames(2, 4)
WANTED = np.stack([models.gru(row) for row in X])


@pytest.mark.parametrize("path", ["gru", "gru/versions/1"])
@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"instances": X}, "predictions"),
        ({"instances": [{"x": row} for row in X], "signature_name": "serving_default"}, "predictions"),
        ({"inputs": X}, "outputs"),
        ({"inputs": {"x": X}}, "outputs"),
    ],
)
def test_both_forms_are_answered_in_kind_with_a_single_output_unnamed(server, path, body, key):
    reply = server.ok("POST", f"/v1/models/{path}:predict", body)
    assert list(reply) == [key]
    assert_close(reply[key], WANTED)


def test_a_large_request_is_answered(server):
    reply = server.ok("POST", "/v1/models/gru:predict", {"instances": np.tile(X, (1, 1000, 1))})
    assert_close(np.array(reply["predictions"])[:, :4], WANTED)


def test_several_outputs_go_by_name_and_text_may_be_base64(server):
    inputs = {"ids": ["good film", {"b64": base64.b64encode(b"bad bad").decode()}], "gain": [[1, 1], [2, 3]]}
    outputs = server.ok("POST", "/v1/models/words:predict", {"inputs": inputs})["outputs"]
    for name, wanted in zip(["sums", "last"], models.tokens([[1, 3], [2, 2]], inputs["gain"]), strict=True):
        assert_close(outputs[name], wanted)


def test_several_outputs_in_row_form_give_an_object_for_each_instance(tmp_path):
    outputs = tuple(Tensor(name, "float32", ("batch", "time", 3)) for name in ("same", "negated"))
    signature = Signature((models.SEQUENCE,), outputs, why_not_streaming="it has no state")
    graph = (
        "(float[B, T, 3] x) => (float[B, T, 3] same, float[B, T, 3] negated) { same = Identity(x) negated = Neg(x) }"
    )
    models.write(tmp_path / "two", signature, graph, lambda x: [x, -x], X)
    with serving(tmp_path / "two") as server:
        reply = server.ok("POST", "/v1/models/two:predict", {"instances": [[[1, 2, 3]], [[4, 5, 6]] * 2]})
    assert reply["predictions"] == [
        {"same": [[1, 2, 3]], "negated": [[-1, -2, -3]]},
        {"same": [[4, 5, 6]] * 2, "negated": [[-4, -5, -6]] * 2},
    ]


def test_labels_stand_beside_the_predictions(server):
    reply = server.ok("POST", "/v1/models/sensors:predict", {"instances": X * models.SPREAD + models.CENTER})
    assert reply["labels"] == {"y": np.array(list("nesw"))[WANTED.argmax(-1)].tolist()}


def test_status_and_metadata_have_tf_servings_form(server):
    available = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.ok("GET", "/v1/models/gru") == {"model_version_status": [available]}
    reply = server.ok("GET", "/v1/models/tokens/versions/1/metadata")
    assert reply["model_spec"] == {"name": "tokens", "signature_name": "", "version": "1"}
    inputs = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "2", "name": ""}], "unknown_rank": False}
    assert inputs["gain"] == {"dtype": "DT_DOUBLE", "tensor_shape": shape, "name": "gain:0"}
    assert inputs["ids"]["dtype"] == "DT_INT32"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("nothing", {"instances": X}, 404, "nothing"),
        ("gru/versions/2", {"instances": X}, 404, "no version '2'"),
        ("gru", {}, 400, "either"),
        ("gru", [], 400, "object"),
        ("gru", b"{", 400, "JSON"),
        ("gru", {"instances": X, "inputs": X}, 400, "not both"),
        ("gru", {"instances": []}, 400, "no rows"),
        ("gru", {"instances": X * np.nan}, 400, "finite"),
        ("gru", {"instances": [{"x": X[0]}, {"z": X[1]}]}, 400, "instance 1, input 'z' is unexpected"),
        ("gru", {"instances": [{"z": X[0]}]}, 400, "input 'z' is unexpected"),
        ("sensors", {"instances": [{"z": X[0]}]}, 400, "input 'z' is unexpected"),
        ("sensors", {"inputs": {"z": X}}, 400, "input 'z' is unexpected"),
        ("gru", {"instances": X, "signature_name": "other"}, 400, "signature"),
        ("tokens", {"instances": [{"ids": [1], "gain": [1, 1]}]}, 400, "batch axis"),
    ],
)
def test_errors_have_tf_servings_form(server, path, body, status, cause):
    reply = server.post(f"/v1/models/{path}:predict", body)
    assert reply.status == status
    assert cause in reply.body["error"]
