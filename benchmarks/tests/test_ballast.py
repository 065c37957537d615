"""The cap on RAM for machines without a cgroup, and its evidence. No test takes much memory."""

from pathlib import Path

import psutil
import pytest

from benchmarks.gauges import cached_bytes
from benchmarks.profile.ballast import PIECE_BYTES, ballast, take_all_but
from benchmarks.profile.summary import summary

MORE_THAN_ANY_MACHINE = 1 << 60
needs_no_swap = pytest.mark.skipif(psutil.swap_memory().total > 0, reason="this machine has swap")


def test_it_takes_resident_memory_until_only_the_cap_is_left():
    process = psutil.Process()
    total = process.memory_info().rss + 10 * PIECE_BYTES

    def available():
        return total - process.memory_info().rss

    cap = 11 * PIECE_BYTES // 2
    pieces = take_all_but(cap, available)
    assert len(pieces) == 4 and cap <= available() < cap + PIECE_BYTES


@needs_no_swap
@pytest.mark.slow
def test_it_is_the_first_to_be_killed_and_its_death_fails_the_measurement():
    record = {}
    others = psutil.Process().children()
    with pytest.raises(RuntimeError, match="no cap held"), ballast(MORE_THAN_ANY_MACHINE, record):
        (child,) = set(psutil.Process().children()) - set(others)
        assert Path(f"/proc/{child.pid}/oom_score_adj").read_text() == "1000\n"
        child.kill()
        child.wait(10)
    assert record["held_bytes"] == 0 < record["left_bytes"]


def test_a_file_that_was_just_written_counts_as_cached(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"x" * (1 << 20))
    with path.open("ab") as file:
        file.truncate(64 << 20)
    assert 1 << 20 <= cached_bytes(path) < 8 << 20


def test_the_summary_says_when_nothing_capped_the_peer():
    def line(method):
        peer = {"cap": {"method": method}, "process": {"no_cgroup": "denied"}, "cases": {}}
        return list(summary({"profiles": {"laptop": {"peer": peer}}}))[1]

    assert '"method": "none' in line("cgroup") and '"method": "ballast"' in line("ballast")
