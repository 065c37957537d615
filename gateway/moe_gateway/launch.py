"""Start-up, in order: the port, the model's header, the memory account, then serving."""

import asyncio
import json
import logging
import multiprocessing
import shlex
import sysconfig
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.protocol import Ready
from moe_gateway.addresses import base_url
from moe_gateway.api.app import build_app
from moe_gateway.config import folders
from moe_gateway.config.settings import Settings
from moe_gateway.footprint import settled_footprint
from moe_gateway.served_model import find_model, load_model
from moe_gateway.server import bind, serve
from moe_gateway.service import Service
from moe_gateway.supervisor import Supervisor

log = logging.getLogger(__name__)

_STARTER_ADVICE = """
Try it:
  {curl}

This starter model is small. To move to Qwen3.6 (a 23 GB download):
  {hf} download unsloth/Qwen3.6-35B-A3B-MTP-GGUF {file} --local-dir {models}
  {gateway} --model {file}
"""
_QWEN_FILE = "Qwen3.6-35B-A3B-UD-Q4_K_M.gguf"


def launch(settings: Settings, worker_command: Sequence[str]) -> None:
    with bind(settings.server) as listener:
        path = find_model(settings.model.path) if settings.model.path else _starter_model()
        model = load_model(path, settings)
        supervisor = Supervisor(worker_command, settings.for_engine(str(path), settled_footprint()))
        service = Service(settings, model, supervisor)
        url = base_url(*listener.getsockname()[:2])

        def announce(ready: Ready) -> None:
            log.info(
                "serving %s at %s (%s, context %d)", model.name, url, ready.device, ready.context
            )
            if not settings.model.path:
                print(_starter_advice(url, bool(settings.server.api_key)), flush=True)

        asyncio.run(serve(service, build_app(service), listener, announce))


def _starter_model() -> Path:
    """In a child process, since the converter's libraries would stay in this one's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_ensure_starter_model).result()
        except BrokenExecutor:
            raise UserError("preparing the starter model was interrupted; start again") from None


def _ensure_starter_model() -> Path:
    from moe_gateway.starter import ensure_starter_model

    return ensure_starter_model(folders.models_dir())


def _starter_advice(url: str, needs_key: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $YOUR_KEY"' if needs_key else ""
    scripts = Path(sysconfig.get_path("scripts"))
    return _STARTER_ADVICE.format(
        curl=f"curl {url}/v1/chat/completions{key} -d {shlex.quote(body)}",
        hf=shlex.quote(str(scripts / "hf")),
        gateway=shlex.quote(str(scripts / "moe-gateway")),
        file=_QWEN_FILE,
        models=shlex.quote(str(folders.models_dir())),
    )
