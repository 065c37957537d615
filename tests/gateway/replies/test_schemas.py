import json
import random
import select
import socket
import tracemalloc

import jsonschema
import pytest

from moe_engine.errors import UserError
from moe_gateway.conversation import ToolSpec
from moe_gateway.replies import check_schema
from moe_gateway.replies.formats.gemma import declarations
from moe_gateway.replies.formats.harmony import signatures
from moe_gateway.replies.schemas.parameters import Parameters
from moe_gateway.replies.schemas.tools import usable_schema
from moe_gateway.replies.schemas.validation import Validator
from tests.support.replies.hostile_schemas import slow_keys
from tests.support.replies.random_schemas import random_schema, random_value

UNCHECKED = "it cannot be checked: "
SLOW = "^(a|aa)+$"
SLOW_TEXT = "a" * 80 + "!"


def problem(schema, value):
    root = {"type": "object", "properties": {"a": schema}}
    check_schema(root, "parameters")
    return Validator().problem(root, json.dumps({"a": value}))


def doubling(keyword, levels=40):
    """Each definition refers to the next one twice."""
    steps = {
        str(n): {keyword: [{"$ref": f"#/properties/a/$defs/{n + 1}"}] * 2} for n in range(levels)
    }
    return {"$ref": "#/properties/a/$defs/0", "$defs": steps | {str(levels): {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "rule"),
    [
        ({"type": "integer"}, 1.0, "secret", "type"),
        ({"type": "string", "pattern": "^\\p{Lu}"}, "É", "secret", "pattern"),
        ({"pattern": "^(?!x)(?<c>.)\\k<c>\\b"}, "aaé", "aab", "pattern"),
        ({"pattern": "^\\d$"}, "1", "1\n", "pattern"),
        ({"pattern": "^[\\w-.]+[^][[{]\\W$"}, "a-.\n[é", "é\n[é", "pattern"),
        ({"pattern": "^\\u{1F680}\\ud83d\\ude80{x}$"}, "🚀🚀{x}", "🚀", "pattern"),
        ({"prefixItems": [{"type": "integer"}]}, [1], ["secret"], "type"),
        ({"items": [{}], "additionalItems": False}, [1], [1, "secret"], "additionalItems"),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0, "minimum"),
        ({"multipleOf": 0.01}, 0.07, 0.075, "multipleOf"),
        ({"multipleOf": 0.3}, 3 * 10**400, 10**400, "multipleOf"),
        ({"uniqueItems": True}, [1, True, "1"], [{"a": 1}, {"a": 1.0}], "uniqueItems"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": "secret"}, "dependencies"),
        ({"format": "date"}, "2024-02-29", "2100-02-29", "format"),
        ({"format": "date-time"}, "2026-12-31T23:59:00.5+01:00", "2026-04-31T10:00:00Z", "format"),
        ({"format": "duration"}, "P1DT2H", "PT", "format"),
        ({"format": "email"}, "a.b+c@example.org", "a@", "format"),
        ({"format": "ipv6"}, "::ffff:1.2.3.4", "1::2::3", "format"),
        ({"format": "uri"}, "https://example.org/a%20b?c=d#e", "secret", "format"),
        ({"$ref": "#n", "$defs": {"n": {"$anchor": "n", "minimum": 1}}}, 1, 0, "minimum"),
        ({"$id": "a.json", "$ref": "#/$defs/n", "$defs": {"n": {"minimum": 1}}}, 1, 0, "minimum"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_finished_arguments_are_checked(schema, good, bad, rule):
    assert problem(schema, good) is None
    assert problem(schema, bad).endswith(f"breaks the rule '{rule}'")
    assert "secret" not in problem(schema, bad)


def test_verdicts_agree_with_the_jsonschema_package():
    rng, verdicts = random.Random(1), []
    for _ in range(1500):
        schema = random_schema(rng)
        assert usable_schema(schema, "schema") == schema
        for value in (random_value(rng) for _ in range(6)):
            found = Validator().problem(schema, json.dumps(value))
            valid = jsonschema.Draft202012Validator(schema).is_valid(value)
            assert (found is None) == valid, (schema, value, found)
            verdicts.append(valid)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize("text", ["", "{", "NaN", "[" * 5000])
def test_what_is_not_json_is_a_problem(text):
    assert Validator().problem({}, text) == "it is not JSON"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/properties/a"}, 1),
        ({"$ref": "#/missing"}, 1),
        ({"pattern": SLOW}, SLOW_TEXT),
        ({"not": {"pattern": SLOW}}, SLOW_TEXT),
        ({"patternProperties": {SLOW: {}}}, {SLOW_TEXT: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {SLOW_TEXT: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {SLOW_TEXT: 1}),
        ({"propertyNames": {"pattern": SLOW}}, {SLOW_TEXT: 1}),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "pattern": SLOW}, SLOW_TEXT),
        ({"pattern": "((a{1000}){1000}){1000}"}, "a"),
        ({"pattern": "(?x)a{1 000 000 000}"}, "a"),
        ({"pattern": "(" * 40 + "a" + ")+" * 40}, "a"),
        ({"pattern": "a|" * 5000}, "a"),
        ({"pattern": "\\W" * 990}, "a"),
        ({"pattern": "("}, "a"),
        ({"allOf": [{"pattern": f"a|{n}" + "b" * 1000} for n in range(500)]}, "a"),
        (doubling("allOf"), 1),
        (doubling("anyOf"), "a"),
        ({"items": {"enum": list(range(20_000))}}, [19_999] * 1000),
        ({"prefixItems": [{"minimum": "one"}]}, [1]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_check_that_cannot_finish_is_no_pass(schema, value):
    assert problem(schema, value).startswith(UNCHECKED)


def test_a_key_that_python_would_match_for_ever_is_judged_at_once():
    schema = slow_keys() | {"additionalProperties": False}
    assert problem(schema, {"a" * 40 + "1": "x"}).endswith("'additionalProperties'")


def test_the_calls_of_a_reply_share_one_allowance():
    validator, costly = Validator(), {"allOf": [{"minimum": 0}] * 2000}
    found = [validator.problem(costly, "1") for _ in range(50)]
    assert found[0] is None
    assert found[-1].startswith(UNCHECKED)


def test_a_long_reply_is_checked_to_its_end():
    row = {"properties": {"id": {"type": "integer"}, "name": {"pattern": "^row"}}}
    schema = {"items": {"anyOf": [{"type": "null"}, row]}, "uniqueItems": True}
    rows = [{"id": n, "name": f"row number {n}"} for n in range(3000)]
    assert problem(schema, rows) is None
    assert problem(schema, [*rows, rows[0]]).endswith("'uniqueItems'")


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    assert problem({"$ref": (tmp_path / "schema.json").as_uri()}, 1).startswith(UNCHECKED)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"
        assert problem({"$ref": address}, 1).startswith(UNCHECKED)
        assert not select.select([listener], [], [], 0)[0]


def test_types_are_found_through_wide_and_doubling_unions():
    wide = {"anyOf": [{"const": str(n)} for n in range(500)]}
    parameters = Parameters({"properties": {"a": doubling("anyOf", 20), "b": wide}})
    assert parameters.types("a") == {"integer"}
    assert parameters.types("b") == {"string"}


def test_schemas_are_not_kept():
    def use(number):
        schema = {"description": f"{number}" + "x" * 47_000, "pattern": f"{number}|" + "y" * 200}
        assert Validator().problem(usable_schema(schema, "schema"), f'"{number}"') is None

    use(0)
    tracemalloc.start()
    for number in range(30):
        use(number)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 500_000


def test_mending_reaches_definitions_and_leaves_names_alone():
    names = {"dependentRequired": {"type": ["Kind"]}}
    careless = {"$defs": {"n": {"type": "INT", "enum": None}}, **names}
    assert usable_schema(careless, "schema") == {"$defs": {"n": {"type": "integer"}}, **names}


@pytest.mark.parametrize(
    "schema",
    [
        "none",
        {"type": 7},
        {"type": "strng"},
        {"properties": []},
        {"properties": {"a\nb": {"minLength": -1}}},
        {"maximum": float("inf")},
        {"enum": [0] * 100_001},
        {"anyOf": [{}] * 10_001},
        json.loads('{"not":' * 101 + "{}" + "}" * 101),
    ],
    ids=range(9),
)
def test_invalid_and_enormous_schemas_are_refused_in_one_line(schema):
    with pytest.raises(UserError, match=r"^tools\[0\] .*JSON Schema[^\n]*$"):
        check_schema(schema, "tools[0]")


@pytest.mark.parametrize("legible", [declarations.legible, signatures.legible])
@pytest.mark.parametrize("junk", [7, "text", [], [[]], [7], {"a": 7}])
def test_a_faulty_definition_does_not_keep_a_tool_from_the_prompt(legible, junk):
    keywords = "required properties allOf anyOf oneOf enum type items prefixItems description $ref"
    for keyword in keywords.split():
        where = {"type": "object", "properties": {"after": {"type": "string"}}, keyword: junk}
        given = {"properties": {"where": {"$ref": "#/$defs/Where"}}, "$defs": {"Where": where}}
        tool = ToolSpec("find", "", usable_schema(given, "find"))
        assert "where" in legible(tool).parameters["properties"]
