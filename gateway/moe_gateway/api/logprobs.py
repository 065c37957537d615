"""Log-probabilities as JSON."""

from moe_engine.protocol import Logprobs
from moe_engine.vocabulary import Vocabulary
from moe_gateway.api.errors import Json

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE


def token_name(vocabulary: Vocabulary, token: int) -> str:
    """A piece that is not whole UTF-8 is written as OpenAI does, so that names stay distinct."""
    piece = vocabulary.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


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
