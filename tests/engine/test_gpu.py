"""A GPU against the CPU. Each test also runs with the GPU's graph and IO binding on the CPU, which needs no GPU."""

import functools

import numpy as np
import pytest

from gruserve import convert_checkpoint
from gruserve.bundle import CUDA_GRAPH, ONNX_GRAPH
from gruserve.engine.binding import BoundSession
from gruserve.engine.device import CPU, choose_device, open_session
from gruserve.engine.model import load_model
from tests.support.paths import CHECKPOINTS

STREAMING = [
    "keras224-cudnn-stateful",
    "keras224-cudnn-lstm-and-gru",
    "keras216-defaults",
    "keras341-lstm-simplernn-gru",
    "tf23-masking-stacked",
    "tf23-relu",
    "tf215-causal-conv",
    "tf215-float64",
]
LOOKING_AHEAD = ["keras216-cudnn-bigru-whole", "keras224-bidirectional-masked", "keras341-mask-input-backwards"]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    @functools.cache
    def on_cpu(case):
        folder = tmp_path_factory.mktemp("gpu") / case
        convert_checkpoint(next((CHECKPOINTS / case).glob("model.*")), folder)
        return load_model(case, folder)

    return on_cpu


@pytest.fixture(scope="module")
def gpu():
    if choose_device("auto") == CPU:
        pytest.skip("there is no GPU that works")
    return choose_device("cuda")


@pytest.fixture(params=["rehearsed", pytest.param("real", marks=pytest.mark.gpu)])
def on_gpu(request):
    def rehearsed(model):
        graph = model.folder / (CUDA_GRAPH if model.manifest.cuda_graph else ONNX_GRAPH)
        return BoundSession(open_session(str(graph), CPU), model.signature, "cpu", 0)

    if request.param == "rehearsed":
        return rehearsed
    gpu = request.getfixturevalue("gpu")
    return lambda model: load_model(model.name, model.folder, gpu)


def golden(model):
    arrays = np.load(CHECKPOINTS / model.name / "golden.npz")
    inputs = {tensor.name: arrays[f"x{n}"].astype(tensor.dtype) for n, tensor in enumerate(model.signature.inputs)}
    return inputs, arrays["y0"]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("case", STREAMING + LOOKING_AHEAD)
def test_the_gpu_gives_what_the_cpu_and_the_source_give(on_cpu, on_gpu, case):
    model = on_cpu(case)
    inputs, expected = golden(model)
    feeds = inputs | model.zero_state(len(expected))
    results = on_gpu(model).run(feeds)
    assert_close(results[0], expected)
    for got, wanted in zip(results, model.run(feeds), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("case", STREAMING)
def test_a_stream_may_change_its_device_at_every_step(on_cpu, on_gpu, case):
    model = on_cpu(case)
    inputs, expected = golden(model)
    ((name, x),) = inputs.items()
    devices, state, outputs = [on_gpu(model), model], model.zero_state(len(x)), []
    for step, chunk in enumerate(np.split(x, [2, 3, 5], axis=1)):
        results = devices[step % 2].run({name: chunk} | state)
        state = dict(zip(state, results[len(model.signature.outputs) :], strict=True))
        outputs.append(results[0])
    assert_close(np.concatenate(outputs, axis=1) if model.signature.outputs[0].time_axis else outputs[-1], expected)


@pytest.mark.parametrize("case", ["keras216-defaults", "tf23-relu"])
def test_a_layer_that_cudnn_lacks_has_a_graph_of_its_own(on_cpu, case):
    assert on_cpu(case).manifest.cuda_graph


@pytest.mark.gpu
@pytest.mark.parametrize("case", STREAMING + LOOKING_AHEAD)
def test_every_recurrent_layer_runs_on_the_gpu(gpu, on_cpu, case):
    assert set(load_model(case, on_cpu(case).folder, gpu).placement.values()) == {str(gpu)}
