"""The machines that we imitate, and the peer's best settings on each."""

from __future__ import annotations

from dataclasses import dataclass, replace

MIB = 1 << 20
GIB = 1 << 30
FOUND_SHARE = 0.64  # of a large trained model's misses, by the next layer's router run early
DEEPSEEK_RAM = 9180 * MIB  # a third of the experts in four blocks of V4.1


@dataclass(frozen=True)
class PeerSetup:
    """How llama.cpp runs for a profile. Profiles with equal setups share one load of the model."""

    placement: str = "host-experts"
    mmap: bool = False
    ram: int | None = None
    prompt: int | None = None  # where the profile's own would take too long
    fit: int = 0  # bytes of VRAM, to be filled with the first layers' experts


@dataclass(frozen=True)
class Profile:
    vram: int | None  # None runs on the CPU
    ram: int | None
    peer_cases: tuple[str, ...]  # cache_mib:cpu_share:threads:ubatch
    peer: PeerSetup = PeerSetup()
    threads: int = 6
    prompt: int = 8192
    warm_up: int = 512  # tokens of an untimed prompt
    follow_up: int = 256
    experts_vram: int | None = None

    def with_default_peer(self) -> Profile:
        """As llama-server runs without flags: it maps the file, and has no expert cache."""
        peer = replace(self.peer, mmap=True, fit=self.vram or 0)
        return replace(self, peer=peer, peer_cases=(f"0:0:{self.threads}:512",))

    def settings(self) -> dict[str, object]:
        limits = {
            "limits.vram": self.vram,
            "limits.ram": self.ram,
            "cache.experts_vram": self.experts_vram,
        }
        return {
            "engine.device": "cuda" if self.vram else "cpu",
            "engine.threads": self.threads,
            "model.context": 32_768,
            **{key: value for key, value in limits.items() if value},
        }


PROFILES = {
    "laptop": Profile(
        5800 * MIB, 10 * GIB, ("0:0:6:2048",), PeerSetup(mmap=True, ram=10 * GIB, prompt=1024)
    ),
    "deepseek": Profile(
        5800 * MIB,
        DEEPSEEK_RAM,
        ("0:0:6:2048",),  # its copy of a layer's matrices leaves no VRAM for a cache
        PeerSetup(mmap=True, ram=DEEPSEEK_RAM),
        prompt=4096,
        warm_up=64,
        follow_up=0,
        experts_vram=750 * MIB,  # 2.7% of them, as a card of 16 GiB holds of all 40 blocks
    ),
    "4gb": Profile(3700 * MIB, 26 * GIB, ("0:0:6:512", "0:0:6:1024")),
    "6gb": Profile(5800 * MIB, 26 * GIB, ("2250:0:6:512", "1250:0:6:4096")),
    "16gb": Profile(15_400 * MIB, 26 * GIB, ("11850:0:6:512", "10850:0:6:4096")),
    "all-vram": Profile(40 * GIB, 26 * GIB, ("0:0:6:2048",), PeerSetup("gpu")),
    "cpu": Profile(None, None, ("0:0:2:512",), PeerSetup("cpu"), threads=2, prompt=512),
    "cpu-streaming": Profile(
        None, 6 * GIB, ("0:0:6:512",), PeerSetup("cpu", mmap=True, ram=6 * GIB), prompt=512
    ),
}
