"""A short prefill's experts, against the CPU's bits."""

from itertools import pairwise

import numpy as np
import pytest

from moe_engine._native import Product
from moe_engine.backends.cuda import exact_gemm
from moe_engine.experts.layout import Activation
from moe_engine.ops.phase import Phase
from tests.support.engine.op_rig import rig
from tests.support.engine.products import GPUS, NAMED, activations, gpu_rig, matrix, odd_width

pytestmark = pytest.mark.slow

SPANS = list(pairwise([0, 1, 14, 18]))  # runs of 1, 8, 5 and 4 rows


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    with gpu_rig(request.param, optional=["exact_gemm"]) as r:
        yield r


@pytest.fixture(scope="module")
def cpu():
    with rig("cpu") as r:
        yield r


def assert_same_bits(gpu, cpu, shapes, activation=Activation.SWIGLU):
    """Three experts with the same weights take gathered rows."""
    (_, width, hidden), _, (_, outputs, _) = shapes
    x = activations(20, hidden)
    order = np.random.default_rng(0).permutation(20)[:18].astype(np.int32)
    with cpu.ops.scratch:
        cpu.ops.phase = Phase.PREFILL
        gate, up, down = (matrix(cpu, *shape, bias=True) for shape in shapes)
        middle = cpu.ops.activate(*cpu.ops.linear(cpu.tensor(x[order]), gate, up), activation)
        expected = cpu.read(cpu.ops.linear(middle, down)[0])
    with gpu.ops.scratch:
        outs = [gpu.tensor(np.full((18, size), np.nan)) for size in (width, width, outputs)]
        products = []
        for shape, out in zip(shapes, outs, strict=True):
            m = matrix(gpu, *shape, bias=True)
            fields = {"weights": m.address, "bias": m.bias_address, "format": m.format.id}
            fields |= {"out": out.address, "outputs": m.rows}
            products += [Product(**fields, first=a, end=b) for a, b in SPANS]
        inputs = gpu.tensor(x), gpu.place(order), products[:6]
        exact_gemm.feed_forward(gpu.ops.launch, *inputs, *outs[:2], activation, products[6:])
        assert np.array_equal(gpu.read(outs[2]), expected)


@pytest.mark.parametrize("name", NAMED)
def test_every_format(gpu, cpu, name):
    hidden = odd_width(name)
    assert_same_bits(gpu, cpu, [(name, 32, hidden), ("Q8_0", 32, hidden), ("Q4_0", 16, 32)])


@pytest.mark.parametrize("activation", Activation)
def test_every_activation_and_warps_that_take_several_slices(gpu, cpu, activation):
    shapes = [("Q4_K", 160, 256), ("Q5_K", 160, 256), ("Q5_1", 1040, 160)]
    assert_same_bits(gpu, cpu, shapes, activation)


@pytest.mark.parametrize("hidden", [4128, 8224])
def test_rows_too_wide_for_a_run_of_eight(gpu, cpu, hidden):
    assert_same_bits(gpu, cpu, [("Q8_0", 32, hidden), ("Q8_0", 32, hidden), ("Q8_0", 16, 32)])
