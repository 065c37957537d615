import contextlib
import subprocess
import sys

import pytest

from tests.engine.backends import gpu_backend, tuned_backend  # noqa: F401
from tests.gateway.harness import Gateway, clean_environment


@pytest.fixture
def ctl(tmp_path):
    """Runs moe-ctl as the user whose home is `tmp_path`. It must succeed unless `fails`."""

    def run(*arguments, fails=False, **environment):
        done = subprocess.run(
            [
                sys.executable,
                "-c",
                "from moe_gateway.ctl import main; main()",
                *map(str, arguments),
            ],
            env=clean_environment(tmp_path) | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture
def start(tmp_path):
    """Starts a gateway over the real engine, for the same user."""
    with contextlib.ExitStack() as stack:

        def started(*flags):
            gateway = Gateway(tmp_path, "--device", "cpu", *flags, scripted=False)
            return stack.enter_context(gateway).wait_until_ready()

        yield started
