import numpy as np
import pytest

from moe_engine.runner import draft_vocabulary
from moe_engine.runner.draft_vocabulary import scored_tokens
from tests.support.engine.driver import feed, running

VOCAB = 248_320
ENGLISH, CHINESE, RUSSIAN, SPECIAL = 500, 110_000, 200_000, VOCAB - 5


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([ENGLISH] * 300, 98_304),
        ([ENGLISH] * 300 + [SPECIAL] * 3, 98_304),
        ([ENGLISH, CHINESE] * 150, 163_840),
        ([ENGLISH] * 300 + [RUSSIAN] * 6, VOCAB),
        ([RUSSIAN] * 300 + [ENGLISH] * 256, 98_304),
        ([ENGLISH, RUSSIAN], VOCAB),
    ],
)
def test_the_recent_tokens_decide(tokens, expected):
    assert scored_tokens(tokens, VOCAB) == expected


def test_a_small_vocabulary_is_scored_whole():
    assert scored_tokens([1, 2, 3], 50_000) == 50_000


@pytest.mark.slow
def test_the_head_guesses_the_best_of_the_part_that_it_scores(tiny_model, backend, monkeypatch):
    with running(tiny_model(), backend, draft_tokens=2) as engine:
        runner, sequence = engine.runner, engine.runner.sequences.create()
        feed(runner, sequence, [3, 4])
        runner.draft(sequence, 5, 1)
        whole = runner.logits(0)
        size = int(whole.argmax())  # which leaves the best guess out
        monkeypatch.setattr(draft_vocabulary, "SIZES", (size,))
        assert runner.draft(sequence, 5, 1) == [whole[:size].argmax()]
        np.testing.assert_allclose(runner.logits(0), whole[:size], atol=1e-5)
