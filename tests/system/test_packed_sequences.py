"""A module that packs its sequences needs no lengths from its callers, at any door."""

import numpy as np
import pytest

import gruserve
from gruserve.cli import main
from gruserve.client import Client
from tests.conversion.graphs import random
from tests.support.servers import assert_close, serving

pytestmark = pytest.mark.torch
X, LENGTHS = random(3, 7, 3), [2, 7, 4]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The bundle, and what PyTorch gives for X at LENGTHS."""
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(3, 4, 2, batch_first=True)

        def forward(self, x, lengths):
            return self.gru(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][-1]

    model, example = Net(), (torch.tensor(X), torch.tensor(LENGTHS))
    report = gruserve.export(model, example, tmp_path_factory.mktemp("models") / "packed")
    return report.folder, model(*example).detach().numpy()


@pytest.fixture(scope="module")
def server(packed):
    with serving(packed[0]) as running:
        yield running


def test_rows_have_their_own_lengths_or_the_given_ones(packed, server):
    model, rows = gruserve.load(packed[0]), [row[:length].tolist() for row, length in zip(X, LENGTHS, strict=True)]
    for inputs in (rows, {"x": rows}, {"x": X.tolist(), "lengths": LENGTHS}):
        assert_close(model.predict(inputs).output, packed[1])
        assert_close(server.predict("packed", inputs)["outputs"]["output"], packed[1])
    assert_close(server.ok("POST", "/v1/models/packed:predict", {"instances": rows})["predictions"], packed[1])
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 7, 3], "data": X[1].ravel().tolist()}
    assert_close(server.ok("POST", "/v2/models/packed/infer", {"inputs": [tensor]})["outputs"][0]["data"], packed[1][1])
    with Client(f"http://127.0.0.1:{server.port}") as client:
        assert_close(client.predict(X[1:2]).output, packed[1][1:2])


def test_it_streams(packed, server):
    stream, session = gruserve.load(packed[0]).stream(), server.session("packed")
    with Client(f"http://127.0.0.1:{server.port}") as client, client.session() as remote:
        for part in np.split(X[1], [1, 3]):
            answers = (
                stream.step(part).output,
                remote.step(part).output,
                server.step(session, part)["outputs"]["output"],
            )
    assert_close(answers, [packed[1][1]] * 3)


@pytest.mark.parametrize("length", [0, 8])
def test_an_impossible_length_is_bad_input(packed, length):
    with pytest.raises(gruserve.BadInput, match="lengths"):
        gruserve.load(packed[0]).predict({"x": X, "lengths": [2, length, 4]})


def test_a_table_has_a_column_of_lengths(packed, tmp_path):
    np.savetxt(tmp_path / "in.csv", np.c_[X[1], [7] * 7], delimiter=",", header="a,b,c,lengths", comments="")
    assert main(["predict", str(packed[0]), str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")]) == 0
    assert_close(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[-1, -4:], packed[1][1])
