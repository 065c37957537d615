"""Text from files and clients stays text in a terminal or a log."""

import logging

from moe_engine.log_lines import level_prefix


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return level_prefix(record.levelno) + printable(record.message)
