"""`moe-ctl plan`, against the engine that it speaks for."""

import contextlib
import json

import numpy as np
import pytest

from moe_engine.backends.cuda.probe import GpuUnusable
from moe_engine.errors import UserError
from moe_engine.experts.simulation import Simulation, Tally
from moe_engine.experts.tracing import expert_shape
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.planning.speed import hit_share
from moe_engine.protocol import Step
from standins import glm, qwen, qwen4
from standins.routing import TRACES
from tests.support.engine.driver import running
from tests.support.engine.emulator import emulated_gpu
from tests.support.engine.headers import write_hollow
from tests.support.engine.scheduler_rig import MIB, rig
from tests.support.paths import ROOT

CONFIGS = ROOT / "configs"
RATES = "--disk-rate", "2GB/s", "--ram-rate", "51GB/s"
H200 = "--ram", "128G", "--vram", "140G", "--bus-rate", "50GB/s", "--vram-rate", "4200GB/s", *RATES


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    path = write_hollow(
        tmp_path_factory.mktemp("plan") / "q.gguf", qwen.blueprint(qwen.SIZES["full"])
    )
    yield path
    path.unlink()


@pytest.fixture
def plan(ctl, full_size):
    def run(*flags, model=full_size, **settings):
        sets = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
        return json.loads(ctl("plan", "--model", model, "--json", *flags, *sets))

    return run


def test_it_agrees_with_the_daemon(plan, start, tiny_model, ctl):
    flags = "--set", "limits.ram=560MiB", "--set", "model.kv_type=f32"
    status = start("--model", tiny_model(), *flags).http.get("/status").json()
    forecast = plan(*flags, "--vram", "0", model=tiny_model())
    expected, use = forecast["bytes"]["ram"], status["engine"]["ram_use"]
    assert status["context"] < 65_536
    assert forecast["context"] == pytest.approx(status["context"], rel=0.3)
    assert expected["runtime"] == pytest.approx(use["runtime"], rel=0.1)
    for purpose in ("trunk", "scratch", "embeddings"):
        assert expected[purpose] == pytest.approx(use[purpose], abs=2 * MIB)
    assert {rate["origin"] for rate in forecast["rates"].values()} == {"measured"}
    assert "raise limits.ram by" in ctl("plan", "--model", tiny_model(), *flags, "--vram", "0")


def test_it_agrees_with_the_engine_on_a_card(plan, tiny_model, gpu_backend):
    with rig(tiny_model(), None, gpu_backend, experts_vram=16 * MIB, draft_tokens=None) as engine:
        stats = engine.stats()
    with emulated_gpu() if gpu_backend == "emulated" else contextlib.nullcontext():
        forecast = plan(*RATES, model=tiny_model(), cache__experts_vram="16M")
    assert forecast["limits"]["vram"] == pytest.approx(stats.vram_limit, rel=0.01)
    assert forecast["rates"]["bus"]["origin"] == forecast["rates"]["vram"]["origin"] == "measured"
    for purpose in ("trunk", "experts"):
        expected = forecast["bytes"]["vram"][purpose]
        assert expected == pytest.approx(stats.vram_use[purpose], abs=2 * MIB)


def test_it_gives_the_loaders_reasons_for_leaving_the_gpu(plan, ctl, tiny_model, monkeypatch):
    def refuse():
        raise GpuUnusable("it is asleep; wake it")

    monkeypatch.setattr("moe_engine.backends.cuda.probe.open_gpu", refuse)
    model = tiny_model("granite")
    forecast = plan(*RATES, model=model, engine__device="auto", model__kv_type="q4_0")
    with running(model, device="auto", kv_type="q4_0") as engine:
        assert forecast["device"] == engine.device == "cpu"
        assert forecast["context"] == engine.context
        assert forecast["notes"] == list(engine.notes)
    assert "it is asleep" in forecast["notes"][0] and "q4_0" in forecast["notes"][1]

    refusal = "the GPU cannot be used: it is asleep; wake it, or "
    with pytest.raises(UserError, match=refusal + "pass --device cpu"), running(model, "cuda"):
        pass
    complaint = ctl("plan", "--model", model, *RATES, "--set=engine.device=cuda", fails=True)
    assert refusal + "set engine.device to cpu" in complaint


def test_a_trunk_that_is_partly_in_ram_is_shown_with_its_cost(plan):
    forecast = plan(*H200, limits__vram="2000M", limits__ram="10G")
    whole = plan(*H200, limits__vram="5800M", limits__ram="10G")["bytes"]["vram"]["trunk"]
    vram, ram = forecast["bytes"]["vram"], forecast["bytes"]["ram"]
    assert forecast["device"] == "cuda" and forecast["context"] >= 32_768
    assert vram["trunk"] + ram["trunk"] == pytest.approx(whole, abs=24 * MIB)
    assert sum(vram.values()) <= 2000 * MIB and sum(ram.values()) <= 10_240 * MIB
    assert forecast["token_seconds"]["bus"] == pytest.approx(ram["trunk"] / 50e9, rel=0.01)
    assert "of the trunk are in RAM" in forecast["notes"][0]


