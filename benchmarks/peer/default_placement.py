"""Where llama-server puts a model's experts unless it is told, on a card of a given size.

Its `--fit` is not in the library, and would see the whole of an imitated card.
"""

from __future__ import annotations

import re
from itertools import accumulate

from moe_engine.model_file.header import GgufFile

EXPERTS = re.compile(r"blk\.(\d+)\.ffn_.*_exps\.weight")
ON_HOST = ("token_embd.weight", "per_layer_token_embd.weight")
# For the CUDA context, the KV cache and the compute buffers. `--fit` also leaves a GiB unused.
RESERVED_BYTES = 1280 << 20


def experts_on_gpu(file: GgufFile, vram_bytes: int) -> list[str]:
    """The names of the first layers' expert tensors, as many as fit beside the trunk."""
    layers = {name: int(found[1]) for name in file.tensors if (found := EXPERTS.fullmatch(name))}
    trunk = [t for name, t in file.tensors.items() if name not in layers and name not in ON_HOST]
    room = vram_bytes - RESERVED_BYTES - sum(tensor.nbytes for tensor in trunk)
    names = sorted(layers, key=layers.__getitem__)
    ends = accumulate(file.tensors[name].nbytes for name in names)
    return [name for name, end in zip(names, ends, strict=True) if end <= room]
