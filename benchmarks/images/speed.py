"""The first token and the speed of a reply about one photo, against llama-server, with all cores for each server."""

import base64
import time
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.images.pictures import SECOND_QUESTION, SEEING_DRAFTER, TARGET, load_cases
from edgespec.bench import peer as peers
from edgespec.bench.chat_api import post_chat, read_events
from edgespec.bench.peer import Peer, PeerModels
from edgespec.bench.peer_settings import Setting
from edgespec.bench.runs import Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import CACHE_TOKENS, Testbed
from edgespec.bench.timing import take_turns
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_IMAGE_TOKENS
from edgespec.hub.projectors import pull_projector
from edgespec.hub.pull import TARGET_QUANT, pull

# The second is its best setting for text.
PEER_FLAGS = ("--flash-attn on", "--flash-attn off --spec-type ngram-mod")


class Timing(NamedTuple):
    prompt_tokens: int
    first_token_s: float
    tokens_per_s: float
    second_question_s: float


def stream(url: str, case: Case, messages: list[dict]) -> tuple[str, dict, list[float]]:
    """Returns the reply's text, its usage, and the seconds after which each piece of it came."""
    fields = {"stream": True, "stream_options": {"include_usage": True}, "top_k": 0, "top_p": 1, "min_p": 0}
    text = ""
    arrivals_s = []
    began_at = time.monotonic()
    with post_chat(url, case, messages=messages, **fields) as response:
        for event in read_events(response):
            if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                text += piece
                arrivals_s.append(time.monotonic() - began_at)
    return text, event["usage"], arrivals_s


def time_chat(url: str, files: dict[Case, bytes], case: Case) -> Timing:
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(files[case]).decode()},
    }
    chat = [{"role": "user", "content": [image, {"type": "text", "text": case.text}]}]
    text, usage, arrivals_s = stream(url, case, chat)
    decoding_s = arrivals_s[-1] - arrivals_s[0]
    tokens_per_s = (usage["completion_tokens"] - 1) / decoding_s if decoding_s else 0.0
    chat += [{"role": "assistant", "content": text.strip()}, {"role": "user", "content": SECOND_QUESTION}]
    _, _, second_arrivals_s = stream(url, case._replace(max_tokens=2), chat)
    return Timing(usage["prompt_tokens"], arrivals_s[0], tokens_per_s, second_arrivals_s[0])


def run(peer: Peer) -> None:
    files = load_cases()
    models = PeerModels(pull(TARGET, TARGET_QUANT), None)
    vision_flags = f"--mmproj {pull_projector(TARGET)} --image-max-tokens {DEFAULT_IMAGE_TOKENS}"
    with Testbed(all_cores=True) as testbed:
        urls = {}
        for flags in PEER_FLAGS:
            setting = Setting(f"{vision_flags} {flags}")
            serving = peers.serving(peer, models, setting, cores=testbed.server_cores, cache_tokens=CACHE_TOKENS)
            urls[f"{peer.name} {flags}"] = testbed.enter_context(serving).address
        peer_names = list(urls)
        urls["edgespec"] = testbed.serve(TARGET).http_url
        for drafter in (DEFAULT_DRAFTER, SEEING_DRAFTER):
            urls[f"edgespec --drafter {drafter}"] = testbed.serve(TARGET, f"--drafter={drafter}").http_url
        results = take_turns({name: partial(time_chat, url, files) for name, url in urls.items()}, list(files))

    def column(name: str, field: str) -> list[float]:
        return [getattr(timing, field) for timing in results[name]]

    def ratio(numerators: list[float], denominators: list[float]) -> str:
        return f"{median(a / b for a, b in zip(numerators, denominators, strict=True) if a and b):.2f}x"

    # The peer gets its better setting in each column.
    best_wait_s = min((column(name, "first_token_s") for name in peer_names), key=median)
    best_speed = max((column(name, "tokens_per_s") for name in peer_names), key=median)
    table = [
        [
            name,
            f"{median(column(name, 'prompt_tokens')):.0f}",
            f"{median(column(name, 'first_token_s')):.2f}",
            ratio(best_wait_s, column(name, "first_token_s")),
            f"{median(column(name, 'tokens_per_s')):.0f}",
            ratio(column(name, "tokens_per_s"), best_speed),
            f"{median(column(name, 'second_question_s')):.2f}",
        ]
        for name in results
    ]
    header = ("server", "prompt tokens", "first token (s)", "sooner by", "tokens/s", "faster by", "second question (s)")
    print_table(header, table)
