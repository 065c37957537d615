"""Reads an architecture's keys from a file's header, and refuses values that cannot be used."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine.errors import UserError
from moe_engine.model_file.header import GgufFile

# Far above any real width or count. Some size an array before a tensor's shape has confirmed them.
LARGEST_SIZE = 1 << 20
_POSITIONS = ("context_length", "sliding_window")  # may be larger, and size nothing
_NORMAL_F32 = 2.0**-126, 2.0**127


@dataclass(frozen=True)
class Header:
    """Keys are named without the architecture in front, as in "block_count"."""

    file: GgufFile

    def key(self, name: str) -> str:
        """The name as the file spells it."""
        return f"{self.file.architecture}.{name}"

    def size(self, name: str, default: int | None = None) -> int:
        """A positive integer. A list with one for each layer will do, if they agree."""
        stated = self.file.metadata.get(self.key(name))
        if isinstance(stated, list):
            sizes = set(stated)
            if "head_count" in name:
                sizes.discard(0)  # of DeltaNet layers
            if len(sizes) != 1 or type(value := sizes.pop()) is not int:
                raise self.unsupported(name)
        else:
            value = self.file.value(self.key(name), int, default)
        if value < 1 or (value > LARGEST_SIZE and not name.endswith(_POSITIONS)):
            raise self.file.damaged(f"its key {name} is {value}")
        return value

    def count(self, name: str) -> int:
        """A size that may be 0 or absent."""
        return self.size(name) if self.file.value(self.key(name), int, 0) else 0

    def whole_numbers(self, name: str, count: int | None = None) -> tuple[int, ...]:
        """A list of them, or its first `count`."""
        values = self.file.value(self.key(name), list)
        if len(values) < (count or 0) or not all(type(v) is int and v >= 0 for v in values):
            many = f"{count} " if count else ""
            raise self.file.damaged(f"its key {name} is no list of {many}whole numbers")
        return tuple(values[:count])

    def size_in(self, name: str, layer: int) -> int:
        """A positive integer that may differ by layer."""
        stated = self.file.metadata.get(self.key(name))
        if not isinstance(stated, list):
            return self.size(name)
        if layer >= len(stated) or type(stated[layer]) is not int or stated[layer] < 1:
            raise self.unsupported(name)
        return int(stated[layer])

    def number(self, name: str, default: float | None = None) -> float:
        """A positive number within the range of the kernels' floats."""
        value = self.file.value(self.key(name), float, default)
        if not _NORMAL_F32[0] <= value <= _NORMAL_F32[1]:
            raise self.file.damaged(f"its key {name} is {value}")
        return value

    def multiplier(self, name: str, default: float = 1.0) -> float:
        """A number for which 0 means the default, as it does in llama.cpp."""
        return self.number(name) if self.file.value(self.key(name), float, 0.0) else default

    def layer_numbers(self, draft_blocks: int = 0, first_tensor: str = "attn_norm") -> range:
        """The model's layers, without the blocks at the end that only draft."""
        count = self.size("block_count") - draft_blocks
        self.require(count > 0, f"{count} layers")
        for layer in range(count):  # a damaged count ends here, before it takes any memory
            if (name := f"blk.{layer}.{first_tensor}.weight") not in self.file.tensors:
                raise self.file.damaged(f"it lacks the tensor {name}")
        return range(count)

    def has_draft_block(self, layer: int) -> bool:
        """Whether the file has an MTP block under this number."""
        return f"blk.{layer}.nextn.eh_proj.weight" in self.file.tensors

    def vocab(self) -> int:
        """The rows of the embedding table; 0 in a file that lacks it."""
        embedding = self.file.tensors.get("token_embd.weight")
        return embedding.shape[0] if embedding else 0

    def head_dim(self) -> int:
        """The size of an attention head, where the layer's kind has no key of its own."""
        even_share = self.size("embedding_length") // self.size("attention.head_count")
        return self.size("attention.key_length", even_share)

    def require(self, supported: bool, what: str) -> None:
        if not supported:
            raise self._refusal(what)

    def missing(self, name: str) -> UserError:
        """The error for a key that the file must have."""
        return self.file.damaged(f"it lacks the key {self.key(name)}")

    def unsupported(self, name: str) -> UserError:
        """The error that refuses this key's value."""
        shown = repr(self.file.metadata[self.key(name)])
        if len(shown) > 60:
            shown = shown[:60] + "..."
        return self._refusal(f"{self.key(name)} = {shown}")

    def _refusal(self, what: str) -> UserError:
        return UserError(
            f"{self.file.path} has {what}, which is not supported; choose another model"
        )
