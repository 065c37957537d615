import gguf
import numpy as np
import pytest

from moe_engine import _native
from moe_engine.model_file.formats import FORMATS, FP8
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Attention
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence
from standins.blocks import SCALE_BYTES, decode, random_matrix, set_factors, type_of
from tests.support.engine.closeness import CHUNKS, assert_within_rounding
from tests.support.engine.driver import logits, relative_error
from tests.support.engine.op_rig import rig
from tests.support.references import llama_types
from tests.support.references.llama_recordings import COLUMNS, TOKENS

ALL, MXFP4 = list(FORMATS.values()), FORMATS[gguf.GGMLQuantizationType.MXFP4]
every_format = pytest.mark.parametrize("format", ALL, ids=lambda f: f.name)
every_quantised_format = pytest.mark.parametrize(
    "format", [f for f in ALL if f.block_weights > 1], ids=lambda f: f.name
)


def weights(format, rows=101):
    """Widths that end inside a span where the format allows it."""
    width = {256: 768, 128: 640, 64: 576}.get(format.block_weights, 608)
    kind = type_of(format.id)
    blocks = random_matrix(np.random.default_rng(format.id), kind, rows, width)
    return blocks, decode(blocks, kind), width


def activations(rows, width):
    x = np.random.default_rng(rows).normal(size=(rows, width)).astype(np.float32)
    x[-1, :48] = 0
    x[0, 100] = 3e5  # more than a half can hold
    return x


def product(r, format, blocks, x, decoding=True):
    r.ops.phase = Phase.DECODE if decoding else Phase.PREFILL
    return r.read(r.ops.linear(r.tensor(x), r.matrix(format, blocks, x.shape[1]))[0])


def dequantised(format, blocks, width, instruction_set=""):
    out = np.empty((len(blocks), width), np.float32)
    cpu = _native.Cpu(1, instruction_set)
    cpu.dequantise(out.ctypes.data, blocks.ctypes.data, format.id, *out.shape)
    return out


def worst_row(values, expected):
    return max(map(relative_error, values, expected))


@every_format
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_decodes_as_the_reference_does(format, instruction_set):
    blocks, expected, width = weights(format)
    assert np.array_equal(dequantised(format, blocks, width, instruction_set), expected)


@every_format
def test_products_see_every_weight(format, kernel_backend):
    """Rounding leaves a lone 1 as it is, so unit vectors read the matrix back."""
    blocks, expected, width = weights(format, rows=3)
    with rig(kernel_backend, formats=ALL) as r:
        columns = product(r, format, blocks, np.eye(width, dtype=np.float32))
    np.testing.assert_allclose(columns.T, expected, rtol=0, atol=2e-7)


@every_format
def test_every_instruction_set_gives_the_same_bits(format):
    blocks, matrix, width = weights(format)
    x = activations(11, width)
    with rig("cpu", instruction_set="portable") as r:
        expected = product(r, format, blocks, x)
    assert worst_row(expected, x @ matrix.T) < 1e-2
    for name in _native.instruction_sets():
        with rig("cpu", instruction_set=name) as r:
            for rows in (1, 2, 3, 4, 11):
                assert np.array_equal(product(r, format, blocks, x[:rows]), expected[:rows]), name


@pytest.mark.parametrize("decoding", [True, False])
def test_32_activations_share_a_scale(tuned_backend, decoding):
    """The identity matrix reads the rounded values back."""
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(127 * np.eye(96, dtype=np.float32), q8_0)
    scales = np.repeat(np.float32([1, 8, 0.25]), 32)
    x = np.random.default_rng(0).uniform(-9, 9, (3, 96)).astype(np.float32)
    x[:, [0, 63, 80]] = 127
    with rig(tuned_backend, formats=ALL) as r:
        found = product(r, FORMATS[q8_0], blocks, x * scales, decoding)
    np.testing.assert_allclose(found / 127, np.rint(x) * scales, rtol=1e-5)


def any_blocks(format, count):
    """Random bytes with finite scales, so every codebook entry and sub-scale occurs."""
    kind, rng = type_of(format.id), np.random.default_rng(format.id)
    blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)
    blocks[:3] = [[0], [0x80], [0xFF]]
    if format.name == "MXFP4":
        blocks[:, 0] = rng.integers(120, 130, count)
    else:
        factors = blocks[:, SCALE_BYTES.get(kind, slice(2))].shape[1] // 2
        set_factors(blocks, kind, rng.normal(size=(count, factors)))
    return blocks, decode(blocks, kind)


