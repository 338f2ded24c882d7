import pytest

from gruserve.conversion.frameworks import Framework
from tests.conversion.importers.torch.projects import LAST, Project


@pytest.fixture
def torch(as_worker):
    as_worker(Framework.TORCH)
    import torch

    torch.set_num_threads(1)
    return torch


@pytest.fixture
def project(torch, tmp_path, sandbox):
    def make(forward=LAST, layers="", arguments="x", built="Net(), torch.zeros(2, 5, 3)"):
        return Project(torch, tmp_path, sandbox, forward, layers, arguments, built)

    return make
