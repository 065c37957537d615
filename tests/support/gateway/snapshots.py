"""An invented snapshot of a busy laptop, with every reading present."""

import random

import msgspec

from moe_engine.protocol import ExpertStats, PromptStats, Stats

MIB = 1 << 20


def laptop():
    rng = random.Random(1)
    layers = ["".join(rng.choices("012", (40, 14, 46), k=256)) for _ in range(40)]
    vram = {"CUDA": 520, "trunk": 2050, "experts": 2660, "kv": 340, "state": 132, "scratch": 96}
    ram = {"runtime": 610, "experts": 8900, "prompts": 690, "embeddings": 32}
    places = "".join(layers)
    stats = Stats(
        running=2,
        queued=1,
        experts=ExpertStats(total=10_240, in_vram=places.count("1"), in_ram=places.count("2")),
        prompts=PromptStats(checkpoints=14, ram_bytes=690 * MIB, disk_bytes=3100 * MIB),
        vram_limit=5800 * MIB,
        ram_limit=10_240 * MIB,
        vram_use={use: size * MIB for use, size in vram.items()},
        ram_use={use: size * MIB for use, size in ram.items()},
    )
    gpu = {"celsius": 74, "watts": 78.6, "watts_limit": 80, "core_mhz": 1702, "memory_mhz": 7001}
    return {
        "state": "ready",
        "loading": None,
        "model": {"name": "Qwen3.6-35B-A3B", "architecture": "qwen35moe"},
        "device": "NVIDIA GeForce RTX 3060 Laptop GPU",
        "context": 65_536,
        "notes": [],
        "requests": 3,
        "waiting_for_model": 0,
        "restarts": 0,
        "uptime_seconds": 8000,
        "engine": msgspec.to_builtins(stats),
        "expert_map": layers,
        "activity": {
            "requests": [
                request("a", "decoding", 31_000, output_tokens=212, rate=38.2),
                request("b", "reading", 24_000, done_tokens=15_000, rate=750, seconds_left=12),
                request("c", "queued", 900),
            ],
            "prompt_speed": {"now": 750, "last": 800, "history": ([0] * 28 + [750] * 12) * 6},
            "decode_speed": {
                "now": 38.2,
                "last": 41,
                "history": [rng.randint(25, 45) for _ in range(240)],
            },
            "first_token_seconds": 1.4,
            "cached_share": 0.25,
            "totals": {"cached_tokens": 910_000, "read_tokens": 90_000},
        },
        "recent": {
            "hits": {"vram": 0.684, "ram": 0.285, "disk": 0.031},
            "step_seconds": {
                "total": 0.026,
                "disk": 0.011,
                "cpu": 0.006,
                "bus": 0.007,
                "rest": 0.009,
            },
            "disk": {"rate": 1.2e9, "busy_rate": 2.9e9, "busy_share": 0.41},
            "bus": {"rate": 3.1e9, "busy_rate": 11.8e9},
        },
        "sensors": {
            "gpu": gpu | {"busy_share": 0.81, "throttles": ["power cap"]},
            "cpu_celsius": 81.0,
            "nvme_celsius": 52.9,
            "power": "mains",
            "battery_share": 1.0,
        },
        "bottleneck": {"name": "disk", "advice": "SSD reads take 42% of a token; raise limits.ram"},
    }


def request(letter, stage, prompt_tokens, **fields):
    known = {"session": letter * 12, "stage": stage, "prompt_tokens": prompt_tokens}
    counts = {"seconds": 3, "cached_tokens": 6000, "done_tokens": 0, "output_tokens": 0}
    return known | counts | {"rate": None, "seconds_left": None} | fields


def sessions():
    return [
        session("a", "claude-cli/2.1", "decoding", 31_000, None),
        session("b", "codex/0.9", "reading", 22_000, "tool 'search' was added"),
        session("c", "opencode/1.4", "queued", 700, "first request of this session"),
        session("d", "aider", "idle", 48_000, "system prompt changed at character 1,204"),
    ]


def session(letter, client, state, tokens, miss):
    usage = {"prompt_tokens": tokens, "cached_tokens": tokens - 600, "output_tokens": 150}
    return {
        **{"id": letter * 12, "client": client, "name": f"task-{letter}", "parent": ""},
        **{"state": state, "used_at": 0, "requests": 12, "last": usage, "total": usage},
        **{"held": {"tier": "ram"}, "last_miss": miss and {"reason": miss, "at": 0}},
    }
