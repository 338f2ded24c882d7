import argparse
import json
import textwrap

import numpy as np
import pytest

from gruserve.conversion.frameworks import Framework
from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.torch.importer import import_torch
from gruserve.conversion.importers.user_code import call_architecture
from gruserve.errors import Refusal
from tests.conversion.graphs import Converted, assert_same, golden, random
from tests.support.paths import CHECKPOINTS

pytestmark = pytest.mark.torch

ARCHITECTURE = """
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True)
        self.fc = nn.Linear(4, 1)
        {layers}

    def forward(self, {arguments}):
{forward}


def build():
    return {built}
"""
LAST = "return self.fc(self.gru(x)[0][:, -1])"


@pytest.fixture
def torch(as_worker):
    as_worker(Framework.TORCH)
    import torch

    torch.set_num_threads(1)
    return torch


class Project:
    """An architecture file, and a model of it with weights of its own."""

    def __init__(self, torch, folder, sandbox, forward, layers, arguments, built):
        self.torch, self.folder, self.sandbox = torch, folder, sandbox
        self.architecture, self.file = folder / "architecture.py", folder / "model.pt"
        body = textwrap.indent(textwrap.dedent(forward), " " * 8)
        self.architecture.write_text(ARCHITECTURE.format(forward=body, layers=layers, arguments=arguments, built=built))
        torch.manual_seed(7)
        self.model = call_architecture(self.architecture, "build")[0].eval()
        torch.save(self.model.state_dict(), self.file)

    def convert(self, **options):
        request = Request(self.file, self.architecture, "build", **options)
        return Converted(import_torch(request, self.sandbox), self.folder)

    def __call__(self, *arrays):
        return [self.model(*map(self.torch.tensor, arrays)).detach().numpy()]


@pytest.fixture
def project(torch, tmp_path, sandbox):
    def make(forward=LAST, layers="", arguments="x", built="Net(), torch.zeros(2, 5, 3)"):
        return Project(torch, tmp_path, sandbox, forward, layers, arguments, built)

    return make


@pytest.mark.parametrize("case", sorted(file.parent.name for file in CHECKPOINTS.glob("torch*/architecture.py")))
def test_state_dicts_give_torchs_numbers(torch, sandbox, tmp_path, case):
    folder = CHECKPOINTS / case
    info = json.loads((folder / "case.json").read_text())
    request = Request(folder / info["source"], folder / "architecture.py", "build")
    converted, (inputs, outputs) = Converted(import_torch(request, sandbox), tmp_path), golden(case)
    assert converted.signature.streams == (info["streams"] == "required")
    assert_same((converted.chunked if converted.signature.streams else converted.whole)(*inputs), outputs)
    assert "GRU" in {node.op_type for node in converted.model.graph.node}


@pytest.mark.parametrize(
    "options",
    [
        {"built": "Net()"},
        {"built": "nn.DataParallel(Net()), torch.zeros(1, 1, 3)"},
        {"built": "Net().double()"},
        {"forward": LAST + ".squeeze()"},
        {"forward": "return self.fc(self.gru(x)[1].squeeze(0)).squeeze(-1)"},
        {"forward": "return self.gru(x, torch.zeros(1, x.size(0), 4))[0][:, x.size(1) - 1]"},
        {"forward": "return self.fc(self.gru(x)[0].reshape(-1, 4)).view(x.size(0), -1, 1)"},
        {
            "forward": "return self.gru(x, self.h.expand(1, len(x), 4))[0]",
            "layers": "self.h = nn.Parameter(torch.rand(4))",
        },
        {
            "forward": "return self.gru(self.conv(x.transpose(1, 2))[:, :, :-2].transpose(1, 2))[0]",
            "layers": "self.conv = nn.Conv1d(3, 3, 3, padding=2)",
        },
    ],
    ids=["no example", "wrapped", "float64", "squeezed", "final", "indexed", "flattened", "learnt start", "causal"],
)
def test_usual_modules_stream_at_any_size(project, options):
    source = project(**options)
    converted = source.convert()
    x = random(3, 9, 3, dtype=converted.signature.inputs[0].dtype)
    assert_same(converted.chunked(x), source(x))
    converted.assert_matches_its_reference()


@pytest.mark.parametrize(
    "frames",
    ["x.unfold(1, 3, 2)", "torch.stft(x, 4, 3, 4, torch.ones(4), False, return_complex=True).abs().transpose(1, 2)"],
)
def test_raw_samples_stream(project, frames):
    source = project(f"return self.gru({frames})[0]", built="Net(), torch.zeros(1, 16)")
    x = random(3, 23)
    assert_same(source.convert().out_of_step(x), source(x))


def test_code_for_one_row_is_batched(project):
    source = project("return self.gru(x, torch.zeros(1, 1, 4))[0]", built="Net(), torch.zeros(1, 5, 3)")
    converted, x = source.convert(), random(3, 9, 3)
    assert_same(converted.chunked(x), [np.concatenate([source(row[None])[0] for row in x])])
    converted.assert_matches_its_reference()


def test_a_python_loop_over_frames_is_rolled_up_and_streams(project):
    forward = """
        h = None
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
        return h
    """
    source = project(forward, "self.cell = nn.GRUCell(3, 4)")
    converted, x = source.convert(), random(3, 9, 3)
    assert converted.shapes == [("batch", "time", 3), ("batch", 4)]
    assert_same(converted.chunked(x), source(x))


