from collections import Counter

import numpy as np
import pytest

from moe_engine.backends.cuda.sampler import DrawPacker, launch_sampler, take_workspace
from moe_engine.protocol import Sampling
from moe_engine.sampling.sampler import NO_TOKEN, Draw, Sampler, log_probabilities, sample
from tests.support.engine.op_rig import rig

SHARES = np.array([0.05, 0.4, 0.02, 0.25, 0.13, 0.15])
LOGITS = np.log(SHARES).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"temperature": 0.5}, [0, 1, 2, 3, 4, 5]),
        ({"temperature": 0}, [1]),
        ({"top_k": 3}, [1, 3, 5]),
        ({"top_p": 0.7, "temperature": 3}, [1, 3, 5]),
        ({"top_p": 0.0}, [1]),
        ({"top_k": 3, "top_p": 0.7}, [1, 3]),
        ({"min_p": 0.3}, [1, 3, 4, 5]),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, kept):
    sampler, counts = Sampler(Sampling(seed=1, **settings), [0]), Counter()
    for _ in range(3000):
        counts[token := sample(LOGITS, sampler.draw())] += 1
        sampler.accept(token)
    expected = SHARES[kept] ** (1 / (settings.get("temperature") or 1))
    assert sorted(counts) == kept
    np.testing.assert_allclose(
        [counts[t] / 3000 for t in kept], expected / expected.sum(), atol=0.03
    )


def greedy_run(count, prompt=(5,), logits=(3.0, 2.5, 1.2, -1.0, -1.2, -9.0), **settings):
    sampler, tokens = Sampler(Sampling(temperature=0, **settings), list(prompt)), []
    for _ in range(count):
        tokens.append(sample(np.array(logits, np.float32), sampler.draw()))
        sampler.accept(tokens[-1])
    return tokens


def test_penalties_and_bias():
    assert greedy_run(4, presence_penalty=2) == [0, 1, 2, 0]
    assert greedy_run(6, frequency_penalty=1) == [0, 1, 0, 1, 2, 0]
    assert greedy_run(2, prompt=[0], presence_penalty=2) == [0, 1]
    assert greedy_run(5, prompt=[0], repeat_penalty=4, repeat_last_n=2) == [1, 2, 0, 1, 2]
    assert greedy_run(1, prompt=[0], logits=(-1.0, -1.5), repeat_penalty=2) == [1]
    assert greedy_run(2, logit_bias={3: 4.5}, presence_penalty=1) == [3, 0]


def test_a_seed_repeats_and_no_seed_does_not():
    def run(seed):
        sampler = Sampler(Sampling(seed=seed), [0])
        return [sampler.accept(0) or sample(LOGITS, sampler.draw()) for _ in range(60)]

    assert run(7) == run(7) != run(8)
    assert run(None) != run(None)


def test_masks_bans_and_forced_tokens():
    sampler = Sampler(Sampling(temperature=0), [0], banned=(1,))
    assert sample(LOGITS, sampler.draw()) == 3
    assert sample(LOGITS, sampler.draw(mask=np.array([0b010110], np.uint32))) == 4
    assert sample(LOGITS, sampler.draw(mask=np.array([0b10], np.uint32))) == NO_TOKEN
    assert sample(LOGITS, sampler.draw(forced=2)) == 2
    assert sample(LOGITS * np.float32("nan"), sampler.draw()) == NO_TOKEN


def test_log_probabilities():
    result = log_probabilities(LOGITS + 7, 4, 2)
    assert result.chosen == pytest.approx(np.log(0.13), abs=1e-6)
    assert [token for token, _ in result.top] == [1, 3]


def test_the_gpu_draws_the_same_tokens(gpu_backend):
    rng = np.random.default_rng(0)
    vocab, count = (248_320, 400) if gpu_backend == "cuda" else (5_003, 48)
    logits = (rng.normal(size=(count, vocab)) * rng.choice([0.5, 4], (count, 1))).astype(np.float32)
    logits[0, 77], logits[1, [900, 30]] = np.nan, 99
    draws = [Draw(), Draw(), Draw(forced=12), Draw(mask=np.zeros(-(-vocab // 32), np.uint32))]
    while len(draws) < count:
        settings = Sampling(
            temperature=float(rng.choice([0, 0.6, 1, 5])),
            top_k=int(rng.choice([0, 0, 1, 20, 2000])),
            top_p=float(rng.choice([1, 0.95, 0.3, 0])),
            min_p=float(rng.choice([0, 0, 0.1])),
            presence_penalty=1.5,
            repeat_penalty=1.3,
            seed=len(draws),
        )
        sampler = Sampler(settings, [1, 2])
        for token in logits[len(draws)].argsort()[-300::2].tolist():
            sampler.accept(token)
        mask = rng.integers(2**32, size=-(-vocab // 32), dtype=np.uint32)
        draws.append(sampler.draw(mask if len(draws) % 2 else None))

    with rig(gpu_backend) as r:
        packer, tokens = DrawPacker(r.arena), []
        for at in range(0, count, 8):
            with r.ops.scratch:
                table = r.place(np.frombuffer(packer.pack(draws[at : at + 8]), np.uint8))
                out = r.ops.scratch.take(32)
                rows = r.tensor(logits[at : at + 8])
                launch_sampler(r.ops, rows, take_workspace(r.ops, rows), table, out)
                tokens += r.ops.memory.read(out, np.int32, 8).tolist()
    assert tokens[:4] == [NO_TOKEN, 30, 12, NO_TOKEN]
    assert tokens == list(map(sample, logits, draws))


@pytest.mark.parametrize("penalty", [0, 1.5])
def test_later_draws_are_foreseen_unless_penalties_change_them(penalty):
    sampler = Sampler(Sampling(seed=3, presence_penalty=penalty), [1, 2])
    first, *later = sampler.draw().with_likely_next(3)
    assert first.is_same(sampler.draw()) and len(later) == 3
    for token, likely in enumerate(later):
        sampler.accept(token)
        assert likely.is_same(sampler.draw()) == (not penalty)
        assert not first.is_same(sampler.draw()) and not likely.is_same(sampler.draw(forced=7))
