"""The graph for steps of one frame, and the choice between it and the main one."""

import shutil

import numpy as np
import onnx
import pytest

import gruserve
from gruserve.bundle import STEP_GRAPH, open_bundle
from gruserve.conversion.onnx.edit import FUSED
from gruserve.conversion.verify.written import open_written
from gruserve.engine import one_frame
from tests.support.running import Case, assert_close, in_steps

CASES = [
    "keras122-defaults", "keras224-cudnn-lstm-and-gru", "keras316-no-bias", "keras316-stateful-masked-sequence",
    "keras341-lstm-simplernn-gru", "tf215-causal-conv", "tf215-hard-sigmoid", "tf215-time-major", "tf23-relu",
    "tf2onnx-initial-state", "torch213-last-step-onnx",
]  # fmt: skip
PLAIN = Case("keras216-defaults")


@pytest.mark.parametrize("case", list(map(Case, CASES)), ids=CASES)
def test_frame_by_frame_it_gives_the_sources_answers(bundle_of, case):
    file, signature = bundle_of(case) / STEP_GRAPH, open_bundle(bundle_of(case)).manifest.signature
    assert not {node.op_type for node in onnx.load(file).graph.node} & set(FUSED)
    inputs = [np.asarray(x, tensor.dtype) for x, tensor in zip(case.golden("x"), signature.inputs, strict=True)]
    rows, frames = (inputs[0].shape[axis] for axis in (signature.inputs[0].batch_axis, signature.inputs[0].time_axis))
    assert_close(in_steps(signature, open_written(file, signature), inputs, [[1] * frames] * rows), case.golden("y"))


def streamed(folder):
    stream = gruserve.load(folder, device="cpu").stream()
    return [[stream.step(frame[None]) for frame in PLAIN.golden("x")[0][0]][-1].output]


@pytest.mark.parametrize("wins", [True, False])
def test_it_runs_only_if_it_is_quicker(bundle_of, monkeypatch, wins):
    runs = []

    def counted(run, names, feeds):
        runs.append(run)
        return run(names, feeds, None)

    monkeypatch.setattr(one_frame, "_is_quicker", lambda *_: wins)
    monkeypatch.setattr("gruserve.engine.runner._run_natively", counted)
    assert_close(streamed(bundle_of(PLAIN)), [PLAIN.golden("y")[0][0]])
    assert (runs[-1] != runs[0]) == wins


@pytest.mark.parametrize("fault", ["missing", "cut short", "other weights"])
def test_a_bundle_works_without_a_sound_one(bundle_of, tmp_path, monkeypatch, caplog, fault):
    file = shutil.copytree(bundle_of(PLAIN), tmp_path / "bundle") / STEP_GRAPH
    model = onnx.load(file)
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(len(largest.raw_data))
    file.write_bytes(model.SerializeToString()[: 100 if fault == "cut short" else None])
    if fault == "missing":
        file.unlink()
    monkeypatch.setattr(one_frame, "_is_quicker", lambda *_: True)
    assert_close(streamed(file.parent), [PLAIN.golden("y")[0][0]])
    assert ("is not used" in caplog.text) == (fault != "missing")
