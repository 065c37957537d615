"""What a request resumes from, and that resuming changes no result."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine.protocol import Cancel
from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from tests.support.engine.driver import relative_error
from tests.support.engine.scheduler_rig import MIB, files_in, rig, words


def uninterrupted(runner, prompt, reply, added):
    """The last logits of one sequence that is read as two turns are, and never leaves memory."""
    sequence = runner.sequences.create()
    runner.prefill(Feed(sequence, prompt[:-1]), whole=len(prompt))
    for token in (prompt[-1], *reply[:-1]):
        runner.decode([Feed(sequence, [token])], [Draw()])
    runner.prefill(Feed(sequence, [reply[-1], *added[:-1]]), whole=len(added) + 1)
    runner.decode([Feed(sequence, added[-1:])], [Draw()])
    runner.sequences.destroy(sequence)
    return runner.logits(0)


def test_logits_after_a_restore_are_exact_from_every_tier(model, tuned_backend, tmp_path):
    prompt, added = words(66, 1), words(26, 2)
    with rig(model, tmp_path, tuned_backend) as r:
        first = r.ask(prompt, 2, session="a")
        expected, follow_up = uninterrupted(r.runner, prompt, first.tokens, added), first.history
        for tier in dict.fromkeys((r.cache.memory_tiers.device.name, "ram")):
            if tier == "ram":
                r.cache.memory_tiers.leave_vram(0)
            assert r.holdings()["a"].tier == tier
            reply, logits = r.first_logits(follow_up + added, session="b")
            assert reply.cached == len(follow_up) - 1
            np.testing.assert_array_equal(logits, expected)
            r.drop("b")
            r.audit()
        cold, logits = r.first_logits(follow_up + added, scope="another key", side=True)
        assert cold.cached == 0
        assert relative_error(logits, expected) < (1e-6 if tuned_backend == "cpu" else 0.05)
    with rig(model, tmp_path, tuned_backend) as r:
        assert r.holdings()["a"].tier == "disk"
        reply, logits = r.first_logits(follow_up + added)
        assert reply.cached == len(follow_up) - 1
        np.testing.assert_array_equal(logits, expected)
        r.audit(tmp_path)


def test_a_snapshot_inside_a_pass_is_exact(hybrid, tuned_backend):
    system, other = words(20, 1), words(30, 2)
    kept = 20 if tuned_backend == "cpu" else 16  # a GPU takes it at the end of a DeltaNet chunk
    with rig(hybrid, backend=tuned_backend) as r:
        r.ask(system + words(8, 3), 1, snapshots=[20])
        resumed, logits = r.first_logits(system + other)
        cold, expected = r.first_logits(system + other, scope="cold")
        assert (resumed.cached, cold.cached) == (kept, 0)
        np.testing.assert_array_equal(logits, expected)


@pytest.mark.slow
def test_short_chunks_change_no_bit_of_a_hybrid_model_on_a_gpu(hybrid, gpu_backend):
    """Equal halves would end inside a run of rows that DeltaNet takes together."""
    prompt = words(68, 1)
    with rig(hybrid, backend=gpu_backend) as r:
        whole, expected = r.first_logits(prompt, scope="whole")
        r.runner.pacing = replace(r.runner.pacing, largest_chunk=64, disk_factor=1)
        cut, logits = r.first_logits(prompt, scope="cut")
        assert len(cut.progress) > len(whole.progress)
        np.testing.assert_array_equal(logits, expected)


def test_edits_retries_and_forks_resume_from_the_nearest_snapshot(hybrid):
    prompt = words(400, 1)
    with rig(hybrid) as r:
        first = r.ask(prompt, snapshots=[100, 256, 390], preamble=100)
        for changed_at, cached in ((399, 390), (390, 390), (389, 256), (101, 100), (99, 0)):
            edited = [*prompt[:changed_at], 1001, *words(20, changed_at)]
            reply = r.ask(edited)
            assert reply.cached == cached
            assert reply.logprobs == r.ask(edited, scope=f"cold {changed_at}").logprobs
        retry = r.ask(prompt)
        assert (retry.cached, retry.logprobs) == (390, first.logprobs)
        r.audit()


def test_without_recurrent_state_any_prefix_is_reused(tiny_model):
    prompt = words(200, 1)
    with rig(tiny_model("granite")) as r:
        r.ask(prompt)
        for shared in (199, 128, 77, 1):
            edited = [*prompt[:shared], 1001, 1002]
            reply = r.ask(edited)
            assert reply.cached == shared
            assert reply.logprobs == r.ask(edited, scope=f"cold {shared}").logprobs


def test_conversations_share_the_pages_of_their_system_prompt(hybrid):
    system = words(640, 1)
    with rig(hybrid) as r:
        for seed in range(3):
            r.ask(system + words(20, seed), snapshots=[640], preamble=640)
        sequences = r.runner.sequences
        expected = (10 + 3) * sequences.pages.page_bytes + 4 * sequences.state_bytes
        assert r.stats().prompts.ram_bytes == expected


def test_a_cancelled_prompt_keeps_its_progress(hybrid):
    prompt = words(2500, 1)
    with rig(hybrid) as r:
        left = r.submit(prompt)
        r.on_poll = lambda: r.scheduler.handle(Cancel(id=left.request.id))
        r.finish()
        again = r.ask(prompt)
        assert left.end.reason == "cancelled"
        assert again.cached == 833  # the first of three chunks
        assert again.logprobs == r.ask(prompt, scope="cold").logprobs


@pytest.mark.parametrize("side", [True, False])
def test_side_requests_and_subagents_do_not_evict_their_parent(hybrid, side):
    with rig(hybrid, prompts_ram=MIB) as r:
        parent = r.ask(words(100, 0), session="parent")
        for seed in range(1, 6):  # each is longer and newer, so worth more than the parent
            session = "parent" if side else f"child {seed}"
            r.ask(words(900, seed), session=session, parent="parent", side=side, snapshots=[800])
            r.audit()
        assert r.ask([*parent.history, 5], session="parent").cached == 102


def test_eviction_keeps_what_costs_most_to_read_again_unless_it_is_stale(hybrid):
    with rig(hybrid, prompts_ram=MIB) as r:
        long = r.ask(words(900, 0), session="long")
        for seed in range(1, 6):
            r.ask(words(30, seed), session=f"short {seed}")
        assert {"long", "short 5"} <= r.holdings().keys()
        assert "short 1" not in r.holdings()
        next(c for c in r.cache.tree if "long" in c.sessions).used_at -= 86_400
        r.ask(words(30, 6))
        assert r.ask([*long.history, 5]).cached == 0


def test_a_conversations_end_outlasts_the_snapshots_before_it(hybrid):
    with rig(hybrid, prompts_ram=MIB) as r:
        first = r.ask(words(900, 0), snapshots=[899])
        for seed in range(1, 6):
            r.ask(words(30, seed))
        assert r.ask([*first.history, 5]).cached == 902


def test_what_leaves_ram_comes_back_from_disk(model, tmp_path):
    with rig(model, tmp_path, prompts_ram=0) as r:
        first = r.ask(words(150, 0), session="a")
        assert r.holdings()["a"].tier == "disk"
        reply = r.ask([*first.history, 5])
        assert reply.cached == 152
        assert reply.logprobs == r.ask([*first.history, 5], scope="cold").logprobs
        r.audit(tmp_path)


def test_dropping_erases_a_session_and_only_that(hybrid, tmp_path):
    system = words(128, 0)
    with rig(hybrid, tmp_path) as r:
        a, b = (r.ask(system + words(99, s), session=s, snapshots=[128]) for s in "ab")
    with rig(hybrid, tmp_path) as r:
        running = r.submit([*a.history, 5], 500, session="a")
        r.run_until(lambda: running.tokens)
        r.drop("a")
        assert running.end.reason == "cancelled"
        assert list(r.holdings()) == ["b"]
        assert len(files_in(tmp_path)) == 1 + 4 + 1  # b's manifest, pages and state
        r.audit(tmp_path)
        assert r.ask([*b.history, 5], session="b").cached == len(b.history) - 1
        r.drop("b")
    assert files_in(tmp_path) == []


def test_ram_for_snapshots_is_taken_while_idle_and_given_up_on_demand(hybrid):
    with rig(hybrid, two_tiers=True) as r:
        ram, nbytes = r.engine.ram, r.engine.ram.memory.rounded(r.runner.model.state_bytes)
        r.run_until(lambda: r.scheduler.seconds_until_work())
        spares = {block.address for block in r.cache.memory_tiers.ram.spares}
        assert ram.use["spare"] == 2 * nbytes
        r.ask(words(40, 1), snapshots=[20])
        (snapshot,) = (c.state for c in r.cache.tree if c.length == 20)
        assert snapshot.address in spares and ram.use["prompts"] == nbytes
        r.audit()
        r.cache.memory_tiers.reclaim(r.cache.memory_tiers.ram, ram.available_bytes + 1)
        assert "spare" not in ram.use and len(list(r.cache.tree)) == 2
