"""The parsers of requests."""

import functools
import json

from moe_engine import protocol
from moe_gateway.api.app import _HANDLERS
from moe_gateway.api.errors import REFUSALS
from moe_gateway.api.exchange import Reply
from moe_gateway.api.fields.bodies import decode_body
from moe_gateway.api.intake import PromptHandler, TokenizerHandler
from moe_gateway.api.messages.signatures import carrying
from moe_gateway.config.settings import Settings
from moe_gateway.images.pictures import NeedsDecoding, Picture, RequestImages
from moe_gateway.prompts import images, infill
from moe_gateway.serving.model import load_model
from moe_gateway.serving.request_builder import RequestBuilder
from standins import deepseek, gemma, glm
from tests.support.fuzzing.replies import SPECIALS
from tests.support.fuzzing.target import JsonTarget
from tests.support.gateway import text_model
from tests.support.gateway.pictures import WIDTH, encoded, write_small_projector
from tests.support.gateway.samples import RICH_BODIES
from tests.support.paths import SUPPORT

TEMPLATES = {
    "qwen": text_model.STRICT_TEMPLATE,
    "harmony": (SUPPORT / "gateway/harmony.jinja").read_text(),
    "glm": glm.TEMPLATE,
    "gemma": gemma.TEMPLATE,
    "deepseek": deepseek.TEMPLATE,
}
CHATS = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat")
_PARTS = [
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}},
    {"type": "file", "file": {"filename": "a.py", "file_data": encoded(b"pass")}},
]
_THOUGHT = {"type": "thinking", "thinking": "", "signature": carrying("Hmm.")}
_REMOVAL = {"type": "tool_removal", "tool": {"name": "write"}}
_BLOCKS = [
    {"type": "document", "title": "A", "source": {"type": "text", "data": "a"}},
    {"type": "search_result", "source": "b", "content": [{"type": "text", "text": "c"}]},
    {"type": "compaction", "content": "So far.", "tool_changes": [_REMOVAL]},
]
_TURNS = [{"role": "assistant", "content": [_THOUGHT]}, {"role": "user", "content": _BLOCKS}]
_ITEMS = [
    {"role": "user", "content": "Hi"},
    {"type": "local_shell_call", "call_id": "1", "action": {"type": "exec", "command": ["ls"]}},
    {"type": "local_shell_call_output", "id": "1", "output": "a"},
    {"type": "apply_patch_call", "call_id": "2", "operation": {"type": "delete_file", "path": "a"}},
    {"type": "apply_patch_call_output", "call_id": "2", "status": "failed"},
    {"type": "configuration_update", "reasoning": {"effort": "low"}},
]
_EXTRA = [{"filename": "a.py", "text": "pass"}]
BODIES = [
    *RICH_BODIES.items(),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": _PARTS}]}),
    ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "Hi"}, *_TURNS]}),
    ("/v1/responses", {"input": _ITEMS, "tools": [{"type": "shell"}, {"type": "apply_patch"}]}),
    ("/completion", {"prompt": "a", "samplers": ["top_k", "temperature"]}),
    ("/infill", {"input_prefix": "a\n", "input_suffix": "b", "input_extra": _EXTRA, "n_indent": 2}),
    ("/v1/fim/completions", {"prompt": "a", "suffix": "b", "max_tokens": 9}),
]


class Request(JsonTarget):
    """A route's body, through a family's template to the command that the engine must decode."""

    sources = ("gateway/moe_gateway/api/**/*.py",)

    def __init__(self, folder):
        write_small_projector(folder / "mmproj-F16.gguf")
        self.model = functools.cache(functools.partial(_model, folder))
        self.settings = Settings()
        lines = (SUPPORT / "gateway/reported_requests.jsonl").read_text().splitlines()
        posts = [case for case in map(json.loads, lines) if case["body"]]
        served = [case for case in posts if case["expect"]["status"] == 200]
        reported = [case for case in served if "logit_bias" not in case["body"]]  # of Qwen's ids
        bodies = [*BODIES, *((case["path"], case["body"]) for case in reported)]
        self.examples = [{"template": "qwen", "path": path, "body": body} for path, body in bodies]
        self.examples += [
            {"template": name, "path": path, "body": RICH_BODIES[path]}
            for name, path in zip(list(TEMPLATES)[1:], CHATS, strict=True)
        ]

    def accepts_value(self, given):
        handler = _HANDLERS.get(str(given.get("path")))
        template = str(given.get("template"))
        if template not in TEMPLATES or not isinstance(handler, PromptHandler | TokenizerHandler):
            return False
        body = bytearray(json.dumps(given.get("body")).encode())
        try:
            fields, _, set_aside = decode_body(body, handler.kind, most_text=0)
            fields.keep_alive_seconds()
            if getattr(fields, "is_empty", False):  # Ollama's way to load a model
                return True
            result = self._handled(handler, self.model(template), fields, set_aside)
        except REFUSALS:
            return False
        if isinstance(result, Reply):
            command = result.prepared.command(1, protocol.Owner())
            assert protocol.Decoder(protocol.Command).feed(protocol.encode(command))
        return True

    def _handled(self, handler, model, fields, set_aside):
        if isinstance(handler, TokenizerHandler):
            return handler.handle(model, fields)
        pictures = RequestImages(set_aside=set_aside)
        builder = RequestBuilder(model, self.settings, context=65_536, images=pictures)
        try:
            return handler.handle(builder, fields)
        except NeedsDecoding as need:
            pictures.found.update({file.key: Picture(2, 2, file.key) for file in need.files})
            return handler.handle(builder, fields)


def _model(folder, name):
    control = {*SPECIALS, *images.MARKERS, *infill.SPELLINGS[0]} - set(text_model.SPECIAL)
    path = folder / f"{name}.gguf"
    text_model.write_text_model(path, TEMPLATES[name], control=sorted(control), width=WIDTH)
    return load_model(path, Settings())
