import json
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest

from gruserve import convert_checkpoint
from gruserve.cli import main
from gruserve.conversion.graph.lowering import Lowering
from gruserve.conversion.ops.recurrent.cell import Cell
from gruserve.conversion.verify.written import open_written
from gruserve.errors import Refusal
from tests.support.running import Case, assert_close


def edited(tmp_path, name, change):
    """A copy of an HDF5 case, after `change(configs of its layers by class, the open file)`."""
    file = shutil.copy(Case(name).source, tmp_path / "model.h5")
    with h5py.File(file, "r+") as saved:
        model = json.loads(saved.attrs["model_config"])
        layers = model["config"] if isinstance(model["config"], list) else model["config"]["layers"]
        change({layer["class_name"]: layer["config"] for layer in layers}, saved)
        saved.attrs["model_config"] = json.dumps(model)
    return file


def test_the_command_says_what_it_compared(tmp_path, capsys):
    assert main(["convert", str(Case("keras224-cudnn-stateful").source), "--output", str(tmp_path / "a" / "b")]) == 0
    said = capsys.readouterr().out
    assert all(words in said for words in ("frame-by-frame", "in chunks", "row by row", "largest difference"))


def test_converting_stock_layers_imports_no_framework(tmp_path):
    script = "import sys, gruserve; gruserve.convert_checkpoint(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, Case("keras341-sequence-and-state").source, tmp_path / "bundle"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "h5py" in modules
    assert not {"tensorflow", "keras", "tf_keras", "torch"} & set(modules)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("keras216-cudnn-bigru-weights-wrong-json", "trained on cuDNN"),
        ("keras224-gru-weights-cudnn-json", "plain GRU's weights"),
        ("keras316-initial-state-masked", "ignores its input's mask"),
        ("keras316-mixed-float16", "computed in float32"),
    ],
)
def test_a_surprise_is_said(name, words, tmp_path):
    assert any(words in warning for warning in Case(name).convert(tmp_path).report.warnings)


def test_a_wrong_lowering_is_caught_and_nothing_is_written(tmp_path, monkeypatch):
    right = Cell.fused_weights
    monkeypatch.setattr(Cell, "fused_weights", lambda cell: right(replace(cell, bias=cell.bias + np.float32(1e-3))))
    with pytest.raises(Refusal, match=r"frame-by-frame .* differs by"):
        convert_checkpoint(Case("keras216-cudnn-square").source, tmp_path / "deep" / "bundle")
    assert not list(tmp_path.iterdir())


def test_lost_state_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Lowering, "carry", lambda b, state, value: b.carried.update({state: state}) or value)
    with pytest.raises(Refusal, match="in chunks against whole differs"):
        convert_checkpoint(Case("tf215-causal-conv").source, tmp_path / "bundle")


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(Refusal, match="is not a bundle"):
        convert_checkpoint(Case("keras216-defaults").source, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_bundle_is_replaced_whole_and_keeps_the_users_files(tmp_path):
    Case("keras216-defaults").convert(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    second = Case("keras216-cudnn-square")
    assert_close(second.convert(tmp_path).predict(*second.golden("x")), second.golden("y"))
    files = {"manifest.json", "model.onnx", "model.step.onnx", "probes.npz", "notes.txt"}
    assert {file.name for file in tmp_path.iterdir()} == files


def spoil_a_weight(layers, saved):
    name = layers["GRU"]["name"]
    saved[f"model_weights/{name}/{name}/kernel:0"][0, 0] = np.nan


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layers, _: layers["GRU"].update(units=50), r"'gru_\d' \(GRU\).* 50 units.* belong together"),
        (lambda layers, _: layers["GRU"].update(peepholes=True), r"\(GRU\).*'peepholes'"),
        (lambda layers, _: layers["GRU"].update(activation="wobble"), r"\(GRU\).*'wobble'"),
        (lambda layers, _: layers["GRU"].update(units="many"), r"\(GRU\).*'units' is 'many'"),
        (spoil_a_weight, r"\(GRU\).*NaN"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(change, words, tmp_path, monkeypatch):
    monkeypatch.setattr("gruserve.conversion.frameworks.find_spec", lambda module: None)
    with pytest.raises(Refusal, match=words):
        convert_checkpoint(edited(tmp_path, "keras216-defaults", change), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_an_export_without_its_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("gruserve.conversion.frameworks.find_spec", lambda module: None)
    with pytest.raises(Refusal, match=r'pip install "\.\[tensorflow\]"'):
        convert_checkpoint(Case("keras216-defaults").source, tmp_path / "bundle", formats=["keras"])


@pytest.mark.parametrize("token", [-1, 20])
def test_the_exported_graph_fails_on_a_token_outside_the_vocabulary(token, tmp_path):
    model = Case("keras224-cudnn-stateful").convert(tmp_path)
    assert model.signature.inputs[0].vocabulary == 20
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        model.predict([[1, token]])


@pytest.mark.parametrize("name", ["keras122-defaults", "keras224-initial-state-masked", "keras316jax-fallback-paths"])
def test_the_graph_for_cuda_fuses_only_what_cudnn_runs_and_gives_the_same(name, tmp_path):

    case = Case(name)
    model = case.convert(tmp_path)
    nodes = onnx.load(tmp_path / "model.cuda.onnx").graph.node
    assert "Scan" in {node.op_type for node in nodes}
    for node in (node for node in nodes if node.op_type == "GRU"):
        assert {(a.name, a.i) for a in node.attribute if a.name != "hidden_size"} == {("linear_before_reset", 1)}
    model.run = open_written(tmp_path / "model.cuda.onnx", model.signature)
    frames = case.golden("x")[0].shape[1]
    assert_close(model.stream(case.golden("x"), [[2, 1, frames - 3]] * 3), case.golden("y"))


def test_inspect_tells_the_era_the_state_and_why_cudnn_cannot_run_a_layer(capsys):
    source = str(Case("keras216-defaults").source)
    main(["inspect", source, "--json"])
    facts = json.loads(capsys.readouterr().out)
    main(["inspect", source])
    text = capsys.readouterr().out

    assert "2.1.6" in facts["saved_with"]
    assert facts["streams"] is True
    assert facts["inputs"][0]["shape"] == ["batch", "time", 4]
    assert {tuple(state["shape"][:1]) for state in facts["state"]} == {("batch",)}
    assert {layer["why_not_cudnn"] for layer in facts["layers"] if layer["kind"] == "GRU"} == {
        "it has reset_after=False"
    }
    assert "can't run on cuDNN: it has reset_after=False" in text


def test_inspect_names_the_layer_that_looks_ahead(tmp_path, capsys):
    main(["inspect", str(Case("keras216-cudnn-bigru-whole").convert(tmp_path).folder)])
    assert "no: layer 'bidirectional_1' reads the sequence backwards" in capsys.readouterr().out


def test_a_layer_that_its_version_ran_across_rows_is_refused(tmp_path):
    case = Case("tf21-time-major-bidirectional")
    with pytest.raises(Refusal, match=".*".join(case.info["refusal_names"])):
        case.convert(tmp_path)
