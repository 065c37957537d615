"""Trained weights through the CUDA kernels' source, against the CPU: `make test-emulated`.

Trained activations have outliers that random weights lack. One text goes through every layer, a
stretch on each of the three prompt paths and then in decoding, so that each path also reads the
keys that the others wrote. The stretches are short, since the emulator is slow: a path is chosen
by the length that its prompt claims.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from moe_engine._native import MAX_ROWS
from moe_engine.model_file.header import read_gguf
from moe_engine.ops.phase import SHORT_PREFILL_TOKENS
from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from moe_engine.text.tokenizer import Tokenizer
from moe_engine.text.vocabulary import Vocabulary
from tests.support.engine import driver
from tests.support.engine.closeness import ROUNDED_WORST, position_errors
from tests.support.paths import ROOT

TEXT = ROOT / "gateway/moe_gateway/ctl/check/passage.md"
# The first token has the largest activations, so it goes to the tensor cores alone.
STRETCHES = {"long prompt": 40, "short prompt": 24, "prompt by decode steps": 8, "decoding": 4}
# Some experts are then in VRAM, and the others are uploaded or left to the CPU.
TIERS = {"experts_vram": 512 << 20, "upload_share": 0.5}
MOST_MEDIAN = 0.07  # each side rounds in its own way, and may be 5% from the exact logits


def logits_by_stretch(path, backend, tokens, **settings):
    rest = iter(tokens)
    long, short, stepped, decoded = ([next(rest) for _ in range(n)] for n in STRETCHES.values())
    rows = []
    with driver.running(path, backend, context=1024, **settings) as engine:
        runner = engine.runner
        while runner.warm():
            pass
        sequence = runner.sequences.create()
        runner.prefill(Feed(sequence, long), on_logits=rows.extend, whole=SHORT_PREFILL_TOKENS + 1)
        runner.prefill(Feed(sequence, short), on_logits=rows.extend, whole=len(short))
        assert len(stepped) == MAX_ROWS
        for step in (stepped, *([token] for token in decoded)):
            (drawn,) = runner.decode([Feed(sequence, step)], [Draw()])
            rows += [runner.logits(row) for row in range(len(step))]
            assert drawn == rows[-1].argmax()
    centred = np.stack([row - row.mean() for row in rows])  # a shift of all changes nothing
    return dict(zip(STRETCHES, np.split(centred, np.cumsum([*STRETCHES.values()])), strict=False))


@pytest.fixture(scope="module")
def on_cpu_and_gpu(request):
    path = Path(os.environ.get("STARTER") or request.getfixturevalue("starter_model"))
    tokenizer = Tokenizer(Vocabulary.from_gguf(read_gguf(path)))
    tokens = tokenizer.encode(TEXT.read_text(), special=False)
    on_cpu = logits_by_stretch(path, "cpu", tokens)
    return on_cpu, logits_by_stretch(path, "emulated", tokens, **TIERS)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("stretch", STRETCHES)
def test_the_kernels_agree_with_the_cpu(on_cpu_and_gpu, stretch):
    expected, found = (logits[stretch] for logits in on_cpu_and_gpu)
    errors = position_errors(found, expected)
    same = np.sum(found.argmax(1) == expected.argmax(1))
    print(
        f"\n{stretch}: median error {np.median(errors):.2%}, worst {errors.max():.2%}, "
        f"the same best token at {same} of {len(errors)} positions"
    )
    assert np.median(errors) < MOST_MEDIAN
    assert errors.max() < ROUNDED_WORST
    assert same >= 0.75 * len(errors)