@pytest.mark.parametrize(
    ("result", "batches"),
    [
        ("h[-1]", True),
        ("pad_packed_sequence(y, batch_first=True)[0][torch.arange(x.size(0)), n - 1]", True),
        ("pad_packed_sequence(y, True, 0.5, x.size(1))[0]", True),
        ("pad_packed_sequence(y, batch_first=True)[0].mean(1)", False),
    ],
)
def test_packed_sequences_keep_their_lengths(project, result, batches):
    forward = "y, h = self.gru(pack_padded_sequence(x, n.cpu(), batch_first=True, enforce_sorted=False))\nreturn "
    source = project(forward + result, arguments="x, n", built="Net(), (torch.zeros(2, 5, 3), torch.tensor([5, 2]))")
    converted, arrays = source.convert(), [random(3, 9, 3), np.int64([2, 7, 4])]
    assert converted.signature.batches == batches
    assert not converted.signature.streams
    assert_same(converted.whole(*arrays), source(*arrays))
    for length in (0, 10):
        with pytest.raises(Exception, match="sequence_lens"):
            converted.whole(arrays[0], np.int64([2, length, 4]))
    converted.assert_matches_its_reference()


def test_state_left_in_a_buffer_is_not_the_start(project):
    forward = "y, self.h = self.gru(x, self.h)\nreturn y"
    source = project(forward, "self.register_buffer('h', torch.ones(1, 2, 4))")
    x = random(3, 9, 3)
    assert_same(source.convert().chunked(x), [source.model.gru(source.torch.tensor(x))[0].detach().numpy()])


def test_a_branch_on_the_data_is_refused_by_line(project):
    with pytest.raises(Refusal, match=r"architecture\.py, line 15.*freeze"):
        project("if x.max() > 1000:\n    x = x / 1000\n" + LAST).convert()


def test_weights_are_found_in_a_training_checkpoint(project, torch):
    source, x = project(), random(2, 9, 3)
    plain = source.convert().program.digest
    weights = {f"module._orig_mod.net.{name}": tensor for name, tensor in source.model.state_dict().items()}
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}}
    saved = {"optimizer": optimizer, "weights": weights, "best": np.float64(0.5), "args": argparse.Namespace(lr=0.1)}
    torch.save(saved, source.file)
    converted = source.convert()
    assert_same(converted.whole(x), source(x))
    assert converted.program.digest == plain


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


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.mark.filterwarnings("ignore")
def test_files_that_hold_code_or_are_damaged_are_refused(project, torch, tmp_path):
    source = project()
    good = source.file.read_bytes()
    flipped = good.replace(source.model.fc.weight.detach().numpy().tobytes(), bytes(16))
    for write, message in [
        (lambda: torch.save(torch.nn.GRU(3, 4), source.file), "whole module.*state_dict"),
        (lambda: torch.save({"w": MakesAFolder(tmp_path / "ran")}, source.file), "would run code"),
        (lambda: torch.jit.trace(torch.nn.Linear(1, 1), torch.zeros(1)).save(source.file), "TorchScript"),
        (lambda: source.file.write_bytes(good[:200]), "damaged"),
        (lambda: source.file.write_bytes(flipped), "checksum"),
        (lambda: source.file.write_bytes(b"\x40" + bytes(7) + b'{"a":'), "damaged"),
    ]:
        write()
        with pytest.raises(Refusal, match=rf"model\.pt.*{message}"):
            source.convert()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def build(:", "SyntaxError"),
        ("def other(): pass", "no function 'build'"),
        ("def build(width): pass", "no arguments"),
        ("def build(): return 3", "torch.nn.Module"),
        ("import sys; sys.exit(0)", "SystemExit"),
    ],
)
def test_a_faulty_architecture_file_is_refused(project, tmp_path, text, message):
    (file := tmp_path / "faulty.py").write_text(text)
    with pytest.raises(Refusal, match=rf"faulty\.py.*{message}"):
        import_torch(Request(project().file, file, "build"))


CELL = "self.cell = nn.GRUCell(3, 4); "
KEPT_STATE = {
    "an attribute": (CELL + "self.h = torch.zeros(1, 4)", "self.h = self.cell(x, self.h).detach()"),
    "one that starts elsewhere": (CELL + "self.h = torch.ones(1, 4)", "self.h = self.cell(x, self.h)"),
    "a buffer": (CELL + "self.register_buffer('h', torch.zeros(1, 4))", "self.h.copy_(self.cell(x, self.h))"),
    "a list": (CELL + "self.all = [torch.zeros(1, 4)]", "self.h = self.all[0] = self.cell(x, self.all[0])"),
    "a pair that starts as None": (
        "self.cell = nn.LSTMCell(3, 4); self.both = None",
        "self.both = self.cell(x, self.both); self.h = self.both[0]",
    ),
}


@pytest.mark.parametrize("name", KEPT_STATE)
def test_a_module_of_one_frame_a_call_streams_the_state_that_it_keeps(project, torch, name):
    layers, update = KEPT_STATE[name]
    source = project(f"{update}\nreturn self.fc(self.h)", layers, built="Net(), torch.zeros(1, 3)")
    converted, x = source.convert(), random(1, 6, 3)
    with torch.no_grad():
        wanted = np.stack([source(x[:, frame])[0] for frame in range(6)], 1)
    assert converted.shapes == [("batch", "time", 3), ("batch", "time", 1)], converted.imported.warnings
    assert_same(converted.chunked(x), [wanted])
    converted.assert_matches_its_reference()


def test_where_the_frame_has_its_axis_already_a_reply_keeps_its_shape(project):
    forward = "self.h = self.cell(x.squeeze(1), self.h)\nreturn self.fc(self.h)"
    source = project(forward, CELL + "self.h = torch.zeros(1, 4)", built="Net(), torch.zeros(1, 1, 3)")
    converted, x = source.convert(), random(1, 6, 3)
    assert_same(converted.chunked(x), [source(x[:, [frame]]) for frame in range(6)][-1])
    converted.assert_matches_its_reference()
