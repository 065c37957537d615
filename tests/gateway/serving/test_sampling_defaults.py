"""The settings that a request's own fields override, changed while the gateway serves."""

import pytest

from tests.support.gateway.harness import CHAT, Gateway, control_of

SAMPLING = {
    "temperature": 0.25,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.125,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "repeat_penalty": 1.25,
    "repeat_last_n": 9,
    "logit_bias": {"65": -2.0},
    "seed": 7,
}


@pytest.fixture(scope="module")
def tuned(text_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with Gateway(folder, "--model", text_model) as gateway:
        control = control_of(folder)
        gateway.change = lambda values: control.ask("POST", "/settings", {"set": values})
        yield gateway.wait_until_ready()


def test_every_sampling_default_changes_while_serving(tuned):
    values = SAMPLING | {"max_tokens": 5, "stop": '["a, b", " \\n"]', "ignore_eos": "true"}
    tuned.change({f"sampling.{name}": value for name, value in values.items()})
    for path in (CHAT, "/completion"):
        tuned.ask(path)
        asked = tuned.request
        assert asked["sampling"] == SAMPLING
        assert (asked["max_tokens"], asked["ignore_eos"]) == (5, True)
        assert asked["stop_strings"] == ["a, b", " \n"]
    shown = tuned.http.get("/props").json()["default_generation_settings"]["params"]
    assert (shown["seed"], shown["top_k"], shown["n_predict"]) == (7, 3, 5)

    tuned.ask(CHAT, stop="x", ignore_eos=False, logit_bias={}, top_k=1)
    asked = tuned.request
    assert asked["sampling"] == SAMPLING | {"logit_bias": {}, "top_k": 1}
    assert (asked["stop_strings"], asked["ignore_eos"]) == (["x"], False)

    tuned.change({"sampling.top_k": "auto"})
    tuned.ask(CHAT)
    assert tuned.request["sampling"]["top_k"] == 20


def test_the_budgets_message_comes_before_the_end_of_the_reasoning(tuned):
    tuned.change({"reasoning.budget": 4, "reasoning.budget_message": " Time to answer."})
    tuned.ask(CHAT)
    closing = {"tokens": tuned.request["reasoning"]["closing"]}
    assert tuned.ask("/detokenize", **closing)["content"] == " Time to answer.\n</think>\n\n"
