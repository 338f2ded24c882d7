import pytest

from tests.serving.harness import Redis, serving
from tests.serving.zoo import write_zoo


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return write_zoo(tmp_path_factory.mktemp("zoo"))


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
