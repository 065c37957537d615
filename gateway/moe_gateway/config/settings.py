"""Every setting, with its type and default. None stands for `auto`."""

import json
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
)

from moe_engine.protocol import (
    MAX_DRAFTS,
    MAX_IMAGE_TOKENS,
    Device,
    EngineSettings,
    KvType,
    Storage,
    Upstream,
    UpstreamApi,
)
from moe_gateway.config import folders
from moe_gateway.config import sampling_ranges as ranges
from moe_gateway.config.origins import checked_origin
from moe_gateway.config.sizes import exact_size, parse_size
from moe_gateway.json_input import parse_json


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _auto(value: Any) -> Any:
    return None if _word(value) in ("auto", "") else value


def _size(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a size such as 8GiB")
    size = parse_size(value) if isinstance(value, str) else value
    if str(value).strip().replace(".", "").isdigit() and 0 < float(value) < 1 << 16:
        raise ValueError(f"add a unit, as in {value}GiB or {value}MiB")
    return size


def _rate(value: Any) -> Any:
    return _size(_word(value).removesuffix("/s") if isinstance(value, str) else value)


def _duration(value: Any) -> Any:
    units = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
    number, unit = re.findall(r"(?s)^([\d.]*)\s*(.*)", str(value).strip().lower())[0]
    if not number and unit in ("never", "off", "false"):
        return 0
    if unit not in units or not number.replace(".", "", 1).isdecimal():
        raise ValueError("write a time such as 90s, 10min or 1h, or 0 for never")
    return float(number) * units[unit]


def _words(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith('["') or value.strip() == "[]":
        return parse_json(value)
    return [word.strip() for word in value.split(",") if word.strip()]


def _stop_strings(value: Any) -> Any:
    """Takes a list, in JSON too, or one string: a comma may be part of a stop string."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith('["') or value.strip() == "[]":
        return parse_json(value)
    return [value] if value else []


def _token_ids(biases: dict[str, float]) -> dict[str, float]:
    if not all(re.fullmatch("[0-9]{1,9}", token) for token in biases):
        raise ValueError('its keys are token ids, as in {"15043": -2}')
    return biases


def _host(text: str) -> str:
    if "," in text or text.endswith(".sock"):
        raise ValueError("give one IP address or name; 0.0.0.0 listens on all of this machine's")
    return text


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


def _table(value: Any) -> Any:
    return parse_json(value) if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    return {"true": "on", "false": "off"}.get(str(value).lower(), _word(value))


def _url(text: str) -> str:
    """Checks an address and returns the server's root, also from one that ends in /v1."""
    if not text:
        return ""
    url = urlsplit(text if "://" in text else f"http://{text}")
    if "@" in url.netloc:
        raise ValueError("leave out the user and password, and set engine.api_key")
    plain = re.fullmatch(r"[!-~]+", text) and not url.query and not url.fragment
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or not plain:
        raise ValueError("write an address such as http://gpu-box:8000")
    path = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url.path)
    return f"{url.scheme}://{url.netloc}{path}"


def _header_text(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("an HTTP header takes plain ASCII only")
    return text


Auto = BeforeValidator(_auto)
Word = BeforeValidator(_word)
Size = Annotated[int, Field(ge=0, lt=1 << 60), BeforeValidator(_size)]
Rate = Annotated[int, Field(gt=0, lt=1 << 60), BeforeValidator(_rate)]
Whole = Annotated[int, BeforeValidator(_count)]
Share = Annotated[float, Field(ge=0, le=1)]
Words = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_words)]
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]
StopString = Annotated[Verbatim, Field(min_length=1, max_length=ranges.MAX_STOP_CHARACTERS)]
Bias = Annotated[float, Field(ge=ranges.BANNED, le=-ranges.BANNED)]
Effort = Annotated[Literal["minimal", "low", "medium", "high", "xhigh", "max"], Word]
Origin = Annotated[str, AfterValidator(checked_origin)]
FileName = Annotated[str, AfterValidator(os.path.expanduser)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False
    )


