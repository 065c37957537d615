"""Reads Qwen's `<function=NAME><parameter=KEY>value</parameter></function>`.

Values are not escaped, so a tag inside one counts only where the call's structure follows it.
"""

from __future__ import annotations

import math
import re
from io import StringIO
from itertools import takewhile

from moe_gateway.replies.calls import Calls, FoundCall
from moe_gateway.replies.formats.bare_values import convert_all
from moe_gateway.replies.formats.framing import (
    Head,
    is_syntax,
    peek_closer,
    peek_closers,
    peek_head,
    peek_parameter_opener,
)
from moe_gateway.replies.formats.qwen_xml.tags import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_BY_NAME,
    PARAMETER_END,
    Tag,
    peek_any_tag,
    peek_tag,
)
from moe_gateway.replies.formats.tagged.tags import CALL_END, CALL_START
from moe_gateway.replies.loose_json import LooseJson, Members, dump_object
from moe_gateway.replies.scanner import Ambiguous, Broken, CutOff, Scanner, Wait

_ANY_PARAMETER = "<parameter"
_FUNCTION_TAG = FUNCTION_END[2:-1]
_CALL_TAG = CALL_END[2:-1]
_PARAMETER_TAG_NAME = PARAMETER_END[2:-1]
_LAST_TAGS = {_FUNCTION_TAG, _CALL_TAG, "invoke"}  # end even a value that lacks its closer
_FIRST_WORD = re.compile(r"\W*(\w*)")
_MAX_VAIN_SEARCHES = 8  # for the end of a value that holds a call; each reads the whole reply
_PARAMETER_TAG = re.compile(f"{PARAMETER}|{PARAMETER_END}")
_OPENER = re.compile(f"{CALL_START}|{FUNCTION}")
_CLOSER = re.compile(f"{PARAMETER_END}|{FUNCTION_END}|{CALL_END}")
_CLOSER_OR_CALL = re.compile(f"{PARAMETER_END}|{FUNCTION_END}|\n{CALL_START}|\n{FUNCTION}")
_LAST_CLOSER = re.compile(r"\n?</([\w-]*+)(?:\b[ =][^<>\n]{0,100}+>|>?)\s*+\Z")
_CLOSER_THEN_TAG = re.compile(rf"^{PARAMETER_END}\s*+<([\w-]++)", re.MULTILINE)


