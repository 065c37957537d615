"""Each op against its torch reference."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine.experts.layout import Activation
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Attention, Convolution, DeltaRule, Score, Scoring
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence, pages_for
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import EXPERTS_USED, rig


def compare(backend, run, tolerance, **options):
    """`run(rig, rng)` yields arrays."""
    results = []
    for name in (backend, "reference"):
        with rig(name, **options) as r:
            results.append(list(run(r, np.random.default_rng(0))))
    assert results[1]
    for index, (values, expected) in enumerate(zip(*results, strict=True)):
        for row, expected_row in zip(values, expected, strict=True):
            assert relative_error(row, expected_row) < tolerance, index


def test_norms_activations_sums_and_caps(tuned_backend):
    def run(r, rng):
        x, gate = (r.tensor(rng.normal(size=(3, 2304)) * scale) for scale in (50, 40))
        yield r.read(r.ops.norm(x, r.floats(rng.normal(size=2304)), 1e-6))
        yield r.read(r.ops.norm(x, r.floats(rng.normal(size=128)), 1e-6, gate))
        mild = r.tensor(rng.normal(size=(3, 2304)))
        for activation in Activation:
            yield r.read(r.ops.activate(gate, x, activation))
            yield r.read(r.ops.activate(mild, x, activation))
        total = r.ops.zeros(3, 2304)
        r.ops.add(total, x)
        r.ops.add(total, gate)
        yield r.read(total)
        for factor in (None, r.floats(np.array([0.3]))):
            r.ops.add_norm(mild, x, r.floats(rng.normal(size=2304)), 1e-6, factor)
            yield r.read(mild)
        logits = r.tensor(rng.normal(size=(3, 1001)) * [[10], [100], [1e4]])
        r.ops.soft_cap(logits, 30)
        yield r.read(logits)

    compare(tuned_backend, run, 1e-6)


@pytest.mark.parametrize("decoding", [True, False])
def test_several_matrices_and_gated_adding(tuned_backend, decoding):
    def run(r, rng):
        r.ops.phase = Phase.DECODE if decoding else Phase.PREFILL
        x, total = r.tensor(rng.normal(size=(5, 96))), r.tensor(rng.normal(size=(5, 70)))
        matrices = [r.floats(rng.normal(size=(rows, 96))) for rows in (70, 9, 200, 33)]
        for matrix in matrices[::2]:
            matrix.bias = r.floats(9 * rng.normal(size=matrix.rows))
        yield from map(r.read, r.ops.linear(x, *matrices))
        r.ops.add_linear(total, x, matrices[0], 0.25, r.tensor(rng.normal(size=(5, 1))))
        yield r.read(total)

    compare(tuned_backend, run, 1e-6 if decoding else 2e-3)


@pytest.mark.parametrize(
    ("count", "score", "biased", "scaled"),
    [
        (300, Score.LOGIT, False, False),
        (EXPERTS_USED, Score.LOGIT, False, False),
        (64, Score.SIGMOID, True, False),
        (256, Score.ROOT_SOFTPLUS, True, False),
        (128, Score.LOGIT, False, True),
        (1024, Score.LOGIT, True, True),
    ],
)
def test_routing(tuned_backend, count, score, biased, scaled):
    def run(r, rng):
        logits = rng.normal(size=(9, count)) * 3
        logits[1] -= 20  # all below 0
        logits[2, 5::32] += 12  # the best share one of the GPU's groups
        logits[3, np.arange(count) % 32 < EXPERTS_USED] += 12  # or fill several
        bias, scales = r.floats(rng.normal(size=count)), r.floats(rng.uniform(0.5, 2, count))
        scoring = Scoring(score, bias if biased else None, scales if scaled else None)
        x = r.tensor(logits)
        _, experts, weights = r.ops.route(x, x, 0, scoring)
        yield r.ops.memory.read(experts, np.int32, 9, EXPERTS_USED)
        yield r.ops.memory.read(weights, np.float32, 9, EXPERTS_USED)

    compare(tuned_backend, run, 1e-6)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing_names_real_experts_whatever_the_logits(tuned_backend, sigmoid):
    with rig(tuned_backend) as r:
        logits = r.tensor(np.array([[np.nan] * 70, [np.inf] * 70, [-0.0, 0.0] * 35]))
        scoring = Scoring(Score.SIGMOID, r.floats(np.full(70, np.nan))) if sigmoid else Scoring()
        routing = r.ops.route(logits, logits, 0, scoring)
        experts = r.ops.memory.read(routing.experts, np.int32, 3, EXPERTS_USED)
    assert experts.tolist() == [list(range(EXPERTS_USED))] * 3


def attention_steps(steps, dim, group, qwen, tokens, window=None):
    """`steps` are (decoding, rows of the first sequence, rows of the second). With a window come
    gpt-oss's sinks and YaRN's magnitude."""

    def run(r, rng):
        heads, page_bytes = 2 * group, 6 * r.ops.kv.tile_bytes(dim)
        frequencies = r.floats(1e4 ** -np.linspace(0, 1, dim // (8 if qwen else 2), endpoint=False))
        norms = [r.floats(rng.uniform(0.5, 2, dim)) if qwen else None for _ in range(2)]
        layer = Attention(
            heads, 2, dim, 2 * dim, dim**-0.5, frequencies, not qwen, qwen, *norms, 1e-6
        )
        if window:
            sinks = r.floats(3 * rng.normal(size=heads))
            layer = replace(layer, window=window, sinks=sinks, magnitude=1.3)
        poison = np.full(page_bytes, 0xFF, np.uint8)
        pages = [r.place(poison) for _ in range(2 * pages_for(tokens))]
        sequences = Sequence(pages=pages[::-2]), Sequence(pages=pages[::2])
        for decoding, *counts in steps:
            feeds = [Feed(s, [0] * n) for s, n in zip(sequences, counts, strict=True) if n]
            widths = heads * dim * (1 + qwen), 2 * dim, 2 * dim
            with r.ops.scratch:
                q, k, v = (r.tensor(rng.normal(size=(sum(counts), width))) for width in widths)
                yield r.read(r.ops.attention(q, k, v, layer, r.tile(feeds, decoding)))

    return run


@pytest.mark.parametrize(
    ("kv", "dim", "group", "qwen"),
    [
        ("q8_0", 256, 8, True),
        ("f32", 256, 2, True),
        ("f16", 64, 2, False),
        ("q4_0", 128, 12, False),
        ("tq3", 64, 2, True),
        ("q8_0", 512, 8, False),
        ("fp4", 64, 2, False),
    ],
)
def test_attention(kernel_backend, kv, dim, group, qwen):
    steps = [
        (True, 1, 0),
        (False, 45, 0),
        (False, 0, 3),
        (False, 17, 0),
        (True, 1, 1),
        (True, 5, 3),
    ]
    run = attention_steps(steps, dim, group, qwen, 128)
    compare(kernel_backend, run, 3e-3, kv=kv, dim=dim, group=group)


def test_decoding_attention_is_f32_throughout(tuned_backend):
    run = attention_steps([(True, 8, 0)] * 9 + [(True, 2, 3)], 256, 2, True, 128)
    compare(tuned_backend, run, 1e-5, kv="f32")


def test_attention_across_splits(tuned_backend, monkeypatch):
    if tuned_backend == "emulated":  # where 8,192 tokens would take minutes
        from moe_engine.runner.memory_plan import Pacing

        monkeypatch.setattr(
            "moe_engine.backends.cuda.attention.GPU_PACING", Pacing(0, 0, attention_splits=3)
        )
    chunks = 17 if tuned_backend == "cuda" else 1
    steps = [(False, 505, 0)] * chunks + [(True, 8, 0), (False, 30, 0), (True, 2, 2)]
    run = attention_steps(steps, 64, 2, False, 600 * chunks)
    compare(tuned_backend, run, 3e-3, kv="f16", dim=64)


@pytest.mark.parametrize("window", [5, 128])
def test_windows_and_sinks(kernel_backend, window):
    """The window's start crosses pages, blocks of keys and, on the CPU, a split."""
    far = 0 if kernel_backend == "emulated" else 444
    steps = [
        (True, 2, 0),
        (False, far + 57 + window, 0),
        (True, 8, 0),
        (False, 0, 70),
        (True, 3, 2),
    ]
    run = attention_steps(steps, 64, 8, False, 700, window)
    compare(kernel_backend, run, 3e-3, kv="f32", dim=64, group=8)


