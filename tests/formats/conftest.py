import os
from importlib import import_module

import pytest

from gruserve.frameworks import WORKER_VARIABLE, Framework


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
