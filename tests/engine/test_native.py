"""The boundary between Python and C++: its stub, and structs that are filled by name."""

import ast
import struct
import subprocess
import sys

import numpy as np
import pytest

from moe_engine import _native
from moe_engine.model_file.shards import SHARD_STRIDE
from moe_engine.sampling.sampler import EDIT
from tests.support.engine import native_stub

ROW = {"position": 1, "before": 2, "after": 3, "pages": 4, "state": 5, "snapshot": 2**63}
ROW |= {"rope_time": 6, "rope_height": 7, "rope_width": 8, "token": 9}


def test_the_stub_is_that_of_the_built_module():
    assert native_stub.STUB.read_text() == native_stub.generate(), "run `make stub`"


def test_every_argument_has_a_name():
    functions = [
        node
        for node in ast.walk(ast.parse(native_stub.STUB.read_text()))
        if isinstance(node, ast.FunctionDef) and not node.decorator_list  # not properties
    ]
    assert len(functions) > 50
    assert [function.name for function in functions if function.args.posonlyargs] == []


def test_cpp_reads_each_field_under_the_name_that_python_gave_it():
    table = np.frombuffer(_native.pack_row(**dict(reversed(ROW.items()))), np.uint8)
    (row,) = _native.read_rows(table.ctypes.data, 1)
    assert {name: getattr(row, name) for name in ROW} == ROW


def test_fields_are_packed_at_their_own_widths():
    product = _native.Product(weights=1, bias=2, out=3, format=4, outputs=5, first=6, end=7)
    packed = _native.pack_products([product] * 32)
    assert packed == struct.pack("3Q4i", 1, 2, 3, 4, 5, 6, 7) * 32
    assert EDIT.descr == [("token", "<i4"), ("repeat", "<f4"), ("add", "<f4")]


@pytest.mark.parametrize(
    "fields",
    [
        {name.replace("state", "sate"): value for name, value in ROW.items()},
        {name: value for name, value in ROW.items() if name != "state"},
        ROW | {"extra": 0},
        ROW | {"position": 1.5},
        ROW | {"position": 2**63},
        ROW | {"state": -1},
    ],
    ids=["misspelt", "missing", "unknown", "fraction", "too large", "negative address"],
)
def test_a_wrong_field_is_refused(fields):
    with pytest.raises(TypeError):
        _native.pack_row(**fields)


def test_fields_cannot_be_given_by_position():
    with pytest.raises(TypeError):
        _native.pack_row(*ROW.values())


def test_more_products_than_a_launch_holds_are_refused():
    product = _native.Product(weights=1, bias=2, out=3, format=4, outputs=5, first=6, end=7)
    with pytest.raises(ValueError, match="too many"):
        _native.pack_products([product] * 33)


def test_an_op_refuses_the_struct_of_another():
    with pytest.raises(ValueError, match="other structs"):
        _native.Cpu(1, "").convolve(_native.pack_row(**ROW))


def test_shards_are_as_far_apart_as_the_reader_takes_them_to_be():
    """The gateway reads shards' headers without loading the native module."""
    assert SHARD_STRIDE == _native.SHARD_STRIDE


def test_the_constants_come_without_numpy():
    code = "import sys, moe_engine._native; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
