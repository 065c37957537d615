"""What each editor and chat front end needs in order to use the gateway, and to send no usage
data."""

from collections.abc import Callable

from moe_gateway.ctl.connect.setup import PROVIDER, Endpoint, Setup, as_json

VSCODE_FOLDER = "~/.config/Code/User"
# Zed reads the key from NAME_API_KEY, and passes it on to its terminal. There, MOE_GATEWAY_API_KEY
# would look like a misspelt setting of ours.
ZED_PROVIDER = "local_moe"
VIM_CHUNK_TOKENS = 512  # of one of llama.vim's chunks of other files


def _continue(to: Endpoint) -> Setup:
    models = [
        {
            "name": each.model,
            "provider": "openai",
            "model": each.model,
            "apiBase": f"{to.url}/v1",
            "apiKey": to.key,
            "roles": ["chat", "edit", "apply"],
            "capabilities": ["tool_use", "image_input"] if each.sees else ["tool_use"],
            "defaultCompletionOptions": {"contextLength": each.context, "maxTokens": each.output},
        }
        for each in to.each_model()
    ]
    models.append(
        {
            "name": f"{to.model} (autocomplete)",
            "provider": "ollama",  # this one sends the suffix, if the model has infill tokens
            "model": to.model,
            "apiBase": f"{to.url}/",
            "apiKey": to.key,
            "roles": ["autocomplete"],
        }
    )
    config = f'name: "{PROVIDER}"\nversion: "1.0.0"\nschema: "v1"\nmodels:'
    for model in models:
        fields = (f"{key}: {as_json(value, indent=None)}" for key, value in model.items())
        config += "\n  - " + "\n    ".join(fields)
    files = {
        "~/.continue/config.yaml": config,
        f"{VSCODE_FOLDER}/settings.json": as_json({"continue.telemetryEnabled": False}),
    }
    return Setup(["code"], files=files, notes=["If config.yaml exists, add only the models."])


def _cline(to: Endpoint) -> Setup:
    fields = {
        "API Provider": "OpenAI Compatible",
        "Base URL": f"{to.url}/v1",
        "API Key": to.key,
        "Model ID": to.model,
        "Supports Images": "on" if to.sees else "off",
        "Context Window Size": to.context,
        "Max Output Tokens": to.output,
    }
    notes = [
        "In the editor, enter these in Cline's settings:"
        + "".join(f"\n  {label}: {value}" for label, value in fields.items()),
        'Under General, clear "Allow error and usage reporting".',
        "The command below sets up Cline's terminal program instead.",
    ]
    command = ["cline", "auth", "--provider", "openai-compatible", "--baseurl", f"{to.url}/v1"]
    return Setup([*command, "--apikey", to.key, "--modelid", to.model], notes=notes)


def _zed(to: Endpoint) -> Setup:
    capabilities = {
        "tools": True,
        "parallel_tool_calls": True,
        "prompt_cache_key": True,  # names the session
        "interleaved_reasoning": True,
    }
    models = [
        {
            "name": each.model,
            "max_tokens": each.context,
            "max_output_tokens": each.output,
            "capabilities": capabilities | {"images": each.sees},
        }
        for each in to.each_model()
    ]
    provider = {"api_url": f"{to.url}/v1", "available_models": models}
    config: dict[str, object] = {
        "language_models": {"openai_compatible": {ZED_PROVIDER: provider}},
        "agent": {"default_model": {"provider": ZED_PROVIDER, "model": to.model}},
        "telemetry": {"diagnostics": False, "metrics": False},
        "edit_predictions": {"provider": "none"},  # Zed's own would send the code away
    }
    environment = {f"{ZED_PROVIDER.upper()}_API_KEY": to.key}
    if "qwen" in to.model.lower():  # Zed writes the infill prompt itself, and knows Qwen's
        predictor = {"api_url": f"{to.url}/v1/completions", "model": to.model}
        config["edit_predictions"] = {
            "provider": "open_ai_compatible_api",
            "open_ai_compatible_api": predictor | {"prompt_format": "qwen"},
        }
        environment["ZED_OPEN_AI_COMPATIBLE_EDIT_PREDICTION_API_KEY"] = to.key
    note = "Or enter the key in Zed's agent settings, and start Zed in any way."
    return Setup(["zed"], environment, {"~/.config/zed/settings.json": as_json(config)}, [note])


def _vscode(to: Endpoint) -> Setup:
    models = [
        {
            "id": each.model,
            "name": each.model,
            "url": f"{to.url}/v1/chat/completions",
            "toolCalling": True,
            "vision": each.sees,
            "maxInputTokens": each.context - each.output,
            "maxOutputTokens": each.output,
        }
        for each in to.each_model()
    ]
    group = {"name": PROVIDER, "vendor": "customendpoint", "apiType": "chat-completions"}
    files = {
        f"{VSCODE_FOLDER}/chatLanguageModels.json": as_json([group | {"models": models}]),
        f"{VSCODE_FOLDER}/settings.json": as_json({"telemetry.telemetryLevel": "off"}),
    }
    notes = [
        f'Run "Chat: Manage Language Models", and add a Custom Endpoint named {PROVIDER} with the '
        f'key {to.key}\nKeep the "apiKey" line that VS Code writes into chatLanguageModels.json.',
        f"Input and output share the context of {to.context} tokens.",
    ]
    return Setup(["code"], files=files, notes=notes)


def _open_webui(to: Endpoint) -> Setup:
    environment = {
        "OPENAI_API_BASE_URL": f"{to.url}/v1",
        "OPENAI_API_KEY": to.key,
        "DEFAULT_MODELS": to.model,
        "ANONYMIZED_TELEMETRY": "false",
        "DO_NOT_TRACK": "true",
        "SCARF_NO_ANALYTICS": "true",
    }
    notes = [
        "If it has run before, add the URL and the key under Admin Settings, Connections instead.",
        "In Docker, give it --network=host. On another network the gateway needs a server.host "
        "that\nthe container reaches, a key, and host.docker.internal in server.allowed_hosts.",
        f"A chat that outgrows the context of {to.context} tokens is refused.",
    ]
    return Setup(["open-webui", "serve", "--host", "127.0.0.1"], environment, notes=notes)


def _llama_vim(to: Endpoint) -> Setup:
    texts = {
        "endpoint_fim": f"{to.url}/infill",
        "endpoint_inst": f"{to.url}/v1/chat/completions",
        "model_fim": to.model,
        "model_inst": to.model,
        "api_key": to.key,
    }
    values = {name: "'" + text.replace("'", "''") + "'" for name, text in texts.items()}
    values["ring_n_chunks"] = str(min(16, to.context // 4 // VIM_CHUNK_TOKENS))
    entries = "".join(f"\n    \\ '{name}': {value}," for name, value in values.items())
    notes = [
        "Put it before the plugin is loaded. A llama.vim without :LlamaInstruct needs an update.",
        f"Chunks of other files get up to a quarter of the context of {to.context} tokens.",
    ]
    config = f"let g:llama_config = {{{entries}\n    \\ }}"
    return Setup(["vim"], files={"~/.vimrc": config}, notes=notes)


EDITOR_SETUPS: dict[str, Callable[[Endpoint], Setup]] = {
    "continue": _continue,
    "cline": _cline,
    "zed": _zed,
    "vscode": _vscode,
    "open-webui": _open_webui,
    "llama.vim": _llama_vim,
}
