"""The kernels' self-test: it passes on right kernels, leaves none out, and catches wrong ones."""

import contextlib
from collections import Counter
from unittest import mock

import pytest

from moe_engine.backends.cuda import compiler, probe
from moe_engine.backends.cuda.driver import CudaError
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.self_test import verdict
from moe_engine.backends.cuda.self_test.bench import benches
from moe_engine.backends.cuda.self_test.comparison import errors
from moe_engine.backends.cuda.self_test.survey import list_checks
from moe_engine.backends.cuda.setup import GpuSetup, kernel_defines, kernel_needs
from moe_engine.errors import GpuFault, UserError
from moe_engine.host.private_files import Envelope
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.reader import Disk
from moe_engine.models import ARCHITECTURES, build_model
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import EngineSettings
from moe_engine.runner.batch import Feed
from tests.support.engine import emulator
from tests.support.engine.driver import feed, kernel_cache, running
from tests.support.engine.miscompiler import miscompiled
from tests.support.fixtures.backends import why_no_gpu
from tests.support.references import llama_types

pytestmark = pytest.mark.slow

# A stand-in of each architecture.
VARIANTS = {
    "qwen35moe": "default",
    "granitemoe": "granite",
    "gpt-oss": "gpt_oss",
    "qwen3moe": "qwen3",
    "qwen35": "dense",
    "qwen4exp": "qwen4",
    "gemma4": "gemma",
    "glm4moe": "glm_air",
    "deepseek2": "glm_flash",
    "deepseek4": "deepseek4",
    "deepseek41": "deepseek41",
    "qwen3next": "qwen3next",
}
WITHOUT_RESULT = {"pace_copy"}  # only waits, under an imitated bus limit


class CountingLauncher(Launcher):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.launched = Counter()
        self.skipped = None

    def __call__(self, name, *arguments, **options):
        self.launched[name] += 1
        if name != self.skipped:
            super().__call__(name, *arguments, **options)


@contextlib.contextmanager
def prepared(path, backend, kv="q8_0", drafts=0):
    """Yields a launcher, the model's checks, and a function that opens the benches."""
    settings = EngineSettings(model_path=str(path), draft_tokens=drafts)
    model = build_model(read_gguf(path), settings)
    with contextlib.ExitStack() as stack:
        if backend == "emulated":
            stack.enter_context(emulator.emulated_gpu())
        gpu = stack.enter_context(contextlib.closing(probe.open_gpu()))
        defines = kernel_defines(model, kv) | ({"AS_TURING": 1} if backend == "turing" else {})
        needs = kernel_needs(model)
        images = compiler.compile_kernels(gpu.capability, defines, needs, kernel_cache())
        launch = CountingLauncher(gpu, images)
        listed = list_checks(model, gpu.multiprocessors)
        disk = Disk([path])
        yield launch, listed.checks, lambda: benches(launch, listed.experts, KV_FORMATS[kv], disk)


def run_checks(*arguments, **options):
    """Returns each result's subject, error and tolerance, and the kernels that were launched."""
    with prepared(*arguments, **options) as (launch, checks, new_benches), new_benches() as both:
        results = [(check.subject, *error) for check in checks for error in errors(check, *both)]
    return results, set(launch.launched)


def assert_ample_margin(results):
    assert [result for result in results if not result[1] <= result[2] / 4] == []


@pytest.fixture(scope="module")
def emulated_runs(tiny_model):
    options = {"default": {"drafts": 1}, "glm_flash": {"kv": "q4_0"}}  # each brings more kernels
    return {
        variant: run_checks(tiny_model(variant), "emulated", **options.get(variant, {}))
        for variant in VARIANTS.values()
    }


def test_right_kernels_pass_with_an_ample_margin(emulated_runs):
    for results, _ in emulated_runs.values():
        assert_ample_margin(results)


@pytest.mark.parametrize("backend", ["cuda", "turing"])
@pytest.mark.parametrize(
    ("variant", "kv"),
    [
        *((variant, "q8_0") for variant in VARIANTS.values()),
        ("all_types", "f16"),
        ("other_types", "tq3"),
        ("gpt_oss", "q4_0"),
        ("glm_flash", "q4_0"),
        ("glm_flash_f32", "f32"),
        ("deepseek4", "q4_0"),
        ("deepseek41_f32", "f32"),
        ("qwen3next", "fp4"),
        ("granite_f32", "f32"),
    ],
)
def test_a_card_passes_with_an_ample_margin(backend, variant, kv, request):
    if why := why_no_gpu():
        pytest.skip(why)
    path = request.getfixturevalue("tiny_model")(variant)
    assert_ample_margin(run_checks(path, backend, kv, drafts=int(variant == "default"))[0])


