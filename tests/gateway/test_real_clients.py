"""Set REAL_CLIENTS to a search path that holds the clients, and Node 22 or later."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.client_job import RESULT, UNATTENDED


@pytest.mark.parametrize("configured_by", ["run_client.sh", "connect"])
@pytest.mark.parametrize("client", UNATTENDED)
def test_client_reads_then_writes(client, configured_by, tmp_path, request):
    clients = os.environ.get("REAL_CLIENTS")
    if not clients or not shutil.which(client, path=clients):
        pytest.skip(f"needs {client} on the search path REAL_CLIENTS")
    runner = "connect"
    if configured_by != "connect":
        runner = request.getfixturevalue("shared_folder") / "clients" / configured_by
    job = [sys.executable, "-m", "tests.gateway.client_job", client, tmp_path, runner]
    result = subprocess.run(
        ["unshare", "--map-root-user", "--net", *job],
        env={"PATH": f"{clients}:/usr/bin:/bin:/usr/sbin:/sbin"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "project/out.txt").read_text() == RESULT
    if client != "aider":
        assert "All done." in result.stdout
