"""Several requests at once."""

from unittest import mock

import pytest

from moe_engine.memory.arena import OutOfMemory
from moe_engine.protocol import Cancel, Finished
from moe_engine.runner.memory_plan import CPU_PACING, SMALLEST_CHUNK, chunk_scratch_bytes
from moe_engine.text.grammar_limits import RUNNING_GRAMMAR_BYTES
from tests.support.engine.scheduler_rig import MIB, rig, words


def test_four_requests_share_steps_and_get_what_each_would_alone(hybrid, tuned_backend):
    prompts = [words(2 + seed, seed) for seed in range(5)]
    with rig(hybrid, backend=tuned_backend) as r:
        alone = [r.ask(prompt, 4, scope="alone") for prompt in prompts[::3]]
        before = r.stats().decode_steps
        together = [r.submit(prompt, 4 if tuned_backend != "cpu" else 30) for prompt in prompts]
        r.finish()
        assert [reply.logprobs[:4] for reply in together[::3]] == [a.logprobs for a in alone]
        assert r.stats().decode_steps - before < 0.65 * sum(len(t.tokens) for t in together)
        r.audit()


def test_a_burst_from_one_client_does_not_hold_up_another(hybrid):
    with rig(hybrid) as r:
        burst = [r.submit([seed], 10 + seed, session="busy") for seed in range(12)]
        r.run_until(lambda: burst[3].tokens)
        other = r.submit([99], 2, session="other")
        assert (r.stats().running, r.stats().queued) == (4, 9)
        r.run_until(lambda: other.tokens)
        assert sum(bool(reply.end) for reply in burst) <= 2
        r.finish()
        assert [len(reply.tokens) for reply in burst] == list(range(10, 22))


def test_agents_that_start_together_read_their_system_prompt_once(hybrid):
    system = words(200, 0)
    with rig(hybrid) as r:
        replies = [r.submit(system + words(9, seed), snapshots=[200]) for seed in range(3)]
        r.finish()
        assert [reply.cached for reply in replies] == [0, 200, 200]


@pytest.mark.parametrize(("disk", "prompts_ram"), [(True, 64 * MIB), (False, 0)])
def test_a_request_is_preempted_when_kv_runs_out(hybrid, tmp_path, monkeypatch, disk, prompts_ram):
    monkeypatch.setattr("moe_engine.runner.sequences.PAGE_BLOCK_BYTES", 1)
    monkeypatch.setattr("moe_engine.scheduler.policy.GROWTH_TOKENS", 1)
    with rig(hybrid) as r:
        expected = [r.ask([seed], 200).logprobs for seed in range(3)]
        sequence_bytes = r.runner.sequences.bytes_for(4)
    folder = tmp_path if disk else None
    monkeypatch.setattr("moe_engine.scheduler.admission.chunk_scratch_bytes", lambda *_: 0)
    with rig(hybrid, folder, room=2 * sequence_bytes + 70_000, prompts_ram=prompts_ram) as r:
        replies = [r.submit([seed], 200) for seed in range(3)]
        r.finish()
        assert r.stats().prompts.parkings > 0
        assert [reply.logprobs for reply in replies] == expected
        r.audit(folder)


def test_the_last_one_running_is_tried_again_while_others_are_preempted(hybrid):
    with rig(hybrid) as r:
        replies = [r.submit([seed], 9) for seed in range(2)]
        grow = r.runner.sequences.grow
        r.run_until(lambda: replies[1].tokens)
        failures = [OutOfMemory("scattered pages")] * 2  # one preempts the second request

        def failing(*arguments):
            if failures:
                raise failures.pop()
            grow(*arguments)

        r.runner.sequences.grow = failing
        r.finish()
        assert [reply.end.reason for reply in replies] == ["length", "length"]
        r.audit()


def test_a_reply_that_is_prefilled_again_takes_one_path_however_it_is_cut(hybrid):
    """A GPU chooses its kernels by the length of the whole prefill."""
    with rig(hybrid) as r:
        reply = r.submit([1], 100)
        r.run_until(lambda: len(reply.tokens) == 96)
        with mock.patch.object(r.runner, "decode", side_effect=OutOfMemory("its state is lost")):
            r.scheduler.work()
        r.runner.largest_chunk = lambda: 32
        r.runner.prefill_in_parts = prefill = mock.Mock(wraps=r.runner.prefill_in_parts)
        r.finish()
        assert [whole for (_, _, whole), _ in prefill.call_args_list] == [96, 96, 96]


def test_cached_pages_never_starve_a_prompt(hybrid):
    with rig(hybrid) as r:
        room = chunk_scratch_bytes(r.runner.model, CPU_PACING, SMALLEST_CHUNK) + 3 * MIB
    with rig(hybrid, room=room, prompts_ram=1 << 30) as r:
        for seed in range(16):
            r.ask(words(600, seed), snapshots=[100, 200, 300, 400, 500])
            r.audit()
        assert 0 < len(r.cache.tree) < 16


