import select
import socket

import pytest

from moe_engine.errors import UserError
from moe_gateway.replies import FORMATS, Tool, check_schema, new_parser


def problem(schema, value, name="f"):
    root = {"type": "object", "properties": {"a": schema}}
    check_schema(root, "parameters")
    parser = new_parser(FORMATS["qwen-xml"], [Tool("f", root)], thinking=False)
    return parser.feed(FORMATS["qwen-xml"].render_calls([(name, {"a": value})]))[-1].problem


@pytest.mark.parametrize(
    ("schema", "good", "bad", "rule"),
    [
        ({"type": "integer"}, 1, "secret", "type"),
        ({"type": "string", "pattern": "^\\p{Lu}"}, "É", "secret", "pattern"),
        ({"prefixItems": [{"type": "integer"}]}, [1], ["secret"], "type"),
        ({"items": [{"type": "integer"}]}, [1], ["secret"], "type"),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0, "minimum"),
    ],
)
def test_finished_arguments_are_checked(schema, good, bad, rule):
    assert problem(schema, good) is None
    assert problem(schema, bad).endswith(f"breaks the rule '{rule}'")
    assert "secret" not in problem(schema, bad)


def test_an_undeclared_tool_is_delivered_with_a_problem():
    assert problem({}, 1, name="g") == "no such tool was declared"


def test_checks_that_would_never_end_give_up():
    assert problem({"$ref": "#/properties/a"}, 1) is None
    assert problem({"type": "string", "pattern": "^(a|aa)+$"}, "a" * 80 + "!") is None


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    assert problem({"$ref": (tmp_path / "schema.json").as_uri()}, 1) is None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert problem({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"}, 1) is None
        assert not select.select([listener], [], [], 0)[0]


@pytest.mark.parametrize(
    "schema",
    ["none", {"type": 7}, {"type": "strng"}, {"properties": []}, {"maximum": float("inf")}],
)
def test_invalid_schemas_are_refused_in_one_line(schema):
    with pytest.raises(UserError, match=r"^tools\[0\] .*JSON Schema[^\n]*$"):
        check_schema(schema, "tools[0]")
