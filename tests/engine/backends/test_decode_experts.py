"""A decode step's experts, wherever the plan puts them."""

from pathlib import Path

import numpy as np
import pytest

from moe_engine.backends.cuda.self_test.bench import benches
from moe_engine.experts.layout import ExpertLayout, LayerExperts, SlotPart
from moe_engine.model_file.reader import Disk
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import KV_FORMATS
from tests.support.engine.products import GPUS, NAMED, gpu_rig

pytestmark = pytest.mark.slow
EXPERTS, USED = 5, 3


@pytest.fixture(scope="module", params=GPUS)
def launch(request):
    with gpu_rig(request.param) as r:
        yield r.ops.launch


def layer_of(names, hidden, width, biased):
    """Its parts begin inside lines, as they do where a file's tensors do."""
    shapes = (width, hidden), (width, hidden), (hidden, width)
    matrices = [SlotPart(NAMED[n], *shape, 96, 0) for n, shape in zip(names, shapes, strict=True)]
    biases = [SlotPart(NAMED["F32"], 1, rows, 32, 0) for rows, _ in shapes]
    return LayerExperts(*matrices, tuple(biases) if biased else ())


@pytest.mark.parametrize(
    ("names", "hidden", "width", "biased"),
    [
        (("Q4_K", "Q5_K", "Q6_K"), 256, 256, False),
        (("Q8_0", "Q6_K", "Q5_0"), 512, 96, False),
        (("MXFP4", "Q4_0", "Q8_0"), 96, 288, True),
        (("F16", "Q8_0", "BF16"), 64, 32, True),
    ],
)
def test_cached_uploaded_and_shared_experts_have_the_cpus_bits(
    launch, names, hidden, width, biased
):
    """Each step uploads half of its misses. In the longer ones several rows share each expert."""
    layout = ExpertLayout([layer_of(names, hidden, width, biased)], EXPERTS, USED, USED)
    unread = Disk([Path(__file__)], direct=False, threads=1)

    def step(bench, rows):
        bench.ops.phase = Phase.DECODE
        with bench.ops.scratch:
            total = bench.normal(rows, hidden, 0.1)
            # The chosen ones tie, since the devices' routers may round other weights apart.
            logits = np.array([bench.rng.permutation(EXPERTS) < USED for _ in range(rows)])
            bench.add_experts(total, bench.normal(rows, hidden), bench.tensor(logits), 0)
            return bench.read(total)

    with benches(launch, layout, KV_FORMATS["f16"], unread) as (cpu, gpu):
        for rows in (2, 1, 8):
            assert np.array_equal(step(gpu, rows), step(cpu, rows)), rows
