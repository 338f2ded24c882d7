"""The choice of a device and its refusals, with the driver and the CUDA provider played by stand-ins."""

import json
import logging
import os
import threading
from itertools import repeat
from types import SimpleNamespace

import onnxruntime as ort
import pytest

from gruserve import fatal
from gruserve.bundle import Layer
from gruserve.cli import main
from gruserve.engine import batches
from gruserve.engine import device as devices
from gruserve.engine.binding import BoundSession
from gruserve.engine.device import CPU, CPU_PROVIDER, CUDA_PROVIDER, Device, choose_device
from gruserve.engine.model import load_model
from gruserve.engine.runner import place_layers
from gruserve.errors import GruserveError, Refusal
from tests.support.bundles import assert_answers_as, evaluate, frames, graph, write_bundle
from tests.support.paths import ROOT
from tests.support.servers import assert_close, serving


class Machine:
    """Its sessions run on the CPU. Like real ones, they leave out a provider that fails to start, without an error."""

    def __init__(self):
        self.has_driver = self.has_libraries = True
        self.gpus, self.broken, self.status = 2, set(), 0
        self.opened, self.runs = [], []
        # What a run on the GPU takes on the machine's clock, what it does to the results, and the errors to come.
        self.now_s, self.seconds = 0.0, lambda rows, frames: 1e-4
        self.alter, self.errors = lambda feeds, results: results, iter(())

    def clock(self):
        """Timing anything, and so a run on the CPU, takes a millisecond."""
        self.now_s += 1e-3
        return self.now_s

    def bind(self, session, signature, device):
        def run(feeds):
            if error := next(self.errors, None):
                raise RuntimeError(error)
            self.runs.append(shape := feeds[signature.takes[0]].shape[:2])
            self.now_s += self.seconds(*shape) - 1e-3
            return self.alter(feeds, BoundSession(session, signature, CPU).run(feeds))

        return SimpleNamespace(run=run)

    def load_driver(self):
        if not self.has_driver:
            raise OSError("libcuda.so.1: cannot open shared object file")
        return SimpleNamespace(
            cuInit=lambda _: self.status,
            cuDeviceGetCount=lambda count: setattr(count.contents, "value", self.gpus) or 0,
            cuGetErrorName=lambda _, name: setattr(name.contents, "value", b"CUDA_ERROR_NO_DEVICE"),
        )

    def preload(self):
        if not self.has_libraries:
            print("Failed to load libcublas.so.13: cannot open shared object file")

    def session(self, file, options, providers, real=ort.InferenceSession, **switches):
        session = real(file, options, providers=[CPU_PROVIDER], **switches)
        name, settings = providers[0]
        self.opened.append((settings, switches))
        if name == CUDA_PROVIDER and self.has_libraries and int(settings["device_id"]) not in self.broken:
            session.get_providers = lambda: [CUDA_PROVIDER, CPU_PROVIDER]
        return session


@pytest.fixture
def machine(monkeypatch, caplog):
    machine = Machine()
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr(devices, "_load_driver", machine.load_driver)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(ort, "preload_dlls", machine.preload)
    monkeypatch.setattr(ort, "InferenceSession", machine.session)
    monkeypatch.setattr("gruserve.engine.runner.BoundSession", machine.bind)
    monkeypatch.setattr("gruserve.engine.costs.time", SimpleNamespace(perf_counter=machine.clock, thread_time=float))
    monkeypatch.setattr(fatal, "happened", threading.Event())
    return machine


@pytest.mark.parametrize(
    ("wanted", "chosen"), [("cpu", "cpu"), ("cuda", "cuda:0"), ("cuda:1", "cuda:1"), ("auto", "cuda:0")]
)
def test_the_chosen_device_is_announced(machine, caplog, wanted, chosen):
    assert str(choose_device(wanted)) == chosen
    assert f"running on {chosen}" in caplog.text


@pytest.mark.parametrize("wanted", ["gpu", "cuda:", "cuda:-1", "cpu:0", "cuda:0\n", ""])
def test_a_device_that_is_none_is_refused(wanted):
    with pytest.raises(Refusal, match="auto, cpu, cuda or cuda:N"):
        choose_device(wanted)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"has_driver": False}, "no NVIDIA driver"),
        ({"status": 100}, "CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"),
        ({"has_libraries": False}, r'libcublas\.so\.13.*pip install "\.\[gpu\]"'),
        ({"broken": {0, 1}}, "could not start its CUDA provider"),
    ],
)
def test_cuda_that_cannot_be_had_is_refused_and_auto_takes_the_cpu(machine, caplog, fault, cause):
    vars(machine).update(fault)
    with pytest.raises(Refusal, match=f"can't run on cuda: .*{cause}.*--device cpu"):
        choose_device("cuda")
    assert choose_device("auto") == CPU
    assert "running on cpu, since" in caplog.text


