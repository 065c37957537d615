"""The lists of tests, such as tests/slow.txt."""

from tests.support.paths import ROOT


def listed(name):
    lines = (ROOT / "tests" / name).read_text().splitlines()
    return tuple(line for line in lines if line and not line.startswith("#"))
