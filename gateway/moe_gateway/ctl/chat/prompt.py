"""The chat's prompt: reading messages, and the commands that begin with a slash."""

import contextlib
import re
import sys

from moe_engine.errors import UserError
from moe_gateway.client.public_api import ErrorStatus
from moe_gateway.ctl.chat.dialogue import Dialogue
from moe_gateway.ctl.chat.screen import notice
from moe_gateway.terminal import printable

QUOTES = '"""'
HELP = f"""\
/model [NAME]    List the models, or go on with another
/system [TEXT]   Set the system prompt, or remove it
/think on|off    Switch the model's reasoning
/clear           Start a new conversation
/bye             Leave; so does Ctrl-D
{QUOTES}              Begin and end a message of several lines
Ctrl-C stops a reply. The arrow keys and Ctrl-R bring back earlier messages."""
_COMMAND = re.compile(r"(?s)/([a-z?]+)(?:\s+(.*))?")


def converse(dialogue: Dialogue) -> None:
    """Reads and answers messages until the user leaves."""
    _enable_line_editing()
    notice(f"Chatting with {printable(dialogue.model)}. /help lists the commands; Ctrl-D leaves.")
    while True:
        try:
            line = _read_line(">>> ")
            if command := _COMMAND.fullmatch(line.strip()):
                if command[1] in ("bye", "exit", "quit"):
                    return
                _obey(dialogue, command[1], command[2] or "")
            elif (message := _whole_message(line)).strip():
                dialogue.ask(message)
                notice()
        except EOFError:
            return notice()
        except KeyboardInterrupt:
            notice()
        except UserError as error:
            notice(str(error))
            if isinstance(error, ErrorStatus) and "too long" in str(error):
                notice("/clear starts a new conversation.")


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):  # some Pythons are built without it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # a pasted text is one message
        readline.parse_and_bind("tab: self-insert")


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # the output holds only answers
    return input()


def _whole_message(line: str) -> str:
    if not line.startswith(QUOTES):
        return line
    text = line.removeprefix(QUOTES)
    while not text.rstrip().endswith(QUOTES):
        text += "\n" + _read_line("... ")
    return text.rstrip().removesuffix(QUOTES).strip("\n")


def _obey(dialogue: Dialogue, command: str, argument: str) -> None:
    match command:
        case "model" if argument:
            dialogue.choose(argument)
            notice(f"Going on with {printable(dialogue.model)}.")
        case "model" | "models":
            for name in (model.name for model in dialogue.models()):
                notice(f"{'*' if name == dialogue.model else ' '} {printable(name)}")
        case "system":
            dialogue.system = _whole_message(argument)
            notice(f"The system prompt is {'set' if dialogue.system else 'removed'}.")
        case "think" if argument in ("on", "off"):
            dialogue.think = argument == "on"
            notice(f"Reasoning is {argument}.")
        case "clear":
            dialogue.turns.clear()
            notice("This is a new conversation.")
        case "help" | "?" | "think":
            notice(HELP)
        case _:
            notice(f"There is no command /{command}; see /help. To send it, put it in {QUOTES}.")
