"""The fields that steer generation, which every generating route accepts."""

from typing import Annotated, Any

from msgspec import Meta

from moe_engine.protocol import MAX_TOP_LOGPROBS
from moe_gateway.api.bodies import Fields
from moe_gateway.api.errors import invalid
from moe_gateway.planning import Controls

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
BANNED = -1e30  # a bias that no logit overcomes

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Count = Annotated[int, Meta(ge=-1)]  # -1 is unlimited, as in llama-server
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

_PASSED_ON = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")


class SamplingFields(Fields, kw_only=True):
    model: str = ""
    stream: bool = False
    n: int = 1
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Count | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: RepeatPenalty | None = None
    repetition_penalty: RepeatPenalty | None = None
    repeat_last_n: Count | None = None
    logit_bias: dict[str, float | bool] | list[tuple[int, float | bool]] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    prompt_cache_key: Any = None  # these two may name the session
    metadata: Any = None

    def controls(
        self,
        max_tokens: int | None = None,
        top_logprobs: int | None = None,
        score_prompt: bool = False,
    ) -> Controls:
        """`max_tokens` is the API's own name for the limit, where it has one."""
        if self.n != 1:
            raise invalid("n", "only 1 is supported; send one request for each choice")
        limit = self.max_tokens if max_tokens is None else max_tokens
        sampling: dict[str, Any] = {name: getattr(self, name) for name in _PASSED_ON}
        sampling |= {
            "top_k": None if self.top_k is None else min(max(self.top_k, 0), 1 << 24),
            "repeat_penalty": self.repeat_penalty or self.repetition_penalty,
            "repeat_last_n": self.repeat_last_n,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % (1 << 63),
            "logit_bias": self._logit_bias(),
        }
        return Controls(
            sampling={name: value for name, value in sampling.items() if value is not None},
            max_tokens=None if limit == -1 else limit,
            stop=self._stop_strings(),
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
            score_prompt=score_prompt,
        )

    def _stop_strings(self) -> list[str]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if len(strings) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_CHARACTERS for s in strings):
            limit = f"{MAX_STOP_STRINGS} strings of {MAX_STOP_CHARACTERS} characters"
            raise invalid("stop", f"give at most {limit}")
        return [string for string in strings if string]

    def _logit_bias(self) -> dict[int, float]:
        given = self.logit_bias or []
        pairs = list(given.items()) if isinstance(given, dict) else given
        try:
            return {
                int(token): BANNED if bias is False else min(max(float(bias), BANNED), -BANNED)
                for token, bias in pairs
            }
        except ValueError:
            raise invalid("logit_bias", "its keys must be token ids") from None