class ServerSection(Section):
    host: Annotated[str, Field(min_length=1), AfterValidator(_host)] = "127.0.0.1"
    port: Annotated[Whole, Field(ge=0, le=65_535)] = 8090
    api_key: Annotated[Words, Field(repr=False)] = ()
    allowed_hosts: Words = ()
    allowed_origins: Annotated[tuple[Origin, ...], BeforeValidator(_words)] = ()
    max_body: Annotated[Size, Field(gt=0)] = 32 << 20
    max_requests: Annotated[Whole, Field(ge=1)] = 64
    chat_page: bool = True


class ModelSection(Section):
    path: FileName = ""
    alias: str = ""
    context: Annotated[int, Field(ge=16, le=1 << 24)] = 65_536
    kv_type: Annotated[KvType, Word] = "q8_0"
    experts_used: Annotated[Annotated[Whole, Field(ge=1, le=1024)] | None, Auto] = None
    experts_required: Annotated[Annotated[Whole, Field(ge=1, le=1024)] | None, Auto] = None
    mmproj: FileName = ""
    vision: bool = True
    image_min_tokens: Annotated[Whole, Field(ge=1, le=MAX_IMAGE_TOKENS)] = 64
    image_max_tokens: Annotated[Whole, Field(ge=1, le=MAX_IMAGE_TOKENS)] = 1024
    chat_template: FileName = ""
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_table)] = {}


class LimitsSection(Section):
    ram: Annotated[Size | None, Auto] = None
    vram: Annotated[Size | None, Auto] = None


class CacheSection(Section):
    experts_ram: Annotated[Size | None, Auto] = None
    experts_vram: Annotated[Size | None, Auto] = None
    prompts_ram: Annotated[Size | None, Auto] = None
    prompts_disk: Annotated[Size | None, Auto] = None
    suite: FileName = ""


class EngineSection(Section):
    device: Annotated[Device, Word] = "auto"
    sandbox: bool = True
    idle_timeout: Annotated[float, BeforeValidator(_duration)] = 0  # seconds; 0 is never
    threads: Annotated[Annotated[Whole, Field(ge=1, le=1024)] | None, Auto] = None
    read_threads: Annotated[Annotated[Whole, Field(ge=1, le=256)] | None, Auto] = None
    draft_tokens: Annotated[Annotated[Whole, Field(ge=0, le=MAX_DRAFTS)] | None, Auto] = None
    storage: Annotated[Storage, Word] = "auto"
    upload_share: Annotated[Share | None, Auto] = None
    bus_limit: Annotated[Rate | None, Auto] = None
    multiprocessor_limit: Annotated[Annotated[Whole, Field(ge=1, le=1024)] | None, Auto] = None
    prefetch_limit: Annotated[Share | None, Auto] = None
    url: Annotated[str, AfterValidator(_url)] = ""
    api: Annotated[UpstreamApi, Word] = "auto"
    api_key: Annotated[str, AfterValidator(_header_text), Field(repr=False)] = ""
    timeout: Annotated[float, BeforeValidator(_duration)] = 600  # seconds; 0 is never


class ReasoningSection(Section):
    mode: Annotated[Literal["auto", "on", "off"], BeforeValidator(_switch)] = "auto"
    budget: Annotated[Whole, Field(ge=-1, le=1 << 24)] = -1
    budget_message: Annotated[Verbatim, Field(max_length=4096)] = ""
    effort: Annotated[Effort | None, Auto] = None
    preserve: bool = True


class SamplingSection(Section):
    temperature: Annotated[Annotated[float, Field(**ranges.TEMPERATURE)] | None, Auto] = None
    top_k: Annotated[Annotated[int, Field(ge=0, le=ranges.MAX_TOP_K)] | None, Auto] = None
    top_p: Annotated[Annotated[float, Field(**ranges.PROBABILITY)] | None, Auto] = None
    min_p: Annotated[Annotated[float, Field(**ranges.PROBABILITY)] | None, Auto] = None
    presence_penalty: Annotated[Annotated[float, Field(**ranges.PENALTY)] | None, Auto] = None
    frequency_penalty: Annotated[Annotated[float, Field(**ranges.PENALTY)] | None, Auto] = None
    repeat_penalty: Annotated[Annotated[float, Field(**ranges.REPEAT_PENALTY)] | None, Auto] = None
    repeat_last_n: Annotated[Annotated[Whole, Field(ge=-1, le=1 << 24)] | None, Auto] = None
    seed: Annotated[Annotated[Whole, Field(ge=0, lt=ranges.SEED_COUNT)] | None, Auto] = None
    logit_bias: Annotated[dict[str, Bias], BeforeValidator(_table), AfterValidator(_token_ids)] = {}
    max_tokens: Annotated[Annotated[Whole, Field(ge=0, le=1 << 24)] | None, Auto] = None
    stop: Annotated[
        tuple[StopString, ...],
        Field(max_length=ranges.MAX_STOP_STRINGS),
        BeforeValidator(_stop_strings),
    ] = ()
    ignore_eos: bool = False


