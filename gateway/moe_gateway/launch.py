"""Start-up, in order: the port, the model's header, the memory account, then serving."""

import asyncio
import logging
from collections.abc import Sequence

from moe_engine.protocol import Ready
from moe_gateway.addresses import base_url
from moe_gateway.api.app import build_app
from moe_gateway.config import folders
from moe_gateway.config.settings import Settings
from moe_gateway.config.sources import Sources
from moe_gateway.config.suites import read_suite
from moe_gateway.control.app import build_control_app
from moe_gateway.control.listener import control_listener
from moe_gateway.first_run import starter_advice, starter_model
from moe_gateway.footprint import settled_footprint
from moe_gateway.relay import RELAY_COMMAND
from moe_gateway.relay.header import find_header
from moe_gateway.served_model import find_model, load_model
from moe_gateway.server import bind, serve
from moe_gateway.service import Service
from moe_gateway.sessions.registry import Sessions
from moe_gateway.sessions.store import SessionStore
from moe_gateway.supervisor import Supervisor
from moe_gateway.systemd.handover import left_suite
from moe_gateway.tuner import Tuner

log = logging.getLogger(__name__)


def launch(settings: Settings, sources: Sources, worker_command: Sequence[str]) -> None:
    with bind(settings.server) as listener:
        suite = read_suite(settings.cache.suite, left_suite(settings.cache.suite))
        if settings.engine.url:
            path, worker_command = find_header(settings.model.path), RELAY_COMMAND
        else:
            path = find_model(settings.model.path) if settings.model.path else starter_model()
        model = load_model(path, settings)
        store = SessionStore(folders.cache_dir() / "sessions", model.text_key())
        sessions = Sessions(
            store if settings.cache.prompts_disk != 0 else None, settings.model.context
        )
        supervisor = Supervisor(
            worker_command, settings.for_engine(str(path), settled_footprint(), suite)
        )
        service = Service(settings, model, supervisor, sessions)
        url = base_url(*listener.getsockname()[:2])

        def announce(ready: Ready) -> None:
            log.info(
                "serving %s at %s (%s, context %d)", model.name, url, ready.device, ready.context
            )
            if not settings.model.path:
                print(starter_advice(url, bool(settings.server.api_key)), flush=True)

        with control_listener(listener.getsockname()[1]) as control:
            apps = {listener: build_app(service)}
            apps |= (
                {control: build_control_app(service, Tuner(service, sources))} if control else {}
            )
            asyncio.run(serve(service, apps, announce))
