import numpy as np
import pytest

from gruserve.errors import Refusal
from tests.conversion.graphs import assert_same, random
from tests.conversion.importers.torch.projects import CELL

pytestmark = pytest.mark.torch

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


def test_state_left_in_a_buffer_is_not_the_start(project):
    forward = "y, self.h = self.gru(x, self.h)\nreturn y"
    source = project(forward, "self.register_buffer('h', torch.ones(1, 2, 4))")
    x = random(3, 9, 3)
    assert_same(source.convert().chunked(x), [source.model.gru(source.torch.tensor(x))[0].detach().numpy()])


@pytest.mark.parametrize(
    ("layers", "forward"),
    [
        ("self.h = None", "y, self.h = self.gru(x, self.h)\nreturn y"),
        (
            "self.h = nn.Parameter(torch.zeros(1, 2, 4), requires_grad=False)",
            "y, h = self.gru(x, self.h)\nself.h.data = h\nreturn y",
        ),
        (
            "self.conv = nn.Conv1d(3, 3, 3); self.tail = torch.zeros(2, 2, 3); self.h = None",
            "x = torch.cat([self.tail, x], 1)\nself.tail = x[:, -2:]\n"
            "y, self.h = self.gru(self.conv(x.transpose(1, 2)).transpose(1, 2), self.h)\nreturn y",
        ),
    ],
    ids=["an attribute", "a Parameter", "frames for a convolution"],
)
def test_state_kept_between_chunks_is_the_state_of_a_stream(project, layers, forward):
    source = project(forward, layers)
    converted, x = source.convert(), random(2, 9, 3)
    assert_same(converted.chunked(x), [np.concatenate([source(part)[0] for part in np.split(x, [2, 7], 1)], 1)])


@pytest.mark.parametrize(
    ("layers", "forward", "named"),
    [
        ("self.seen = []", "self.seen.append(x)\nreturn self.gru(torch.cat(self.seen[::-1], 1))[0][:, -1]", "'seen'"),
        ("self.calls = 0", "self.calls += 1\nreturn self.gru(x * (self.calls % 200 > 0))[0]", "'calls'"),
        ("self.mean = 0.0", "self.mean = self.mean / 2 + x.mean(1, True)\nreturn self.gru(x - self.mean)[0]", "'mean'"),
        ("global H; H = None", "global H\ny, H = self.gru(x, H)\nreturn y", "'H'"),
    ],
    ids=["grows", "counts", "depends on the chunks", "global"],
)
def test_state_that_cannot_be_carried_is_refused_by_name(project, layers, forward, named):
    with pytest.raises(Refusal, match=f"keeps state.*{named}"):
        project(forward, layers).convert()


def test_what_is_kept_but_never_read_again_is_no_state(project):
    source, x = project("self.last = self.gru(x)[0]\nreturn self.last", "self.last = None"), random(3, 9, 3)
    converted = source.convert()
    assert [tensor.name for tensor in converted.signature.state] == ["gru0_h"]
    assert_same(converted.chunked(x), source(x))
