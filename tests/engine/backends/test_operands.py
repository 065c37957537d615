"""A prefill's norms that go straight into the forms that the tensor cores take."""

import numpy as np
import pytest

from moe_engine._native import DELTA_DIM
from moe_engine.ops.operands import Prepared
from moe_engine.ops.phase import Phase
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import rig
from tests.support.engine.products import GPUS, NAMED, activations, gpu_rig, matrix

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    with gpu_rig(request.param, [NAMED["Q8_0"], NAMED["F32"]]) as r:
        yield r


@pytest.fixture(scope="module")
def cpu():
    with rig("cpu") as r:
        yield r


def normed_products(r, width, run, gate_kind):
    """The weight is so large that the norm's values pass what a half can hold."""
    rng = np.random.default_rng(0)
    r.ops.phase = Phase.PREFILL
    with r.ops.scratch:
        matrices = matrix(r, "Q8_0", 24, width), matrix(r, "F32", 70, width)
        gate = r.tensor(rng.normal(0, 40, (5, width))) if gate_kind else None
        x, weight = r.tensor(activations(5, width)), r.floats(rng.normal(0, 1e5, run))
        u = r.ops.norm_for(matrices, x, weight, 1e-6, gate, gate_kind == "sigmoid")
        return isinstance(u, Prepared), [r.read(r.ops.linear(u, m)[0]) for m in matrices]


@pytest.mark.parametrize(
    ("width", "run", "gate_kind", "is_fused"),
    [
        (352, 352, None, True),
        (8192, 8192, None, True),
        (3 * DELTA_DIM, DELTA_DIM, "silu", True),
        (3 * DELTA_DIM, DELTA_DIM, "sigmoid", True),
        (8224, 8224, None, False),
        (192, 64, "silu", False),
    ],
)
def test_products_of_a_norm_are_the_cpus(gpu, cpu, width, run, gate_kind, is_fused):
    prepared, found = normed_products(gpu, width, run, gate_kind)
    _, expected = normed_products(cpu, width, run, gate_kind)
    assert prepared == is_fused
    for own, right in zip(found, expected, strict=True):
        assert max(map(relative_error, own, right)) < 2e-3


def test_a_matrix_that_was_not_named_is_refused(gpu):
    gpu.ops.phase = Phase.PREFILL
    with gpu.ops.scratch:
        x, weight = gpu.tensor(activations(2, 128)), gpu.floats(np.ones(128))
        u = gpu.ops.norm_for([matrix(gpu, "Q8_0", 8, 128)], x, weight, 1e-6)
        with pytest.raises(AssertionError, match="a new reader"):
            gpu.ops.linear(u, matrix(gpu, "F32", 8, 128))
