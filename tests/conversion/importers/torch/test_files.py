import argparse
import collections
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.torch.files import read_checkpoint
from gruserve.conversion.importers.torch.importer import import_torch
from gruserve.conversion.importers.torch.weights import find_contents
from gruserve.conversion.importers.user_code import call_architecture
from gruserve.errors import Refusal
from tests.conversion.graphs import assert_same, random
from tests.conversion.importers.torch.projects import WHOLE_FORMS, save_whole

pytestmark = pytest.mark.torch


def read(file):
    return {name: x.array() for name, x in find_contents(read_checkpoint(file).content).largest().items()}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("way", ["zip", "legacy", "pickle.dump"])
def test_tensors_of_each_format_and_protocol_are_read_as_they_were(torch, tmp_path, way, protocol):
    base = torch.arange(24.0).view(4, 6)
    tensors = {"whole": base, "transposed": base.T, "part": base[1:3, ::2], "empty": base[:0], "scalar": base[2, 3]}
    tensors |= {"repeated": base[1].expand(3, 6), "parameter": torch.nn.Parameter(base + 1)}
    for name in ("float16", "bfloat16", "float64", "int64", "int8", "bool", "complex64"):
        tensors[name] = base.to(getattr(torch, name))
    if way == "pickle.dump":
        (tmp_path / "model.pt").write_bytes(pickle.dumps(tensors, protocol))
    else:
        torch.save(
            tensors, tmp_path / "model.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=way == "zip"
        )
    found = read(tmp_path / "model.pt")
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert (f"torch.{found[name].dtype}", found[name].shape) == (str(tensor.dtype), tensor.shape)
        assert found[name].astype(complex).tolist() == tensor.detach().to(torch.complex128).tolist()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_saved_on_a_gpu_converts(project, torch, monkeypatch, is_zip):
    source, x = project(), random(2, 9, 3)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save(source.model.state_dict(), source.file, _use_new_zipfile_serialization=is_zip)
    assert b"cuda:1" in source.file.read_bytes()
    assert_same(source.convert().whole(x), source(x))


def test_safetensors_convert(project):
    from safetensors.torch import save_model

    source, x = project(), random(2, 9, 3)
    save_model(source.model, source.file)
    assert_same(source.convert().whole(x), source(x))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_weights_are_found_in_a_training_checkpoint(project, torch, tmp_path):
    source, x = project(), random(2, 9, 3)
    plain = source.convert().program.digest
    weights = {f"module._orig_mod.net.{name}": tensor for name, tensor in source.model.state_dict().items()}
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}}
    saved = {"optimizer": optimizer, "weights": weights, "best": np.float64(0.5), "args": argparse.Namespace(lr=0.1)}
    saved |= {"history": collections.defaultdict(list, a=[np.ones(3)]), "log": tmp_path, "tags": {"a"}}
    torch.save(saved | {"hook": MakesAFolder(tmp_path / "ran")}, source.file)
    converted = source.convert()
    assert_same(converted.whole(x), source(x))
    assert converted.program.digest == plain
    assert not (tmp_path / "ran").exists()


def test_the_buffers_of_a_loss_are_passed_over(project, torch):
    source, x = project(), random(2, 9, 3)
    weights = {f"model.{name}": tensor for name, tensor in source.model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights | {"criterion.pos_weight": torch.ones(1)}}, source.file)
    assert_same(source.convert().whole(x), source(x))


def test_a_state_dict_for_each_attribute_fits(project, torch):
    source, x = project(), random(2, 9, 3)
    torch.save({"gru": source.model.gru.state_dict(), "fc": source.model.fc.state_dict(), "epoch": 3}, source.file)
    assert_same(source.convert().whole(x), source(x))


def test_weights_that_do_not_fit_are_named(project, torch):
    source = project()
    weights = source.model.state_dict() | {"fc.weight": torch.zeros(2, 4), "extra": torch.zeros(1)}
    del weights["fc.bias"]
    torch.save(weights, source.file)
    with pytest.raises(Refusal, match=r"lacks 'fc.bias'.*'fc.weight' is \[2, 4\].*no 'extra'"):
        source.convert()


def test_two_state_dicts_that_fit_are_not_guessed_between(project, torch):
    source = project()
    torch.save({"student": source.model.state_dict(), "teacher": source.model.state_dict()}, source.file)
    with pytest.raises(Refusal, match=r"student.*teacher"):
        source.convert()


def test_the_draft_for_weights_alone_loads_them(project, torch, tmp_path):
    layers = "self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.LSTM(4, 5, 2, bidirectional=True), nn.Conv1d(2, 3, 5))"
    source = project(layers=layers + "; self.scale = nn.Parameter(torch.ones(2))")
    with pytest.raises(Refusal, match="--architecture") as refusal:
        import_torch(Request(source.file))
    (draft := tmp_path / "draft.py").write_text(str(refusal.value).partition("\n\n")[2])
    model, _ = call_architecture(draft, "build")
    model.load_state_dict(source.model.state_dict(), strict=True)
    assert isinstance(model.gru, torch.nn.GRU)


WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from gruserve.cli import main; sys.exit(main(sys.argv[1:]))"


@pytest.mark.parametrize("form", ["state dict", *WHOLE_FORMS])
def test_inspect_needs_no_pytorch(project, form):
    source = project()
    if form in WHOLE_FORMS:
        save_whole(form, source.model, source.example, source.file)
    command = [sys.executable, "-c", WITHOUT_TORCH, "inspect", source.file, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    shapes = {name: list(x.shape) for name, x in source.model.state_dict().items()}
    assert {tensor["name"]: tensor["shape"] for tensor in found["tensors"]}.items() >= shapes.items()
    assert {"state dict": "nn.GRU(3, 4", "pickled": "--custom-objects"}.get(form, "[torch]") in found["needs"]


def test_a_quantized_checkpoint_is_refused_as_such(project, torch):
    source = project()
    torch.save(source.model.state_dict() | {"fc._packed_params.dtype": torch.qint8}, source.file)
    with pytest.raises(Refusal, match="is quantized"):
        source.convert()


def test_damaged_and_oversized_files_are_refused(project, torch):
    source = project()
    good, legacy = source.file.read_bytes(), io.BytesIO()
    flipped = good.replace(source.model.fc.weight.detach().numpy().tobytes(), bytes(16))
    torch.save(source.model.state_dict(), legacy, _use_new_zipfile_serialization=False)
    for write, message in [
        (lambda: source.file.write_bytes(good[:200]), "damaged"),
        (lambda: source.file.write_bytes(flipped), "checksum"),
        (lambda: source.file.write_bytes(legacy.getvalue()[:-1]), "cut short"),
        (lambda: source.file.write_bytes(b"\x40" + bytes(7) + b'{"a":'), "damaged"),
        (lambda: torch.save({"w": torch.zeros(1).expand(2**20, 2**20)}, source.file), "more than the limit"),
        (lambda: torch.save({"epoch": 3}, source.file), "no state dict"),
    ]:
        write()
        with pytest.raises(Refusal, match=rf"model\.pt.*{message}"):
            source.convert()
