import os
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for extra in ("tensorflow", "torch"):
        if item.get_closest_marker(extra) and not find_spec(extra):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the {extra} extra is not installed")
