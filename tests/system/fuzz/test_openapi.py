"""Schemathesis against a real server. Set GRUSERVE_TEST_EXAMPLES to try more for each route, in all phases."""

import os
import subprocess
import sys

from tests.support.bundles import write_bundle
from tests.support.servers import serving

EXAMPLES = os.environ.get("GRUSERVE_TEST_EXAMPLES")
EFFORT = f"--max-examples {EXAMPLES}" if EXAMPLES else "--max-examples 3 --phases examples,fuzzing"
# No schema can say which shapes a model takes, so a request that fits it may well be refused.
CHECKS = (
    "not_a_server_error", "status_code_conformance", "content_type_conformance", "response_headers_conformance",
    "response_schema_conformance", "negative_data_rejection", "unsupported_method", "use_after_free",
)  # fmt: skip


def test_no_reply_is_a_500_or_outside_the_schema(tmp_path):
    with serving(write_bundle(tmp_path / "gru")) as server:
        server.session(id="example")
        options = f"--checks {','.join(CHECKS)} {EFFORT} --seed 0 --generation-database none"
        options += " --workers 1 --suppress-health-check all --request-timeout 60 --max-redirects 0 --no-color"
        url = f"http://127.0.0.1:{server.port}/openapi.json"
        run = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", "run", url, *options.split()],
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1", "PYTHONUTF8": "1"},
            capture_output=True,
            encoding="utf-8",
        )
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.metric('gruserve_requests_total{route="/sessions/{id}/steps",status="200"}')
