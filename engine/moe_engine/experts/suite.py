"""Expert suites: ranked lists of experts, in siphon.cpp's text format."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from moe_engine.errors import UserError

COLUMNS = "layer expert miss_count access_count bytes"
VERSION = 1
MOST_LINES = 250_000  # ten times the experts of Qwen3-Coder-Next


class Entry(NamedTuple):
    layer: int
    expert: int
    misses: int = 0
    accesses: int = 0
    nbytes: int = 0


def parse_suite(text: str, name: str) -> list[Entry]:
    """A suite's entries, the best first. Two columns are enough, and a repeat counts once."""
    if text.count("\n") > MOST_LINES:
        raise UserError(f"{name} is over {MOST_LINES:,} lines, the limit for a suite; shorten it")
    entries: dict[tuple[int, int], Entry] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := line.partition("#")[0].replace(",", " ").split(maxsplit=5)):
            continue
        whole = all(word.isascii() and word.isdigit() and len(word) < 19 for word in words)
        if not whole or not 2 <= len(words) <= len(Entry._fields):
            raise UserError(f"{name}, line {number} is no expert; a suite's lines are `{COLUMNS}`")
        entry = Entry(*map(int, words))
        entries.setdefault(entry[:2], entry)
    if not entries:
        raise UserError(f"{name} lists no experts; make a suite with `moe-ctl suite build`")
    return list(entries.values())


def format_suite(entries: Sequence[Entry], **facts: object) -> str:
    mebibytes = sum(entry.nbytes for entry in entries) / (1 << 20)
    facts |= {"selected": len(entries), "selected_mib": f"{mebibytes:.2f}", "version": VERSION}
    lines = [f"# Experts, the best first: {COLUMNS}"]
    lines += ["# " + " ".join(f"{key}={value}" for key, value in facts.items())]
    return "\n".join(lines + [" ".join(map(str, entry)) for entry in entries]) + "\n"


def expert_ids(suite: Iterable[Sequence[int]], layers: int, per_layer: int) -> list[int]:
    """A suite's experts as ids, by the model's layers. The layer after the last is the MTP
    block's, and is skipped."""
    ids = []
    for layer, expert, *_ in suite:
        if layer > layers or expert >= per_layer:
            raise UserError(
                f"the suite names expert {expert} of layer {layer}, and the model has {layers} "
                f"layers of {per_layer}; use a suite that was recorded on this model, or none "
                "(moe-ctl set cache.suite=none --save)"
            )
        if layer < layers:
            ids.append(layer * per_layer + expert)
    return ids
