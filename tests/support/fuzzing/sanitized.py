"""`python -m tests.support.fuzzing.sanitized MODULE [ARGUMENTS]`: the tests of tests/sanitized.txt,
with another `_native`."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

import moe_engine
from tests.support.lists import listed

ENTRIES = [line.split() for line in listed("sanitized.txt")]
EMULATED = tuple(entry[0] for entry in ENTRIES if "emulated" in entry)


class Backends:
    def pytest_collection_modifyitems(self, items):
        items[:] = filter(self._runs, items)

    def _runs(self, item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        backends = {value for name, value in params.items() if name.endswith("backend")}
        return backends <= ({"cpu", "emulated"} if item.nodeid.startswith(EMULATED) else {"cpu"})


if __name__ == "__main__":
    # A child has the plain module, whose atomics ThreadSanitizer would take for races.
    os.environ.pop("LD_PRELOAD", None)
    spec = importlib.util.spec_from_file_location("moe_engine._native", Path(sys.argv[1]).resolve())
    moe_engine._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(moe_engine._native)

    from tests.support.fuzzing import red_zones

    red_zones.install()
    sys.exit(pytest.main([*sys.argv[2:], *(entry[0] for entry in ENTRIES)], plugins=[Backends()]))
