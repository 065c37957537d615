"""A parser as a function of bytes. It may refuse its input, and may fail in no other way."""

import json
import re
from abc import ABC, abstractmethod

from tests.support.fuzzing.mutation import Mutator
from tests.support.paths import ROOT

_WORD = re.compile(r"""(["'])([^\s"'\\{}]{2,60})\1""")


class Target(ABC):
    """Takes a folder of its own. It accepts all its seeds, since a fuzzer that starts from refused
    inputs reaches little of the parser."""

    seeds: list[bytes]
    sources: tuple[str, ...] = ()  # globs of the parser's files

    @abstractmethod
    def accepts(self, data):
        """Whether the parser got anything out of the input."""

    def words(self):
        """The strings that the parser's source spells, which chance would never find."""
        paths = [path for glob in self.sources for path in ROOT.glob(glob)]
        return sorted({found[2] for path in paths for found in _WORD.finditer(path.read_text())})


class JsonTarget(Target):
    """Its input is a JSON object, which is changed a value at a time and so stays one."""

    examples: list[dict]

    @property
    def seeds(self):
        return [json.dumps(example).encode() for example in self.examples]

    def mutator(self):
        return Mutator(self.examples, self.words())

    def accepts(self, data):
        try:
            given = json.loads(data)
        except ValueError:
            return False
        return self.accepts_value(given)

    @abstractmethod
    def accepts_value(self, given):
        """As `accepts`. False too for a value that stands for no input of the parser."""
