import runpy
import sys

import pytest


@pytest.mark.parametrize("command", [["trunk"], ["drafts", "6gb", "--model"]])
def test_a_missing_model_is_one_line(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [*command, str(tmp_path / "absent.gguf")])
    monkeypatch.delitem(sys.modules, f"benchmarks.{command[0]}", raising=False)
    with pytest.raises(SystemExit, match=r"absent\.gguf does not exist"):
        runpy.run_module(f"benchmarks.{command[0]}", run_name="__main__", alter_sys=True)
