"""A GPU against the source and the CPU. Each test also runs on the CPU, with the GPU's graph and its IO binding."""

import json
from itertools import cycle

import numpy as np
import pytest

from gruserve import convert_checkpoint
from gruserve.bundle import CUDA_GRAPH, ONNX_GRAPH, open_bundle
from gruserve.bundle.laws import Runs
from gruserve.cli import main
from gruserve.engine.binding import BoundSession
from gruserve.engine.device import CPU, choose_device, open_session
from gruserve.engine.lookups import Lookups
from gruserve.engine.model import load_model
from tests.support.cuda import stand_in, write_cudnn_gru
from tests.support.running import Case, assert_close, convertible_cases

CASES = list(convertible_cases())
DEVICES = ["rehearsed", pytest.param("real", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def gpu():
    if stand_in() or choose_device("auto") == CPU:
        pytest.skip("there is no GPU that works")
    return choose_device("cuda")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.getfixturevalue("gpu") if request.param == "real" else CPU


def as_on_a_gpu(model, device):
    if device != CPU:
        return load_model(model.name, model.folder, device).run
    graph = model.folder / (CUDA_GRAPH if model.manifest.cuda_graph else ONNX_GRAPH)
    return BoundSession(open_session(str(graph), CPU), model.signature, CPU).run


@pytest.mark.parametrize("case", CASES)
def test_every_sample_gives_the_sources_answers_even_if_its_stream_changes_device(bundle_of, device, case):
    if open_bundle(bundle_of(case)).manifest.runtime != "onnx":
        pytest.skip("it runs in TensorFlow, on the CPU")
    model = load_model(case.name, bundle_of(case))
    signature, run = model.signature, as_on_a_gpu(model, device)
    if (given := case.golden("x"))[0].dtype.kind in "SU":
        inputs, expected = [model.probe.feeds[tensor.name] for tensor in signature.inputs], model.probe.outputs
    else:
        inputs = [np.asarray(x, tensor.dtype) for tensor, x in zip(signature.inputs, given, strict=True)]
        expected = case.golden("y")
    bound = max(2e-5, case.info["tolerance"])
    assert_close(Runs(signature, run).whole(inputs), expected, bound)
    if signature.streams:
        in_turn = cycle([run, model.run])
        assert_close(Runs(signature, lambda feeds: next(in_turn)(feeds)).chunked(inputs), expected, bound)
    assert not Lookups(model.folder / ONNX_GRAPH, signature).unchecked


@pytest.mark.parametrize("name", ["keras216-defaults", "tf23-relu"])
def test_a_layer_that_cudnn_lacks_has_a_graph_of_its_own(bundle_of, name):
    assert open_bundle(bundle_of(Case(name))).manifest.cuda_graph


@pytest.mark.parametrize("name", ["keras224-cudnn-lstm-and-gru", "keras216-defaults", "tf215-causal-conv"])
def test_the_check_passes_with_every_layer_on_the_device(bundle_of, device, name, capsys):
    assert main(["check", str(bundle_of(Case(name))), "--device", str(device), "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["models"]
    assert {layer["device"] for layer in report["layers"]} == {str(device)}


def pytorchs_gru(torch, kernel, recurrent_kernel, bias):
    """Keras hands cuDNN each gate's block as flat memory, in the order r, z, h. PyTorch's weights are that memory."""

    def flat(array):
        z, r, h = np.split(array, 3, axis=-1)
        return np.concatenate([r.ravel(), z.ravel(), h.ravel()])

    gru = torch.nn.GRU(len(kernel), len(recurrent_kernel), batch_first=True)
    memory = np.concatenate([flat(array) for array in (kernel, recurrent_kernel, *np.split(bias, 2))])
    torch.nn.utils.vector_to_parameters(torch.from_numpy(memory), gru.parameters())
    return gru


@pytest.mark.torch
@pytest.mark.parametrize(("features", "units", "rows", "frames"), [(5, 5, 3, 11), (7, 96, 130, 40), (32, 1024, 4, 20)])
def test_weights_in_cudnns_layout_give_what_pytorchs_gru_gives(
    device, tmp_path, monkeypatch, features, units, rows, frames
):
    """On a GPU, PyTorch's GRU is a call to cuDNN."""
    import torch

    if device != CPU and not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        pytest.skip("this PyTorch was built without CUDA and cuDNN")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    gru = pytorchs_gru(torch, *write_cudnn_gru(tmp_path / "model.h5", features, units)).to(str(device))
    model = load_model("gru", convert_checkpoint(tmp_path / "model.h5", tmp_path / "bundle").folder)
    rng = np.random.default_rng(0)
    x, h = rng.normal(size=(rows, frames, features)).astype("float32"), rng.uniform(-1, 1, (rows, units))
    with torch.no_grad():
        given = [torch.tensor(array, dtype=torch.float32, device=str(device)) for array in (x, h[None])]
        assert torch.backends.cudnn.is_acceptable(given[0]) == (device != CPU)
        sequence, (last,) = (tensor.cpu().numpy() for tensor in gru(*given))
    feeds = dict(zip(model.signature.takes, [x, h.astype("float32")], strict=True))
    assert_close(as_on_a_gpu(model, device)(feeds), [sequence, last])
    assert_close(model.run(feeds), [sequence, last])
