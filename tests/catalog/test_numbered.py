"""Models laid out as for Triton, TensorFlow Serving and MLflow, and pruning what they leave behind."""

import os
import shutil

import numpy as np
import pytest

from gruserve.catalog.catalog import Catalog
from gruserve.checkpoints.discovery import find_models
from gruserve.cli import main
from tests.conversion.graphs import GRU, graph, random, run_onnx
from tests.support import zoo as models
from tests.support.bundles import version, write_bundle
from tests.support.running import Case
from tests.support.servers import assert_close, eventually, serving, serving_apart

X = models.frames(1, 4)
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 4, 3], "data": X.ravel().tolist()}
CONFIG = """
name: "fc" platform: "onnxruntime_onnx" max_batch_size: 0
input [{ name: "x" data_type: TYPE_FP32 dims: [1, 1, 3] }]
output [{ name: "y", data_type: TYPE_FP32, dims: [1, 1, 1, 4], label_filename: "labels.txt" }]
instance_group [{ count: 2 kind: KIND_CPU }, { count: 1 }]
parameters: { key: "a" value: { string_value: "b" } }
sequence_batching {
  oldest { max_candidate_sequences: 4 }
  state [{ input_name: "h" output_name: "h2" data_type: TYPE_FP32 dims: [1, 1, 4]
           initial_state: { data_type: TYPE_FP32 dims: [1, 1, 4] zero_data: true name: "zeros" } }]
}
"""


def seed_of(server, path="/predict", **fields):
    """Of the weights that answer."""
    body = {"inputs": [TENSOR]} if "/v2/" in path else {"inputs": X} | fields
    outputs = server.ok("POST", path, body)["outputs"]
    y = outputs[0]["data"] if "/v2/" in path else outputs["y"] if path == "/predict" else outputs
    return next(seed for seed in range(4) if np.allclose(np.ravel(y), models.gru(X[0], seed).ravel(), atol=1e-4))


def test_the_highest_number_takes_new_work_and_a_given_one_holds(tmp_path):
    repo, high = tmp_path / "repo", 1700000000
    write_bundle(repo / "fc" / "1", seed=1)
    with serving(repo) as server:
        session = server.session("fc")
        write_bundle(repo / "fc" / str(high), seed=2)
        eventually(lambda: seed_of(server) == 2)
        assert [(m["name"], m["number"], m["numbers"]) for m in server.ok("GET", "/models")] == [
            ("fc", high, [1, high])
        ]
        assert_close(server.step(session, X[0])["outputs"]["y"], models.gru(X[0], 1))
    with serving(repo) as server:
        for number, seed in (1, 1), (high, 2):
            assert seed_of(server, version=number) == seed_of(server, version=str(number)) == seed
            assert seed_of(server, f"/v1/models/fc/versions/{number}:predict") == seed
            assert seed_of(server, f"/v2/models/fc/versions/{number}/infer") == seed
        assert server.post("/v2/models/fc/infer", {"inputs": [TENSOR]}).body["model_version"] == str(high)
        assert server.ok("GET", "/v2/models/fc")["versions"] == ["1", str(high)]
        assert server.post("/v2/models/fc/versions/2/infer", {"inputs": [TENSOR]}).status == 404

        def step(path, **flags):
            return server.post(
                f"/v2/models/fc{path}/infer", {"inputs": [TENSOR], "parameters": {"sequence_id": 1} | flags}
            )

        step("", sequence_start=True)
        assert step("/versions/1").status == 409
        shutil.rmtree(repo / "fc" / str(high))
        eventually(lambda: seed_of(server) == 1)
        assert step(f"/versions/{high}").body["model_version"] == step("").body["model_version"] == str(high)
        assert server.post(f"/v1/models/fc/versions/{high}:predict", {"inputs": X}).status == 404


