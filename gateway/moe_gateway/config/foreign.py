"""The flags of llama-server and siphon.cpp, as our settings."""

import logging
from collections.abc import Callable, Iterator, Sequence

from moe_engine.errors import UserError
from moe_engine.protocol import MAX_DRAFTS
from moe_gateway.config.assignment import Assignment

log = logging.getLogger(__name__)

Target = tuple[str, Callable[[str], str]]  # a key, and what turns their value into ours
LONGEST_CONTEXT = str(1 << 24)


def mebibytes(value: str) -> str:
    return "auto" if value == "-1" else f"{value} MiB"


def context(value: str) -> str:
    return LONGEST_CONTEXT if value == "0" else value  # 0 asks for the model's own


def count(value: str) -> str:
    return "auto" if value in ("0", "-1") else value


def drafts(value: str) -> str:
    return str(MAX_DRAFTS) if value.isdecimal() and float(value) > MAX_DRAFTS else value


def is_off(spec_type: str) -> bool:
    return spec_type.strip().lower() in ("none", "off")


def _spread(table: dict[str, Target]) -> dict[str, Target]:
    return {flag: target for flags, target in table.items() for flag in flags.split()}


HONOURED = _spread(
    {
        "-m -hf --hf-repo": ("model.path", str),
        "-c --ctx-size": ("model.context", context),
        "-t --threads": ("engine.threads", count),
        "-a --alias": ("model.alias", str),
        "--api-key": ("server.api_key", str),
        "-ctk --cache-type-k -ctv --cache-type-v": ("model.kv_type", str.lower),
        "--moe-cache-mib --moe-gpu-cache-mib": ("cache.experts_vram", mebibytes),
        "--moe-pinned-cache-mib": ("cache.experts_ram", mebibytes),
        "-cram --cache-ram": ("cache.prompts_ram", mebibytes),
        "--spec-draft-n-max": ("engine.draft_tokens", drafts),
        "-rea --reasoning": ("reasoning.mode", str),
        "--reasoning-budget": ("reasoning.budget", str),
        "--chat-template-kwargs": ("model.chat_template_kwargs", str),
        "--chat-template-file": ("model.chat_template", str),
        "--temp --temperature": ("sampling.temperature", str),
        "--top-k": ("sampling.top_k", str),
        "--top-p": ("sampling.top_p", str),
        "--min-p": ("sampling.min_p", str),
        "--presence-penalty": ("sampling.presence_penalty", str),
    }
)
_AUTOMATIC = "placement is automatic, within limits.vram and limits.ram, and so is batching"
# By the reason. A flag that ends in = takes a value, and one that ends in ? may.
_IGNORED = {
    _AUTOMATIC: (
        "--jinja -ngl= --gpu-layers= --n-gpu-layers= -ncmoe= --n-cpu-moe= -cmoe --cpu-moe -ot= "
        "--override-tensor= -fa? --flash-attn? -fit? --fit? -sm= --split-mode= -b= --batch-size= "
        "-ub= --ubatch-size= -tb= --threads-batch= --mlock --no-mmap -np= --parallel= -cb "
        "--cont-batching --no-cont-batching -dsm --dstorage-moe-prefetch -fitt= --fit-target= "
        "-fitc= --fit-ctx= -ts= --tensor-split= -mg= --main-gpu= --mmap -dio --direct-io -kvu "
        "--kv-unified -nkvo --no-kv-offload --numa= --poll= --prio= --threads-http= --no-warmup"
    ),
    "that is always on": (
        "--metrics --slots --cache-prompt --cache-reuse= --reasoning-format= --no-context-shift "
        "--no-mmproj"
    ),
    "checkpoints are placed automatically, within cache.prompts_ram and cache.prompts_disk": (
        "--ctx-checkpoints= --checkpoint-min-step= --swa-full"
    ),
    "only a request can set that": (
        "-s= --seed= -n= --predict= --n-predict= --repeat-penalty= --repeat-last-n= "
        "--frequency-penalty="
    ),
    "the chat page cannot be switched off": "--no-webui",
    "--spec-draft-n-max alone turns on MTP drafts": "--spec-type= --spec-draft-p-min=",
}
_ARITY = {
    flag.rstrip("=?"): (flag[-1], why) for why, flags in _IGNORED.items() for flag in flags.split()
}
_KV_TYPES = ("tq3", "q4_0", "q8_0", "f16", "f32")  # by precision
_NEAREST_KV = {
    "tq3_0": "tq3",
    "q4_1": "q4_0",
    "iq4_nl": "q4_0",
    "q5_0": "q8_0",
    "q5_1": "q8_0",
    "bf16": "f16",
}


def translate_flags(arguments: Sequence[str]) -> tuple[list[str], list[Assignment]]:
    """The arguments that are not theirs, and the settings that theirs stand for."""
    waiting, rest, found = list(arguments), [], []
    ignored: dict[str, list[str]] = {}
    no_drafts = []
    while waiting:
        flag, equals, value = (argument := waiting.pop(0)).partition("=")
        flag = flag.replace("_", "-")  # as llama-server does
        if flag not in HONOURED and flag not in _ARITY:
            rest.append(argument)
            continue
        arity, why = _ARITY.get(flag, ("=", ""))
        if not equals and (arity == "=" or (arity == "?" and _is_value(waiting))):
            value = waiting.pop(0) if waiting else ""
        if arity == "=" and not value.strip():
            raise UserError(f"{flag} is empty; give it a value or leave it out")
        if flag == "--spec-type" and is_off(value):
            no_drafts = [Assignment("engine.draft_tokens", 0, flag)]
        elif why:
            ignored.setdefault(why, []).append(flag)
        else:
            key, convert = HONOURED[flag]
            found.append(Assignment(key, convert(value.strip()), flag))
    for why, flags in ignored.items():
        log.info("ignoring %s: %s", ", ".join(flags), why)
    return rest, [*_merged(found), *no_drafts]


def _is_value(waiting: list[str]) -> bool:
    return bool(waiting) and not waiting[0].startswith("-")


def _merged(found: list[Assignment]) -> Iterator[Assignment]:
    """K and V share one type here, and every --api-key counts."""
    yield from (a for a in found if a.key not in ("model.kv_type", "server.api_key"))
    if keys := [a.value for a in found if a.key == "server.api_key"]:
        yield Assignment("server.api_key", ",".join(keys), "--api-key")
    if asked := [a for a in found if a.key == "model.kv_type"]:
        types = [_NEAREST_KV.get(a.value, a.value) for a in asked]
        if unknown := [a for a, kind in zip(asked, types, strict=True) if kind not in _KV_TYPES]:
            yield unknown[0]  # for the usual refusal
            return
        chosen = max(types, key=_KV_TYPES.index)
        if any(a.value != chosen for a in asked):
            log.info("K and V are both kept as %s, the nearest type to those asked for", chosen)
        yield Assignment("model.kv_type", chosen, asked[0].source)
