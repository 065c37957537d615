"""The imitation of llama-server's own placement of experts."""

from benchmarks.peer.default_placement import RESERVED_BYTES, experts_on_gpu
from moe_engine.model_file.header import read_gguf


def test_the_first_layers_take_the_room_that_the_trunk_leaves(tiny_model):
    file = read_gguf(tiny_model("qwen4"))
    sizes = {name: t.nbytes for name, t in file.tensors.items() if "token_embd" not in name}
    first = [name for name in sizes if name.startswith("blk.0.") and "_exps" in name]
    trunk = sum(size for name, size in sizes.items() if "_exps" not in name)
    just_enough = RESERVED_BYTES + trunk + sum(map(sizes.get, first))
    assert experts_on_gpu(file, just_enough) == first
    assert experts_on_gpu(file, just_enough - 1) == first[:2]
    assert experts_on_gpu(file, 0) == []