def test_the_smallest_types_pass_with_an_ample_margin(tmp_path, gpu_backend):
    path = llama_types.write_model(tmp_path / "model.gguf")
    assert_ample_margin(run_checks(path, gpu_backend, "fp4")[0])


def test_no_architecture_and_no_kernel_is_left_out(emulated_runs):
    """For a new architecture, add its stand-in to VARIANTS. For a new kernel, add or extend a check
    in backends/cuda/self_test/ until it is launched."""
    assert VARIANTS.keys() == ARCHITECTURES.keys()
    sources = (path.read_text() for path in compiler.KERNELS.glob("*.cu"))
    kernels = {name for source in sources for name in compiler.kernel_names(source)}
    launched = set().union(*(launched for _, launched in emulated_runs.values()))
    assert kernels - launched == WITHOUT_RESULT


@pytest.mark.parametrize("variant", VARIANTS.values())
def test_a_model_compiles_the_files_that_it_uses_and_no_other(emulated_runs, tiny_model, variant):
    def is_used(path):
        return emulated_runs[variant][1] & set(compiler.kernel_names(path.read_text()))

    needs = kernel_needs(build_model(read_gguf(tiny_model(variant))))
    compiled = {unit.path for unit in compiler.units(needs)}
    assert compiled == set(filter(is_used, compiler.KERNELS.glob("*.cu")))


def test_each_kernel_counts_in_some_result(tiny_model, monkeypatch):
    """A launch alone checks nothing, so each kernel in turn is left out of its first check."""
    with prepared(tiny_model(), "emulated", drafts=1) as (launch, checks, new_benches):
        first_checks = {}
        with new_benches() as (cpu, gpu):
            for check in checks:
                list(errors(check, cpu, gpu))
                first_checks = dict.fromkeys(launch.launched, check) | first_checks
        del first_checks["list_pairs"]  # without its tables, the products would read at random
        monkeypatch.setattr("moe_engine.backends.cuda.expert_link.TIMEOUT_SECONDS", 0.5)
        for launch.skipped, check in first_checks.items():
            with new_benches() as (cpu, gpu), contextlib.suppress(GpuFault):
                results = errors(check, cpu, gpu)
                assert not all(error <= most for error, most in results), launch.skipped


@pytest.mark.parametrize("variant", ["granite", "gpt_oss"])
def test_a_model_launches_only_what_its_own_checks_did(
    emulated_runs, tiny_model, variant, monkeypatch
):
    monkeypatch.setattr("moe_engine.backends.cuda.setup.Launcher", CountingLauncher)
    with running(tiny_model(variant), "emulated") as engine:
        runner = engine.runner
        sequence = runner.sequences.create()
        runner.prefill(Feed(sequence, [1, 2]), whole=2)
        feed(runner, sequence, [3, 4, 5], [2])
        assert set(runner.ops.launch.launched) <= emulated_runs[variant][1]


@pytest.fixture
def start(tiny_model, tmp_path):
    """Starts an engine on the emulator with its self-test, and returns its device and notes."""

    def started(device="auto", variant="granite", **settings):
        options = {"device": device, "cache_dir": str(tmp_path), **settings}
        with (
            emulator.emulated_gpu(self_test=True),
            mock.patch.object(GpuSetup, "check_faster_than"),
            running(tiny_model(variant), **options) as engine,
        ):
            return engine

    return started


@pytest.mark.parametrize(
    ("file", "right", "wrong", "subject"),
    [
        ("rowwise.cu", "/ width + epsilon", "/ (width - 1) + epsilon", "norms"),
        ("routing.cu", "scale * weights[row * used + i]", "scale * weights[i]", "experts"),
        ("sample.cu", ">> i % 32 & 1", ">> i % 16 & 1", "sampling"),
    ],
)
def test_a_miscompiled_kernel_means_the_cpu(start, file, right, wrong, subject):
    with miscompiled(file, right, wrong):
        engine = start()
    assert engine.device == "cpu" and engine.awaited_vram is None
    assert f"{subject}; update the driver" in engine.notes[0]
    assert "emulated GPU, with driver" in engine.notes[0]


