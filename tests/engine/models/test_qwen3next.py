"""What sets Qwen3-Next apart from Qwen3.5. Its logits are tested with the other tiny models'."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine.models import build_model, delta_net
from moe_engine.ops.tensors import DeltaRule
from standins import qwen_next
from standins.writer import write_standin
from tests.support.engine.closeness import CHUNKS, assert_exact, assert_within_rounding
from tests.support.engine.driver import logits, relative_error
from tests.support.engine.head_drafts import draft_logits
from tests.support.engine.headers import hollow_header
from tests.support.engine.scheduler_rig import rig
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits


def test_the_head_mapping_of_qwen35_is_caught(tiny_model, monkeypatch):
    def taking_turns(*fields, **named):
        return replace(DeltaRule(*fields, **named), grouped=False)

    monkeypatch.setattr(delta_net, "DeltaRule", taking_turns)
    found = logits(tiny_model("qwen3next"), TOKENS, chunks=CHUNKS)
    with pytest.raises(AssertionError):
        assert_within_rounding(found[:, COLUMNS], recorded_logits("qwen3next"))


@pytest.mark.slow
def test_the_gpu_routes_10_of_512_whatever_its_caches_hold(tiny_model, gpu_backend):
    path, results = tiny_model("qwen3next_f32"), []
    for caches in ({}, {"experts_vram": 0, "experts_ram": 0}):
        results.append(logits(path, TOKENS[:4], gpu_backend, kv_type="f32", **caches))
    assert np.array_equal(*results)
    assert_exact(results[0][:, COLUMNS], recorded_logits("qwen3next_f32")[:4])


@pytest.mark.slow
def test_a_checkpoint_from_disk_leads_to_llama_cpps_logits(tiny_model, tmp_path):
    path, prompt = tiny_model("qwen3next_f32"), list(TOKENS)
    with rig(path, tmp_path, kv_type="f32") as r:
        r.ask(prompt[:71], 1, session="a")
    with rig(path, tmp_path, kv_type="f32") as r:
        reply, found = r.first_logits(prompt)
        assert reply.cached >= 70
        assert np.array_equal(found, r.first_logits(prompt, scope="cold")[1])
    assert_exact(found[None, COLUMNS], recorded_logits("qwen3next_f32")[-1:])


def test_a_file_with_an_mtp_block_drafts(tmp_path):
    blueprint = qwen_next.blueprint(replace(qwen_next.SIZES["tiny"], layers=2), mtp=True)
    path = write_standin(tmp_path / "model.gguf", blueprint)
    results = (draft_logits(path, backend, TOKENS[:1]) for backend in ("cpu", "reference"))
    assert relative_error(*results) < 0.05


@pytest.mark.parametrize(("joined", "tensors"), [(False, 843), (True, 807)])
def test_the_full_size_has_the_published_files_counts(tmp_path, joined, tensors):
    size = replace(qwen_next.SIZES["full"], vocab=2048, first_special=2004)
    blueprint = qwen_next.blueprint(size, joined=joined)
    model = build_model(hollow_header(tmp_path, blueprint))
    assert len(model.file.tensors) == tensors
    assert model.state_bytes == 75_497_472 + 3_538_944
    assert sum(t.nbytes for t in blueprint.tensors if "_exps" in t.name) == 46_808_432_640
