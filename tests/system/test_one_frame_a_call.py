"""A request in the shape of one call of the source is one frame, at every door."""

import json
import shutil
import struct

import numpy as np
import pytest

import gruserve
from gruserve.cli import main
from tests.support.running import Case
from tests.support.servers import assert_close, serving

CASE = Case("tf213-stateful-flat-frame")
[X], [Y] = CASE.golden("x"), CASE.golden("y")
INPUT, OUTPUT = "input_5", "dense_2"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return gruserve.convert_checkpoint(CASE.source, tmp_path_factory.mktemp("models") / "flat").folder


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


def infer(server, x, **parameters):
    tensor = {"name": INPUT, "datatype": "FP32", "shape": list(x.shape), "data": x.ravel().tolist()}
    [output] = server.ok("POST", "/v2/models/flat/infer", {"inputs": [tensor], "parameters": parameters})["outputs"]
    return np.reshape(output["data"], output["shape"])


def predict_in_binary(server, x):
    header = json.dumps({"model": "flat", "inputs": {INPUT: x.shape}}).encode()
    body = struct.pack("<I", len(header)) + header + x.tobytes()
    reply = server.post("/predict", body, {"Content-Type": "application/octet-stream"}).body
    end = 4 + struct.unpack_from("<I", reply)[0]
    return np.frombuffer(reply[end:], "float32").reshape(json.loads(reply[4:end])["outputs"][OUTPUT])


@pytest.mark.parametrize("frames", [0, slice(1), slice(None)], ids=["no time axis", "one frame", "many frames"])
def test_a_prediction_is_answered_in_the_shape_that_it_came_in(server, bundle, frames):
    x = np.ascontiguousarray(X[:, frames])
    for y in (
        gruserve.load(bundle).predict(x).output,
        gruserve.load(bundle).predict(list(x)).output,
        server.ok("POST", "/predict", {"model": "flat", "inputs": x.tolist()})["outputs"][OUTPUT],
        predict_in_binary(server, x),
        predict_in_binary(server, x),
        server.ok("POST", "/v1/models/flat:predict", {"instances": x.tolist()})["predictions"],
        server.ok("POST", "/v1/models/flat:predict", {"inputs": x.tolist()})["outputs"],
        infer(server, x),
    ):
        assert np.shape(y) == Y[:, frames].shape
        assert_close(y, Y[:, frames])


def test_a_step_may_be_a_bare_frame(server, bundle):
    stream, session = gruserve.load(bundle).stream(), server.ok("POST", "/sessions", {"model": "flat"})["id"]
    for number, (x, y) in enumerate(zip(X[0], Y[0], strict=True)):
        assert_close(stream.step(x).output, [y])
        assert_close(server.ok("POST", f"/sessions/{session}/steps", {"inputs": x.tolist()})["outputs"][OUTPUT], [y])
        assert_close(infer(server, x[None], sequence_id=1, sequence_start=number == 0), [y])


def test_bare_frames_carry_the_state_that_the_caller_keeps(bundle):
    model, state = gruserve.load(bundle), None
    for frame in range(X.shape[1]):
        result = model.predict(X[:, frame], state=state, return_state=True)
        state = result.state
        assert_close(result.output, Y[:, frame])


def test_a_bare_frame_has_its_names_its_scaler_and_its_label(tmp_path):
    (tmp_path / "model.toml").write_text(
        '[input]\nfeatures = ["a", "b", "c"]\nscaler = {mean = 10, std = 2}\n[output]\nlabels = ["low", "high"]\n'
    )
    model = gruserve.load(gruserve.convert_checkpoint(shutil.copy(CASE.source, tmp_path), tmp_path / "bundle").folder)
    result = model.predict([dict(zip("abc", row, strict=True)) for row in (X[:, 0] * 2 + 10).tolist()])
    assert_close(result.output, Y[:, 0])
    assert result.label == [["low", "high"][place] for place in Y[:, 0].argmax(-1)]


def test_the_rows_of_a_table_are_calls_in_a_row(bundle, tmp_path):
    np.savetxt(tmp_path / "in.csv", X[0], delimiter=",", header="a,b,c", comments="")
    main(["predict", str(bundle), str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")])
    assert_close(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, -2:], Y[0])