@pytest.mark.parametrize("grouped", [False, True])
def test_deltanet_with_several_sequences_and_snapshots(tuned_backend, grouped):
    channels, floats = 8 * 128, 3 * 8 * 128 + 4 * 128 * 128

    def run(r, rng):
        convolution = Convolution(r.floats(rng.normal(size=(channels, 4))), 4 * 4 * 128 * 128)
        decay, bias = r.floats(-rng.uniform(0.01, 1, 4)), r.floats(rng.normal(size=4))
        rule = DeltaRule(2, 4, decay, bias, 0, 1e-6, grouped)
        states = [r.arena.allocate("state", 4 * floats) for _ in range(6)]
        for state in states:
            r.ops.memory.write(state.address, rng.normal(size=floats).astype(np.float32))
        a, b = Sequence(state=states[0]), Sequence(state=states[1])
        at = [state.address for state in states[2:]]
        for decoding, feeds in [
            (False, [Feed(a, [0] * 37, {2: at[0], 20: at[1]})]),
            (True, [Feed(a, [0]), Feed(b, [0] * 2)]),
            (False, [Feed(b, [0] * 3, {5: at[2]})]),
            (True, [Feed(b, [0] * 4), Feed(a, [0] * 4, {41: at[3]})]),
        ]:
            tile = r.tile(feeds, decoding)
            x, alpha, beta = (r.tensor(rng.normal(size=(tile.rows, n))) for n in (channels, 4, 4))
            mixed = r.ops.convolve(x, convolution, tile)
            yield r.read(mixed)
            yield r.read(r.ops.delta_rule(mixed, alpha, beta, rule, tile))
        yield [r.ops.memory.read(state.address, np.float32, floats) for state in states]

    compare(tuned_backend, run, 1e-5)


@pytest.mark.parametrize(("kv", "error"), [("q8_0", 0.01), ("q4_0", 0.1), ("tq3", 0.2)])
def test_kv_formats_lose_what_their_bits_predict(kv, error):
    """A lone position's output is its own value. One channel is an outlier, as in real models."""
    values = np.random.default_rng(0).normal(size=(1, 16 * 256))
    values[:, 5::256] *= 8
    with rig("cpu", kv=kv) as r:
        layer = Attention(16, 16, 256, 0, 1.0, r.floats(np.ones(8)), False)
        sequence = Sequence(pages=[r.ops.scratch.take(32 * r.ops.kv.tile_bytes(256))])
        x = r.tensor(values)
        out = r.read(r.ops.attention(x, x, x, layer, r.tile([Feed(sequence, [0])], True)))
    assert error / 3 < relative_error(out, values) < error
