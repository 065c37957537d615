"""What keeps a group's two parts from racing. The emulator has no streams that could show it."""

from types import SimpleNamespace

import numpy as np
import pytest

from moe_engine.backends.cuda.pairs import Pairs
from moe_engine.backends.cuda.side_stream import SideStream
from moe_engine.ops.tensors import Routing
from tests.support.engine.products import gpu_rig


class OrderingGpu:
    """Knows which launches each stream's next one must follow."""

    def __init__(self):
        self.stream = set()

    def new_stream(self):
        return set()

    new_event = new_stream

    def record(self, stream, event):
        event.clear()
        event |= stream

    def wait(self, stream, event):
        stream |= event


@pytest.mark.parametrize("fails", [False, True])
def test_parts_follow_earlier_kernels_and_precede_later_ones(fails):
    gpu = OrderingGpu()
    main = gpu.stream
    side = SideStream(gpu)
    follows = {}

    def launch(name):
        follows[name] = set(gpu.stream)
        gpu.stream.add(name)

    def second():
        launch("second")
        if fails:
            raise MemoryError

    launch("before")
    try:
        side.run_together([lambda: launch("first"), second])
    except MemoryError:
        assert fails
    launch("after")
    assert gpu.stream is main
    assert follows["first"] == follows["second"] == {"before"}
    assert follows["after"] == {"before", "first", "second"}


@pytest.mark.slow
def test_only_a_rows_first_expert_in_a_group_adds_to_it_directly():
    rows, experts, used = 50, 12, 5
    rng = np.random.default_rng(0)
    chosen = np.sort(rng.random((rows, experts)).argsort()[:, :used]).astype(np.int32)
    with gpu_rig("emulated") as r:
        ops = r.ops
        layers = [SimpleNamespace(matrices=())]
        ops.experts = SimpleNamespace(
            used=used, per_layer=experts, group_size=4, dense=False, layers=layers
        )
        weights = r.tensor(np.ones((rows, used)))
        routing = Routing(0, ops.scratch.take(chosen.nbytes), weights.address)
        ops.memory.write(routing.experts, chosen)
        pairs = Pairs(ops, routing, chosen, 1.0)
        groups = pairs.group([])
        pairs.upload(ops.launch, with_addends=True)
        direct = ops.memory.read(pairs.addends_from(0), np.int32, chosen.size, 2)[:, 0]
        by_place = ops.memory.read(pairs.rows_from(0), np.int32, chosen.size)
    assert len(groups) == 3
    for group in groups:
        places = slice(*pairs.span(group))
        own = by_place[places].tolist()
        assert len(set(own)) < len(own)
        firsts = [row if row not in own[:i] else -1 for i, row in enumerate(own)]
        assert direct[places].tolist() == firsts