class FunctionReader:
    """Reads a reply's calls, each from its head to just after its closers."""

    def __init__(self, scanner: Scanner, calls: Calls) -> None:
        self._scanner = scanner
        self._calls = calls
        self._vain_searches = 0
        self._searched_until: float = 0  # the position of the next stray closer, once it is known

    def read(self, head: Head, marked: bool) -> Wait[None]:
        """Reads the call that starts with this head."""
        scanner = self._scanner
        name = head.name
        scanner.take(head.end)
        self._parameters = self._calls.parameters(name)
        self._own_closers = {_FUNCTION_TAG, _CALL_TAG, *head.tags} - {_PARAMETER_TAG_NAME}
        self._values: dict[str, str] = {}
        self._opener = PARAMETER  # of the value being read
        self._misspelt_opener = ""
        self._value_has_opener = False  # so closers in that value may be its own
        self._lacks_closer = False  # of a value
        self._has_nameless = False
        self._mended = not head.exact
        self._ambiguous = False
        self._example_until = 0  # the position of the closer of an example inside a value
        yield from self._skip_repeat(FUNCTION, name)
        if (yield from scanner.skip("{")):
            members = yield from self._read_object(head)
        else:
            yield from self._read_parameters()
            members = convert_all(self._values, self._parameters)
        closers = yield from self._skip_closers()
        if not (closers or self._values):
            raise Broken
        if self._ambiguous or self._in_doubt(head):
            raise Ambiguous
        tidy = marked and set(closers) == {_FUNCTION_TAG, _CALL_TAG}
        recovered = self._lacks_closer or self._mended or not tidy
        self._calls.add(FoundCall(name, dump_object(members), scanner.position, recovered))

    def _in_doubt(self, head: Head) -> bool:
        values = self._values.values()
        # A closer inside a value may be the one that seemed to be missing.
        if self._lacks_closer and any(PARAMETER_END in value for value in values):
            return True
        complete = bool(values) and self._parameters.required <= self._values.keys()
        if self._has_nameless and not complete:
            return True
        # Calls inside a value are recognised only in the format's own spelling.
        if self._misspelt_opener and any(self._misspelt_opener in value for value in values):
            return True
        return not head.exact and any(
            value.count(_ANY_PARAMETER) > value.count(PARAMETER_END) for value in values
        )

    def _read_object(self, head: Head) -> Wait[Members]:
        """Reads arguments that are written as JSON."""
        reader = LooseJson(self._scanner)
        members = yield from reader.members()
        reader.check()
        if not head.exact:  # it may have ended as that of a JSON call does
            yield from reader.skip("}")
        return members

    def _skip_closers(self) -> Wait[list[str]]:
        """Skips the call's closers, and returns their names. Any tag counts before `</tool_call>`,
        and without that only those that close a part of a call."""
        scanner = self._scanner
        yield from scanner.skip_space()
        closers = yield from peek_closers(scanner, until=_CALL_TAG)
        if not closers or closers[-1].name != _CALL_TAG:
            closers = list(takewhile(self._closes_a_part, closers))
        scanner.take(closers[-1].end if closers else 0)
        return [closer.name for closer in closers]

    def _closes_a_part(self, closer: Tag) -> bool:
        return closer.name in self._own_closers or is_syntax(closer.name)

    def _read_parameters(self) -> Wait[None]:
        scanner = self._scanner
        while True:
            yield from scanner.skip_space()
            self._opener = yield from peek_parameter_opener(scanner, self._parameters)
            if self._opener not in (PARAMETER, PARAMETER_BY_NAME):
                self._misspelt_opener = self._opener
                self._mended = True
            if tag := (yield from peek_any_tag(scanner, self._opener)):
                scanner.take(tag.end)
                yield from self._parameter(tag.name) if tag.name else self._nameless_parameter()
            elif (yield from scanner.skip(PARAMETER_END)):
                continue
            elif strays := (yield from self._strays_before_parameter(0)):
                scanner.take(strays)
                self._mended = True
            else:
                return

    def _nameless_parameter(self) -> Wait[None]:
        """Reads a value that no client could be given, unless it starts with its missing name."""
        word = _FIRST_WORD.match((yield from self._value()))
        assert word
        self._ambiguous |= word[1] in self._parameters
        self._ambiguous |= not (yield from self._scanner.sees(PARAMETER_END))
        self._has_nameless = self._mended = True

    def _skip_repeat(self, opener: str, name: str) -> Wait[None]:
        tag = yield from peek_tag(self._scanner, opener, (yield from self._scanner.past_space()))
        if tag and tag.name == name and (yield from self._scanner.char(tag.end)) in ("\n", "<"):
            self._scanner.take(tag.end)

    def _parameter(self, key: str) -> Wait[None]:
        yield from self._skip_repeat(PARAMETER, key)
        repeated = key in self._values
        self._values.setdefault(key, "")
        text = yield from self._value()
        if not (yield from self._scanner.sees(PARAMETER_END)):
            self._lacks_closer = True
            text = self._without_misspelt_closer(key, text)
        self._ambiguous |= repeated and self._values[key] != text
        self._ambiguous |= self._holds_misspelt_parameter(text)
        self._values[key] = text

    def _without_misspelt_closer(self, key: str, text: str) -> str:
        closer = _LAST_CLOSER.search(text)
        if not closer or (closer[1] and f"<{closer[1]}" in text):
            return text
        self._ambiguous |= closer[1] != key and not closer[1].lower().startswith("par")
        return text[: closer.start()]

    def _holds_misspelt_parameter(self, text: str) -> bool:
        """Whether the value's closer was passed over because the next opener is not quite one."""
        opener = text.find(_ANY_PARAMETER)
        end = len(text) if opener < 0 else opener + len(_ANY_PARAMETER)
        names = (tag[1] for tag in _CLOSER_THEN_TAG.finditer(text, 0, end))
        return any(name.lower().startswith("par") or name in self._parameters for name in names)

    def _value(self) -> Wait[str]:
        """Reads a parameter's value, less one line break at each end."""
        scanner = self._scanner
        value = StringIO()
        self._value_so_far = value
        self._value_has_opener = False
        tidy = (yield from scanner.char()) == "\n"  # tags stand on lines of their own
        if tidy:
            scanner.take(1)
        line_start = True
        while char := (yield from scanner.char()):
            length = 0
            if char == "<":
                length = yield from self._inner_calls()
                if not length and (yield from self._value_ends(line_start, tidy)):
                    return value.getvalue().removesuffix("\n")
                self._value_has_opener |= bool(length) or (yield from scanner.sees(_ANY_PARAMETER))
            text = scanner.take(length) or scanner.take_to_tag()
            line_start = text.endswith("\n")
            value.write(text)
        raise Broken

    def _inner_calls(self, start: int = 0) -> Wait[int]:
        """Where a value holds whole calls: how far it is to the first closer that is not theirs."""
        scanner = self._scanner
        if not (tag := (yield from peek_tag(scanner, FUNCTION, start))):
            return 0
        at = yield from scanner.past_space(tag.end)
        if not (yield from scanner.sees(PARAMETER, at)):
            return 0
        if self._vain_searches == _MAX_VAIN_SEARCHES:
            self._ambiguous = True
            return 0
        depth = 0
        while True:
            text, at = yield from scanner.find(_PARAMETER_TAG, at)
            if not text:
                self._vain_searches += 1
                return 0
            depth += 1 if text == PARAMETER else -1
            if depth < 0:
                return at
            at += len(text)

    def _value_ends(self, line_start: bool, tidy: bool) -> Wait[bool]:
        scanner = self._scanner
        if (yield from scanner.sees(PARAMETER_END)):
            if tidy and not line_start and (yield from self._is_quoted()):
                return False
            return (yield from self._structure_follows())
        tag = yield from peek_tag(scanner, PARAMETER)
        if tag := tag or (yield from peek_tag(scanner, self._opener)):
            if not self._expects(tag) or (tidy and not line_start):
                return False
            return not (yield from self._is_example(tag))
        if self._calls.drafting and line_start and (yield from scanner.sees(CALL_START)):
            at = yield from scanner.past_space(len(CALL_START))
            if (yield from peek_tag(scanner, FUNCTION, at)) and not (
                yield from self._inner_calls(at)
            ):
                raise Broken  # an unfinished example, and here is the real call
        closer = yield from peek_closer(scanner)
        if not closer or closer.name not in self._own_closers & _LAST_TAGS:
            return False
        return (yield from self._call_ends((yield from self._past_closers(0, strays=False))))

    def _expects(self, tag: Tag) -> bool:
        return tag.name in self._parameters and tag.name not in self._values

    def _is_quoted(self) -> Wait[bool]:
        """Whether a closer in mid-line is data, in a call whose own tags start their lines."""
        scanner = self._scanner
        at = len(PARAMETER_END)
        if (yield from scanner.char(at)) == "\n":
            return (yield from scanner.sees(PARAMETER_END, at + 1))  # the value's own last tag
        if tag := (yield from peek_tag(scanner, PARAMETER, at)):
            return not self._expects(tag)
        closers = FUNCTION_END + CALL_END
        if (yield from scanner.sees(closers, at)):
            return (yield from scanner.char(at + len(closers))) not in ("", "\n", "<")
        return False

    def _is_example(self, tag: Tag) -> Wait[bool]:
        """Whether the text goes on after this parameter's closer, as no real one's does."""
        scanner = self._scanner
        if scanner.position >= self._example_until:
            closer, at = yield from scanner.find(_CLOSER, tag.end)
            if closer != PARAMETER_END or (yield from self._structure_follows(at)):
                return False
            self._example_until = scanner.position + at
        return True

    def _structure_follows(self, closer: int = 0) -> Wait[bool]:
        scanner = self._scanner
        at = yield from scanner.past_space(closer + len(PARAMETER_END))
        at = (yield from self._past(PARAMETER_END, at)) or at
        if not (yield from scanner.char(at)):
            return True
        for opener in (PARAMETER, self._opener):
            if tag := (yield from peek_any_tag(scanner, opener, at)):
                return bool(tag.name) or not self._value_has_opener
        after = yield from self._past(FUNCTION_END, at)
        if after and (yield from scanner.sees(CALL_END, after)):
            return not (yield from self._value_goes_on(after + len(CALL_END)))
        strays = not self._value_has_opener
        if strays and (yield from self._strays_before_parameter(at)):
            return True
        after = yield from self._past_closers(at, strays)
        if (yield from self._call_ends(after)):
            return True
        return bool(after) and (yield from self._only_prose_follows(after))

    def _strays_before_parameter(self, start: int) -> Wait[int]:
        """Where a parameter that is still to come starts, if only stray closers are before it."""
        closers = yield from peek_closers(self._scanner, start, until=_CALL_TAG)
        structure = (*self._own_closers, _PARAMETER_TAG_NAME)
        if not closers or any(closer.name in structure for closer in closers):
            return 0
        tag = yield from peek_tag(self._scanner, self._opener, closers[-1].end)
        return closers[-1].end if tag and self._expects(tag) else 0

    def _past_closers(self, start: int, strays: bool) -> Wait[int]:
        """Where the closers at `start` end; 0 if they do not close a call."""
        closers = yield from peek_closers(self._scanner, start)
        names = [closer.name for closer in closers]
        if not strays:
            closers = list(takewhile(lambda closer: closer.name in self._own_closers, closers))
        elif _PARAMETER_TAG_NAME in names:
            inner = names.index(_PARAMETER_TAG_NAME)
            if names[inner + 1 : inner + 2] != [_CALL_TAG]:  # it may be the value's real closer
                closers = closers[:inner]
        return closers[-1].end if any(map(self._closes_a_part, closers)) else 0

    def _value_goes_on(self, start: int) -> Wait[bool]:
        """Whether a call's closers were only text: prose follows them, and then a value's end that
        belongs to no other value."""
        scanner = self._scanner
        if scanner.position + start < self._searched_until:
            return self._searched_until < math.inf
        try:
            at = yield from scanner.past_space(start)
            if not (yield from scanner.char(at)) or (yield from self._call_starts(at)):
                return False
            closer = yield from self._stray_closer(at)
        except CutOff:
            if _OPENER.search(self._value_so_far.getvalue()):  # they may close its example
                raise
            return False
        self._searched_until = math.inf if closer is None else scanner.position + closer
        return closer is not None

    def _stray_closer(self, at: int) -> Wait[int | None]:
        """Finds a value's closer that has no opener after `at`, and a call's tag after it."""
        scanner = self._scanner
        depth = 0
        while True:
            text, found = yield from scanner.find(_PARAMETER_TAG, at)
            if not text:
                return None
            at = found + len(text)
            if text == PARAMETER:
                depth += 1
            elif depth:
                depth -= 1
            else:
                after = yield from scanner.past_space(at)
                for tag in (FUNCTION_END, PARAMETER):
                    if (yield from scanner.sees(tag, after)):
                        return found

    def _only_prose_follows(self, start: int) -> Wait[bool]:
        """Whether the reply ends, or another call starts, before any other closer."""
        at = start
        while True:
            text, at = yield from self._scanner.find(_CLOSER_OR_CALL, at)
            if text in (PARAMETER_END, FUNCTION_END):
                return False
            at += 1
            if not text or (yield from self._call_starts(at)):
                return True

    def _call_ends(self, at: int) -> Wait[bool]:
        """Whether another call or nothing comes after closers that end at `at`."""
        if not at:
            return False
        return not (yield from self._scanner.char(at)) or (yield from self._call_starts(at))

    def _call_starts(self, at: int) -> Wait[bool]:
        after = yield from self._past(CALL_START, at)
        tag = yield from peek_tag(self._scanner, FUNCTION, after or at)
        if tag and tag.name in self._calls.tools:
            return True
        if self._value_has_opener:
            return False
        return bool((yield from peek_head(self._scanner, self._calls, bool(after), after or at)))

    def _past(self, tag: str, at: int) -> Wait[int]:
        """Where the text after the tag and its white space starts; 0 if the tag is not there."""
        if not (yield from self._scanner.sees(tag, at)):
            return 0
        return (yield from self._scanner.past_space(at + len(tag)))
