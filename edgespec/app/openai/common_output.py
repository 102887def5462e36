"""Formats what the output of completions and of the Responses API have in common."""

from edgespec.app.exchange import Json
from edgespec.core.engine import Totals


def format_source(totals: Totals, details: Json) -> Json:
    """Returns the name of the model that generated the text, with our own `edgespec` field if it has any content."""
    source: Json = {"model": totals.model}
    if totals.alone:
        source["edgespec"] = {"alone": True} | details
    elif details:
        source["edgespec"] = details
    return source
