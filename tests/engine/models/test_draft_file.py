"""An MTP block in a file of its own is found, checked, and used as the model's."""

import os
from dataclasses import replace
from unittest import mock

import pytest
from gguf import GGMLQuantizationType as Q

from moe_engine import _native
from moe_engine.experts.learning import learned_path
from moe_engine.experts.tier import ExpertTier
from moe_engine.memory.host import HostMemory
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.shards import draft_files
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.protocol import EngineSettings
from moe_engine.runner.batch import Feed
from moe_gateway.config import folders
from moe_gateway.sessions.model_erasure import erase_model
from standins import qwen4
from standins.variants import draft_alone
from standins.writer import write_header, write_standin
from tests.support.engine.driver import running
from tests.support.engine.scheduler_rig import files_in, rig, words
from tests.support.engine.small_models import STREAMS
from tests.support.engine.worker import Worker

WHOLE = qwen4.blueprint(STREAMS)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_standin(tmp_path_factory.mktemp("drafts") / "whole.gguf", WHOLE)


def copied(whole, path, blueprint):
    """Writes the blueprint's tensors with the weights that they have in `whole`."""
    path.parent.mkdir(exist_ok=True)
    write_header(path, blueprint)
    tensors, data = read_gguf(whole).tensors, whole.read_bytes()
    with path.open("ab") as out:
        for info in (tensors[t.name] for t in blueprint.tensors):
            out.write(bytes(-out.tell() % 32) + data[info.offset : info.offset + info.nbytes])
    return path


@pytest.fixture
def model(whole, tmp_path):
    return copied(
        whole, tmp_path / "Q4_K_M" / "Model-Q4_K_M.gguf", qwen4.blueprint(STREAMS, mtp=False)
    )


def built(model, draft_tokens=None):
    settings = EngineSettings(model_path=str(model), draft_tokens=draft_tokens)
    return build_with_draft_file(read_gguf(model), settings, draft_files(model))


def test_it_drafts_as_the_embedded_block_does(whole, model, tmp_path):
    copied(whole, tmp_path / "MTP" / "mtp-Model-shared-Q8_0.gguf", draft_alone(WHOLE))
    found = []
    for path in (whole, model):
        with running(path, draft_tokens=3) as engine:
            runner = engine.runner
            runner.prefill(Feed(sequence := runner.sequences.create(), words(30, 0)))
            found.append((runner.draft(sequence, 5, 3), runner.logits(0).tolist()))
    assert found[0] == found[1]
    assert not built(model, draft_tokens=0).draft_head


@pytest.mark.slow
def test_a_confined_worker_finds_it_and_rm_its_checkpoints(whole, model, tmp_path, monkeypatch):
    copied(whole, tmp_path / "MTP" / "mtp-Model-Q8_0.gguf", draft_alone(WHOLE))
    cache = tmp_path / "cache"
    monkeypatch.setattr(folders, "cache_dir", lambda: cache)
    with Worker(model, cache / "checkpoints", cache_dir=str(cache), draft_tokens=2) as worker:
        assert worker.greeting.notes == []  # one would say that it has no MTP block
        worker.ask(words(300, 0), 8)
    assert files_in(cache / "checkpoints")
    assert learned_path("", built(model).file) == learned_path("", read_gguf(model))
    erase_model(model, [])
    assert files_in(cache / "checkpoints") == []


@pytest.mark.slow
def test_checkpoints_outlast_its_coming_and_a_change_of_it(whole, model, tmp_path):
    def cached(length, draft_tokens=1):
        options = {"draft_tokens": draft_tokens, "cache_dir": str(tmp_path)}
        with rig(model, tmp_path / "checkpoints", **options) as r:
            return r.ask(words(length, 0), 1, snapshots=[length - 1]).cached

    assert cached(100) == 0
    head = copied(whole, model.with_name("mtp-Model.gguf"), draft_alone(WHOLE))
    assert cached(200) == 100
    os.utime(head, (0, 0))
    assert (cached(200), cached(210, draft_tokens=0)) == (199, 200)


@pytest.mark.parametrize("draft_tokens", [None, 1])
def test_its_larger_experts_get_only_spare_slots_unless_they_are_asked_for(
    whole, tmp_path, draft_tokens
):
    def widened(tensor):
        return replace(tensor, type=Q.F16) if "_exps" in tensor.name else tensor

    model = copied(whole, tmp_path / "Model.gguf", qwen4.blueprint(STREAMS, mtp=False))
    head = draft_alone(WHOLE)
    write_standin(tmp_path / "mtp-Model.gguf", replace(head, tensors=[*map(widened, head.tensors)]))
    *pools, own = layout_pools = built(model, draft_tokens).experts.pools
    store = mock.Mock(**{"shrink.return_value": []})
    tier = ExpertTier(store, _native.Tier.VRAM, layout_pools, HostMemory(), None)
    tier.grow(sum(pool.slot_bytes * pool.experts for pool in pools))
    grown = {call.args[1] for call in store.grow.mock_calls}
    assert (len(pools) in grown) == bool(draft_tokens)
    tier.grow(1 << 40)
    assert tier.nbytes >= sum(pool.slot_bytes * pool.experts for pool in (*pools, own))


def test_the_nearest_name_that_fits_is_taken(whole, model):
    head = draft_alone(WHOLE)
    other = replace(head, fields=head.fields | {"qwen4exp.embedding_length": 512})
    copied(whole, model.with_name("mtp-Model-Q4_K_M.gguf"), other)
    copied(whole, model.with_name("mtp-Another.gguf"), head)
    right = copied(whole, model.with_name("mtp-Model-Q8_0.gguf"), head)
    assert built(model).file.paths == (model, right)


@pytest.mark.parametrize("fault", ["cut short", "lacks the tensor"])
def test_a_damaged_one_costs_only_the_drafts(whole, model, fault, caplog):
    head = draft_alone(WHOLE)
    path = copied(whole, model.with_name("mtp-Model.gguf"), replace(head, tensors=head.tensors[1:]))
    if fault == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    assert built(model).file.paths == (model,)
    assert "no drafts from mtp-Model.gguf" in caplog.text and fault in caplog.text
