"""An installed copy finds all of its files. `make test-install` makes the copies."""

import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.gateway.harness import CHAT, HELLO, clean_environment, eventually


@pytest.mark.skipif("INSTALLED" not in os.environ, reason="run `make test-install`")
def test_it_serves_from_outside_the_checkout(tiny_model, tmp_path):
    scripts, log = Path(os.environ["INSTALLED"], "bin"), tmp_path / "log"
    outside = {"cwd": tmp_path, "env": clean_environment(tmp_path) | {"PATH": str(scripts)}}

    def run(program, *arguments):
        return subprocess.check_output([scripts / program, *arguments], text=True, **outside)

    kernels = "from moe_engine.ops.cuda import compiler as c; print(*c.header_files(), c.KERNELS)"
    for path in map(Path, run("python", "-c", kernels).split()):
        assert path.exists() and path.is_relative_to(scripts.parent)

    command = [scripts / "moe-gateway", "--model", tiny_model(), "--port", "0", "--device", "cpu"]
    with log.open("w") as output, subprocess.Popen(command, stderr=output, **outside) as gateway:
        try:
            url = eventually(lambda: re.search(r"serving \S+ at (\S+)", log.read_text()))[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                body = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True}
                assert http.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 3
                assets = re.findall(r'(?:src|href)="([^"]+)"', http.get("/").text)
                assert assets and all(http.get(asset).is_success for asset in assets)
            assert "qwen35moe" in run("moe-top", "--once")
        finally:
            gateway.terminate()

    run("python", "-c", "from moe_tui.app import Top; open(Top(None).css_path[0])")
    run("moe-ctl", "install", "--model", tiny_model())
    assert str(scripts) in (tmp_path / ".config/systemd/user/moe-gateway.service").read_text()
