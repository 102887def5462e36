"""Formats log-probabilities in OpenAI's shape, which Ollama's API has too."""

from collections.abc import Iterable

from edgespec.app.exchange import Json
from edgespec.core.messages import Logprob, Logprobs


def token_text(entry: Logprob) -> str:
    """A token may hold only part of a character. Those bytes are shown as escapes."""
    return entry.piece.decode(errors="backslashreplace")


def format_logprobs(logprobs: Iterable[Logprobs]) -> list[Json]:
    def format_entry(entry: Logprob) -> Json:
        return {"token": token_text(entry), "logprob": entry.logprob, "bytes": list(entry.piece)}

    return [format_entry(chosen) | {"top_logprobs": list(map(format_entry, top))} for chosen, top in logprobs]
