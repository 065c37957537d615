"""Matrices, activations and rigs for the tests of the GPU's products."""

import contextlib

import numpy as np
import pytest

from moe_engine._native import GROUP
from moe_engine.model_file.formats import FORMATS
from standins.blocks import random_matrix, type_of
from tests.support.engine.op_rig import rig
from tests.support.fixtures.backends import why_no_gpu

NAMED = {format.name: format for format in FORMATS.values()}
ALL = list(FORMATS.values())
GPUS = ["emulated", "cuda", "turing"]


@contextlib.contextmanager
def gpu_rig(backend, formats=ALL, optional=()):
    if backend != "emulated" and why_no_gpu():
        pytest.skip(why_no_gpu())
    with rig(backend, formats=formats, optional=optional) as r:
        yield r


def matrix(r, name, rows, width, bias=False):
    rng = np.random.default_rng(rows)
    made = r.matrix(NAMED[name], random_matrix(rng, type_of(NAMED[name].id), rows, width), width)
    made.bias = r.floats(rng.normal(size=rows)) if bias else None
    return made


def odd_width(name):
    """Ends inside a span, and inside a step of `int8_gemm`, where the format allows it."""
    return {256: 512, 128: 384, 64: 320}.get(NAMED[name].block_weights, 352)


def activations(rows, width):
    """Their groups differ in size, as trained ones do."""
    rng = np.random.default_rng(width)
    sizes = np.exp(rng.normal(size=(1, width // GROUP))).repeat(GROUP, axis=1)
    x = rng.normal(size=(rows, width)) * sizes
    x[0, :48] = 0
    x[1, 100] = 3e5
    return x


def products(r, phase, name, x, outputs):
    """Two matrices at once, and then the first added to a total, through a gate."""
    r.ops.phase = phase
    rows, width = x.shape
    with r.ops.scratch:
        first, second = matrix(r, name, outputs, width, bias=True), matrix(r, name, 8, width)
        inputs = r.tensor(x)
        outs = r.ops.linear(inputs, first, second)
        total = r.tensor(np.ones((rows, outputs)))
        r.ops.add_linear(total, inputs, first, 0.75, r.tensor(x[:, -1:]))
        return np.hstack([r.read(out) for out in (*outs, total)])
