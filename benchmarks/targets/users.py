"""Times several replies that run at once."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from edgespec import Client

REPLY_TOKENS = 64


def total_tokens_per_s(client: Client, requests: Sequence[dict[str, Any]]) -> float:
    """Each request has the arguments of `generate`. The prompts are short, so their prefill is not left out."""

    def count_tokens(request: dict[str, Any]) -> int:
        return sum(len(chunk.tokens) for chunk in client.generate(**request, temperature=0, max_tokens=REPLY_TOKENS))

    began_at = time.monotonic()
    with ThreadPoolExecutor(len(requests)) as pool:
        tokens = sum(pool.map(count_tokens, requests))
    return tokens / (time.monotonic() - began_at)
