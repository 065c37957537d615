"""Suite files, `moe-ctl suite`, and the suite that is learned from use."""

import json
import shutil
from pathlib import Path

import pytest

from moe_engine import protocol
from moe_engine.errors import UserError
from moe_engine.experts.simulation import Simulation, Tally
from moe_engine.experts.suite import expert_ids, format_suite, parse_suite
from moe_engine.protocol import ExpertShape, Step, Sweep
from moe_gateway.config.suites import read_suite
from moe_gateway.ctl.suite.recorder import read_prompts
from moe_gateway.ctl.suite.trace_file import Header, encode_lines
from tests.support.engine.scheduler_rig import MIB, rig, words
from tests.support.paths import ROOT

SHIPPED = ROOT / "expert-suites"
SUITE = "# é\n1 2 5 9 100\n0 3 1 4 100\n"
SHAPE = ExpertShape(per_layer=4, expert_bytes=[MIB, 2 * MIB], slot_bytes=[MIB] * 2, working_slots=2)
RECORDS = [
    Sweep(layer=0, counts=[0, 0, 9, 5], recent=[[2]]),
    *(Step(experts=experts) for experts in ([0, 5], [1, 5], [1, 5], [1, 6], [0, 5])),
]


@pytest.fixture
def trace(home):
    (home / "t").write_bytes(encode_lines([Header(version=1, model="m", shape=SHAPE), *RECORDS]))
    return home / "t"


def warmed(engine):
    engine.run_until(lambda: not engine.stats().warming)
    rows = engine.stats().expert_map
    return {(layer, e) for layer, row in enumerate(rows) for e, place in enumerate(row) if place}


@pytest.mark.parametrize(
    "data",
    [
        SUITE.encode("utf-8-sig").replace(b"\n", b" \r\n"),
        SUITE.encode("utf-16"),
        SUITE.replace(" ", "\t").encode() + b"\n\n1 2\n",
        b"1,2\n 0, 3  # a remark",
    ],
)
def test_suites_as_people_save_them(data, tmp_path):
    (tmp_path / "ü b.txt").write_bytes(data)
    assert read_suite(str(tmp_path / "ü b.txt")) == [(1, 2), (0, 3)]


@pytest.mark.parametrize(("text", "complaint"), [("1 2\n3 -4", "line 2"), ("#", "no experts")])
def test_bad_suites(text, complaint):
    with pytest.raises(UserError, match=complaint):
        parse_suite(text, "s")


def test_siphons_suites_come_back_as_they_were(shared_folder):
    paths = list((shared_folder / "model/suites").glob("*.txt"))
    assert paths
    for path in paths:
        entries = parse_suite(path.read_text(), path.name)
        assert format_suite(entries).splitlines()[2:] == path.read_text().splitlines()[2:]
        assert expert_ids(entries, 40, 256)


@pytest.mark.parametrize("line", ["// exported", '{"prompt": null}', '{"text": "a"}', "[]"])
def test_bad_prompts(line, tmp_path):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n')
    with pytest.raises(UserError, match="line 2"):
        read_prompts(tmp_path / "p.jsonl")


def test_the_shipped_files_load():
    suite = read_suite(str(SHIPPED / "granite-3.1-1b-a400m-coding.txt"))
    assert sorted(expert_ids(suite, 24, 32)) == list(range(768))
    assert len(read_prompts(SHIPPED / "coding-prompts.jsonl")) == 32


@pytest.mark.parametrize(
    ("flags", "ranked"),
    [
        ("", [(1, 1, 4), (0, 1, 3), (0, 0, 2), (1, 2, 1)]),
        ("--budget 3MiB", [(1, 1, 4), (0, 1, 3)]),
        ("--phase prefill", [(0, 2, 9), (0, 3, 5)]),
        ("--phase all --budget 4M", [(0, 2, 9), (0, 3, 5), (1, 1, 4)]),
    ],
)
def test_build_ranks_by_use_within_the_budget(ctl, trace, flags, ranked):
    ctl("suite", "build", trace, "--out", "s.txt", *flags.split())
    entries = parse_suite(Path("s.txt").read_text(), "s")
    assert [(entry.layer, entry.expert, entry.accesses) for entry in entries] == ranked


