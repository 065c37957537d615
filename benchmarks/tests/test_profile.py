"""The profile runner, on the real daemon and a tiny model."""

import json
import subprocess
import sys

import psutil
import pytest

from benchmarks.forecast import comparison
from benchmarks.profile.confined import Confined
from benchmarks.profile.summary import summary
from tests.support.paths import ROOT


def profile(model, folder, *flags):
    out = folder / "results.json"
    command = [sys.executable, "-m", "benchmarks.profile", "--model", model, "--out", out]
    command += ["--only=ours", "--no-ceilings", "--prompt=64", "--decode=9", "--repeats=2", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done, json.loads(out.read_text())["profiles"]


def test_a_profile_that_cannot_start_does_not_lose_the_next(tiny_model, tmp_path):
    flags = (
        "--measure=speed,hash,conversation,company",
        "--set=limits.vram=1MiB",
        "--set=limits.ram=1GiB",
    )
    done, results = profile(tiny_model("granite"), tmp_path, *flags, "4gb", "cpu")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "ended with status 1" in results["4gb"]["ours"]["errors"][0]
    ours = results["cpu"]["ours"]
    assert "errors" not in ours and len(ours["hash"]["sha256"]) == 16
    first, second = ours["speed"]["runs"]
    assert first["output_sha256"] != second["output_sha256"]
    assert (first["decode_tokens"], first["follow_up_cached_tokens"]) == (9, 64 + 3 + 9)
    assert first["ram_hit_share"] + first["disk_hit_share"] == pytest.approx(1)
    assert 20 << 20 < ours["launches"][0]["peak_unreclaimable_bytes"] < 1 << 30
    assert 0 <= first["decode_disk_busy_share"] <= 1 and "prompt_disk_busy_share" in first
    assert 0 <= first["disk_busy_share"] <= 1
    assert "Decode" in done.stdout and "Follow-ups" in done.stdout
    assert ours["launches"][0]["status"]["engine"]["drafts"] is None
    lines = list(comparison({"profiles": results}, tiny_model("granite")))
    assert lines[0] == "4gb: its speed was not measured" and "planned" in lines[1]
    follow_ups = 2 + 2 + 8 + 2 + 21 + 2 + 4 + 2 + 10 + 2  # each begins with a reply's last token
    assert ours["conversation"]["tokens"] == 64 + follow_ups + 11 * 2 - 10
    company = ours["company"]
    assert min(company["longest_pause_seconds"], company["short_first_token_seconds"]) > 0


def test_a_long_prompt_is_compared_with_the_longer_of_its_disk_time_and_its_gpu_time():
    on_disk = {
        "alone_seconds": 11,
        "in_company_seconds": 22,
        "disk_bytes": 20,
        "disk_seconds": 10.5,
    }
    profiles = {"laptop": on_disk, "6gb": {"alone_seconds": 8, "disk_bytes": 0}}
    results = {"profiles": {name: {"ours": {"company": each}} for name, each in profiles.items()}}
    lines = list(summary(results | {"ceilings": {"disk": 2}}))
    assert "long prompt in company: loses 50% of its speed" in lines
    expected = "11.0 s; disk 10.0 s at its ceiling, busy for 10.5 s; GPU 8.0 s; 1.10x the longer"
    assert [line for line in lines if line.startswith("long prompt:")] == [
        f"long prompt: {expected}"
    ]


def test_a_deadline_ends_the_program_and_its_children():
    command = ["sh", "-c", "sleep 100 & echo $!; wait"]
    program = Confined(command, None, stdout=subprocess.PIPE)
    with program.process.stdout as output:
        child = psutil.Process(int(output.readline()))
        with pytest.raises(TimeoutError), program.deadline(0.1):
            raise EOFError(output.read())
    program.close()
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
