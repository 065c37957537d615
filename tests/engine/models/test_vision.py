"""The image encoder, and its rows in the text model, against transformers and llama.cpp."""

from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from moe_engine import _native
from moe_engine.backends.cpu.vision import CpuVisionOps
from moe_engine.backends.cuda.vision import CudaVisionOps
from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.runner import batch
from moe_engine.runner.positions import rope_positions
from moe_engine.text.tokenizer import Tokenizer
from moe_engine.text.vocabulary import Vocabulary
from standins import qwen_dense
from tests.support.engine.driver import relative_error, running
from tests.support.engine.images import PAD, Viewer, encoded, picture, prompt_of, write_projector
from tests.support.engine.scheduler_rig import rig, words

pytestmark = pytest.mark.slow

WIDE, TALL = picture(3, 7), picture(5, 2, seed=1)
PARTS = words(5, 0), WIDE, words(3, 1), TALL, words(6, 2)
WIDTH = qwen_dense.SIZES["tiny"].hidden
TOLERANCE = 1e-4  # of logits, in f32


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    return write_projector(tmp_path_factory.mktemp("projector") / "mmproj.gguf", outputs=WIDTH)


@pytest.fixture(scope="module")
def expected(tiny_model, projector):
    from tests.support.references.transformers_vision import rows_and_logits

    tokens, _ = prompt_of(*PARTS)
    return rows_and_logits(tiny_model("dense_f32"), projector, tokens, PAD, [WIDE, TALL])


@pytest.fixture(scope="module")
def viewer(tiny_model, projector):
    with rig(tiny_model("dense_f32"), kv_type="f32", projector_path=str(projector)) as r:
        yield Viewer(r)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_rows_and_logits_agree_with_transformers(name, tiny_model, projector, expected):
    rows, logits = expected
    with rig(
        tiny_model("dense_f32"), None, name, kv_type="f32", projector_path=str(projector)
    ) as r:
        for rgb, right in zip((WIDE, TALL), rows, strict=True):
            assert relative_error(encoded(r.engine.image_encoder, rgb), right) < 1e-5
        assert relative_error(Viewer(r).last_logits(*PARTS), logits[-1]) < TOLERANCE


def test_a_gpu_agrees_with_transformers(gpu_backend, tiny_model, projector, expected):
    rows, logits = expected
    with rig(tiny_model("dense_f32"), None, gpu_backend, projector_path=str(projector)) as r:
        assert relative_error(Viewer(r).last_logits(*PARTS), logits[-1]) < 5e-3
        with mock.patch.object(CudaVisionOps, "tile_patches", 48):
            assert relative_error(encoded(r.engine.image_encoder, WIDE), rows[0]) < 3e-3


def test_qwen4_agrees_too(tiny_model, tmp_path):
    """Qwen4 hashes an image's tokens, and its sparse attention turns groups of them."""
    from tests.support.references.transformers_vision import rows_and_logits

    path = tiny_model("qwen4_f32")
    width = read_gguf(path).tensors["token_embd.weight"].shape[1]
    projector = write_projector(tmp_path / "mmproj.gguf", outputs=width)
    _, logits = rows_and_logits(path, projector, prompt_of(*PARTS)[0], PAD, [WIDE, TALL])
    with rig(path, kv_type="f32", projector_path=str(projector)) as r:
        assert relative_error(Viewer(r).last_logits(*PARTS), logits[-1]) < TOLERANCE


def swapped_axes(*arguments):
    return ((time, width, height) for time, height, width in rope_positions(*arguments))


def one_late_after_the_image(images, first, end):
    for index, place in enumerate(rope_positions(images, first, end), first):
        yield tuple(np.add(place, index >= images[-1].end).tolist())


def by_index_after_the_image(images, first, end):
    for index, place in enumerate(rope_positions(images, first, end), first):
        yield (index,) * 3 if index >= images[-1].end else place


@pytest.mark.parametrize(
    "wrong", [swapped_axes, one_late_after_the_image, by_index_after_the_image]
)
def test_wrong_positions_would_fail(viewer, expected, wrong):
    with mock.patch.object(batch, "rope_positions", wrong):
        assert relative_error(viewer.last_logits(*PARTS), expected[1][-1]) > 30 * TOLERANCE


def test_swapped_axes_in_the_encoder_would_fail(viewer, expected):
    store_heads = CpuVisionOps.store_heads

    def swapped(ops, heads, qkv, first):
        store_heads(ops, heads._replace(grid=type(heads.grid)(*heads.grid[::-1])), qkv, first)

    with mock.patch.object(CpuVisionOps, "store_heads", swapped):
        assert relative_error(encoded(viewer.rig.engine.image_encoder, WIDE), expected[0][0]) > 0.01


def test_tiles_and_instruction_sets_change_no_bit(viewer):
    encoder = viewer.rig.engine.image_encoder
    rgb = picture(3, 23)  # more keys than one block takes
    whole = encoded(encoder, rgb)
    with mock.patch.object(CpuVisionOps, "tile_patches", 112):
        assert np.array_equal(encoded(encoder, rgb), whole)
    usual = encoded(encoder, picture(1, 2))
    portable = CpuVisionOps(encoder.ops.memory, encoder.ops.scratch, _native.Cpu(1, "portable"))
    with mock.patch.object(encoder, "ops", portable):
        assert np.array_equal(encoded(encoder, picture(1, 2)), usual)


@pytest.mark.parametrize("matrices", [Q.BF16, Q.Q8_0])
def test_the_other_published_types(matrices, tiny_model, tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf", matrices, WIDTH)
    rows = []
    for name in ("cpu", "reference"):
        with running(tiny_model("dense"), name, projector_path=str(path), threads=1) as engine:
            rows.append(encoded(engine.image_encoder, picture(3, 23)))
    assert relative_error(*rows) < 1e-5


def test_a_card_that_computes_images_wrongly_refuses_them(gpu_backend, tiny_model, projector):
    with (
        running(tiny_model("dense"), gpu_backend, projector_path=str(projector)) as engine,
        mock.patch.object(CudaVisionOps, "positions"),
        pytest.raises(UserError, match="gives wrong results for images"),
    ):
        encoded(engine.image_encoder, TALL)


def test_rows_and_logits_agree_with_llama_cpp(viewer, tiny_model, projector):
    pytest.importorskip("llama_cpp.mtmd_cpp", reason="needs llama-cpp-python with mtmd")
    from tests.support.references import llama_library, llama_vision

    path = tiny_model("dense_f32")
    texts = "look at this", "and at this", "what do they show"
    tokenizer = Tokenizer(Vocabulary.from_gguf(read_gguf(path)))
    first, second, third = (list(tokenizer.encode(text)) for text in texts)
    with (
        llama_library.load(path, "cpu", mmap=True, repack=False) as model,
        llama_vision.open_vision(projector, model, 1, flash_attention=False) as vision,
    ):
        context = llama_library.Context(model, 1, Q.F32, n_ctx=256, flash_attn_type=0)
        rows = vision.rows(WIDE)
        logits = vision.last_logits(context, texts, [WIDE, TALL])
        context.close()
    assert relative_error(encoded(viewer.rig.engine.image_encoder, WIDE), rows) < 3e-3
    assert relative_error(viewer.last_logits(first, WIDE, second, TALL, third), logits) < 3e-3
