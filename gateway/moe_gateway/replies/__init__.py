"""A model's reply: parsing it, and the grammars that make it valid."""

from moe_gateway.replies.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    Reasoning,
    ReplyEvent,
)
from moe_gateway.replies.formats import FORMATS, ReplyFormat, detect_format, starts_in_reasoning
from moe_gateway.replies.guidance import Demands, Guidance, guide
from moe_gateway.replies.parser import ReplyParser
from moe_gateway.replies.schemas import Tool, check_schema

__all__ = [
    "FORMATS",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Content",
    "Demands",
    "Guidance",
    "Reasoning",
    "ReplyEvent",
    "ReplyFormat",
    "ReplyParser",
    "Tool",
    "check_schema",
    "detect_format",
    "guide",
    "starts_in_reasoning",
]
