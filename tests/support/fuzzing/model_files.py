"""The parsers of models' files."""

from dataclasses import replace

from moe_engine.backends.card_memory import CardMemory
from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.projector import read_projector
from moe_engine.models import build_model
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.planning.hardware import Hardware
from moe_engine.planning.placement import place
from moe_engine.planning.speed import estimate
from moe_engine.protocol import EngineSettings, Generate, encode
from moe_engine.text.tokenizer import Tokenizer
from moe_engine.text.vocabulary import Vocabulary
from moe_gateway.serving.sampling_presets import presets_for, unsupported_sampling
from standins import projector, qwen, vocab
from standins.blueprint import Blueprint
from standins.variants import VARIANTS, draft_alone
from standins.writer import write_standin
from tests.support.engine.small_models import HYBRID
from tests.support.fuzzing.headers import described, write_described
from tests.support.fuzzing.target import JsonTarget, Target

GIB = 1 << 30
MODELS = (
    *("default", "fused", "dense", "granite", "qwen3", "qwen3next", "qwen3next_joined_f32"),
    *("gpt_oss", "gemma", "glm_air", "glm_flash", "qwen4", "flash_next_f32"),
    *("deepseek4", "deepseek41"),
)
# Keys that published files have, and the stand-ins lack.
RECIPE = {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.0, "sequence": "top_k;top_p"}
RECIPE |= {"penalty_repeat": 1.05, "penalty_last_n": 64}
TEXT = "The 123 cats' <think>é中\n\n  ▁zq\t🙂 \ud800"


class Gguf(Target):
    """The input is a header, in front of as many zeros as the seed's tensors take."""

    def __init__(self, folder):
        self.path = folder / "model.gguf"
        write_standin(self.path, qwen.blueprint(replace(HYBRID, vocab=300, first_special=260)), 0)
        first = min(tensor.offset for tensor in read_gguf(self.path).tensors.values())
        self.seeds = [self.path.read_bytes()[:first]]
        self.size = self.path.stat().st_size

    def accepts(self, data):
        with self.path.open("wb") as file:
            file.write(data)
            file.truncate(self.size)
        try:
            read_gguf(self.path, long_lists=False)
            file = read_gguf(self.path)
            build_model(file)
            Vocabulary.from_gguf(file)
        except UserError:
            return False
        return True


class _Header(JsonTarget):
    def __init__(self, folder):
        self.path = folder / "fuzzed.gguf"

    def accepts_value(self, given):
        try:
            return write_described(self.path, given) and self.read()
        except UserError:
            return False


class Model(_Header):
    """Every architecture's header, through its config and its blocks to a plan."""

    sources = ("engine/moe_engine/models/*.py",)

    def __init__(self, folder):
        super().__init__(folder)
        self.examples = [described(VARIANTS[name]()) for name in MODELS]
        self.examples[0]["keys"] |= {f"general.sampling.{k}": v for k, v in RECIPE.items()}
        self.examples.append(described(VARIANTS["gpt_oss"]()) | {"architecture": "gptoss"})

    def read(self):
        file = read_gguf(self.path)
        unsupported_sampling(file)
        encode(Generate(id=1, prompt=[0], max_tokens=1, sampling=presets_for(file, "").thinking))
        settings = EngineSettings(model_path=str(self.path), draft_tokens=None)
        model = build_model(file, settings)
        hardware = Hardware(12 * GIB, CardMemory(6 * GIB))
        estimate(place(model, settings, hardware, gateway_headroom=0), hardware)
        return True


class Draft(_Header):
    """An MTP block's file, beside a sound model."""

    sources = Model.sources

    def __init__(self, folder):
        super().__init__(folder)
        self.examples = [described(draft_alone(qwen.blueprint(HYBRID, mtp=True)))]
        self.model = _headless_model(folder)

    def read(self):
        settings = EngineSettings(model_path=str(self.model.path), draft_tokens=None)
        return bool(build_with_draft_file(self.model, settings, [self.path]).draft_head)


class Projector(_Header):
    sources = ("engine/moe_engine/model_file/projector.py",)

    def __init__(self, folder):
        super().__init__(folder)
        self.examples = [described(projector.blueprint(projector.SIZES["tiny"], HYBRID.hidden))]
        self.model = _headless_model(folder)

    def read(self):
        return bool(read_projector(self.path, self.model).stages)


class Tokens(_Header):
    """Each kind of vocabulary, through to the tokens of a text."""

    sources = ("engine/moe_engine/text/vocabulary.py", "standins/vocab.py")

    def __init__(self, folder):
        super().__init__(folder)
        kinds = {"qwen35": vocab.GLM_SPECIALS, "glm4": vocab.GLM_SPECIALS}
        kinds["deepseek-v3"] = vocab.DEEPSEEK_SPECIALS
        fields = [
            vocab.made_up_vocab(300, 280, specials).fields(kind, *specials[:2])
            for kind, specials in kinds.items()
        ]
        fields.append(vocab.made_up_gemma_vocab(400).fields("gemma4", "<bos>", "<eos>"))
        self.examples = [described(Blueprint("any", keys, []), True) for keys in fields]

    def read(self):
        vocabulary = Vocabulary.from_gguf(read_gguf(self.path))
        tokenizer = Tokenizer(vocabulary)
        spelled = TEXT + tokenizer.decode(range(len(vocabulary)))
        tokens = tokenizer.encode(spelled, special=True)
        assert all(0 <= token < len(vocabulary) for token in tokens)
        return bool(tokens)


def _headless_model(folder):
    path = folder / "model.gguf"
    write_described(path, described(qwen.blueprint(HYBRID, mtp=False)))
    return read_gguf(path)