def test_bad_traces_and_targets(ctl, trace):
    whole = trace.read_bytes()
    assert "is no suite" in ctl("suite", "build", trace, "--out", trace, fails=True)
    assert trace.read_bytes() == whole
    trace.write_bytes(whole[:-9])  # as a killed recording leaves it
    assert json.loads(ctl("suite", "simulate", trace, "--json"))["runs"][0]["steps"] == 4
    for data, complaint in [
        (whole.replace(b"[1,6]", b"[1,8]"), "damaged at line 6"),
        (whole.replace(b'"version":1', b'"version":2'), "version 2"),
        (SUITE.encode(), "no routing trace"),
    ]:
        trace.write_bytes(data)
        assert complaint in ctl("suite", "simulate", trace, fails=True)


def test_traces_with_a_head_and_without_are_of_one_model(ctl, trace):
    def with_more_layers(count):
        first, rest = trace.read_text().split("\n", 1)
        header = json.loads(first)
        for sizes in ("expert_bytes", "slot_bytes"):
            header["shape"][sizes] += header["shape"][sizes][-1:] * count
        Path("longer").write_text(f"{json.dumps(header)}\n{rest}")
        return "suite", "build", trace, "longer", "--out", "s.txt"

    ctl(*with_more_layers(1))
    assert parse_suite(Path("s.txt").read_text(), "s")[0].accesses == 2 * 4
    assert "different models" in ctl(*with_more_layers(2), fails=True)


def test_the_simulation_hits_as_the_engine_does(tiny_model):
    with rig(tiny_model("all_experts_f32"), experts_ram=0) as engine:
        warmed(engine)
        tracer = engine.runner.experts.tracer
        tracer.collect(protocol.Trace(id=0, on=True))
        engine.ask(words(30, 1), 40)
        routing, real = tracer.collect(protocol.Trace(id=0, on=False)), engine.stats().experts
    simulation = Simulation(routing.shape, 0, 0)
    tally = simulation.replay(routing.records)
    assert simulation.ram_slots == real.ram_slots
    assert tally.ram_hits + tally.disk_hits == real.ram_hits + real.disk_hits
    assert 0 < tally.disk_hits == pytest.approx(real.disk_hits, rel=0.05)
    steps = [record for record in routing.records if isinstance(record, Step)]
    roomy = Simulation(routing.shape, 1 << 40, 0).replay(steps)
    assert roomy == Tally(steps=tally.steps, vram_hits=tally.ram_hits + tally.disk_hits)


def test_a_suite_warms_the_cache_and_use_teaches_the_next_start(tiny_model, tmp_path):
    path, suite = tiny_model("all_experts_f32"), [(1, 255), (0, 200)]
    settings = {"experts_ram": 0, "learned_dir": str(tmp_path)}
    with rig(path, suite=suite, **settings) as engine:
        first = warmed(engine)
        engine.ask(words(4, 1), 12)
        engine.scheduler.close()
    (learned,) = tmp_path.glob("learned-*.txt")
    best = set(read_suite(str(learned))[: len(first)])
    assert set(suite) <= first and len(first & best) < len(best) / 2
    with rig(path, **settings) as engine:
        assert warmed(engine) == best
    learned.write_text("damaged")
    with rig(path, **settings) as engine:
        assert len(warmed(engine)) == len(first)


def test_from_a_recording_to_a_running_gateway(tiny_model, start, ctl, home):
    gateway = start("--model", tiny_model(), "--api-key", "k", "--set", "cache.experts_ram=1M")
    gateway.http.headers["x-api-key"] = "k"
    (home / "prompts").write_bytes(b'\xef\xbb\xbfSay hi\r\n\r\n{"prompt": "Again"}\r\n')
    record = "suite", "record", "t", "--prompts", "prompts", "--tokens", "4", "--json"
    assert "with --api-key" in ctl(*record, fails=True)
    counts = json.loads(ctl(*record, "--api-key", "k"))
    engine = gateway.http.get("/status").json()["engine"]
    assert counts["steps"] == engine["decode_steps"] > 0 < counts["sweeps"]
    assert "give another name" in ctl(*record, "--key", "k", fails=True)

    ctl("suite", "build", "t", "--out", "~/s.txt")
    runs = json.loads(ctl("suite", "simulate", "t", "--ram", "0,1G", "--json"))["runs"]
    assert runs[0]["disk_hits"] > runs[1]["disk_hits"] == 0
    assert runs[0]["ram_bytes"] > 0 and runs[1]["ram_bytes"] == 1 << 30  # the least that works
    assert "s.txt" in ctl("set", "cache.suite=s.txt", "--save")
    (home / "s.txt").write_text(SUITE)
    assert ctl("reload") == "the suite now has 2 experts\n"
    shutil.copy(SHIPPED / "granite-3.1-1b-a400m-coding.txt", "s.txt")
    assert "recorded on this model" in ctl("reload", fails=True)
