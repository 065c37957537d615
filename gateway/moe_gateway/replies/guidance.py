"""Turns what a request demands of the reply into what the worker steers by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from moe_engine import protocol
from moe_engine.errors import UserError
from moe_engine.tokenizer import Tokenizer
from moe_gateway.replies.formats import (
    CALL_END,
    CALL_START,
    CHANNEL,
    END,
    MESSAGE,
    THINK_END,
    THINK_START,
    ReplyFormat,
)
from moe_gateway.replies.grammar import ReplyGrammar
from moe_gateway.replies.harmony_grammar import HarmonyGrammar
from moe_gateway.replies.schemas import Schema, Tool


@dataclass(frozen=True)
class Demands:
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # exactly one call, of this tool
    parallel_calls: bool = True
    response_schema: Schema | None = None
    reasoning_budget: int | None = None  # tokens
    continued: bool = False  # the prompt ends inside the answer


@dataclass(frozen=True)
class Guidance:
    grammar: str | None = None
    reasoning: protocol.Reasoning | None = None
    notes: list[str] = field(default_factory=list)  # for the log


def guide(format: ReplyFormat, tokenizer: Tokenizer, demands: Demands, thinking: bool) -> Guidance:
    """`thinking` says that the prompt ended inside the reasoning."""
    special = tokenizer.vocabulary.special
    tools = _callable(demands)
    lark, notes = _grammar(format, special, demands, tools)
    reasons = not demands.continued if format.channels else thinking or THINK_START in special
    if not reasons or (lark is None and demands.reasoning_budget is None):
        return Guidance(lark, None, notes)
    if format.channels:
        analysis = protocol.Reasoning(
            open=False,
            start_text=f"{CHANNEL}analysis{MESSAGE}",
            end_text=END,
            budget=demands.reasoning_budget,
            closing=tokenizer.encode(END, special=True),
        )
        return Guidance(lark, analysis, notes)
    reasoning = protocol.Reasoning(
        open=thinking,
        start_token=special.get(THINK_START),
        end_text=THINK_END,
        budget=demands.reasoning_budget,
        closing=tokenizer.encode(f"\n{THINK_END}\n\n", special=True),
        call_start_token=special.get(CALL_START) if tools else None,
        call_end_token=special.get(CALL_END),
    )
    return Guidance(lark, reasoning, notes)


def _callable(demands: Demands) -> list[Tool]:
    tools = {tool.name: tool for tool in demands.tools}
    if (name := demands.tool_name) is not None:
        if name not in tools:
            raise UserError(f"tool_choice names {name!r}, which is not in tools; add it there")
        return [tools[name]]
    if demands.tool_choice == "required" and not tools:
        raise UserError("tool_choice requires a call, but tools is empty; add a tool")
    return [] if demands.tool_choice == "none" else list(tools.values())


def _grammar(
    format: ReplyFormat, special: dict[str, int], demands: Demands, tools: list[Tool]
) -> tuple[str | None, list[str]]:
    must_call = demands.tool_name is not None or demands.tool_choice == "required"
    several = demands.parallel_calls and demands.tool_name is None
    too_many = not several and not format.channels  # Harmony's first call ends the reply
    limits_calls = bool(tools) and (too_many or any(tool.strict for tool in tools))
    if not must_call and not limits_calls and demands.response_schema is None:
        return None, []
    from llguidance import LLMatcher

    notes: list[str] = []
    for enforce in (True, False):  # parts that compile may still be too much together
        grammar = (
            HarmonyGrammar(format, special, demands.continued)
            if format.channels
            else ReplyGrammar(format, special)
        )
        try:
            if tools:
                enforced = [(tool, enforce and (must_call or tool.strict)) for tool in tools]
                grammar.allow_calls(enforced, several)
            if not must_call and demands.response_schema is not None:
                grammar.allow_json(demands.response_schema if enforce else {})
            elif not must_call:
                grammar.allow_text()
            why = LLMatcher.validate_grammar(grammar.lark()).partition("\n")[0][:200]
        except (ValueError, TypeError, RecursionError) as error:  # in an older draft's dialect
            why = type(error).__name__
        if not why:
            return grammar.lark(), notes + grammar.notes
        notes.append(f"the grammar cannot express the request's schemas: {why!r}")
    return None, notes