def test_an_onnxruntime_without_cuda_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU_PROVIDER])
    with pytest.raises(Refusal, match="onnxruntime-gpu"):
        choose_device("cuda")


def test_a_gpu_that_is_not_there_is_refused(machine):
    with pytest.raises(Refusal, match="sees 2 GPU"):
        choose_device("cuda:2")


def test_auto_passes_over_a_gpu_that_does_not_work(machine, caplog):
    machine.broken = {0}
    assert str(choose_device("auto")) == "cuda:1"
    assert "can't run on cuda:0" in caplog.text


def test_tf32_and_fallback_are_off(machine, tmp_path):
    load_model("tiny", write_bundle(tmp_path), choose_device("cuda"))
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    assert {(settings["use_tf32"], switches["enable_fallback"]) for settings, switches in machine.opened} == {
        ("0", False)
    }


def test_a_layer_that_stayed_on_the_cpu_is_reported(machine, tmp_path, caplog):
    model = load_model("tiny", write_bundle(tmp_path), Device(0))
    assert (model.device, model.placement) == ("cuda:0", {"gru": "cpu"})
    assert "runs gru on the CPU, not on cuda:0" in caplog.text
    assert_answers_as(model, 0)


def test_the_gpus_own_graph_is_probed_on_the_gpu(machine, tmp_path, caplog):
    bundle = write_bundle(tmp_path, cuda_graph=True)
    (bundle / "model.cuda.onnx").write_bytes(graph(1))
    with pytest.raises(Refusal, match=r"works on the CPU but not on cuda:0: .* off by .*--device cpu"):
        load_model("tiny", bundle, choose_device("cuda"))
    model = load_model("tiny", bundle, choose_device("auto"))
    assert model.device == "cpu"
    assert "it runs on the CPU" in caplog.text
    assert_answers_as(model, 0)


def test_a_layer_is_on_the_gpu_only_if_all_its_recurrence_is():
    def part(provider, name, op_type):
        return SimpleNamespace(ep_name=provider, get_nodes=lambda: [SimpleNamespace(name=name, op_type=op_type)])

    parts = [
        part(CUDA_PROVIDER, "gru/GRU", "GRU"),
        part(CPU_PROVIDER, "gru/lengths", "Gather"),
        part(CUDA_PROVIDER, "gru_1/forward", "Scan"),
        part(CPU_PROVIDER, "gru_1/backward", "GRU"),
        part(CPU_PROVIDER, "head/Shape", "Shape"),
        part(CUDA_PROVIDER, "head/MatMul", "MatMul"),
        part(CPU_PROVIDER, "rare/Mish", "Mish"),
    ]
    layers = [Layer(name, "GRU", recurrent=True) for name in ("gru", "gru_1", "nameless")]
    placement = place_layers([*layers, Layer("head", "Dense"), Layer("rare", "Activation")], parts, Device(1))
    assert placement == {"gru": "cuda:1", "gru_1": "cpu", "nameless": "cpu", "head": "cuda:1", "rare": "cpu"}


def test_work_on_a_gpu_is_cut_by_what_it_takes_there_and_not_by_its_weights(machine, tmp_path):
    machine.seconds = lambda rows, frames: 2e-4 + 3e-6 * rows + frames * (3e-5 + 1e-6 * rows)
    model = load_model("large", write_bundle(tmp_path, weight_count=3_250_000), Device(0))
    for size in (1, 1), (1024, 1), (256, 100), (1, 50_000):
        assert model.seconds(*size) == pytest.approx(machine.seconds(*size), rel=0.25)
    for x, calls in (frames(256, 100), 1), (frames(1, 20_000), 4):
        machine.runs.clear()
        result = batches.run_alone(model, batches.Batch({"x": x} | model.zero_state(len(x)), *x.shape[:2]))
        assert len(machine.runs) == calls
        assert_close(result.outputs["y"], evaluate(0, x))


