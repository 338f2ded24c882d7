import os

import pytest

from gruserve.frameworks import WORKER_VARIABLE


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves starting TensorFlow once for each conversion."""
    monkeypatch.setitem(os.environ, WORKER_VARIABLE, "keras3")
