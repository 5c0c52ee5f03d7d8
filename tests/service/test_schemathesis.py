import subprocess

import pytest

from harness.service import BIN

pytestmark = pytest.mark.full


def test_no_request_gets_a_server_error(service, tmp_path):
    command = [BIN / "schemathesis", "run", f"{service.client.base_url}/openapi.json"]
    command += ["--checks", "not_a_server_error,response_schema_conformance"]
    command += ["--seed", "0", "--max-examples", "25", "--suppress-health-check", "all"]
    # Without Ray, one rightly answers 503, and the other never ends.
    command += ["--exclude-path-regex", "/healthz|/events"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
