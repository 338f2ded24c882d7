import json

import numpy as np
import pytest

import gruserve
from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.torch.importer import import_torch
from gruserve.errors import Refusal
from tests.conversion.graphs import Converted, assert_same, golden, random
from tests.conversion.importers.torch.projects import CELL, LAST
from tests.support.paths import CHECKPOINTS

pytestmark = pytest.mark.torch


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


def test_a_python_loop_over_a_cell_is_fused_and_streams(project):
    forward = """
        h = None
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
        return h
    """
    source = project(forward, "self.cell = nn.GRUCell(3, 4)")
    converted, x = source.convert(), random(3, 9, 3)
    assert converted.shapes == [("batch", "time", 3), ("batch", 4)]
    assert {"GRU", "Scan", "Loop"} & {node.op_type for node in converted.model.graph.node} == {"GRU"}
    assert_same(converted.chunked(x), source(x))


@pytest.mark.parametrize(
    "turn",
    [
        "z = torch.sigmoid(self.gate(torch.cat([frame, h], 1))); h = z * h + (1 - z) * torch.sin(h + frame[:, :1])",
        "h = self.cell(frame + self.fc(h), h)",
    ],
    ids=["written by hand", "feeds on its output"],
)
def test_a_loop_over_another_cell_streams_as_a_scan(project, turn):
    forward = f"""
        h, ys = x.new_zeros(len(x), 4), []
        for frame in x.unbind(1):
            {turn}
            ys.append(h)
        return torch.stack(ys, 1)
    """
    source = project(forward, CELL + "self.gate = nn.Linear(7, 4)")
    converted, x = source.convert(), random(3, 9, 3)
    assert "Scan" in {node.op_type for node in converted.model.graph.node}
    assert_same(converted.chunked(x), source(x))


def test_an_lstm_with_a_projection_streams(project):
    source = project("return self.lstm(x)[0]", "self.lstm = nn.LSTM(3, 6, 2, batch_first=True, proj_size=2)")
    x = random(3, 9, 3)
    assert_same(source.convert().chunked(x), source(x))


@pytest.mark.parametrize(
    "result",
    [
        "h[-1]",
        "pad_packed_sequence(y._replace(data=self.fc(y.data)), True, total_length=x.size(1))[0]",
        "pad_packed_sequence(y, batch_first=True)[0][torch.arange(x.size(0)), n - 1]",
        "pad_packed_sequence(y, True, 0.5, x.size(1))[0]",
    ],
)
def test_packed_sequences_keep_their_lengths(project, result):
    forward = "y, h = self.gru(pack_padded_sequence(x, n.cpu(), batch_first=True, enforce_sorted=False))\nreturn "
    source = project(forward + result, arguments="x, n", built="Net(), (torch.zeros(2, 5, 3), torch.tensor([5, 2]))")
    converted, arrays = source.convert(), [random(3, 9, 3), np.int64([2, 7, 4])]
    assert converted.signature.batches
    assert_same(converted.whole(*arrays), source(*arrays))
    converted.assert_matches_its_reference()


def test_padding_behind_the_longest_row_does_not_count(project, tmp_path):
    forward = "return pad_packed_sequence(self.gru(pack_padded_sequence(x, n, True, False))[0], True)[0].mean(1)"
    source = project(forward, arguments="x, n", built="Net(), (torch.zeros(2, 5, 3), torch.tensor([5, 2]))")
    model = gruserve.load(gruserve.export(source.model, source.example, tmp_path / "bundle").folder)
    x, n = random(3, 9, 3), np.int64([2, 7, 4])
    assert_same([model.predict({"x": x, "n": n}).output], source(x, n))


@pytest.mark.parametrize(
    "line",
    [
        "if x.max() > 1000: x = x / 1000",
        "x = x / (1 + x.abs().max().item())",
        "x = x + torch.randn_like(x)",
        "x = x - x.median()",
        "x = x * torch.linalg.svdvals(x + torch.eye(3)[0])[:, :1, None]",
        "x = torch.tensor(x.numpy() ** 2)",
    ],
)
def test_what_a_graph_cannot_say_is_refused_by_its_line_with_a_way_out(project, line):
    with pytest.raises(Refusal, match=r"architecture\.py, line 15.*; \w") as refusal:
        project(f"{line}\n{LAST}").convert()
    assert len(str(refusal.value)) < 500


def test_a_branch_on_a_long_length_gets_a_warning(project):
    [warning] = project("if x.size(1) > 100: x = x * 2\n" + LAST).convert().imported.warnings
    assert "another course near architecture.py, line 1" in warning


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
