import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

from gruserve.bundle import Pace, Tensor
from gruserve.engine.binding import BoundSession
from gruserve.engine.device import CPU, open_session
from gruserve.engine.model import load_model
from gruserve.engine.runner import explain_failure
from gruserve.errors import BadInput, Refusal
from tests.support.bundles import SIGNATURE, UNITS, evaluate, frames, graph, write_bundle


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "tiny")


def with_output(**changes):
    return msgspec.structs.replace(SIGNATURE, outputs=(msgspec.structs.replace(SIGNATURE.outputs[0], **changes),))


@pytest.fixture(params=["directly", "bound", "bound, with an output of unknown shape", "bound, with a paced output"])
def run(request, bundle):
    """The packing that a GPU needs works on the CPU's memory too."""
    if request.param == "directly":
        return load_model("tiny", bundle).run
    signature = SIGNATURE
    if "unknown" in request.param:
        signature = with_output(shape=("batch", "any", UNITS))
    if "paced" in request.param:
        signature = with_output(pace=Pace("count", 1, 1))
    return BoundSession(open_session(graph(0), CPU), signature, CPU).run


def test_state_carries_a_stream_and_earlier_results_stay_intact(run):
    x = frames(3, 40)
    x.flags.writeable = False
    h, chunks = np.zeros((3, UNITS), "float32"), []
    for chunk in np.split(x, [1, 2, 3, 30], axis=1):
        y, h = run({"x": chunk, "h": h})
        chunks.append(y)
    np.testing.assert_allclose(np.concatenate(chunks, axis=1), evaluate(0, x), atol=2e-5)


def test_threads_do_not_disturb_each_other(run):
    inputs = [frames(1 + seed % 3, 50, seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run({"x": x, "h": np.zeros((len(x), UNITS), "float32")}), inputs))
    for x, (y, _) in zip(inputs, results, strict=True):
        np.testing.assert_allclose(y, evaluate(0, x), atol=2e-5)


def test_bound_buffers_are_reused_unless_a_batch_is_too_large_to_pack(monkeypatch):
    monkeypatch.setattr("gruserve.engine.binding.MAX_PACKED_BYTES", 4096)
    bound = BoundSession(open_session(graph(0), CPU), SIGNATURE, CPU)
    kept = []
    for length in (1, 2, 1000, 3):
        y, _ = bound.run({"x": frames(1, length), "h": np.zeros((1, UNITS), "float32")})
        np.testing.assert_allclose(y, evaluate(0, frames(1, length)), atol=2e-5)
        kept.append(dict(bound._own.buffers))
    assert len(kept[0]) == 2
    assert kept == [kept[0]] * 4


@pytest.mark.parametrize(("rows", "length"), [(0, 3), (2, 0)])
def test_an_empty_input_does_not_reach_the_runtime(bundle, rows, length):
    model = load_model("tiny", bundle)
    with pytest.raises(BadInput, match="'x' is empty"):
        model.run({"x": frames(rows, length)} | model.zero_state(rows))


def test_a_failing_run_is_bad_input_and_logs_nothing(bundle, capfd):
    model = load_model("tiny", bundle)
    with pytest.raises(BadInput, match="'tiny' can't run on this input"):
        model.run({"x": frames(2)} | model.zero_state(3))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (MemoryError(), "overloaded"),
        (RuntimeError("CUDA failure 2: out of memory ; GPU=0"), "overloaded"),
        (RuntimeError("CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED"), "internal"),
        (RuntimeError("CUDNN_FE failure 8: HEURISTIC_QUERY_FAILED ; GPU=0"), "internal"),
        (RuntimeError("OP not supported by CUDNN Frontend: no plan"), "internal"),
        (RuntimeError("Failed to initialize CUDNN Frontend: no engine"), "internal"),
    ],
)
def test_the_machines_faults_are_not_blamed_on_the_caller(error, code):
    assert explain_failure("tiny", error).code == code


def test_a_run_is_estimated_from_the_weights_that_are_multiplied(tmp_path):
    large = load_model("large", write_bundle(tmp_path / "large", weight_count=10**10))
    lookup = load_model("lookup", write_bundle(tmp_path / "lookup", weight_count=10**10, lookup_weight_count=10**10))
    assert large.seconds(64, 100) > large.seconds(64, 1) > large.seconds(1, 1) > 10 * lookup.seconds(1, 1)


def probes(**arrays):
    return lambda folder: np.savez(folder / "probes.npz", **{"in0": frames(), "out0": evaluate(0, frames())} | arrays)


DAMAGE = {
    "'y' is off by": lambda folder: (folder / "model.onnx").write_bytes(graph(1)),
    "where 2e-05 is allowed": probes(out0=evaluate(0, frames()) + 1e-4),
    "off by inf": probes(out0=evaluate(0, frames()) * np.nan),
    "the shape": probes(out0=evaluate(0, frames())[:1]),
    "no values for 'x'": probes(in0=frames(0)),
    "allow_pickle": probes(in0=np.array([None])),
    "out0": lambda folder: np.savez(folder / "probes.npz", in0=frames()),
    "probes.npz": lambda folder: (folder / "probes.npz").write_bytes(b""),
    "has no model.onnx": lambda folder: (folder / "model.onnx").unlink(),
    "rotobuf": lambda folder: (folder / "model.onnx").write_bytes(graph(0)[:300]),
    "says that 'y' is float32": lambda folder: write_bundle(folder, signature=with_output(shape=("batch", "time", 9))),
    "says that 'y' is int64": lambda folder: write_bundle(folder, signature=with_output(dtype="int64")),
    "other": lambda folder: write_bundle(folder, signature=with_output(name="other")),
    "Missing Input: h": lambda folder: write_bundle(folder, signature=msgspec.structs.replace(SIGNATURE, state=())),
    "says that 'x'": lambda folder: write_bundle(
        folder, signature=msgspec.structs.replace(SIGNATURE, inputs=(Tensor("x", "float32", ("batch", 3)),))
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_bundle_is_refused_by_name(bundle, cause):
    DAMAGE[cause](bundle)
    with pytest.raises(Refusal, match=r"tiny is damaged: .*; copy or convert it again") as refusal:
        load_model("tiny", bundle)
    assert cause in str(refusal.value).partition("is damaged")[2]


def test_a_saved_model_without_tensorflow_gets_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("gruserve.engine.runner.find_spec", lambda _: None)
    with pytest.raises(Refusal, match=r'pip install "\.\[tensorflow\]"'):
        load_model("tiny", write_bundle(tmp_path, runtime="savedmodel"))


def test_serving_a_bundle_imports_nothing_of_conversion(bundle, tmp_path):
    script = (
        "import sys; from pathlib import Path; from gruserve.catalog.catalog import Catalog;"
        "Catalog([Path(sys.argv[1])], bundle_dir=Path(sys.argv[2])).load(); print(*sys.modules)"
    )
    modules = set(
        subprocess.check_output([sys.executable, "-c", script, bundle, tmp_path / "bundles"], text=True).split()
    )
    assert "onnxruntime" in modules
    assert not modules & {"h5py", "onnx", "tensorflow", "keras", "torch", "gruserve.conversion"}
