"""The parsers of what users and other programs have stored."""

import json
import os
import struct
import zlib
from unittest import mock

from moe_engine.cache_folder.manifest import SUFFIX, Entry, Manifest
from moe_engine.checkpoints.folder import Folder
from moe_engine.errors import UserError
from moe_engine.experts.suite import expert_ids
from moe_gateway.config.saving import Save
from moe_gateway.config.sources import load_settings
from moe_gateway.config.suites import read_suite
from moe_gateway.library import store_folders
from moe_gateway.library.lm_studio_store import lm_studio_models
from moe_gateway.library.ollama_store import ollama_models
from tests.support.fuzzing.target import JsonTarget, Target
from tests.support.paths import ROOT

SPELLINGS = """\
limits = { ram = "8GiB" }  # a comment
sampling.stop = ['a', '''b
''']
sampling.logit_bias.7 = -1.5
[model]
path = "~/m.gguf"
chat_template_kwargs = '{"a": 1}'
[server]
api_key = ["k"]
[engine]
url = "box:8000/v1"
[models."a:b"]
model.context = 4096
"""


class Suite(Target):
    def __init__(self, folder):
        self.path = folder / "suite.txt"
        text = "# version=1\n0 1 2 3 4\n3, 7\r\n"
        self.seeds = [text.encode(), text.encode("utf-16")]

    def accepts(self, data):
        self.path.write_bytes(data)
        try:
            ids = expert_ids(read_suite(str(self.path)), 4, 8)
        except UserError:
            return False
        assert all(0 <= id < 32 for id in ids)
        return bool(ids)


class Checkpoint(Target):
    """The input is a manifest's body. It gets a right checksum, to reach what lies behind it."""

    def __init__(self, folder):
        self.folder = Folder(folder / ("0" * 16), bytes(32), page_bytes=100, state_bytes=0)
        self.folder.claim()
        manifest = Manifest("key", {"session"}, False, bytes(12), [Entry("a" * 24, [1])], None)
        sealed = self.folder._envelope.seal(manifest)
        self.header = sealed[:44]
        self.seeds = [sealed[48:]]

    def accepts(self, data):
        (self.folder.path / f"{'a' * 24}.blob").write_bytes(bytes(4096))
        sealed = self.header + struct.pack("<I", zlib.crc32(data)) + data
        (self.folder.path / f"{'b' * 24}{SUFFIX}").write_bytes(sealed)
        found = self.folder.scan()
        for checkpoint, tokens, _ in found:
            assert checkpoint.length == len(tokens) > 0
        return bool(found)


class Config(Target):
    """A config file, which is read and then saved to."""

    sources = ("gateway/moe_gateway/config/settings.py",)

    def __init__(self, folder):
        self.path = folder / "config.toml"
        self.seeds = [SPELLINGS.encode(), SPELLINGS.encode("utf-16")]
        self.seeds += [path.read_bytes() for path in sorted(ROOT.glob("configs/*.toml"))]

    def accepts(self, data):
        self.path.write_bytes(data)
        try:
            load_settings(self.path, environment={})
            Save(self.path, {"limits.ram": "9GiB", "sampling.logit_bias": {"1": 2.0}})
        except UserError:
            return False
        return bool(data)


class Manifests(JsonTarget):
    """The input is a manifest both of Ollama's and of LM Studio's."""

    sources = ("gateway/moe_gateway/library/*_store.py",)

    def __init__(self, folder):
        stores = (store_folders.OLLAMA, store_folders.LM_STUDIO, store_folders.LM_STUDIO_HUB)
        folders = {store: [folder / store] for store in stores}
        self.environment = {store_folders.VARIABLE: store_folders.as_variable(folders)}
        ollama, studio, hub = (folder / store for store in stores)
        self.paths = [ollama / "manifests/hf.co/a/b/Q4_0", hub / "a/b/manifest.json"]
        for path in (*self.paths, ollama / f"blobs/sha256-{'0' * 64}", studio / "a/b/m.gguf"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'0' * 64}"}
        dependency = {"sources": [{"user": "a", "repo": "b"}]}
        self.examples = [
            {"layers": [layer], "owner": "o", "name": "n", "dependencies": [dependency]}
        ]

    def accepts_value(self, given):
        for path in self.paths:
            path.write_text(json.dumps(given))
        with mock.patch.dict(os.environ, self.environment):
            entries = [*ollama_models(), *lm_studio_models()]
        json.dumps([entry.summary() for entry in entries], ensure_ascii=False).encode()
        return not any(entry.problem for entry in entries)
