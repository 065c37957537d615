import gguf
import numpy as np
import pytest

from benchmarks.standin.blocks import random_matrix
from moe_engine import _native
from moe_engine.formats import FORMATS
from tests.engine.driver import relative_error
from tests.engine.rig import rig

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=lambda f: f.name)


def weights(format, rows=37):
    """Widths that end inside a span where the format allows it."""
    width = 768 if format.block_weights == 256 else 608
    kind = gguf.GGMLQuantizationType(format.id)
    blocks = random_matrix(np.random.default_rng(format.id), kind, rows, width)
    return blocks, gguf.dequantize(blocks, kind), width


def activations(rows, width):
    x = np.random.default_rng(rows).normal(size=(rows, width)).astype(np.float32)
    x[-1, :48] = 0
    x[0, 100] = 3e5  # more than a half can hold
    return x


def product(r, format, blocks, x, decoding=True):
    r.ops.decoding = decoding
    return r.read(r.ops.linear(r.tensor(x), r.matrix(format, blocks, x.shape[1]))[0])


def worst_row(values, expected):
    return max(map(relative_error, values, expected))


@every_format
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_decodes_as_the_gguf_package_does(format, instruction_set):
    blocks, expected, _ = weights(format)
    out = np.empty_like(expected)
    cpu = _native.Cpu(1, instruction_set)
    cpu.dequantise(out.ctypes.data, blocks.ctypes.data, format.id, *out.shape)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-7)


@every_format
def test_products_see_every_weight(format, kernel_backend):
    """Rounding leaves a lone 1 as it is, so unit vectors read the matrix back."""
    blocks, expected, width = weights(format, rows=3)
    with rig(kernel_backend) as r:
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


@pytest.mark.parametrize("format", [FORMATS[8], FORMATS[13], FORMATS[14]], ids=lambda f: f.name)
def test_the_largest_codes_do_not_saturate(format):
    blocks = np.full((1, format.row_bytes(256)), 0x80 if format.name == "Q8_0" else 0xFF, np.uint8)
    units = blocks.reshape(-1, format.block_bytes).view(np.float16)
    units[:, {"Q8_0": [0], "Q5_K": [0, 1], "Q6_K": [-1]}[format.name]] = 0.01
    x = np.full((1, 256), -2, np.float32)
    expected = x @ gguf.dequantize(blocks, gguf.GGMLQuantizationType(format.id)).T
    for name in _native.instruction_sets():
        with rig("cpu", instruction_set=name) as r:
            np.testing.assert_allclose(product(r, format, blocks, x), expected, rtol=1e-5)


@every_format
def test_the_gpu_decodes_with_the_bits_of_the_cpu(format, gpu_backend):
    blocks, _, width = weights(format, rows=300)
    x = activations(8, width)
    with rig("cpu") as r:
        expected = product(r, format, blocks, x)
    with rig(gpu_backend) as r:
        for rows in (1, 3, 8):
            assert np.array_equal(product(r, format, blocks, x[:rows]), expected[:rows])


@every_format
def test_prompt_products(format, kernel_backend):
    blocks, matrix, width = weights(format, rows=131)
    x = activations(150, width)
    with rig(kernel_backend) as r:
        out = product(r, format, blocks, x, decoding=False)
        assert worst_row(out, x @ matrix.T) < (1e-2 if kernel_backend == "cpu" else 1e-3)
        assert np.array_equal(product(r, format, blocks, x[141:], decoding=False), out[141:])