def test_one_wrong_entry_of_a_codebook_is_found(start):
    first_line = '#include "int8_tiles.cuh"'
    wrong_look_up = """#include "codebooks.h"
        struct { auto operator[](int i) { return moe::IQ2_S_GRID[i == 700 ? 188 : i]; } } wrong;
        #define IQ2_S_GRID wrong
    """
    with miscompiled("int8_gemm.cu", first_line, wrong_look_up + first_line):
        assert "wrong results for IQ2_S matrices; " in start(variant="other_types").notes[0]


def test_a_mended_compiler_gets_a_verdict_of_its_own(start):
    with miscompiled("rowwise.cu", "/ width + epsilon", "/ (width - 1) + epsilon"):
        assert start().device == "cpu"
    assert start().device == "emulated GPU"


def test_a_verdict_is_remembered_until_the_driver_changes(start, tmp_path, monkeypatch):
    tests = mock.Mock(side_effect=["attention", "", "", ""])
    monkeypatch.setattr(verdict, "first_mismatch", tests)
    assert [start().device for _ in range(2)] == ["cpu"] * 2
    with pytest.raises(UserError, match=r"wrong results for attention; .* or pass --device cpu"):
        start("cuda")
    assert tests.call_count == 1
    monkeypatch.setattr(emulator.EmulatedGpu, "driver_release", lambda _: "999.1")
    assert [start().device for _ in range(2)] == ["emulated GPU"] * 2
    assert tests.call_count == 2


def test_a_later_start_reserves_the_stack_that_the_test_needed(start, monkeypatch):
    monkeypatch.setattr(verdict, "first_mismatch", mock.Mock(return_value=""))
    with mock.patch.object(emulator.EmulatedGpu, "stack_bytes", return_value=112):
        start()
    with mock.patch.object(emulator.EmulatedGpu, "reserve_stack") as reserve:
        start()
    reserve.assert_called_once_with(112)


def test_a_damaged_verdict_is_made_again_and_a_later_one_is_left(start, tmp_path, monkeypatch):
    tests = mock.Mock(return_value="")
    monkeypatch.setattr(verdict, "first_mismatch", tests)
    start()
    (path,) = tmp_path.glob("kernels/verdict-*")
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    start()
    assert path.read_bytes() == whole
    later = Envelope(verdict.MAGIC, verdict.VERSION + 1, bytes(32)).seal(verdict.Verdict("", "all"))
    path.write_bytes(later)
    assert start().device == "emulated GPU"
    assert (path.read_bytes(), tests.call_count) == (later, 3)


def test_a_compile_error_means_the_cpu(start, monkeypatch):
    log = 'gemm.cu(7): warning: unused\ngemm.cu(9): error: no such "mma"\n  mma(c);\n'
    monkeypatch.setattr(
        emulator, "_compile_kernels", mock.Mock(side_effect=compiler.CompileError(log))
    )
    engine = start()
    assert engine.device == "cpu" and engine.awaited_vram is None
    assert 'cannot compile its kernels (gemm.cu(9): error: no such "mma"); ' in engine.notes[0]


@pytest.mark.parametrize("failing", ["load", "launch", "replay"])
def test_a_fault_of_the_driver_means_the_cpu_for_now(start, tmp_path, monkeypatch, failing):
    monkeypatch.setattr("moe_engine.backends.cuda.expert_link.TIMEOUT_SECONDS", 0.05)
    fault = mock.Mock(side_effect=CudaError("CUDA_ERROR_UNKNOWN"))
    monkeypatch.setattr(emulator.EmulatedGpu, failing, fault)
    monkeypatch.setattr(emulator.EmulatedGpu, "close", fault)  # a context's errors stick
    engine = start()
    assert engine.device == "cpu" and engine.awaited_vram == 0
    assert "failed in a trial of its kernels" in engine.notes[0]
    assert not list(tmp_path.glob("kernels/verdict-*"))


def test_the_self_test_keeps_no_memory(tiny_model, tmp_path):
    used = []
    for _ in range(2):  # only the first start tests
        with (
            emulator.emulated_gpu(self_test=True),
            running(tiny_model("granite"), device="cuda", cache_dir=str(tmp_path)) as engine,
        ):
            used.append((engine.plan.vram, engine.runner.ops.launch.gpu.used_bytes()))
    assert used[0] == used[1]
