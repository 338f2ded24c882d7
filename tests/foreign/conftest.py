import pytest

from gruserve.frameworks import Framework
from gruserve.importers.onnx.adapt import adapt
from gruserve.importers.onnx.sandbox import Sandbox
from gruserve.importers.request import Request
from tests.foreign.graphs import Converted


@pytest.fixture(scope="package")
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
