from tests.serving.conftest import server, zoo  # noqa: F401
