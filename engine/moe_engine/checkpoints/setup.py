"""Puts the prompt cache together for a loaded engine."""

from __future__ import annotations

from pathlib import Path

from moe_engine.checkpoints.archive import Archive
from moe_engine.checkpoints.blob_files import BlobFiles
from moe_engine.checkpoints.blobs import Tier
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.checkpoints.folder import Folder
from moe_engine.checkpoints.identity import numbers_key
from moe_engine.checkpoints.residents import Residents
from moe_engine.checkpoints.tree import PrefixTree
from moe_engine.loader import Engine
from moe_engine.protocol import EngineSettings
from moe_engine.sequences import Pages, pages_for


def build_cache(engine: Engine, settings: EngineSettings) -> PromptCache:
    sequences, tree = engine.runner.sequences, PrefixTree()
    page_bytes, state_bytes = sequences.pages.page_bytes, sequences.state_bytes
    device = ram = Tier("vram" if engine.vram else "ram", engine.runner.arena, sequences.pages)
    if engine.vram:
        ram = Tier("ram", engine.ram, Pages(engine.ram, page_bytes, "prompts"))
    archive = None
    if settings.checkpoint_dir and settings.prompts_disk != 0:
        key = numbers_key(engine.runner.model.file, settings.kv_type, engine.device)
        folder = Folder(Path(settings.checkpoint_dir), key, page_bytes, state_bytes)
        files = BlobFiles(folder.path, engine.ram, device.arena.memory)
        archive = Archive(tree, folder, files, settings.prompts_disk)
        archive.open()
    budget = settings.prompts_ram
    if budget is None:
        longest = pages_for(engine.context) * page_bytes + 3 * state_bytes
        budget = max(engine.ram.limit // 12, min(longest, engine.ram.limit // 6))
    return PromptCache(sequences, tree, Residents(tree, device, ram, budget, archive), archive)
