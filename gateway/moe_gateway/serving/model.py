"""What the gateway knows of the model: its name, tokenizer, template and sampling defaults."""

import hashlib
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.host.file_stamp import FileStamp
from moe_engine.model_file.header import GgufFile, read_gguf, read_metadata
from moe_engine.model_file.shards import model_in, model_name
from moe_engine.protocol import Sampling
from moe_engine.text.tokenizer import Tokenizer
from moe_engine.text.vocabulary import Vocabulary
from moe_gateway.config.settings import SamplingSection, Settings
from moe_gateway.config.text_file import read_text_file
from moe_gateway.library.entry import Entry, file_stamps
from moe_gateway.prompts.renderer import Renderer
from moe_gateway.prompts.template import CHATML
from moe_gateway.replies.formats.harmony.format import TEMPLATE as HARMONY_TEMPLATE
from moe_gateway.serving.controls import SamplingOverrides
from moe_gateway.serving.sampling_presets import Presets, presets_for, unsupported_sampling
from moe_gateway.serving.sight import Sight, sight_of

log = logging.getLogger(__name__)

_GUESSED_FORMAT = (
    "the chat template teaches an unknown syntax of tool calls, so only calls in Hermes JSON or "
    "Qwen's XML are recognised and others arrive as text; see model.chat_template"
)


@dataclass(frozen=True)
class ServedModel:
    shown_path: str
    name: str
    architecture: str
    trained_context: int
    tokenizer: Tokenizer
    renderer: Renderer
    presets: Presets
    unsupported_sampling: str | None  # a key of the file's that the sampler cannot follow
    files: list[FileStamp]  # of `model_files`, from before the header was read
    sight: Sight
    notes: list[str]  # for the user, beside the worker's

    @property
    def projector_path(self) -> str | None:
        return str(self.sight.projector) if self.sight.projector else None

    def default_sampling(self, settings: SamplingSection, thinking: bool) -> Sampling:
        """The sampling for a request that sets none. `thinking` is false where it has been switched
        off for the reply."""
        preset = self.presets.thinking if thinking else self.presets.not_thinking
        return SamplingOverrides.of_settings(settings).applied_to(preset)

    def check_sampling(self, settings: SamplingSection) -> None:
        """Raises UserError if this model cannot be sampled with these settings."""
        self.check_tokens(list(map(int, settings.logit_bias)), "sampling.logit_bias")
        if self.unsupported_sampling and settings.temperature is None:
            raise UserError(
                f"{self.shown_path} asks for sampling that is not supported "
                f"({self.unsupported_sampling}); set sampling.temperature to sample without it"
            )

    def check_tokens(self, tokens: list[int], where: str) -> None:
        """Raises UserError for an id that the vocabulary lacks. `where` names the field."""
        size = len(self.tokenizer.vocabulary)
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise UserError(f"{where} has a token id outside this model's range, 0 to {size - 1}")

    def text_key(self) -> bytes:
        """A digest of what turns text into tokens: the vocabulary and the template."""
        vocabulary = self.tokenizer.vocabulary
        pieces = [vocabulary.piece(token) for token in range(0, len(vocabulary), 97)]
        parts = (len(vocabulary), pieces, vocabulary.special, self.renderer.template.source)
        return hashlib.sha256(ascii(parts).encode()).digest()


def load_model(path: Path, settings: Settings, entry: Entry | None = None) -> ServedModel:
    """Reads the tokenizer, template and presets from the model's header. It keeps nothing of the
    header, whose string lists take tens of megabytes. `entry` helps to find its projector."""
    stamps = file_stamps(model_in(path))
    file = read_metadata(path) if settings.engine.url else read_gguf(path)
    architecture = file.architecture
    try:
        tokenizer = Tokenizer(Vocabulary.from_gguf(file))
    except UserError:
        if not settings.engine.url:  # a foreign tokenizer is mostly the sign of a foreign model
            from moe_engine.models import check_supported

            check_supported(file)
        raise
    shown = Path(os.fsencode(path).decode(errors="replace"))
    template, origin = _template(file, settings.model.chat_template)
    renderer = Renderer(template, origin, tokenizer)
    model = ServedModel(
        shown_path=str(shown),
        name=settings.model.alias or model_name(shown),
        architecture=architecture,
        trained_context=file.value(f"{architecture}.context_length", int, sys.maxsize),
        tokenizer=tokenizer,
        renderer=renderer,
        presets=presets_for(file, template),
        unsupported_sampling=unsupported_sampling(file),
        files=stamps,
        sight=sight_of(file, tokenizer.vocabulary.special, settings, entry),
        notes=[_GUESSED_FORMAT] if renderer.guesses_format() else [],
    )
    model.check_sampling(settings.sampling)
    for note in model.notes:
        log.warning("%s", note)
    return model


def _template(file: GgufFile, override: str) -> tuple[str, str]:
    if override:
        source = read_text_file(Path(override))
        if "messages" not in source:
            raise UserError(f"{override} never uses `messages`; give a Jinja chat template")
        return source, override
    source = file.value("tokenizer.chat_template", str, "")
    for_tools = file.value("tokenizer.chat_template.tool_use", str, "")
    if source and for_tools and source != for_tools:
        raise UserError(
            f"{file.path} has a second template for tools (tokenizer.chat_template.tool_use), "
            "which is not supported; give the one to use as model.chat_template"
        )
    source = source or for_tools
    if not source and file.architecture == "gpt-oss":  # Ollama keeps its template elsewhere
        source = HARMONY_TEMPLATE.read_text()
    if not source:
        log.warning("the model has no chat template, so ChatML is used; see model.chat_template")
    return source or CHATML, str(file.path)
