import os
from importlib.util import find_spec

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from gruserve import convert_checkpoint
from tests.support.servers import Redis, serving
from tests.support.zoo import write_zoo

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for extra in ("tensorflow", "torch"):
        if item.get_closest_marker(extra) and not find_spec(extra):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the {extra} extra is not installed")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return write_zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    """Converts each sample once for all of a run's processes. Leave its bundle as it is."""
    own = tmp_path_factory.getbasetemp()
    samples = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "samples"

    def bundle_of(case):
        with FileLock(samples / f"{case.name}.lock"):
            if not (samples / case.name).exists():
                convert_checkpoint(case.source, samples / case.name, **case.options)
        return samples / case.name

    return bundle_of


@pytest.fixture(scope="session")
def server(zoo):
    with serving(zoo) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    redis_server = Redis(tmp_path_factory.mktemp("redis"))
    yield redis_server
    redis_server.stop()


@pytest.fixture(scope="module", params=["memory", "disk", "redis"])
def store(request, tmp_path_factory):
    """The settings of an empty store of each kind."""
    if request.param == "redis":
        redis_server = request.getfixturevalue("redis_server")
        redis_server.client.flushall()
        return {"store": redis_server.url}
    return {"state_dir": tmp_path_factory.mktemp("state")} if request.param == "disk" else {}