def test_the_reads_of_the_ngram_table_take_time(plan, tiny_model):
    """With every expert cached, nothing else comes from the disk. A prompt's rows lie so close
    in this tiny table that it is read whole. It is one tile, so nothing runs ahead."""
    plain, ngrams = (
        plan(*H200, model=tiny_model(variant), model__context=2048)
        for variant in ("default", "qwen4")
    )
    assert plain["token_seconds"]["disk"] == plain["prompt_seconds"].get("disk", 0) == 0
    assert ngrams["token_seconds"]["disk"] > 0
    whole_table = read_gguf(tiny_model("qwen4")).tensors["per_layer_token_embd.weight"].nbytes
    assert ngrams["prompt_seconds"]["disk"] == pytest.approx(whole_table / 2e9, rel=0.1)


def test_every_byte_has_a_place(plan):
    forecast = plan(*H200, limits__vram="5800M", limits__ram="10G")
    for tier in ("vram", "ram"):
        assert sum(forecast["bytes"][tier].values()) == forecast["limits"][tier]
    experts = forecast["experts"]
    assert experts.pop("total") == 41 * 256 == pytest.approx(sum(experts.values()), abs=2)
    assert sum(forecast["hit_shares"].values()) == pytest.approx(1)
    capped = plan(*H200, cache__experts_vram="1G", cache__experts_ram="2G")["bytes"]
    assert (capped["vram"]["experts"], capped["ram"]["experts"]) == (1024 * MIB, 2048 * MIB)


def test_the_speeds_with_experts_on_disk_are_near_those_of_the_benchmark(plan):
    forecast = plan(*H200, limits__vram="5800M", limits__ram="10G")
    assert forecast["decode_tok_s"] == pytest.approx(47, rel=0.15)
    assert forecast["prompt_tok_s"] == pytest.approx(2150, rel=0.15)


@pytest.mark.parametrize(
    ("multiprocessors", "vram", "decode", "prompt"),
    [(16, "5800M", 104, 4451), (132, "15400M", 265, 19_845)],
)
def test_the_speeds_are_near_those_that_they_were_fitted_to(
    plan, multiprocessors, vram, decode, prompt
):
    flags = *H200, "--ram-rate=49GB/s", "--bus-rate=55GB/s", "--clock=1980"
    forecast = plan(*flags, f"--multiprocessors={multiprocessors}", limits__vram=vram)
    assert forecast["decode_tok_s"] == pytest.approx(decode, rel=0.15)
    assert forecast["prompt_tok_s"] == pytest.approx(prompt, rel=0.15)


@pytest.mark.parametrize(
    ("blueprint", "figure", "measured"),
    [
        (lambda: glm.blueprint(glm.FLASH["full"]), "decode_tok_s", 67),
        (lambda: qwen4.blueprint(qwen4.QWEN4_SIZES["full"]), "prompt_tok_s", 2755),
    ],
    ids=["latents", "n-grams"],
)
def test_the_speeds_of_other_families_are_near_the_measured_ones(
    plan, tmp_path, blueprint, figure, measured
):
    model = write_hollow(tmp_path / "model.gguf", blueprint())
    flags = *H200, "--disk-rate=2.3GB/s", "--clock=1980", "--multiprocessors=16"
    forecast = plan(*flags, model=model, limits__vram="5800M", engine__draft_tokens=0)
    model.unlink()
    assert forecast[figure] == pytest.approx(measured, rel=0.06)


def test_running_ahead_hides_n_grams_only_where_a_sweep_is_quick(plan, tmp_path):
    model = write_hollow(tmp_path / "model.gguf", qwen4.blueprint(qwen4.QWEN4_SIZES["full"]))

    def seconds_lost_to_a_slower_disk(bus_rate):
        flags = *H200, f"--bus-rate={bus_rate}GB/s", "--multiprocessors=16"
        slow, quick = (
            plan(*flags, f"--disk-rate={rate}GB/s", model=model, limits__vram="5800M")
            for rate in (2, 4)
        )
        return 8192 / slow["prompt_tok_s"] - 8192 / quick["prompt_tok_s"]

    on_a_quick_bus, on_a_slow_bus = map(seconds_lost_to_a_slower_disk, (55, 6))
    model.unlink()
    assert 0 < on_a_quick_bus < 0.6 * on_a_slow_bus


def test_the_speeds_follow_the_card_and_the_limits_that_imitate_one(plan):
    def speeds(*flags, **settings):
        forecast = plan(*H200, *flags, limits__vram="5800M", **settings)
        return forecast["decode_tok_s"], forecast["prompt_tok_s"]

    whole, small = speeds(), speeds("--multiprocessors=16")
    assert speeds(engine__multiprocessor_limit=16) == small
    assert speeds("--multiprocessors=32", "--clock=1000") == small
    assert small[0] < 0.7 * whole[0] and small[1] < 0.5 * whole[1]
    slow_memory = speeds("--multiprocessors=16", "--vram-rate=192GB/s")
    assert slow_memory[0] < 0.7 * small[0] and slow_memory[1] == small[1]
    assert speeds(engine__bus_limit="3GB") == speeds("--bus-rate=3GB/s") < whole
    assert speeds(engine__bus_limit="90GB") == whole


