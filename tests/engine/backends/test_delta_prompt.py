"""DeltaNet's recurrences over a prompt, against decoding's."""

import numpy as np
import pytest

from moe_engine._native import CONV_TAPS, DELTA_DIM
from moe_engine.memory.base import Block
from moe_engine.model_file.formats import F32
from moe_engine.ops.tensors import Convolution, DeltaRule
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence
from tests.support.engine.products import GPUS, gpu_rig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    with gpu_rig(request.param, [F32]) as r:
        yield r


def delta_net(r, grouped, cuts, decoding=False):
    """The outputs for 37 rows, then the last state and two snapshots."""
    rng = np.random.default_rng(0)
    heads, channels = 4, 8 * DELTA_DIM
    history = (CONV_TAPS - 1) * channels
    with r.ops.scratch:
        convolution = Convolution(r.floats(rng.normal(size=(channels, CONV_TAPS))), 0)
        decay, bias = r.floats(-rng.uniform(0.01, 1, heads)), r.floats(rng.normal(size=heads))
        rule = DeltaRule(2, heads, decay, bias, 4 * history, 1e-6, grouped)
        states = r.tensor(rng.normal(size=(3, history + heads * DELTA_DIM**2)))
        sequence = Sequence(state=Block(states.address, 4 * states.width))
        marks = {2: states.slice(1, 1).address, 33: states.slice(2, 1).address}
        inputs = [r.tensor(rng.normal(size=(37, width))) for width in (channels, heads, heads)]
        outs = []
        for count in cuts:
            first = len(sequence.tokens)
            x, alpha, beta = (tensor.slice(first, count) for tensor in inputs)
            inside = {at: to for at, to in marks.items() if first < at <= first + count}
            tile = r.tile([Feed(sequence, [0] * count, inside)], decoding)
            mixed = r.ops.convolve(x, convolution, tile)
            outs.append(r.read(r.ops.delta_rule(mixed, alpha, beta, rule, tile)))
        return np.vstack(outs), r.read(states)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_delta_prompt_keeps_its_bits_however_it_is_cut(gpu, grouped):
    expected = delta_net(gpu, grouped, [8, 8, 8, 8, 5], decoding=True)
    for cuts in ([37], [1, 2, 17, 1, 16]):
        assert all(map(np.array_equal, delta_net(gpu, grouped, cuts), expected))
