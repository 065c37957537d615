"""benchmarks.kernels, on the emulator and at small shapes."""

import pytest

from benchmarks.kernels.__main__ import main
from tests.support.engine.emulator import emulated_gpu

pytestmark = pytest.mark.slow


def test_it_times_every_case(capsys):
    with emulated_gpu():
        main(["--shrink=64", "--seconds=0"])
    tables = capsys.readouterr().out.split("\n\n")[1:]
    assert len(tables) == 6
    for table in tables:
        whole, *parts = (float(line.split()[-1]) for line in table.splitlines())
        assert min(parts) > 0 and whole == pytest.approx(sum(parts), abs=0.05)