def test_reading_ahead_hides_the_disk_behind_a_small_card(plan):
    flags = *H200, "--multiprocessors=16", "--set=limits.vram=5800M", "--set=limits.ram=10G"
    ahead, kvikio = (plan(*flags, engine__storage=name) for name in ("direct", "kvikio"))
    assert ahead["prompt_seconds"]["disk"] < kvikio["prompt_seconds"]["disk"]


def test_drafts_are_forecast_beside_plain_decoding(ctl, plan, full_size):
    flags = *H200, "--multiprocessors=16", "--set=limits.vram=5800M"
    auto, one, none = (plan(*flags, engine__draft_tokens=n) for n in ("auto", 1, 0))
    head, lookup = (auto["drafts"][source]["decode_tok_s"] for source in ("head", "lookup"))
    assert auto["decode_tok_s"] < head < one["drafts"]["lookup"]["decode_tok_s"] < lookup
    assert auto["lent_bytes"]["drafts"] <= auto["bytes"]["vram"]["experts"] / 8
    assert not none["drafts"]
    assert "if the MTP head is 72% right" in ctl("plan", "--model", full_size, *flags)


def test_the_hit_curve_follows_the_cache(full_size):
    model = build_model(read_gguf(full_size))
    trace = np.load(TRACES["typical"])[:400] + 256 * np.arange(40)[:, None]
    steps = [Step(experts=sorted(step.ravel().tolist())) for step in trace]
    simulation = Simulation(expert_shape(model.experts), 0, model.experts.nbytes // 5)
    simulation.replay(steps[:150])
    simulation.tally = Tally()
    hits = simulation.replay(steps[150:]).ram_hits / trace[150:].size
    assert hit_share(model, 1 / 5) == pytest.approx(hits, abs=0.03)


@pytest.mark.parametrize("name", ["4gb", "6gb", "8gb", "16gb", "cpu"])
def test_each_profile_fits_its_card(plan, name):
    card = "24gb" if name == "cpu" else name
    forecast = plan(
        "--config", CONFIGS / f"{name}.toml", "--ram=16G", f"--vram={card[:-1]}", *RATES
    )
    if name == "4gb":
        assert "MTP head would take" in forecast["notes"].pop()
    assert (forecast["device"], forecast["notes"]) == ("cpu" if name == "cpu" else "cuda", [])


@pytest.mark.parametrize(
    ("vram", "ram", "context", "objection"),
    [
        ("5800M", "10G", 65_536, None),
        ("5800M", "26G", 131_072, None),
        ("3700M", "26G", 32_768, "of VRAM that the experts need"),
        ("5800M", "3G", 32_768, "of memory that the experts need"),
        ("3700M", "26G", 131_072, "would shorten the context"),
        ("2000M", "10G", 65_536, "does not fit"),
    ],
)
def test_the_head_is_loaded_only_where_it_is_in_nobodys_way(plan, vram, ram, context, objection):
    limits = {"limits__vram": vram, "limits__ram": ram, "model__context": context}
    auto, plain = (plan(*H200, **limits, engine__draft_tokens=n) for n in ("auto", 0))
    assert (auto["device"], auto["context"]) == ("cuda", plain["context"])
    if objection:
        assert objection in auto["notes"].pop()
        assert auto["bytes"] == plain["bytes"]
    else:
        assert auto["bytes"]["vram"]["trunk"] > plain["bytes"]["vram"]["trunk"]
    assert auto["notes"] == plain["notes"]


def test_it_names_a_setting_that_the_cpu_ignores(plan):
    forecast = plan("--ram", "16G", "--vram", "0", *RATES, engine__storage="kvikio")
    assert "engine.storage = kvikio has no effect on the CPU" in forecast["notes"]


def test_it_counts_kvikio(plan):
    direct, kvikio = (plan(*H200, engine__storage=name) for name in ("direct", "kvikio"))
    assert kvikio["bytes"]["ram"]["runtime"] - direct["bytes"]["ram"]["runtime"] == 6 * MIB
    assert "kvikio" in kvikio["notes"][0] and not direct["notes"]


def test_what_does_not_fit_is_explained(ctl, plan, full_size):
    forecast = plan("--ram", "16G", "--vram", "1G", *RATES)
    assert forecast["device"] == "cpu" and "limits.vram allows 768 MiB" in forecast["notes"][0]
    for flags, complaint in [
        ("--ram 2G --vram 0", "set limits.ram to"),
        ("--ram 8G --vram 1G --set engine.device=cuda", "set limits.vram to"),
        ("--ram 8G --vram 0 --set engine.device=cuda", "the GPU cannot be used"),
        ("--ram 16", "add a unit"),
        ("--bus-rate 0", "more than 0"),
    ]:
        assert complaint in ctl("plan", "--model", full_size, *RATES, *flags.split(), fails=True)
    assert "--model qwen3.6" in ctl("plan", fails=True)
    assert "does not exist" in ctl("plan", "--model", "models/absent.gguf", fails=True)
