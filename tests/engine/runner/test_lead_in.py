"""A chunk whose n-grams come slowly is cut in two, which changes no bit."""

from dataclasses import dataclass

import pytest

from moe_engine.ops.phase import Phase
from moe_engine.runner import lead_in
from moe_engine.runner.lead_in import lead_in_tokens
from moe_engine.runner.ngram_rows import NgramRows
from standins import qwen4
from standins.writer import write_standin
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.small_models import STREAMS


@dataclass
class SteadyDisk:
    tokens_a_second: float
    arrived_tokens: int = 0

    def seconds_until(self, tokens):
        return max(tokens - self.arrived_tokens, 0) / self.tokens_a_second


@pytest.mark.parametrize(
    ("tokens", "rows", "sweep_seconds", "first"),
    [
        pytest.param(8191, SteadyDisk(8000), 0.4, 2032, id="a quarter, at a cut"),
        pytest.param(8191, SteadyDisk(30_000), 0.4, 8191, id="a quick disk"),
        pytest.param(8191, SteadyDisk(8000), 3.0, 8191, id="a slow sweep"),
        pytest.param(8191, SteadyDisk(80_000), 0.0, 8191, id="no sweep, and little to gain"),
        pytest.param(8191, SteadyDisk(1000, 5000), 0.4, 4992, id="all that have arrived"),
        pytest.param(8191, SteadyDisk(1, 8180), 0.4, 8191, id="too short a rest"),
        pytest.param(8191, SteadyDisk(1, 9000), 0.4, 8191, id="read ahead"),
        pytest.param(2047, None, 0.0, 2047, id="a short chunk does not ask"),
    ],
)
def test_a_lead_in_must_spare_more_than_a_sweep_costs(tokens, rows, sweep_seconds, first):
    assert lead_in_tokens(tokens, 16, rows, sweep_seconds) == first


@pytest.mark.slow
def test_lead_ins_change_no_bit_and_each_chunk_is_asked_for_once(
    tmp_path, tuned_backend, monkeypatch
):
    path = write_standin(tmp_path / "m.gguf", qwen4.blueprint(STREAMS))
    prompt = words(81, 1)
    monkeypatch.setattr("moe_engine.runner.runner.prefill_phase", lambda _: Phase.PREFILL)
    chunks, batches = [], []

    def record(name, lengths, length):
        method = getattr(NgramRows, name)

        def recording(self, first, *rest, **named):
            lengths.append(length(first))
            method(self, first, *rest, **named)

        monkeypatch.setattr(NgramRows, name, recording)

    with rig(path, backend=tuned_backend, context=1024, draft_tokens=0) as r:
        expected = r.ask(prompt, 1, scope="whole")
        monkeypatch.setattr(lead_in, "LEAST_PART_TOKENS", 20)
        monkeypatch.setattr(NgramRows, "arrived_tokens", 32)
        monkeypatch.setattr(NgramRows, "seconds_until", lambda _, tokens: float(tokens))
        record("fetch", chunks, lambda feeds: len(feeds[0].tokens))
        record("_start", batches, len)
        assert r.ask(prompt, 1).logprobs == expected.logprobs
        assert (chunks, batches) == ([32, 48, 1], [80, 48, 1])
        r.audit()
