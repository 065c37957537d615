"""A decode step's products of several rows."""

import numpy as np
import pytest

from moe_engine.ops.phase import Phase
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


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    with gpu_rig(request.param) as r:
        yield r


@pytest.fixture(scope="module")
def cpu():
    with rig("cpu") as r:
        yield r


@pytest.mark.parametrize("name", NAMED)
def test_several_rows_have_the_bits_of_one(gpu, name):
    x = activations(8, odd_width(name))
    alone = np.vstack([products(gpu, Phase.DECODE, name, row[None], 21) for row in x])
    for rows in (2, 3, 5, 8):
        assert np.array_equal(products(gpu, Phase.DECODE, name, x[:rows], 21), alone[:rows])


@pytest.mark.parametrize(("width", "outputs"), [(64, 900), (4128, 5), (16416, 5)])
def test_several_rows_of_tall_wide_and_mixed_matrices(gpu, cpu, width, outputs):
    """A warp takes several slices. Wide rows are rounded four at a time, or one."""

    def results(r):
        r.ops.phase = Phase.DECODE
        with r.ops.scratch:
            x = r.tensor(np.random.default_rng(0).normal(size=(5, width)))
            outs = r.ops.linear(x, matrix(r, "F32", 3, width), matrix(r, "Q8_0", outputs, width))
            return np.hstack([r.read(out) for out in outs])

    assert np.array_equal(results(gpu), results(cpu))
