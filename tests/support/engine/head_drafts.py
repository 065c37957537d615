"""What an MTP head guesses, for comparisons between back ends and with llama.cpp."""

from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from tests.support.engine.driver import feed, running
from tests.support.references.llama_drafts import DRAFTS, PROMPT


def draft_logits(path, backend, tokens, chunks=(), **settings):
    """Of the head's first guess after these tokens and one more."""
    with running(path, backend, draft_tokens=1, **settings) as engine:
        runner = engine.runner
        feed(runner, sequence := runner.sequences.create(), tokens, chunks)
        assert runner.draft(sequence, 5, 1)
        return runner.logits(0)


def greedy_drafts(path, backend, steps):
    """The first steps of a reply, in the form of `llama_drafts.recorded_drafts`."""
    chunks = () if backend == "cuda" else (30, 39)  # a card's prefill tips some near ties
    token, found = PROMPT[-1], []
    with running(path, backend, kv_type="f32", draft_tokens=DRAFTS) as engine:
        runner = engine.runner
        feed(runner, sequence := runner.sequences.create(), PROMPT[:-1], chunks)
        for _ in range(steps):
            (token,) = runner.decode([Feed(sequence, [token])], [Draw()])
            runner.sequences.grow(sequence, 1 + DRAFTS)
            found.append([token, *runner.draft(sequence, token, DRAFTS)])
    return found
