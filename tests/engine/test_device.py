"""The choice of a device and its refusals, with the driver and the CUDA provider played by stand-ins."""

import logging
import os
from types import SimpleNamespace

import onnxruntime as ort
import pytest

from gruserve.bundle import Layer
from gruserve.engine import device as devices
from gruserve.engine.binding import BoundSession
from gruserve.engine.device import CPU, CPU_PROVIDER, CUDA_PROVIDER, Device, choose_device
from gruserve.engine.model import load_model
from gruserve.engine.runner import place_layers
from gruserve.errors import Refusal
from tests.support.bundles import assert_answers_as, graph, write_bundle


class Machine:
    """Its sessions run on the CPU. Like real ones, they leave out a provider that fails to start, without an error."""

    def __init__(self):
        self.has_driver = self.has_libraries = True
        self.gpus, self.broken, self.status = 2, set(), 0
        self.opened = []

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
    monkeypatch.setattr("gruserve.engine.runner.BoundSession", lambda *given: BoundSession(*given[:2], "cpu", 0))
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
    ]
    layers = [Layer(name, "GRU", recurrent=True) for name in ("gru", "gru_1", "nameless")] + [Layer("head", "Dense")]
    assert place_layers(layers, parts, Device(1)) == {"gru": "cuda:1", "gru_1": "cpu", "nameless": "cpu"}
