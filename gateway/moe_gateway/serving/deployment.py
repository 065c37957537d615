"""One model as it is served: its text side, its settings, its worker and its sessions."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from moe_engine.errors import UserError
from moe_gateway.config.settings import Settings
from moe_gateway.images.decoder import ImageDecoder
from moe_gateway.images.limits import TokenRange
from moe_gateway.library.entry import Entry, file_stamps
from moe_gateway.serving.model import ServedModel, load_model
from moe_gateway.serving.own_memory import settled_footprint
from moe_gateway.serving.typing_editors import TypingEditors
from moe_gateway.sessions.registry import Sessions, open_sessions
from moe_gateway.workers.notes import MIN_P_REFUSED
from moe_gateway.workers.supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Deployment:
    entry: Entry
    settings: Settings  # those in force for this model
    model: ServedModel
    supervisor: Supervisor
    sessions: Sessions
    editors: TypingEditors = field(default_factory=TypingEditors, init=False)
    _reloading: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    @cached_property
    def decoder(self) -> ImageDecoder:
        model = self.settings.model
        most = max(model.image_min_tokens, model.image_max_tokens)
        tokens = TokenRange(model.image_min_tokens, most)
        return ImageDecoder(tokens, self.settings.engine.sandbox, self.supervisor)

    @property
    def request_settings(self) -> Settings:
        """The settings that fill in a request. The model's own min_p gives way where the engine
        refuses it; one that the user has set does not."""
        ready = self.supervisor.ready
        sampling = self.settings.sampling
        if not ready or MIN_P_REFUSED not in ready.notes or sampling.min_p is not None:
            return self.settings
        return self.settings.model_copy(
            update={"sampling": sampling.model_copy(update={"min_p": 0.0})}
        )

    async def reload_if_changed(self) -> None:
        """Keeps the tokenizer and the template those of the file that the next worker will open.
        Call it only while no worker serves. Raises UserError if the file cannot be used now."""
        supervisor = self.supervisor
        path = self.entry.path
        async with self._reloading:
            if self.settings.engine.url or file_stamps(path) == self.model.files:
                return
            await supervisor.worker_gone.wait()  # its memory makes room for a second tokenizer
            model = await asyncio.to_thread(load_model, path, self.settings, self.entry)
            model = replace(model, name=self.model.name)
            log.warning("%s has changed, and is read again", model.shown_path)
            same_text = _reads_alike(model, self.model)
            if same_text:  # so the prompts that wait are right for it too
                model = replace(model, tokenizer=self.model.tokenizer, renderer=self.model.renderer)
            else:
                supervisor.fail_all_jobs("the model's file has changed; try again")
                self.sessions.close()
                self.sessions = open_sessions(model.text_key(), self.settings)
            self.model = model
            measured = settled_footprint(self.settings, model.trained_context)
            supervisor.settings = msgspec.structs.replace(
                supervisor.settings,
                model_stamps=model.files,
                projector_path=model.projector_path,
                gateway_ram=supervisor.settings.gateway_ram if same_text else measured,
            )

    async def catch_up(self) -> None:
        """Reloads a changed model, so that a request that will wake the engine is prepared for the
        model that it will get."""
        if self.supervisor.state == "asleep":
            with contextlib.suppress(UserError):  # the engine's start meets it too, and reports it
                await self.reload_if_changed()


def _reads_alike(model: ServedModel, other: ServedModel) -> bool:
    return (
        model.tokenizer.vocabulary == other.tokenizer.vocabulary
        and model.renderer.template.source == other.renderer.template.source
    )
