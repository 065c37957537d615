"""Trained Granite, from its checkpoint through our converter to the engine's logits."""

import os

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from moe_gateway.starter import STARTER, ensure_starter_model
from tests.agreement.closeness import CHUNKS, assert_within_rounding
from tests.engine import driver
from tests.references.llama_recordings import losses, recorded_losses
from tests.references.transformers_model import logits_of

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True),
]


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return snapshot_download(
            STARTER.repository,
            revision=STARTER.revision,
            allow_patterns=[file.name for file in STARTER.files],
            local_files_only=not os.environ.get("CI"),
        )
    except LocalEntryNotFoundError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs a 2.7 GB download and 8 GB of RAM; set CI=true to allow that")


@pytest.fixture(scope="module")
def starter(checkpoint, tmp_path_factory):
    path = ensure_starter_model(tmp_path_factory.mktemp("starter"))  # converts from that download
    yield path
    path.unlink()


def test_logits_agree_with_transformers(checkpoint, starter, backend):
    tokens = recorded_losses()[0][0][:96]
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = logits_of(original, tokens)
    del original
    found = driver.logits(starter, tokens, backend, CHUNKS)
    assert np.mean(found.argmax(1) == expected.argmax(1)) > 0.85
    # A shift of all logits changes nothing, and would dilute the error.
    assert_within_rounding(*(x - x.mean(1, keepdims=True) for x in (found, expected)))


def test_perplexity_is_within_a_percent_of_llama_cpps(starter, backend):
    windows, expected = recorded_losses()
    found = [losses(driver.logits(starter, w, backend, (len(w) - 16,)), w) for w in windows]
    assert np.exp(np.mean(found)) == pytest.approx(np.exp(expected.mean()), rel=0.01)
