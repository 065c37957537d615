"""Which kernels are compiled again, and which come from the cache."""

import shutil

import pytest

from moe_engine.backends.cuda import compiler

NEEDS = [compiler.AttentionShape(64, 2)]
MODEL = compiler.format_defines(["Q8_0"], ["Q4_K"]) | {"KV_FORMAT": "KvF16"}


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Gives the files that a start would hand to NVRTC, after one start with MODEL."""
    kernels = shutil.copytree(compiler.KERNELS, tmp_path / "sources")
    monkeypatch.setattr(compiler, "KERNELS", kernels)

    def start(defines):
        names = set()
        monkeypatch.setattr(compiler, "_compile", lambda name, *_: names.add(name) or b"code")
        compiler.compile_kernels(90, defines, NEEDS, str(tmp_path))
        return names

    assert start(MODEL) == {unit.path.name for unit in compiler.units(NEEDS)}
    return start


def test_a_second_start_compiles_nothing(compiled):
    assert compiled(MODEL) == set()


def test_another_kv_type_compiles_only_attention(compiled):
    names = compiled(MODEL | {"KV_FORMAT": "KvQ8"})
    assert names == {"attention_decode.cu", "attention_prefill.cu"}


def test_other_experts_leave_attention_and_the_trunks_rows(compiled):
    names = compiled(MODEL | compiler.format_defines(["Q8_0"], ["Q5_K"]))
    assert {"experts.cu", "int8_gemm.cu"} <= names
    assert not names & {"linear_rows.cu", "attention_decode.cu", "sample.cu"}


def test_a_changed_header_compiles_whatever_includes_it_through_others(compiled):
    with (compiler.KERNELS / "kv.cuh").open("a") as header:
        header.write("// changed\n")
    assert compiled(MODEL) == {"attention_decode.cu", "attention_prefill.cu"}


def test_a_damaged_image_is_compiled_again(compiled, tmp_path):
    (image,) = (tmp_path / "kernels").glob("sample-*")
    image.write_bytes(image.read_bytes()[:-1])
    assert compiled(MODEL) == {"sample.cu"}
