"""Compiles every kernel for each supported generation of card. Needs no GPU."""

from __future__ import annotations

from moe_engine.backends.cuda.compiler import (
    IMAGE_ENCODER,
    OPTIONAL_FILES,
    AttentionShape,
    Need,
    compile_kernels,
    format_defines,
)
from moe_engine.model_file.formats import FORMATS

# Between them these cover every head size and KV format. The weight formats are dealt out to them.
BUILDS = {
    75: (512, 8, "KvQ8"),
    80: (128, 8, "KvFp4"),
    86: (64, 2, "KvF16"),
    89: (128, 16, "KvQ4"),
    90: (256, 8, "KvF32"),
    120: (256, 8, "KvTq3"),
}


def main() -> None:
    names = [format.name for format in FORMATS.values()]
    for index, (capability, (dim, heads, kv)) in enumerate(BUILDS.items()):
        own = names[index :: len(BUILDS)]
        defines = format_defines(own[::2], own[1::2])  # both parts decode with slices.cuh
        defines |= {"KV_FORMAT": kv}
        needs: list[Need] = [AttentionShape(dim, heads), *OPTIONAL_FILES]
        images = compile_kernels(capability, defines, needs, None)
        images += compile_kernels(capability, {}, [IMAGE_ENCODER], None)
        print(
            f"sm_{capability}: {len(images)} files, {sum(len(i.code) for i in images):,} bytes",
            flush=True,
        )


if __name__ == "__main__":
    main()
