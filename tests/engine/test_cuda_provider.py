"""The calls that onnxruntime's real CUDA provider makes, on stand-ins for NVIDIA's libraries. No number means anything.

They run under the stand-in, with STAND_IN_GPUS=2, as in .ci/run.
"""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gruserve import convert_checkpoint
from gruserve.conversion.importers.onnx.layers import describe_layers
from gruserve.engine import batches
from gruserve.engine.device import CUDA_PROVIDER, choose_device, open_session
from gruserve.engine.model import load_model
from gruserve.errors import BadInput
from tests.conversion.graphs import graph
from tests.support.bundles import frames, write_bundle
from tests.support.cuda import stand_in, write_cudnn_gru
from tests.support.paths import ROOT
from tests.support.running import Case
from tests.support.servers import PATIENCE_S, serving, serving_apart

pytestmark = [
    pytest.mark.skipif(not stand_in(), reason="the CUDA stand-in is not in use"),
    pytest.mark.filterwarnings("ignore:invalid value"),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("gruserve.engine.probes.difference", lambda got, expected: 0)
    return lambda folder, device="cuda": load_model("model", folder, choose_device(device))


@pytest.fixture
def calls_of(tmp_path):
    def calls_of(action):
        (file := tmp_path / "calls").write_text("")
        stand_in().stand_in_trace(bytes(file))
        try:
            with ThreadPoolExecutor(1) as new_thread:
                new_thread.submit(action).result()
        finally:
            stand_in().stand_in_trace(None)
        return file.read_text().splitlines()

    return calls_of


@pytest.fixture
def large(tmp_path, load):
    write_cudnn_gru(tmp_path / "model.h5", 3, 1024)
    return load(convert_checkpoint(tmp_path / "model.h5", tmp_path / "bundle").folder)


def predict(model, rows, length):
    feeds = {model.signature.takes[0]: frames(rows, length)} | model.zero_state(rows)
    return batches.run_alone(model, batches.Batch(feeds, rows, length))


def test_a_model_that_changes_its_length_and_does_not_stream_loads(bundle_of, load):
    assert set(load(bundle_of(Case("tf23-graph-ops-layout"))).placement.values()) == {"cuda:0"}


def test_a_step_copies_once_each_way_stays_on_its_gpu_and_never_waits_for_the_whole_device(tmp_path, load, calls_of):
    model = load(write_bundle(tmp_path / "tiny"), "cuda:1")
    calls = calls_of(lambda: predict(model, 4, 1))
    assert [call.split()[1] for call in calls if call.startswith("cudaMemcpy ")] == ["H2D", "D2H"]
    assert not [call for call in calls if "dev=0" in call or "cudaDeviceSynchronize" in call]
    after_the_run = calls[calls.index("cudnnRNNForward") : -1]
    assert any(call.startswith("cudaStreamSynchronize s=0x") for call in after_the_run)


def test_a_large_prediction_is_a_few_calls_and_its_memory_is_given_back(large, calls_of):
    live_bytes = ctypes.c_size_t.in_dll(stand_in(), "stand_in_live_bytes")
    before = live_bytes.value
    calls = calls_of(lambda: predict(large, 256, 100))
    assert 1 <= calls.count("cudnnRNNForward") <= 8
    assert sum(int(call.split()[1]) for call in calls if call.startswith("cudaMalloc ")) > 50e6
    assert not [call for call in calls if "gil=1" in call]
    predict(large, 1, 1)
    assert live_bytes.value - before < 10e6


def test_an_id_outside_its_table_never_reaches_the_device(load, calls_of):
    model = load(ROOT / "tests/system/release/stored/bundle-1-ids")

    def send_one():
        with pytest.raises(BadInput, match="outside its table"):
            model.run({"mixed": np.full((1, 2, 3), 9, "float32")} | model.zero_state(1))

    assert (model.device, calls_of(send_one)) == ("cuda:0", [])


@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [
        ("RNN", 1, ""),
        ("RNN", 1, ', activations=["Relu"]'),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset=1"),
        ("GRU", 3, ', linear_before_reset=1, activations=["HardSigmoid","Tanh"]'),
        ("LSTM", 4, ', direction="reverse"'),
        ("LSTM", 4, ", input_forget=1"),
        ("LSTM", 4, ", clip=1.0"),
    ],
)
def test_inspect_says_of_cudnn_what_the_provider_does(op, gates, settings):
    weights = {"W": (1, 4 * gates, 3), "R": (1, 4 * gates, 4)}
    model = graph("float[T,N,3] x", "float[T,1,N,4] y", f"y = {op}<hidden_size=4{settings}>(x, W, R)", **weights)
    (part,) = open_session(model.SerializeToString(), choose_device("cuda")).get_provider_graph_assignment_info()
    assert (describe_layers(model.graph, {})[0].why_not_cudnn is None) == (part.ep_name == CUDA_PROVIDER)


def test_a_lost_gpu_ends_the_server_with_its_sessions_saved_and_its_log_all_json(tmp_path):
    bundle, log, fault = write_bundle(tmp_path / "gru", tolerance=1e38), tmp_path / "log", tmp_path / "fault"
    options = "--state-dir", tmp_path / "state", "--device", "cuda"
    with serving_apart(bundle, *options, log=log, env={"STAND_IN_FAULT_FILE": str(fault)}) as server:
        session = server.session()
        server.step(session, frames()[0])
        fault.touch()
        assert server.post(f"{session}/steps", {"inputs": frames()[0]}).problem == (503, "overloaded")
        assert server.process.wait(PATIENCE_S) == 1
    messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
    assert any("cuda:0 has failed for good: CUDA failure 700" in message for message in messages)
    with serving(bundle, state_dir=tmp_path / "state", idle_timeout=1e9) as again:
        assert again.step(session, frames()[0])["step"] == 1
