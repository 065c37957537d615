"""A prompt's quantised products, against the CPU's."""

import numpy as np
import pytest

from moe_engine._native import Product
from moe_engine.backends.cuda import gemm, int8_gemm
from moe_engine.experts.layout import Activation
from moe_engine.ops.operands import Operand
from moe_engine.ops.phase import Phase
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import rig
from tests.support.engine.products import (
    GPUS,
    NAMED,
    activations,
    gpu_rig,
    matrix,
    odd_width,
    products,
)

pytestmark = pytest.mark.slow

QUANTISED = [name for name, format in NAMED.items() if format.block_weights > 1]
TOLERANCE = 1e-4  # the tensor cores take minimums to 16 bits, which costs up to a seventh of this


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    with gpu_rig(request.param) as r:
        yield r


@pytest.fixture(scope="module")
def cpu():
    with rig("cpu") as r:
        yield r


@pytest.mark.parametrize("name", QUANTISED)
def test_int8_products_round_as_the_cpu_does(gpu, cpu, name):
    x = activations(19, odd_width(name))
    found, expected = (products(r, Phase.PREFILL, name, x, 37) for r in (gpu, cpu))
    assert max(map(relative_error, found, expected)) < TOLERANCE


def test_a_row_of_an_int8_product_is_the_same_in_any_place(gpu, cpu):
    """The rows fill more than a band of tiles, and the outputs more than a tile."""
    x = activations(530, 128)
    whole = products(gpu, Phase.PREFILL, "Q8_0", x, 132)
    assert relative_error(whole[2:], products(cpu, Phase.PREFILL, "Q8_0", x, 132)[2:]) < 1e-4
    assert np.array_equal(whole[501:], products(gpu, Phase.PREFILL, "Q8_0", x[501:], 132))


@pytest.mark.parametrize("activation", Activation)
def test_fused_experts_give_the_bits_of_separate_steps(gpu, activation):
    """Two experts take gathered rows, and their width ends inside a step."""
    ops = gpu.ops
    ops.phase = Phase.PREFILL
    hidden, width, spans = 256, 160, [(0, 21), (21, 24)]
    x = activations(30, hidden)
    order = np.random.default_rng(0).permutation(30)[:24].astype(np.int32)
    with ops.scratch:
        shapes = ("Q4_K", width, hidden), ("Q4_K", width, hidden), ("Q5_1", hidden, width)
        gate, up, down = (matrix(gpu, *shape, bias=True) for shape in shapes)
        gates, ups = ops.linear(gpu.tensor(x[order]), gate, up)
        (expected,) = ops.linear(ops.activate(gates, ups, activation), down)

        def for_each_expert(m, out):
            fields = {"weights": m.address, "bias": m.bias_address, "format": m.format.id}
            return [Product(**fields, out=out, outputs=m.rows, first=a, end=b) for a, b in spans]

        def poisoned(rows, width):
            return gpu.tensor(np.full((rows, width), np.nan))

        def operand(rows, width):
            return Operand(width, poisoned(rows, width).address, 0, 0)

        results = poisoned(24, hidden)
        int8_gemm.feed_forward(
            ops.launch,
            gemm.convert(ops.launch, operand(30, hidden), gpu.tensor(x)),
            gpu.place(order),
            for_each_expert(gate, 0) + for_each_expert(up, 0),
            operand(24, width),
            activation,
            for_each_expert(down, results.address),
        )
        assert np.array_equal(gpu.read(results), gpu.read(expected))


def test_rows_with_an_addend_join_the_total_and_the_others_are_stored(gpu):
    ops = gpu.ops
    ops.phase = Phase.PREFILL
    addends = np.array([(2, 0.5), (-1, 9), (0, -2)], [("row", np.int32), ("share", np.float32)])
    with ops.scratch:
        x = gpu.tensor(activations(3, 256))
        m = matrix(gpu, "Q5_K", 136, 256, bias=True)
        y = gpu.read(*ops.linear(x, m))
        total, out = (gpu.tensor(np.ones((3, m.rows))) for _ in range(2))
        fields = {"weights": m.address, "bias": m.bias_address, "format": m.format.id}
        int8_gemm.multiply(
            ops.launch,
            gemm.convert(ops.launch, Operand(256, ops.empty(3, 256).address, 0, 0), x),
            [Product(**fields, out=out.address, outputs=m.rows, first=0, end=3)],
            scatter=int8_gemm.Scatter(total.address, gpu.place(addends)),
        )
        ones = np.ones_like(y[0])
        assert np.array_equal(gpu.read(total), [1 - 2 * y[2], ones, 1 + y[0] / 2])
        assert np.array_equal(gpu.read(out), [ones, y[1], ones])
