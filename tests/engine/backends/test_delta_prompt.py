"""A DeltaNet layer over a prompt in the chunked form, against decoding's recurrence in f32."""

import numpy as np
import pytest

from moe_engine._native import CONV_TAPS, DELTA_CHUNK, DELTA_DIM
from moe_engine.memory.base import Block
from moe_engine.model_file.formats import F32
from moe_engine.ops.tensors import Convolution, DeltaNet, DeltaRule
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence
from tests.support.engine.driver import relative_error
from tests.support.engine.products import GPUS, gpu_rig

pytestmark = pytest.mark.slow

ROWS = 2 * DELTA_CHUNK + 5
F16_PRODUCTS = 1e-3


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    with gpu_rig(request.param, [F32]) as r:
        yield r


def delta_net(r, cuts, marks=(), decoding=False, heads=(1, 2), grouped=False, change=None):
    """The rows' results, and then the last state and each snapshot. `change` edits the inputs."""
    rng = np.random.default_rng(0)
    key_heads, heads = heads
    channels = (2 * key_heads + heads) * DELTA_DIM
    history = (CONV_TAPS - 1) * channels
    rows = max(ROWS, sum(cuts))
    arrays = {
        "x": rng.normal(size=(rows, channels)),
        "alpha": rng.normal(size=(rows, heads)),
        "beta": rng.normal(size=(rows, heads)),
        "taps": rng.normal(size=(channels, CONV_TAPS)),
        "decay": -np.geomspace(0.01, 1, heads),
        "bias": rng.normal(size=heads),
        "states": rng.normal(size=(1 + len(marks), history + heads * DELTA_DIM**2)),
    }
    if change:
        change(arrays)
    with r.ops.scratch:
        taps, decay, bias = (r.floats(arrays[name]) for name in ("taps", "decay", "bias"))
        rule = DeltaRule(key_heads, heads, decay, bias, 4 * history, 1e-6, grouped)
        states, *inputs = (r.tensor(arrays[name]) for name in ("states", "x", "alpha", "beta"))
        sequence = Sequence(state=Block(states.address, 4 * states.width))
        snapshots = {at: states.slice(i, 1).address for i, at in enumerate(marks, 1)}
        outs = []
        for count in cuts:
            parts = [tensor.slice(len(sequence.tokens), count) for tensor in inputs]
            tile = r.tile([Feed(sequence, [0] * count, snapshots)], decoding)
            outs.append(r.read(r.ops.delta_net(*parts, DeltaNet(Convolution(taps, 0), rule), tile)))
        return np.vstack(outs), r.read(states)


def assert_close_to_the_recurrence(r, rows=ROWS, **options):
    found, expected = (delta_net(r, [rows], decoding=each, **options) for each in (False, True))
    for arrays in zip(found, expected, strict=True):
        assert np.max([relative_error(*pair) for pair in zip(*arrays, strict=True)]) < F16_PRODUCTS


@pytest.mark.parametrize(("heads", "grouped"), [((2, 4), False), ((2, 6), True), ((1, 9), False)])
def test_results_states_and_snapshots_agree_with_the_recurrence(gpu, heads, grouped):
    assert_close_to_the_recurrence(gpu, 19, marks=(2,), heads=heads, grouped=grouped)


def huge_values(arrays):
    arrays["x"] *= 1e7
    arrays["states"] *= 1e7


def tiny_values(arrays):
    arrays["taps"][2 * DELTA_DIM :] *= 1e-9
    arrays["states"][:, -2 * DELTA_DIM**2 :] *= 1e-9


def strong_decay(arrays):
    arrays["decay"][:] = -3, -1e4


def tiny_rates_from_nothing(arrays):
    arrays["beta"] -= 20
    arrays["states"][:] = 0


def one_key_at_full_rate_without_decay(arrays):
    arrays["x"][:, : 2 * DELTA_DIM] = np.tile(arrays["x"][0, :DELTA_DIM], 2)
    arrays["taps"][:DELTA_DIM] = arrays["taps"][DELTA_DIM : 2 * DELTA_DIM]
    arrays["beta"] += 20
    arrays["decay"][:] = 0


@pytest.mark.parametrize(
    "change",
    [
        huge_values,
        tiny_values,
        strong_decay,
        tiny_rates_from_nothing,
        one_key_at_full_rate_without_decay,
    ],
)
def test_extremes_keep_their_precision(gpu, change):
    assert_close_to_the_recurrence(gpu, change=change)


def test_a_huge_value_spoils_no_earlier_row_of_its_chunk(gpu):
    def spike(arrays):
        arrays["x"][-1, -3:] = -1e6, 1e6, -1e6

    found, expected = (delta_net(gpu, [ROWS], change=change)[0] for change in (spike, None))
    assert np.isfinite(found).all() and np.abs(found[-1]).max() > 100
    assert np.allclose(found[:-1], expected[:-1], rtol=0, atol=F16_PRODUCTS * expected.std())


def test_errors_do_not_add_up_over_a_long_prompt(gpu, request):
    def no_decay(arrays):
        arrays["decay"][:] = 0
        arrays["beta"] -= 3

    rows = 200 if "emulated" in request.node.name else 8192
    assert_close_to_the_recurrence(gpu, rows, change=no_decay)


def test_cuts_between_chunks_change_no_bit(gpu):
    cut = delta_net(gpu, [DELTA_CHUNK, DELTA_CHUNK, 5], marks=(3, 33))
    assert all(map(np.array_equal, cut, delta_net(gpu, [ROWS], marks=(3, 33))))


def test_a_snapshot_changes_no_bit_and_is_the_state_of_a_prompt_that_ends_there(gpu):
    marks = 1, DELTA_CHUNK, DELTA_CHUNK + 2, ROWS
    results, (state, *snapshots) = delta_net(gpu, [ROWS], marks)
    unmarked_results, (unmarked_state,) = delta_net(gpu, [ROWS])
    assert np.array_equal(results, unmarked_results) and np.array_equal(state, unmarked_state)
    for length, snapshot in zip(marks, snapshots, strict=True):
        assert np.array_equal(snapshot, delta_net(gpu, [length])[1][0])