def test_a_request_that_can_never_fit_fails_alone(hybrid):
    with rig(hybrid, room=3 * MIB) as r:
        small, large = r.submit([1], 20), r.submit(words(9000, 1))
        r.finish()
        assert (small.end.reason, large.end.reason) == ("length", "error")
        assert "shorten the prompt" in large.end.detail
        r.audit()


def test_waiting_requests_can_be_cancelled(hybrid):
    with rig(hybrid) as r:
        replies = [r.submit([seed], 9) for seed in range(6)]
        r.run_until(lambda: replies[0].tokens)
        for reply in (replies[1], replies[5]):
            r.scheduler.handle(Cancel(id=reply.request.id))
        r.finish()
        reasons = [reply.end.reason for reply in replies]
        assert reasons == ["length", "cancelled", "length", "length", "length", "cancelled"]
        r.audit()


@pytest.fixture
def impatient(monkeypatch):
    for name in ("PATIENCE_SECONDS", "TURN_SECONDS"):
        monkeypatch.setattr(f"moe_engine.scheduler.policy.{name}", 0)
    monkeypatch.setattr("moe_engine.scheduler.policy.REVIEW_SECONDS", 0)


@pytest.mark.parametrize("newcomer", [{"scope": "other"}, {"session": "other"}])
@pytest.mark.parametrize("places", [8, 4])
def test_a_newcomer_gets_a_turn_beside_four_endless_replies(
    hybrid, impatient, monkeypatch, newcomer, places
):
    monkeypatch.setattr("moe_engine.scheduler.policy.MAX_RESIDENT", places)
    with rig(hybrid) as r:
        expected = [r.ask([seed], 40, scope="alone").logprobs for seed in range(4)]
        endless = [r.submit([seed], 40, session=str(seed)) for seed in range(4)]
        r.run_until(lambda: all(reply.tokens for reply in endless))
        r.ask([99], 2, **newcomer)
        order = [event.id for event in r.events if isinstance(event, Finished)]
        assert order[-5] == endless[-1].request.id + 1
        assert r.stats().prompts.parkings == (places == 4)
        assert [reply.logprobs for reply in endless] == expected
        r.audit()


def test_a_newcomer_gets_the_memory_of_an_endless_reply(hybrid, impatient, monkeypatch):
    monkeypatch.setattr("moe_engine.scheduler.admission.chunk_scratch_bytes", lambda *_: 0)
    with rig(hybrid) as r:
        expected = r.ask([1], 60).logprobs
        sequence_bytes = r.runner.sequences.bytes_for(5)
    with rig(hybrid, room=sequence_bytes * 19 // 10) as r:
        endless = r.submit([1], 60, session="a")
        r.run_until(lambda: endless.tokens)
        newcomer = r.submit([2], 2, session="b")
        r.run_until(lambda: newcomer.end)
        assert not endless.end and r.stats().prompts.parkings == 1
        r.finish()
        assert endless.logprobs == expected
        r.audit()


def test_the_engines_refusals_say_that_trying_again_is_no_use(hybrid):
    with rig(hybrid) as r:
        replies = [r.submit([10**6]), r.submit([1], grammar="start: nothing")]
        r.finish()
        assert [(reply.end.reason, reply.end.refused) for reply in replies] == [("error", True)] * 2


def test_each_grammar_in_use_has_ram_set_aside(hybrid):
    with rig(hybrid) as r:
        replies = [r.submit([seed], 9, grammar="start: /[a-z]{500}/") for seed in range(3)]
        r.run_until(lambda: all(reply.tokens for reply in replies))
        together = r.stats().ram_use["grammars"]
        r.finish()
        assert together - r.stats().ram_use["grammars"] == 2 * RUNNING_GRAMMAR_BYTES


def test_a_request_without_the_cache_leaves_no_checkpoint(hybrid):
    with rig(hybrid) as r:
        r.ask(words(200, 1), snapshots=[100], cached=False)
        assert not list(r.cache.tree)


def test_the_room_for_requests_does_not_depend_on_what_is_running(hybrid):
    with rig(hybrid) as r:
        capacity = r.runner.capacity_bytes
        seen = set()
        r.on_poll = lambda: seen.add(r.runner.capacity_bytes)
        for seed in range(2):
            r.ask(words(600, seed), snapshots=[100])
        assert seen == {capacity}


def test_a_request_preempted_for_memory_waits_until_another_ends(hybrid):
    with rig(hybrid) as r:
        older = r.submit([1], 20)
        younger = r.submit([2], 20)
        r.run_until(lambda: younger.tokens)
        with mock.patch.object(r.runner.sequences, "grow", side_effect=OutOfMemory("full")):
            r.scheduler.work()
        sent = len(younger.tokens)
        with mock.patch("moe_engine.scheduler.policy.overdue", return_value=[]):
            r.run_until(lambda: older.end)
        assert len(younger.tokens) == sent
        r.finish()
        assert len(younger.tokens) == 20