def test_a_broken_highest_number_is_reported_and_the_next_is_served(tmp_path):
    write_bundle(tmp_path / "fc" / "0001", seed=1)
    (write_bundle(tmp_path / "fc" / "2", seed=2) / "model.onnx").write_bytes(b"broken")
    with serving(tmp_path / "fc") as server:
        [listed] = server.ok("GET", "/models")
        assert (listed["name"], listed["number"], seed_of(server)) == ("fc", 1, 1) and "damaged" in listed["error"]
        assert server.metric('gruserve_model_error{model="fc"}') == 1


def test_tritons_pairs_of_state_are_taken_and_the_rest_gets_a_warning(tmp_path):
    model = graph(
        "float[1,1,3] x, float[1,1,4] h", "float[1,1,1,4] y, float[1,1,4] h2", f"y, h2 = {GRU}(x, W, R, B, , h)"
    )
    (tmp_path / "fc" / "1").mkdir(parents=True)
    (tmp_path / "fc" / "1" / "model.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "fc" / "config.pbtxt").write_text(CONFIG)
    h = np.zeros((1, 1, 4), "float32")
    with serving(tmp_path) as server:
        assert [each for each in server.ok("GET", "/models/fc")["warnings"] if "label_filename" in each]
        for number, x in enumerate(random(3, 1, 1, 3)):
            y, h = run_onnx(model, x, h)
            body = {"inputs": [TENSOR | {"shape": x.shape, "data": x.ravel()}]}
            body["parameters"] = {"sequence_id": 5, "sequence_start": number == 0}
            [output] = server.ok("POST", "/v2/models/fc/infer", body)["outputs"]
            assert_close(np.reshape(output["data"], output["shape"]), y)


@pytest.mark.parametrize("place", ["data/model.keras", "model.onnx"])
def test_an_mlflow_folder_is_one_model(tmp_path, place):
    folder = tmp_path / "deep" / "forecast"
    for name in (place, "extra_files/other.h5"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Case("keras316-no-bias").source, folder / name)
    (folder / "MLmodel").write_text("flavors: {}")
    assert find_models(folder) == find_models(folder.parent) == {"forecast": folder / place}


def test_pruning_leaves_what_models_and_sessions_need(tmp_path, capsys):
    kept, state = tmp_path / "bundles", tmp_path / "state"

    def left(*flags):
        assert main(["prune", "--bundle-dir", str(kept), *flags]) == 0
        return {seed for seed in range(4) if (kept / version(seed)).exists()}

    write_bundle(tmp_path / "m", seed=0)
    Catalog([tmp_path / "m"], bundle_dir=kept).load()  # It holds no lease, as a server of the first release.
    for seed in (1, 2, 3):
        write_bundle(tmp_path / "m", seed=seed)
        with serving(tmp_path / "m", bundle_dir=kept, state_dir=state) as server:
            if seed == 2:
                session = server.session("m")
    for seed in (1, 3):
        os.utime(kept / ".leases" / version(seed), (1, 1))
    assert left("--dry-run", "--grace", "0") == {0, 1, 2, 3} and capsys.readouterr().out.count("would remove") == 2
    assert left() == {0, 2, 3}
    with serving(tmp_path / "m", bundle_dir=kept, state_dir=state) as server:
        assert_close(server.step(session, X[0])["outputs"]["y"], models.gru(X[0], 2))


def test_a_scrape_counts_all_workers_by_model(zoo, tmp_path, redis_server):
    with serving_apart(zoo / "gru", "--workers", 2, "--store", redis_server.url, log=tmp_path / "log") as server:
        eventually(lambda: (tmp_path / "log").read_text().count("serving model") == 3)
        session = server.session()
        for _ in range(40):
            server.predict("gru", X)
            server.step(session, X[0])
        names = [f'gruserve_model_requests_total{{kind="{kind}",model="gru"' for kind in ("step", "prediction")]
        names.append('gruserve_requests_total{route="/predict",status="200"}')
        eventually(lambda: list(map(server.metric, names)) == [40] * 3)
        assert all(list(map(server.metric, names)) == [40] * 3 for _ in range(10))
        assert server.metric("gruserve_model_info") == 1
        server.ok("DELETE", session)
