import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from gruserve.conversion.frameworks import WORKER_VARIABLE
from gruserve.errors import Refusal
from tests.conversion.graphs import assert_same, random
from tests.conversion.importers.torch.projects import CELL, LAST, WHOLE_FORMS, save_whole
from tests.support.samples import rezip

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

LOOP = """
    h = torch.zeros(x.size(0), 4)
    for t in range(x.size(1)):
        h = self.cell(x[:, t], h)
    return self.fc(h)
"""
ONE = "Net(), torch.zeros(1, 3)"
PACKED = "return self.gru(pack_padded_sequence(x, n, batch_first=True, enforce_sorted=False))[1][0]"


@pytest.mark.parametrize("form", WHOLE_FORMS)
@pytest.mark.parametrize("forward", [LAST, LOOP, "return self.gru(x)[0].mean(1)"], ids=["layer", "loop", "pooled"])
def test_a_whole_module_needs_no_architecture_and_streams(project, form, forward):
    source, x = project(forward, CELL), random(3, 9, 3)
    assert_same(source.convert_whole(form).chunked(x), source(x))


@pytest.mark.parametrize("form", ["pickled", "scripted", "traced"])
def test_a_whole_module_may_pack_its_sequences(project, form):
    source = project(PACKED, arguments="x, n", built="Net(), (torch.zeros(2, 5, 3), torch.tensor([5, 2]))")
    arrays = [random(3, 9, 3), np.int64([2, 7, 4])]
    assert_same(source.convert_whole(form).whole(*arrays), source(*arrays))


@pytest.mark.parametrize("form", ["pickled", "scripted"])
def test_a_whole_module_keeps_its_state(project, torch, form):
    source = project("self.h = self.cell(x, self.h)\nreturn self.h", CELL + "self.h = torch.zeros(1, 4)", "x", ONE)
    converted, x = source.convert_whole(form), random(1, 6, 3)
    assert_same(converted.chunked(x), [np.stack([source(x[:, frame])[0] for frame in range(6)], 1)])


def test_a_pickled_module_has_the_sizes_and_settings_of_its_file(project, torch):
    source, x = project("return self.gru(x * self.gain)[0]", "self.gain = 1.0"), random(3, 9, 3)
    source.model.gain, source.model.gru = 3.0, torch.nn.GRU(3, 7, 2, batch_first=True)
    assert_same(source.convert_whole("pickled").chunked(x), source(x))


def test_a_pickled_module_needs_its_classes_or_an_architecture(project, torch):
    source, x = project(), random(3, 9, 3)
    torch.save({"model": source.model, "epoch": 1}, source.file)
    with pytest.raises(Refusal, match=r"needs the code of \S*Net.*--custom-objects.*--architecture"):
        source.open()
    assert_same(source.convert().chunked(x), source(x))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_of_stock_layers_needs_nothing(project, torch, is_zip):
    source, x = project(), random(3, 9, 3)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU(), torch.nn.Dropout(), source.model.gru)
    torch.save(torch.nn.DataParallel(model), source.file, _use_new_zipfile_serialization=is_zip)
    y, h = model.eval()(torch.tensor(x))
    assert_same(source.open().chunked(x), [y.detach(), h.detach()])


def with_text_changed(file, suffix, old, new):
    with zipfile.ZipFile(file) as archive:
        changes = {name: archive.read(name).replace(old, new) for name in archive.namelist() if name.endswith(suffix)}
    assert any(new in text for text in changes.values())
    rezip(io.BytesIO(file.read_bytes()), file, changes)


@pytest.mark.parametrize(
    "call",
    [
        "torch.save(x, {file})",
        "torch.from_file({file}, True, 4)",
        "ops.prim.PythonOp({file})",
        "ops.mine.write({file})",
        "open({file}, 'w')",
        "__torch__.torch.classes.mine.Writer({file})",
        "x.numpy().tofile({file})",
        "self.__class__({file})",
    ],
)
def test_torchscript_reaches_nothing_but_tensors(project, tmp_path, call):
    source = project("return self.gru(torch.tanh(x))[0]")
    save_whole("scripted", source.model, source.example, source.file)
    with_text_changed(source.file, ".py", b"torch.tanh(x)", call.format(file=repr(str(tmp_path / "ran"))).encode())
    with pytest.raises(Refusal, match=r"model\.pt"):
        source.open()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("target", ["torch.ops.aten.from_file.default", "torch.ops.mine.write.default", "os.system"])
def test_an_exported_graph_is_screened(project, target):
    source = project("return self.gru(torch.tanh(x))[0]")
    save_whole("exported", source.model, source.example, source.file)
    with_text_changed(source.file, ".json", b"torch.ops.aten.tanh.default", target.encode())
    with pytest.raises(Refusal, match="nothing of it was run"):
        source.open()


def test_a_script_has_a_limit_on_its_memory(project, tmp_path):
    source = project("x = x + torch.ones([2000000000]).mean()\n" + LAST)
    save_whole("scripted", source.model, source.example, source.file)
    done = subprocess.run(
        [sys.executable, "-m", "gruserve", "convert", source.file, "--output", tmp_path / "bundle"],
        env={name: value for name, value in os.environ.items() if name != WORKER_VARIABLE},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "memory" in done.stderr
