"""What each coding client needs in order to use the gateway, and to send no usage data."""

from collections.abc import Callable

from moe_gateway.ctl.connect.setup import PROVIDER, Endpoint, Setup, as_json

PATIENCE_MS = 3_600_000  # a long prompt on a CPU outlasts the clients' own time limits
HERMES_MIN_CONTEXT = 64_000
_SEEN = ["text", "image"]


def _opencode(to: Endpoint) -> Setup:
    model = {"reasoning": True, "limit": {"context": to.context, "output": to.output}}
    if to.sees:
        model |= {"attachment": True, "modalities": {"input": _SEEN, "output": ["text"]}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{to.url}/v1", "apiKey": to.key},
        "models": {to.model: model},
    }
    config = {
        "model": f"{PROVIDER}/{to.model}",
        "share": "disabled",  # sharing uploads whole sessions
        "provider": {PROVIDER: provider},
    }
    return Setup(["opencode"], files={"~/.config/opencode/opencode.json": as_json(config)})


def _claude(to: Endpoint) -> Setup:
    environment = {
        "ANTHROPIC_BASE_URL": to.url,
        "ANTHROPIC_API_KEY": to.key,
        "ANTHROPIC_MODEL": to.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": to.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(to.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(to.output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(PATIENCE_MS),
    }
    note = "Any permission mode works but auto, which needs Anthropic's own servers."
    return Setup(["claude", "--permission-mode", "default"], environment, notes=[note])


def _codex(to: Endpoint) -> Setup:
    config = (
        f"model = {as_json(to.model)}\n"
        f'model_provider = "{PROVIDER}"\n'
        f"model_context_window = {to.context}\n"
        f"model_auto_compact_token_limit = {to.context - to.output}\n\n"
        "[analytics]\nenabled = false\n\n"
        "[feedback]\nenabled = false\n\n"
        f"[model_providers.{PROVIDER}]\n"
        f'name = "{PROVIDER}"\n'
        f"base_url = {as_json(f'{to.url}/v1')}\n"
        'env_key = "LOCAL_API_KEY"\n'
        'wire_api = "responses"'
    )
    note = "The first four lines go above any [table] that the file already has."
    return Setup(["codex"], {"LOCAL_API_KEY": to.key}, {"~/.codex/config.toml": config}, [note])


def _qwen(to: Endpoint) -> Setup:
    generation: dict[str, object] = {"contextWindowSize": to.context}
    if to.sees:
        generation["modalities"] = {"image": True}
    config = {
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"generationConfig": generation},
    }
    environment = {
        "OPENAI_BASE_URL": f"{to.url}/v1",
        "OPENAI_API_KEY": to.key,
        "OPENAI_MODEL": to.model,
        "QWEN_STREAM_MAX_LIFETIME_MS": str(PATIENCE_MS),
    }
    return Setup(["qwen"], environment, {"~/.qwen/settings.json": as_json(config)})


def _pi(to: Endpoint) -> Setup:
    model = {"id": to.model, "reasoning": True, "contextWindow": to.context, "maxTokens": to.output}
    if to.sees:
        model["input"] = _SEEN
    provider = {
        "baseUrl": f"{to.url}/v1",
        "api": "openai-completions",
        "apiKey": to.key,
        "models": [model],
    }
    files = {"~/.pi/agent/models.json": as_json({"providers": {PROVIDER: provider}})}
    command = ["pi", "--provider", PROVIDER, "--model", to.model]
    return Setup(command, {"PI_TELEMETRY": "0"}, files)


def _aider(to: Endpoint) -> Setup:
    name = f"openai/{to.model}"
    limits = {"max_input_tokens": to.context, "max_output_tokens": to.output}
    if to.sees:
        limits["supports_vision"] = True
    metadata = {name: {**limits, "litellm_provider": "openai", "mode": "chat"}}
    environment = {"OPENAI_API_BASE": f"{to.url}/v1", "OPENAI_API_KEY": to.key}
    files = {"~/.aider.model.metadata.json": as_json(metadata)}
    return Setup(["aider", "--model", name, "--no-analytics"], environment, files)


def _hermes(to: Endpoint) -> Setup:
    model = {
        "provider": "custom",
        "default": to.model,
        "base_url": f"{to.url}/v1",
        "api_key": to.key,
        "context_length": to.context,
    }
    config = "model:" + "".join(f"\n  {key}: {as_json(value)}" for key, value in model.items())
    config += "\ntelemetry:\n  shared_metrics:\n    enabled: false\n    send: false"
    notes = []
    if to.context < HERMES_MIN_CONTEXT:
        notes.append(f"Hermes refuses a context below {HERMES_MIN_CONTEXT}; raise model.context.")
    return Setup(["hermes"], files={"~/.hermes/config.yaml": config}, notes=notes)


AGENT_SETUPS: dict[str, Callable[[Endpoint], Setup]] = {
    "opencode": _opencode,
    "claude": _claude,
    "codex": _codex,
    "qwen": _qwen,
    "pi": _pi,
    "aider": _aider,
    "hermes": _hermes,
}
