"""Drafts change how soon tokens come, and nothing else."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

from moe_engine import _native
from moe_engine.memory.arena import OutOfMemory
from moe_engine.protocol import Cancel, ReasoningSpec, Sampling
from moe_engine.scheduler.drafts.lookup import look_up
from moe_engine.text.vocabulary import Vocabulary
from standins import qwen
from standins.writer import write_standin
from tests.support.engine.driver import relative_error
from tests.support.engine.head_drafts import draft_logits, greedy_drafts
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.scripted_drafts import always_draft, script_drafts
from tests.support.engine.small_models import HYBRID
from tests.support.references import llama_drafts

PROMPT = words(50, 0)
GREEDY = Sampling(temperature=0)
PENALISED = Sampling(seed=5, top_k=40, top_p=0.95, presence_penalty=1.5, repeat_penalty=1.3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_standin(tmp_path_factory.mktemp("drafts") / "m.gguf", qwen.blueprint(HYBRID), 0)


@pytest.fixture(scope="module")
def unquantised(tmp_path_factory):
    path = llama_drafts.write_model(tmp_path_factory.mktemp("drafts"))
    yield path
    path.unlink()


def reply_to(r, prompt, max_tokens, **fields):
    reply = r.submit(prompt, max_tokens, **fields)
    r.finish()
    return reply


def follow(r, history, share):
    return script_drafts(r, lambda at: history[min(at, len(history) - 1)], lambda: share)


def test_the_head_drafts_what_llama_cpp_does(unquantised, backend):
    steps = 4 if backend == "reference" else llama_drafts.STEPS
    assert greedy_drafts(unquantised, backend, steps) == llama_drafts.recorded_drafts()[:steps]


@pytest.mark.parametrize("sampling", [GREEDY, PENALISED], ids=["greedy", "penalised"])
def test_replies_and_their_checkpoints_are_the_same(model, tuned_backend, sampling):
    count = 16 if tuned_backend == "emulated" else 100  # both pass the end of a KV page
    with rig(model, backend=tuned_backend) as r:
        plain = r.ask(PROMPT, count, sampling=sampling)
        plain_next = r.ask([*plain.history, 7], 2, sampling=sampling)
    with rig(model, backend=tuned_backend, draft_tokens=3) as r:
        follow(r, plain.history, 0.7)
        drafted = r.ask(PROMPT, count, sampling=sampling)
        stats = r.stats().drafts
        drafted_next = r.ask([*plain.history, 7], 2, sampling=sampling)
        r.audit()
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert (drafted_next.cached, drafted_next.logprobs) == (plain_next.cached, plain_next.logprobs)
    assert count / 4 < stats.accepted < stats.drafted


def test_a_pass_prepares_the_head_as_steps_do(model, tuned_backend):
    stepped = draft_logits(model, "cpu", PROMPT[:12])
    assert relative_error(stepped, draft_logits(model, tuned_backend, PROMPT[:12], (5, 7))) < 0.05


def test_a_checkpoint_holds_what_the_head_needs(model, tmp_path):
    def drafts_of(r):
        always_draft(r, "head")
        head, seen = r.runner.draft, []
        r.runner.draft = lambda *arguments: seen.append(head(*arguments)) or seen[-1]
        return r.ask([*first.history, 7], 8, sampling=GREEDY).cached, seen

    with rig(model, tmp_path, draft_tokens=2) as r:
        first = r.ask(words(300, 1), 8, sampling=GREEDY)
    with rig(model, tmp_path, draft_tokens=2) as r:
        cached, resumed = drafts_of(r)
    with rig(model, draft_tokens=2) as r:
        assert drafts_of(r) == (0, resumed)
    assert cached == 307 and len(resumed) > 4


@pytest.mark.parametrize("limit", ["stop_string", "grammar", "context", "forced"])
def test_a_reply_ends_where_it_would_have(model, limit):
    with rig(model, context=80) as r:
        text = Vocabulary.from_gguf(r.runner.model.file).piece
        pieces = [text(token) for token in r.ask(PROMPT, 30, sampling=GREEDY).tokens]
        fields = {
            "stop_string": {"stop_strings": [next(p for p in pieces[9:] if p.isalpha()).decode()]},
            "grammar": {"grammar": "start: /[a-f]{9}-[0-9]{7}/"},
            "context": {},
            "forced": {"forced": [3, 4, 5, 6, 7, 8]},
        }[limit] | {"sampling": GREEDY}
        plain = reply_to(r, PROMPT, 99, **fields)
    assert plain.end.reason == {"stop_string": limit, "grammar": "eos"}.get(limit, "length")
    for share in (0.5, 1):
        with rig(model, context=80, draft_tokens=4) as r:
            follow(r, plain.history, share)
            drafted = reply_to(r, PROMPT, 99, **fields)
            assert (drafted.tokens, drafted.end.reason) == (plain.tokens, plain.end.reason)
            assert r.stats().drafts.accepted > 0
            assert [c.length for c in r.cache.tree] == [len(plain.history) - 1]


def test_a_drafted_end_token_is_not_kept_where_it_closes_the_reasoning(model):
    with rig(model, draft_tokens=4) as r:
        eos = Vocabulary.from_gguf(r.runner.model.file).eos
        script_drafts(r, lambda at: eos, lambda: 1)
        reasoning = ReasoningSpec(open=True, end_text="never", closing=[3, 4, 5])
        sampling = Sampling(temperature=0, logit_bias={eos: 100})
        reply = reply_to(r, PROMPT, 9, reasoning=reasoning, sampling=sampling, ignore_eos=False)
        assert reply.tokens == [3, 4, 5] * 3
        assert r.stats().drafts.drafted > 0 == r.stats().drafts.accepted


def test_sampled_tokens_keep_their_distribution(model):
    """The draft is always the likeliest second token, which a careless check would favour."""
    prompt, runs = PROMPT[:4], 600
    fields = {"forced": [9], "top_logprobs": 4}
    with rig(model, draft_tokens=2) as r:
        top = r.ask(prompt, 3, sampling=GREEDY, **fields).logprobs[1].top
        script_drafts(r, lambda at: 9 if at == len(prompt) else top[0][0], lambda: 1)
        samplings = (Sampling(seed=seed, top_k=4) for seed in range(runs))
        seen = Counter(r.ask(prompt, 3, sampling=s, **fields).tokens[1] for s in samplings)
        assert r.stats().drafts.accepted == runs + seen[top[0][0]]
    chances = np.exp([logprob for _, logprob in top])
    expected, counts = runs * chances / chances.sum(), [seen[token] for token, _ in top]
    assert sum(counts) == runs
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-squared, 3 degrees, p = 0.001


def test_memory_is_held_only_while_drafting(model):
    with rig(model, draft_tokens=2) as r:
        payoff, arena = follow(r, [0], 0), r.runner.arena
        reply = r.submit(PROMPT, 40)
        r.run_until(lambda: len(reply.tokens) > 3)
        assert arena.use["drafts"] == 2 * arena.memory.rounded(r.runner.model.state_bytes)
        payoff.count = 0
        r.scheduler.work()
        assert "drafts" not in arena.use
        payoff.count = 2
        r.finish()
        assert "drafts" not in arena.use


def test_auto_takes_only_a_part_of_what_the_experts_have(model):
    with rig(model, draft_tokens=None) as r:
        follow(r, [0], 0)
        arena, copy = r.runner.arena, r.runner.arena.memory.rounded(r.runner.model.state_bytes)
        reply = r.submit(PROMPT, 12)
        r.run_until(lambda: reply.tokens)
        r.scheduler._drafter.release_memory()
        arena.reserve("kv", arena.available_bytes - 20 * copy)
        r.scheduler.work()
        assert arena.use["drafts"] == 2 * copy


def test_drafts_that_find_no_memory_show_as_paused(model):
    with rig(model, draft_tokens=2) as r:
        follow(r, [0], 0)
        allocate = r.runner.arena.allocate

        def all_but_drafts(purpose, nbytes):
            if purpose == "drafts":
                raise OutOfMemory("full")
            return allocate(purpose, nbytes)

        with mock.patch.object(r.runner.arena, "allocate", all_but_drafts):
            r.ask(PROMPT, 5)
        assert (r.stats().drafts.paying, r.stats().drafts.drafted) == (False, 0)
        r.ask(PROMPT, 5)
        assert r.stats().drafts.paying


def test_a_request_does_not_draft_while_another_is_read(model):
    with rig(model, draft_tokens=2) as r:
        follow(r, [0], 0)
        talker, held = r.submit(PROMPT, 5000), []
        r.run_until(lambda: len(talker.tokens) > 3)
        r.on_poll = lambda: held.append(r.runner.arena.use.get("drafts", 0))
        reader, before = r.submit(words(600, 1), 1), r.stats().drafts.drafted
        r.run_until(lambda: reader.end)
        assert set(held) == {0} and r.stats().drafts.drafted == before


def test_a_request_that_must_wait_leaves_the_drafts_their_memory(model, monkeypatch):
    monkeypatch.setattr("moe_engine.scheduler.policy.GROWTH_TOKENS", 1 << 40)  # no two fit
    with rig(model, draft_tokens=2) as r:
        follow(r, [0], 0)
        talker, waiter = r.submit(PROMPT, 20), r.submit([1])
        with mock.patch.object(r.runner.arena, "allocate", wraps=r.runner.arena.allocate) as spy:
            r.run_until(lambda: talker.end)
        assert not waiter.tokens
        assert [call.args[0] for call in spy.call_args_list].count("drafts") == 2


@pytest.mark.parametrize("sent", [9, 10, 11])
def test_a_reply_is_saved_when_the_gateway_goes_between_two_drafts(model, tmp_path, sent):
    prompt = PROMPT * 2  # a shorter one is not worth a file
    with rig(model) as r:
        plain = r.ask(prompt, 20, sampling=GREEDY)
    with rig(model, tmp_path, draft_tokens=2) as r:
        follow(r, plain.history, 1)
        reply = r.submit(prompt, 20, sampling=GREEDY)

        def take(event, deliver=reply.take):
            if len(reply.tokens) == sent:
                raise BrokenPipeError
            deliver(event)

        reply.take = take
        with pytest.raises(BrokenPipeError):
            r.finish()
    with rig(model, tmp_path, draft_tokens=2) as r:
        rest = r.ask(plain.history[: len(prompt) + sent + 1], 3, sampling=GREEDY)
    assert (rest.cached, rest.logprobs) == (len(prompt) + sent, plain.logprobs[sent + 1 :][:3])


@pytest.mark.parametrize("fault", ["cancel", "read_error"])
def test_a_reply_that_is_cut_off_leaves_no_wrong_state(model, fault):
    with rig(model) as r:
        plain = r.ask(PROMPT, 30, sampling=GREEDY)
    with rig(model, draft_tokens=3) as r:
        follow(r, plain.history, 0.6)
        reply, step = r.submit(PROMPT, 30, sampling=GREEDY), r.runner.decode
        r.run_until(lambda: len(reply.tokens) > 9)

        def failing(*arguments):
            step(*arguments)
            raise _native.ReadError("a bad sector")

        if fault == "cancel":
            r.scheduler.handle(Cancel(id=reply.request.id))
        with mock.patch.object(r.runner, "decode", failing):
            r.finish()
        assert "drafts" not in r.runner.arena.use
        r.audit()
        rest = r.ask(reply.history, 3, sampling=GREEDY)
    assert rest.cached == (len(reply.history) - 1 if fault == "cancel" else 0)
    assert rest.logprobs == plain.logprobs[len(reply.tokens) :][:3]


def test_a_rejected_draft_does_not_mislead_the_head(model, tuned_backend):
    def guesses(feed_drafts):
        with rig(model, backend=tuned_backend, draft_tokens=2) as r:
            always_draft(r, "head")
            head, seen = r.runner.draft, []

            def draft(sequence, token, count):
                head(sequence, token, 1)
                seen.append(r.runner.logits(0))
                return feed_drafts[:count]

            r.runner.draft = draft
            r.ask(PROMPT[:3], 5, forced=[3, 4, 5, 6, 7])
        return np.stack(seen)

    assert np.array_equal(guesses([8, 9]), guesses([]))


def test_a_head_that_guesses_nothing_counts_as_wrong(model):
    with rig(model, draft_tokens=2) as r:
        payoff = r.scheduler._drafter.payoff
        record = payoff.record_step
        payoff.record_step = lambda chosen, seconds: record(chosen, 1.3 if chosen else 1)
        r.runner.draft = mock.Mock(return_value=[])  # as when its logits are not numbers
        r.ask([*range(8)], 100, forced=[*range(100, 200)])
        assert 0 < r.runner.draft.call_count < 25


def test_a_dry_spell_thins_out_the_lookups_and_a_copy_still_ends_it(tiny_model):
    with rig(tiny_model("granite"), draft_tokens=None) as r:
        drafter = r.scheduler._drafter
        record = drafter.payoff.record_step
        drafter.payoff.record_step = lambda chosen, seconds: record(chosen, 1)
        with mock.patch("moe_engine.scheduler.drafts.drafter.look_up", wraps=look_up) as lookups:
            r.ask([*range(40)], 100, forced=[*range(100, 200)])
        assert lookups.call_count < 50 and not r.stats().drafts.drafted
        r.ask([*range(40)], 40, forced=[*range(40)])
        assert r.stats().drafts.accepted > 20


def test_a_file_without_a_head_says_so(tiny_model):
    with rig(tiny_model("granite"), draft_tokens=2) as r:
        assert r.engine.notes == (
            "drafts come only from the conversation, because this file has no MTP block",
        )


@pytest.mark.parametrize("variant", ["hybrid", "granite", "gpt_oss"])
def test_looked_up_drafts_change_no_reply(model, tiny_model, variant):
    """The reply is made to copy the prompt but for two tokens, and is then left to itself."""
    path = model if variant == "hybrid" else tiny_model(variant)
    copy = [*PROMPT[5:20], 1001, *PROMPT[21:30], 1002, *PROMPT[40:45]]

    def converse(r):
        first = r.ask(PROMPT, 40, forced=copy, sampling=PENALISED)
        second = r.ask([*first.history, 7], 2, sampling=PENALISED)
        r.audit()
        return first.tokens, first.logprobs, second.cached, second.logprobs

    with rig(path) as r:
        plain = converse(r)
    with rig(path, draft_tokens=None) as r:
        always_draft(r, "lookup")
        assert converse(r) == plain
        stats = r.stats().drafts
    assert 20 <= stats.accepted < stats.drafted
