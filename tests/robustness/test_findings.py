"""Every input that the fuzzer starts from, and every one that it has made fail."""

from pathlib import Path

import pytest

from tests.robustness.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_it_is_parsed_or_refused(name, tmp_path):
    target, findings = TARGETS[name](tmp_path), Path(__file__).parent.glob(f"findings/{name}-*")
    for data in (*target.seeds, *map(Path.read_bytes, findings)):
        target(data)
