"""An MTP block that is published in a file of its own, such as mtp-Model-Q8_0.gguf."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.model_file.header import GgufFile, read_gguf
from moe_engine.model_file.shards import SHARD_STRIDE
from moe_engine.models import add_head, build_model
from moe_engine.models.base import Model
from moe_engine.protocol import EngineSettings

log = logging.getLogger(__name__)

# A block that agrees in these fits the model. Drafts are verified, so one that was trained for
# another such model would only be accepted less often.
_SAME_KEYS = ("embedding_length", "expert_count", "attention.head_count", "attention.head_count_kv")


def build_with_draft_file(
    file: GgufFile, settings: EngineSettings, candidates: Sequence[Path]
) -> Model:
    """Builds the model. If it has no MTP block, it takes that of the first candidate that fits,
    as one more shard. A candidate that cannot be used costs a line in the log."""
    model = build_model(file, settings)
    if model.config.draft:
        return model
    for path in candidates:
        try:
            if joined := _joined(file, read_gguf(path, long_lists=False), len(model.layers)):
                return add_head(model, joined, settings)
        except UserError as error:
            if settings.draft_tokens != 0:
                why = str(error).replace(str(file.path), "it")
                log.warning("no drafts from %s: %s", path.name, why)
    return model


def _joined(file: GgufFile, draft: GgufFile, layers: int) -> GgufFile | None:
    keys = ["general.architecture", *(f"{file.architecture}.{key}" for key in _SAME_KEYS)]
    block = f"blk.{layers}."
    if f"{block}nextn.eh_proj.weight" not in draft.tensors:
        return None
    if any(file.metadata.get(key) != draft.metadata.get(key) for key in keys):
        return None
    start = len(file.paths) * SHARD_STRIDE
    added = {
        name: replace(info, offset=start + info.offset)
        for name, info in draft.tensors.items()
        if name.startswith(block)
    }
    return replace(
        file,
        tensors=file.tensors | added,
        later_shards=file.later_shards + draft.paths,
        stamps=file.stamps + draft.stamps,
    )