@every_quantised_format
def test_any_bytes_decode_and_never_saturate(format, tuned_backend):
    blocks, matrix = any_blocks(format, 512 * 256 // format.block_weights)
    blocks, matrix = blocks.reshape(512, -1), matrix.reshape(512, 256)
    assert np.array_equal(dequantised(format, blocks, 256), matrix)
    x = np.full((2, 256), -2, np.float32)
    x[1] *= np.random.default_rng(0).choice([-1, 1], 256)
    tolerance = 1e-5 * np.abs(matrix).sum(axis=1)
    for name in _native.instruction_sets() if tuned_backend == "cpu" else [""]:
        with rig(tuned_backend, instruction_set=name, formats=ALL) as r:
            assert (abs(product(r, format, blocks, x) - x @ matrix.T) <= tolerance).all(), name


def test_every_exponent_of_mxfp4(tuned_backend):
    blocks = np.full((256, MXFP4.block_bytes), 0x01, np.uint8)  # the first weight is its scale
    blocks[:, 0] = range(256)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(dequantised(MXFP4, blocks, 32), expected)
    x = np.eye(1, 32, dtype=np.float32) * 127
    with rig(tuned_backend, formats=ALL) as r:
        found = product(r, MXFP4, blocks, x)[0]
    assert np.array_equal(found[:249], expected[:249, 0] * 127)  # the others overflow


@every_format
def test_the_gpu_decodes_with_the_bits_of_the_cpu(format, gpu_backend):
    blocks, _, width = weights(format, rows=300)
    x = activations(8, width)
    with rig("cpu") as r:
        expected = product(r, format, blocks, x)
    with rig(gpu_backend, formats=ALL) as r:
        for rows in (1, 3, 8):
            assert np.array_equal(product(r, format, blocks, x[:rows]), expected[:rows])


@every_format
def test_prompt_products(format, kernel_backend):
    blocks, matrix, width = weights(format, rows=131)
    x = activations(150, width)
    with rig(kernel_backend, formats=ALL) as r:
        out = product(r, format, blocks, x, decoding=False)
        assert worst_row(out, x @ matrix.T) < (1e-2 if format.block_weights > 1 else 1e-3)
        assert np.array_equal(product(r, format, blocks, x[141:], decoding=False), out[141:])


@pytest.mark.parametrize("kind", llama_types.TYPES, ids=lambda kind: kind.name)
def test_decodes_as_llama_cpp_does(kind):
    blocks, expected = llama_types.sample(kind), llama_types.recorded(kind.name)
    np.testing.assert_array_equal(decode(blocks, kind), expected)
    for name in _native.instruction_sets():
        found = dequantised(FORMATS[kind], blocks, llama_types.WIDTH, name)
        np.testing.assert_array_equal(found, expected)


def test_every_byte_of_fp8_in_a_product(tuned_backend):
    blocks = np.zeros((256, 32), np.uint8)
    blocks[:, 0] = range(256)
    with rig(tuned_backend, formats=ALL) as r:
        found = product(r, FP8, blocks, np.eye(1, 32, dtype=np.float32))
    np.testing.assert_array_equal(found, llama_types.recorded(FP8.name))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_a_model_in_the_smallest_types_agrees_with_llama_cpp(tmp_path, backend):
    path = llama_types.write_model(tmp_path / "model.gguf")
    found = logits(path, TOKENS, backend, CHUNKS, kv_type="f16")
    assert_within_rounding(found[:, COLUMNS], llama_types.recorded("logits"))


def test_fp4_keys_and_values_round_as_qwen4_was_trained_to(tuned_backend):
    """A lone position's output is its own value. The expected ones are worked out by hand."""
    runs = [
        # A scale of 1, and every tie.
        ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.1, -0.3], [6, 0, 1, 1, 2, 2, 4, 4, -6, -0.5]),
        ([6.375, 3], [6, 3]),  # the scale's tie between 1 and 1.125
        ([7.125, -2.4], [7.5, -2.5]),  # and that between 1.125 and 1.25
        ([1e4, 500], [6 * 448, 448]),  # the largest scale
        ([2**-9, 1e-4], [2**-9, 0]),  # the least
        ([18 * 2**-9, 2**-9], [18 * 2**-9, 1.5 * 2**-9]),  # a subnormal one
        ([0], [0]),
        ([-3], [-3]),
    ]
    values, expected = (
        np.concatenate([np.pad(np.float32(run), (0, 16 - len(run))) for run in side])[None]
        for side in zip(*runs, strict=True)
    )
    for backend in (tuned_backend, "reference"):
        with rig(backend, kv="fp4", dim=64) as r:
            layer = Attention(4, 2, 64, 0, 1.0, r.floats(np.ones(8)), False)
            sequence = Sequence(pages=[r.ops.scratch.take(4 * r.ops.kv.tile_bytes(64))])
            q, v = r.tensor(np.zeros((1, 256))), r.tensor(values)
            out = r.read(r.ops.attention(q, v, v, layer, r.tile([Feed(sequence, [0])], True)))
        np.testing.assert_array_equal(out.reshape(2, 2, 64)[:, 0].ravel(), expected[0])
