"""Templates whose syntax of calls the gateway does not know."""

import pytest

from moe_gateway.config.settings import Settings
from moe_gateway.prompts.template import CHATML
from moe_gateway.serving.model import load_model
from tests.support.gateway.text_model import STRICT_TEMPLATE, write_text_model

FOREIGN = "{{ tools }} Call with [DO]name(arguments). " + CHATML


def notes(folder, template):
    return load_model(write_text_model(folder / "m.gguf", template), Settings()).notes


def test_an_unknown_syntax_gets_a_note(tmp_path, caplog):
    (note,) = notes(tmp_path, FOREIGN)
    assert "Hermes JSON" in note and note in caplog.text


@pytest.mark.parametrize(
    "template",
    [CHATML, STRICT_TEMPLATE, FOREIGN.replace("[DO]", '<tool_call>\n{"name": ')],
    ids=["no tools", "known", "hermes"],
)
def test_other_templates_get_none(tmp_path, template):
    assert not notes(tmp_path, template)


@pytest.mark.slow
def test_qwen3s_hermes_template_gets_none(tmp_path, shared_folder):
    template = shared_folder / "model/templates/Qwen-Qwen3-0.6B.jinja"
    assert not notes(tmp_path, template.read_text())
