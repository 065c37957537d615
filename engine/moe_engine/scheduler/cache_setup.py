"""Puts the prompt cache together for a loaded engine."""

from __future__ import annotations

from pathlib import Path

from moe_engine.backends.loader import Engine
from moe_engine.cache_folder.notices import DropNotices
from moe_engine.checkpoints.blob_files import BlobFiles
from moe_engine.checkpoints.blobs import Tier
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.checkpoints.disk_tier import DiskTier
from moe_engine.checkpoints.folder import Folder
from moe_engine.checkpoints.identity import find_places
from moe_engine.checkpoints.memory_tiers import MemoryTiers
from moe_engine.checkpoints.other_layout import OtherLayout
from moe_engine.checkpoints.paged_windows import PagedWindows
from moe_engine.checkpoints.tree import PrefixTree
from moe_engine.checkpoints.twin_layout import TwinLayout
from moe_engine.protocol import EngineSettings
from moe_engine.runner.memory_plan import prompts_ram
from moe_engine.runner.sequences import Pages


def build_cache(engine: Engine, settings: EngineSettings) -> PromptCache:
    sequences = engine.runner.sequences
    tree = PrefixTree()
    device = Tier("vram" if engine.vram else "ram", engine.runner.arena, sequences.pages)
    ram = device
    if engine.vram:
        ram = Tier("ram", engine.ram, Pages(engine.ram, sequences.pages.page_bytes, "prompts"))
    notices = DropNotices(Path(settings.cache_dir)) if settings.cache_dir else None
    disk_tier = _open_disk_tier(engine, settings, tree, serving=False)
    budget = prompts_ram(engine.runner.model, settings, engine.context, engine.ram.limit)
    memory_tiers = MemoryTiers(tree, device, ram, budget, disk_tier)
    state_bytes = engine.runner.model.checkpoint_state_bytes
    return PromptCache(sequences, state_bytes, tree, memory_tiers, disk_tier, notices)


def resize_cache(cache: PromptCache, engine: Engine, new: EngineSettings, ram_limit: int) -> None:
    """Gives the cache its new budgets. Raises OutOfMemory before it has changed anything."""
    if not cache.disk_tier:
        cache.disk_tier = _open_disk_tier(engine, new, cache.tree, serving=True)
        cache.memory_tiers.disk_tier = cache.disk_tier
    elif new.prompts_disk != engine.settings.prompts_disk:
        cache.disk_tier.resize(new.prompts_disk)
        cache.disk_tier.open()
    cache.memory_tiers.budget = prompts_ram(engine.runner.model, new, engine.context, ram_limit)
    cache.memory_tiers.fit()
    cache.changes += 1


def _open_disk_tier(
    engine: Engine, settings: EngineSettings, tree: PrefixTree, serving: bool
) -> DiskTier | None:
    if not settings.checkpoint_dir or settings.prompts_disk == 0:
        return None
    model = engine.runner.model
    kv = engine.runner.ops.kv
    memory = engine.runner.arena.memory
    places = find_places(model, settings, engine.device, serving)
    folder = Folder(*places.own, model.page_bytes(kv), model.checkpoint_state_bytes)
    others: list[OtherLayout] = []
    if places.twin:
        others.append(TwinLayout(places.twin, model, kv, memory))
    if places.paged_windows:
        others.append(PagedWindows(places.paged_windows, model, kv, memory))
    files = BlobFiles(folder.path, engine.ram, memory)
    disk_tier = DiskTier(tree, folder, files, settings.prompts_disk, others)
    disk_tier.open()
    return disk_tier
