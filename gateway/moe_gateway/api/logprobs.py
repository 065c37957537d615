"""Tokens and their log-probabilities as JSON."""

from array import array
from collections.abc import Iterable, Iterator

from moe_engine.protocol import Logprobs
from moe_engine.text.tokenizer import StreamDecoder
from moe_engine.text.vocabulary import Vocabulary
from moe_gateway.api.json_output import Items
from moe_gateway.json_input import Json

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

_MAX_UNSENT = 16  # tokens


def finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE


def token_name(vocabulary: Vocabulary, token: int) -> str:
    """A token's text. A piece that is not whole UTF-8 is written as OpenAI does, so that names stay
    distinct."""
    piece = vocabulary.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def decoded(vocabulary: Vocabulary, tokens: Iterable[int]) -> Iterator[str]:
    """The tokens' text, a part at a time."""
    decoder = StreamDecoder(vocabulary)
    yield from map(decoder.feed, tokens)
    yield decoder.flush()


def token_entry(vocabulary: Vocabulary, token: int, logprobs: Logprobs) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {
            "id": token,
            "token": token_name(vocabulary, token),
            "logprob": finite(logprob),
            "bytes": list(vocabulary.piece(token)),
        }

    top = [entry(*alternative) for alternative in logprobs.top]
    return entry(token, logprobs.chosen) | {"top_logprobs": top}


class UnsentLogprobs:
    """A stream's entries that wait for the next frame. A call has no frame while it is written,
    so a writer sends an empty one when they are `full`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._entries: list[Json] = []

    @property
    def full(self) -> bool:
        return len(self._entries) == _MAX_UNSENT

    def append(self, token: int, logprobs: Logprobs) -> None:
        self._entries.append(token_entry(self._vocabulary, token, logprobs))

    def take(self) -> list[Json]:
        entries, self._entries = self._entries, []
        return entries


class LogprobTable:
    """A reply's log-probabilities, in 12 bytes an alternative; `token_entry` takes 400."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = array("i")  # of each row: the chosen token, then its alternatives
        self._logprobs = array("d")
        self._row_starts = array("I", [0])

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def append(self, token: int, logprobs: Logprobs) -> None:
        for each, logprob in [(token, logprobs.chosen), *logprobs.top]:
            self._tokens.append(each)
            self._logprobs.append(logprob)
        self._row_starts.append(len(self._tokens))

    def rows(self, first: int = 0) -> Iterator[tuple[int, Logprobs]]:
        for row in range(first, len(self)):
            span = slice(self._row_starts[row], self._row_starts[row + 1])
            (token, chosen), *top = zip(self._tokens[span], self._logprobs[span], strict=True)
            yield token, Logprobs(chosen=chosen, top=top)

    def entries(self) -> Items:
        """The rows in OpenAI's shape. Encode them before the next `append`."""
        return Items(token_entry(self._vocabulary, *row) for row in self.rows())
