import os
from importlib import import_module

import pytest

from gruserve.conversion.frameworks import WORKER_VARIABLE, Framework
from gruserve.conversion.importers.onnx.adapt import adapt
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Request
from tests.conversion.graphs import Converted


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves starting TensorFlow once for each conversion."""
    monkeypatch.setitem(os.environ, WORKER_VARIABLE, "keras3")


@pytest.fixture(scope="module")
def sandbox():
    shared = Sandbox()
    yield shared
    shared.close()


@pytest.fixture
def convert(sandbox, tmp_path):
    def run(model, **options):
        file = tmp_path / "source.onnx"
        file.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return Converted(adapt(Request(file, **options), sandbox=sandbox), tmp_path)

    return run


@pytest.fixture
def as_worker(monkeypatch):
    def become(framework: Framework):
        for name, value in framework.environment.items():
            if name != "TF_USE_LEGACY_KERAS":
                monkeypatch.setenv(name, value)

    return become


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request, monkeypatch):
    """Either Keras, in this process, which then stands in for a conversion worker."""
    framework = Framework.KERAS3 if request.param == "keras" else Framework.KERAS2
    for name, value in framework.environment.items():
        if name not in (WORKER_VARIABLE, "TF_USE_LEGACY_KERAS") and name not in os.environ:
            monkeypatch.setenv(name, value)
    monkeypatch.setenv(WORKER_VARIABLE, framework.value)
    pytest.importorskip("tensorflow")
    package = import_module(request.param)
    package.backend.clear_session()
    return package