class Settings(Section):
    server: ServerSection = ServerSection()
    model: ModelSection = ModelSection()
    limits: LimitsSection = LimitsSection()
    cache: CacheSection = CacheSection()
    engine: EngineSection = EngineSection()
    reasoning: ReasoningSection = ReasoningSection()
    sampling: SamplingSection = SamplingSection()

    def value(self, key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(self, section), name)

    def shown(self) -> dict[str, Any]:
        """Every value by its key, with the API keys hidden."""
        return {key: self.value(key) for key in KEYS} | {
            "server.api_key": ["(hidden)"] * len(self.server.api_key),
            "engine.api_key": self.engine.api_key and "(hidden)",
        }

    def text(self, key: str) -> str:
        return as_text(key, self.shown()[key])

    def for_engine(
        self, model_path: str, gateway_ram: int, suite: Sequence[tuple[int, int]] = ()
    ) -> EngineSettings:
        return EngineSettings(
            model_path=model_path,
            cache_dir=str(folders.cache_dir()),
            checkpoint_dir=str(folders.cache_dir() / "checkpoints"),
            device=self.engine.device,
            sandbox=self.engine.sandbox,
            ram_limit=self.limits.ram,
            vram_limit=self.limits.vram,
            gateway_ram=gateway_ram,
            experts_ram=self.cache.experts_ram,
            experts_vram=self.cache.experts_vram,
            prompts_ram=self.cache.prompts_ram,
            prompts_disk=self.cache.prompts_disk,
            suite=list(suite),
            learned_dir=str(folders.cache_dir() / "suites"),
            context=self.model.context,
            experts_used=self.model.experts_used,
            experts_required=self.model.experts_required,
            draft_tokens=self.engine.draft_tokens,
            storage=self.engine.storage,
            read_threads=self.engine.read_threads,
            kv_type=self.model.kv_type,
            threads=self.engine.threads,
            upload_share=self.engine.upload_share,
            bus_limit=self.engine.bus_limit,
            multiprocessor_limit=self.engine.multiprocessor_limit,
            prefetch_limit=self.engine.prefetch_limit,
            upstream=self._upstream() if self.engine.url else None,
        )

    def _upstream(self) -> Upstream:
        engine = self.engine
        return Upstream(
            url=engine.url,
            api=engine.api,
            api_key=engine.api_key,
            model=self.model.alias,
            timeout=engine.timeout,
        )


KEYS = tuple(f"{name}.{key}" for name, section in Settings() for key in type(section).model_fields)
FILE_KEYS = ("model.path", "model.mmproj", "model.chat_template", "cache.suite")
SECRET_KEYS = ("server.api_key", "engine.api_key")
_LIVE = (
    "limits.",
    "cache.",
    "reasoning.",
    "sampling.",
    "engine.threads",
    "engine.upload_",
    "engine.bus_",
    "engine.idle_",
    "server.allowed_",
)
LIVE_KEYS = tuple(key for key in KEYS if key.startswith(_LIVE))  # the rest need a restart


def is_size(key: str) -> bool:
    return key.endswith(("ram", "_disk", "max_body", "bus_limit"))


def as_text(key: str, value: Any) -> str:
    """Spells a value as `moe-ctl set` would take it."""
    if value is None:
        return "auto"
    if isinstance(value, list | tuple) and key != "sampling.stop":
        return ",".join(value)
    if is_size(key):
        return exact_size(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)
