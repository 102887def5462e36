"""Formats what the output of completions and of the Responses API have in common."""

from collections.abc import Iterable

from edgespec.app.exchange import Json
from edgespec.core.engine import Totals
from edgespec.core.messages import Logprob, Logprobs


def token_text(entry: Logprob) -> str:
    """A token may hold only part of a character. Those bytes are shown as escapes."""
    return entry.piece.decode(errors="backslashreplace")


def format_logprobs(logprobs: Iterable[Logprobs]) -> list[Json]:
    def format_entry(entry: Logprob) -> Json:
        return {"token": token_text(entry), "logprob": entry.logprob, "bytes": list(entry.piece)}

    return [format_entry(chosen) | {"top_logprobs": list(map(format_entry, top))} for chosen, top in logprobs]


def format_source(totals: Totals, details: Json) -> Json:
    """Returns the name of the model that generated the text, with our own `edgespec` field if it has any content."""
    source: Json = {"model": totals.model}
    if totals.alone:
        source["edgespec"] = {"alone": True} | details
    elif details:
        source["edgespec"] = details
    return source
