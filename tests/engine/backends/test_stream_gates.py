"""What a block reads from the residual streams: the GPU's fused kernels against the CPU."""

import numpy as np
import pytest

from moe_engine.backends.cuda import stream_gates
from moe_engine.ops.operands import Prepared
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import Branch, Gates
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import rig
from tests.support.engine.products import GPUS, NAMED, activations, gpu_rig, matrix

pytestmark = pytest.mark.slow

# Streams, their width, the rank, the formats of `down` and `up`, and that of `inject`.
SHAPES = [
    (4, 2560, 96, "Q8_0", "F32"),
    (3, 256, 256, "Q4_K", "Q4_K"),
    (7, 256, 32, "BF16", "BF16"),
    (2, 8192, 32, "Q8_0", None),
]


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    formats = [NAMED[name] for name in ("Q8_0", "Q4_K", "BF16", "F32")]
    with gpu_rig(request.param, formats, optional=["stream_gates"]) as r:
        yield r


@pytest.fixture(scope="module")
def cpu():
    with rig("cpu") as r:
        yield r


def read(r, phase, shape, parts=((0, 3),)):
    """Gives whether the input was prepared, and two products of it with the branch."""
    streams, width, rank, name, inject = shape
    wide = streams * width
    ops = r.ops
    ops.phase = phase
    with ops.scratch:
        inputs = [matrix(r, name, rank, wide, bias=True)]
        inputs += [matrix(r, inject, streams, wide, bias=True)] if inject else []
        norm = r.floats(np.random.default_rng(0).normal(0, 2, (streams, width)))
        gates = Gates(norm, tuple(inputs), matrix(r, name, wide, rank, bias=True), 1e-6)
        readers = matrix(r, "Q8_0", 24, width), matrix(r, "F32", 8, width)
        x = r.tensor(activations(3, wide))
        branch = Branch(r.tensor(np.ones((3, width))), r.tensor(np.ones((3, streams))))
        u = ops.empty_for(readers, 3, width)
        for rows in parts:
            own = branch.slice(*rows) if inject else None
            ops.read_streams(u.slice(*rows), x.slice(*rows), gates, own)
        return isinstance(u, Prepared), [*map(r.read, (*ops.linear(u, *readers), *branch))]


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_input_and_the_branch_are_the_cpus(gpu, cpu, phase, shape):
    prepared, (*products, total, shares) = read(gpu, phase, shape)
    _, (*right_products, right_total, right_shares) = read(cpu, phase, shape)
    assert prepared == (phase is Phase.PREFILL)
    np.testing.assert_array_equal(total, right_total)
    np.testing.assert_allclose(shares, right_shares, rtol=2e-3)
    for own, right in zip(products, right_products, strict=True):
        assert max(map(relative_error, own, right)) < 5e-3


@pytest.mark.parametrize("phase", Phase)
def test_a_row_has_the_same_bits_alone(gpu, phase):
    _, together = read(gpu, phase, SHAPES[1])
    _, apart = read(gpu, phase, SHAPES[1], parts=((0, 1), (1, 2)))
    np.testing.assert_array_equal(np.hstack(apart), np.hstack(together))


@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_a_step_has_the_same_bits_with_any_number_of_teams(gpu, monkeypatch, shape):
    results = []
    for teams in range(1, stream_gates.MOST_GATE_TEAMS + 1):
        monkeypatch.setattr(stream_gates, "_gate_teams", lambda *_, teams=teams: teams)
        results.append(np.hstack(read(gpu, Phase.DECODE, shape)[1]))
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
