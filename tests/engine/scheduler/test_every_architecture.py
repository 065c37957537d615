"""What the scheduler does to a request changes no bit of its reply, whatever the model keeps for
it: streams and sparse attention, rings, latents, or a head's summary."""

from dataclasses import replace
from unittest import mock

import pytest

from moe_engine.memory.arena import OutOfMemory, Refused
from standins import deepseek, gemma, glm, qwen4, qwen_next
from standins.writer import write_standin
from tests.support.engine.scheduler_rig import MIB, configure, rig, words
from tests.support.engine.scripted_drafts import always_draft
from tests.support.engine.small_models import STREAMS

pytestmark = pytest.mark.slow

BLUEPRINTS = {
    "qwen4exp": lambda: qwen4.blueprint(STREAMS),
    "qwen3next": lambda: qwen_next.blueprint(
        replace(qwen_next.SIZES["tiny"], layers=2, hidden=1024, experts=12)
    ),
    "gemma4": lambda: gemma.blueprint(replace(gemma.SIZES["tiny"], layers=2)),
    "glm4moe": lambda: glm.blueprint(replace(glm.AIR["tiny"], layers=2), mtp=True),
    "deepseek2": lambda: glm.blueprint(replace(glm.FLASH["tiny"], layers=2), mtp=True),
    "deepseek41": lambda: deepseek.blueprint(deepseek.V41_SIZES["tiny"]),
}
KV_TYPES = {"qwen4exp": "fp4", "gemma4": "tq3", "deepseek2": "q4_0", "glm4moe": "f16"}
PROMPTS = [words(length, seed) for seed, length in enumerate((59, 62, 3, 33))]
COPY = [*PROMPTS[0][5:12], 1001, *PROMPTS[0][13:19], 1002]  # so that some lookups are right
REPLY = {"max_tokens": len(COPY) + 2, "forced": COPY}


@pytest.fixture(scope="module", params=BLUEPRINTS)
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return write_standin(folder / f"{request.param}.gguf", BLUEPRINTS[request.param]())


def test_drafts_company_preemption_and_a_restart_change_no_reply(path, tmp_path):
    kv_type = KV_TYPES.get(path.stem, "q8_0")
    settings = {"kv_type": kv_type, "ram_limit": 4096 * MIB, "context": 1024}
    with rig(path, **settings) as r:
        alone = [r.ask(prompt, **REPLY) for prompt in PROMPTS]
        follow_up = [*alone[0].history, 7]
        expected = r.ask(follow_up, scope="cold").logprobs

    with rig(path, tmp_path, draft_tokens=None, **settings) as r:
        always_draft(r, "lookup")
        replies = [r.submit(prompt, **REPLY) for prompt in PROMPTS]
        r.run_until(lambda: all(reply.tokens for reply in replies))
        with mock.patch.object(r.runner.sequences, "grow", side_effect=OutOfMemory("full")):
            r.scheduler.work()
        assert configure(r, ram_limit=2048 * MIB, experts_ram=0, suite=[(1, 2)]).refusal == ""
        r.finish()
        assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in alone]
        assert r.stats().prompts.parkings

        r.drop(None)
        assert r.ask(PROMPTS[0], **REPLY).logprobs == alone[0].logprobs
        assert 0 < r.stats().drafts.accepted < r.stats().drafts.drafted
        r.audit(tmp_path)

    with rig(path, tmp_path, draft_tokens=None, experts_ram=0, **settings) as r:
        resumed = r.ask(follow_up)
        assert ("prefetch" in r.engine.ram.use) == (r.runner.model.expert_layers > 1)
    assert (resumed.cached, resumed.logprobs) == (len(follow_up) - 2, expected)


@pytest.mark.parametrize(("saving", "resuming"), [(0, None), (None, 0)])
def test_checkpoints_serve_with_the_head_and_without(path, tmp_path, saving, resuming):
    if path.stem in ("qwen3next", "gemma4", "deepseek41"):
        pytest.skip("it has no head")
    settings = {"kv_type": KV_TYPES.get(path.stem, "q8_0"), "context": 1024}
    with rig(path, tmp_path, draft_tokens=saving, **settings) as r:
        follow_up = [*r.ask(words(70, 0), 2).history, 7]
        expected = r.ask(follow_up).logprobs
        r.drop(None)
        r.ask(words(70, 0), 2)
    with rig(path, tmp_path, draft_tokens=resuming, **settings) as r:
        model = r.runner.model
        assert bool(model.draft_head) == (resuming is None)
        if model.draft_head:
            always_draft(r, "head")
        resumed = r.ask(follow_up)
        assert (resumed.cached, resumed.logprobs) == (71, expected)
        assert not model.draft_head or r.stats().drafts.drafted
        if not model.headless.state_bytes:  # a head must not cost it the other prefixes
            assert r.ask([*follow_up[:30], 7], 1).cached == 30
        r.audit(tmp_path)


def test_a_chunk_that_is_given_up_costs_no_earlier_one_for_a_heads_sake(path):
    if path.stem not in ("glm4moe", "deepseek2"):
        pytest.skip("it has a state of its own")
    with rig(path, draft_tokens=2) as r:
        r.runner.largest_chunk = lambda: 16
        r.submit(words(33, 0))
        r.scheduler.work()
        r.on_poll = mock.Mock(side_effect=Refused("full"))
        with mock.patch.object(r.runner.arena, "withhold"):  # so small an arena has nothing to give
            r.scheduler.work()
        assert [checkpoint.length for checkpoint in r.cache.tree] == [16]


def test_a_scored_prompt_gets_the_probabilities_that_its_tokens_were_drawn_with(path):
    with rig(path, draft_tokens=None) as r:
        drawn = r.ask(PROMPTS[0], 12)
        scored = r.ask([*drawn.history, 7], 1, score_prompt=True)
    scores = [score for progress in scored.progress for score in progress.scores]
    assert scores[len(PROMPTS[0]) - 1 :][:12] == drawn.logprobs


def test_a_trunk_partly_in_ram_changes_no_reply(path, gpu_backend):
    if (path.stem, gpu_backend) == ("qwen3next", "emulated"):
        pytest.skip("it takes long, and its blocks are those of tests/engine/runner/test_spill.py")
    settings = {"backend": gpu_backend, "ram_limit": 4096 * MIB, "context": 1024, "draft_tokens": 2}
    if gpu_backend == "cuda":  # the start that tests the kernels leaves the driver a little more
        with rig(path, **settings):
            pass
    limit, replies = None, []
    for _ in range(2):
        with rig(path, vram_limit=limit, **settings) as r:
            always_draft(r, "lookup")
            replies.append(r.ask(PROMPTS[0][:27], 4, forced=COPY[:3]).logprobs)
            assert bool(r.engine.plan.spill.matrices) == bool(limit)
            limit = sum(r.engine.plan.vram_needs.values()) - 1
    assert replies[0] == replies[1]
