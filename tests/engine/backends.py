"""Fixtures that run a test on each back end."""

import functools

import pytest

from moe_engine.ops.cuda.probe import GpuUnusable, open_gpu


@functools.cache
def why_no_gpu():
    try:
        open_gpu().close()
    except GpuUnusable as error:
        return str(error)
    return None


def _usable(name):
    if name in ("cuda", "turing") and why_no_gpu():
        pytest.skip(why_no_gpu())
    return name


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request):
    return _usable(request.param)


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def tuned_backend(request):
    return _usable(request.param)


@pytest.fixture(params=["emulated", "cuda"])
def gpu_backend(request):
    return _usable(request.param)


@pytest.fixture(params=["cpu", "emulated", "cuda", "turing"])
def kernel_backend(request):
    return _usable(request.param)
