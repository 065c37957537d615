"""Dense blocks take a prefill's rows a run at a time."""

import numpy as np
import pytest

from moe_engine.models import build_model, feed_forward
from moe_engine.runner.memory_plan import GPU_PACING, chunk_scratch_bytes
from standins import glm
from tests.support.engine import driver
from tests.support.engine.headers import hollow_header


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma", "glm_flash"])
def test_runs_of_rows_change_no_bit(tiny_model, tuned_backend, monkeypatch, variant):
    with driver.running(tiny_model(variant), tuned_backend) as engine:

        def logits():
            return driver.feed(engine.runner, engine.runner.sequences.create(), [5, 9, 7], [3])

        whole = logits()
        monkeypatch.setattr(feed_forward, "ROWS_AT_ONCE", 2)
        assert np.array_equal(logits(), whole)


def test_a_wide_dense_block_does_not_shorten_a_chunk(tmp_path):
    size = glm.FLASH["full"]
    model = build_model(hollow_header(tmp_path, glm.blueprint(size)))
    gates_and_ups = 2 * 4 * 8192 * size.dense_width
    assert chunk_scratch_bytes(model, GPU_PACING, 8192) < gates_and_ups
