from dataclasses import replace

from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model, setting_notes
from moe_engine.protocol import EngineSettings
from standins import qwen
from tests.support.engine.headers import write_hollow


def test_a_model_whose_mtp_block_was_not_pruned_runs_without_drafts(tmp_path):
    size = qwen.SIZES["tiny"]
    pruned = qwen.blueprint(size)
    whole = qwen.blueprint(replace(size, experts=2 * size.experts))
    pairs = zip(pruned.tensors, whole.tensors, strict=True)
    tensors = [big if big.name.startswith(f"blk.{size.layers}.") else t for t, big in pairs]
    path = write_hollow(tmp_path / "m.gguf", replace(pruned, tensors=tensors))
    settings = EngineSettings(model_path=str(path), draft_tokens=2)
    model = build_model(read_gguf(path), settings)
    assert model.draft_head is None
    (note,) = setting_notes(model, settings, on_gpu=False)
    assert "pruned" in note