@pytest.mark.parametrize(
    ("wanted", "gpu_s", "chosen"), [("auto", 1e-4, "cuda:0"), ("auto", 1e-2, "cpu"), ("cuda", 1e-2, "cuda:0")]
)
def test_auto_leaves_a_model_on_the_cpu_if_that_is_quicker(machine, tmp_path, caplog, wanted, gpu_s, chosen):
    machine.seconds = lambda rows, frames: gpu_s
    model = load_model("tiny", write_bundle(tmp_path), choose_device(wanted))
    assert model.device == chosen
    assert ("'tiny' stays on the CPU, since it is slower on cuda:0" in caplog.text) == (chosen == "cpu")
    assert_answers_as(model, 0)


def test_the_trial_pays_for_planning_at_each_new_shape(machine, tmp_path):
    machine.seconds = lambda rows, frames: 1e-4 if machine.runs[-2:-1] == [(rows, frames)] else 1e-2
    assert load_model("tiny", write_bundle(tmp_path), choose_device("auto")).device == "cpu"


def test_a_model_whose_ids_cannot_be_checked_in_time_stays_on_the_cpu(machine, monkeypatch, caplog):
    bundle = ROOT / "tests/system/release/stored/bundle-1-ids"
    assert load_model("ids", bundle, Device(0)).device == "cuda:0"
    monkeypatch.setattr("gruserve.engine.lookups.RECURRENT_OPS", {"Cast"})
    assert load_model("ids", bundle, Device(0)).device == "cpu"
    assert "would not refuse ids that are out of range" in caplog.text


@pytest.mark.parametrize(("failing_runs", "code"), [(1, "internal"), (2, "overloaded")])
def test_only_an_error_that_lasts_stops_the_server(machine, tmp_path, caplog, failing_runs, code):
    model = load_model("tiny", write_bundle(tmp_path), Device(0))
    machine.errors = iter(["CUDA failure 700: an illegal memory access was encountered"] * failing_runs)
    with pytest.raises(GruserveError) as caught:
        assert_answers_as(model, 0)
    assert (caught.value.code, fatal.happened.is_set()) == (code, failing_runs == 2)
    assert "illegal memory access" in caplog.text + str(caught.value)


def test_no_health_route_vouches_for_a_server_whose_gpu_is_lost(machine, tmp_path):
    routes = [f"{prefix}/health/{kind}" for prefix in ("", "/v2") for kind in ("live", "ready")]
    with serving(write_bundle(tmp_path / "tiny"), device="cuda") as server:
        assert {server.call("GET", route).status for route in routes} == {200}
        machine.errors = repeat("CUDA failure 700: an illegal memory access was encountered")
        assert server.post("/predict", {"inputs": frames()}).problem == (503, "overloaded")
        assert {server.call("GET", route).status for route in routes} == {503}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def check(*options):
        status = main(["check", str(write_bundle(tmp_path / "tiny")), *options])
        said = capsys.readouterr().out
        return status, json.loads(said)["models"][0] if "--json" in options else said

    return check


def test_the_check_says_from_which_size_the_gpu_wins(machine, check):
    machine.seconds = lambda rows, frames: 1e-4 if rows >= 64 or rows * frames == 100 else 1e-2
    status, report = check("--json")
    assert (status, len(report["checks"]), report["auto"]) == (0, 5, "cpu")
    assert {kind: times["gpu_wins_from_rows"] for kind, times in report["times"].items()} == {
        "step": 64,
        "prediction": 64,
    }
    assert report["times"]["step"]["sizes"][0] == {"rows": 1, "ms": pytest.approx({"cpu": 1, "cuda:0": 10})}
    assert "the GPU wins from 64 row(s)" in check()[1]


@pytest.mark.parametrize(
    ("is_wrong", "failing"),
    [
        (lambda feeds: len(feeds["x"]) == 1, ["row by row"]),
        (lambda feeds: len(feeds["x"]) > 100, ["full batch"]),
        (lambda feeds: feeds["h"].any(), ["in chunks", "state moved"]),
    ],
)
def test_the_check_fails_on_a_gpu_that_is_wrong_only_where_the_probes_do_not_look(machine, check, is_wrong, failing):
    machine.alter = lambda feeds, results: [result + 1e-3 if is_wrong(feeds) else result for result in results]
    status, report = check("--json")
    failed = [each["compared"] for each in report["checks"] if not each["passed"]]
    assert status == 1
    assert all(words in name for words, name in zip(failing, failed, strict=True))


def test_the_check_fails_on_a_gpu_that_auto_would_pass_over(machine, check):
    machine.alter = lambda feeds, results: [result + 1 for result in results]
    status, said = check()
    assert status == 1
    assert "tiny: FAILED" in said and "works on the CPU but not on cuda:0" in said
