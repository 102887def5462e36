"""How often a draft model's first guess, under the shared noise, is the target's next token."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean

from edgespec.bench.machine import cores
from edgespec.bench.tables import print_table
from edgespec.bench.timing import TEMPERATURES
from edgespec.chat.template import ChatTemplate
from edgespec.chat.vocabulary import disagreement
from edgespec.config.store import build_once, cache_dir
from edgespec.core.calibration import SHARED_NOISE_WIDTH
from edgespec.core.interfaces import DraftBatch, Drafter
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, TextPrompt
from edgespec.core.sampling import History, Sampling, pick
from edgespec.draft_models.loading import load_backend
from edgespec.draft_models.mapping import map_backend
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.models import plain
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import LlamaTokenizer, read_tokenizer

COLUMNS = ("Drafter", "Vocabulary", "Tokens that it has", *(f"Acceptance at T = {each:g}" for each in TEMPERATURES))
CONTEXT = 1024


def is_chat_model(tokenizer: LlamaTokenizer) -> bool:
    """A model with no chat template continues the bare prompt."""
    return bool(tokenizer.metadata("tokenizer.chat_template"))


def target_replies(
    target: str, tokenizer: LlamaTokenizer, texts: list[str], temperature: float, max_tokens: int
) -> list[History]:
    """The replies are generated once and cached, so every draft model is scored on the same text."""
    template = ChatTemplate(tokenizer)
    histories = []
    for seed, text in enumerate(texts):
        request = Open(ChatPrompt.from_text(text) if is_chat_model(tokenizer) else TextPrompt(text))
        prompt = template.encode(request).prompt_token_ids
        histories.append(History(Sampling(seed=seed, temperature=temperature), len(prompt), list(prompt)))

    def record(scratch: Path) -> Path:
        llama = tokenizer.model
        for first in range(0, len(histories), llama.sequences):
            group = dict(enumerate(histories[first : first + llama.sequences]))
            plain.prefill_histories(llama, group)
            list(plain.generate(llama, group, max_tokens, template.vocabulary.ends))
            for sequence in group:
                llama.remove(sequence, 0)
        (scratch / "replies").write_text(json.dumps([history.tokens for history in histories]))
        return scratch / "replies"

    key = hashlib.sha256(repr((target, texts, temperature, max_tokens)).encode()).hexdigest()[:16]
    recorded = json.loads(build_once(cache_dir() / "benchmarks" / f"{key}.json", record).read_text())
    return [
        History(each.sampling, each.prompt_length, tokens) for each, tokens in zip(histories, recorded, strict=True)
    ]


def acceptance(drafter: Drafter, replies: list[History], vocabulary_size: int) -> float:
    hits = []
    for reply in replies:
        for position in range(reply.prompt_length, len(reply.tokens)):
            history = History(reply.sampling, reply.prompt_length, reply.tokens[:position])
            batch = DraftBatch(tuple(history.tokens), ((),), SHARED_NOISE_WIDTH, vocabulary_size, CONTEXT)
            [candidates] = drafter.run(batch)
            hits.append(pick(candidates.logits, history, candidates.ids) == reply.tokens[position])
    return fmean(hits)


def measure(name: str, pieces: list[bytes], replies_by_temperature: list[list[History]]) -> Iterator[list[str]]:
    """Yields the draft model's rows of the table. `pieces` is the target's vocabulary.

    A model with that same vocabulary is also mapped, which shows what reading the text through its bytes costs.
    """
    with closing(load_backend(name, CONTEXT, 1)) as backend:
        mapped = map_backend(backend, pieces)
        drafters: dict[str, Drafter] = {"another": mapped}
        if not disagreement(backend.vocabulary.ordinary, pieces):
            drafters = {"the same": backend.drafter, "the same, but mapped": mapped}
        own_pieces = set(backend.vocabulary.pieces)
        has_token = [
            pieces[token] in own_pieces
            for replies in replies_by_temperature
            for reply in replies
            for token in reply.tokens[reply.prompt_length :]
        ]
        for vocabulary, drafter in drafters.items():
            rates = [f"{acceptance(drafter, replies, len(pieces)):.3f}" for replies in replies_by_temperature]
            yield [f"`{name}`", vocabulary, f"{fmean(has_token):.1%}", *rates]


def report(target: str, drafters: list[str], texts: list[str], max_tokens: int) -> None:
    path = pull(target, TARGET_QUANT)
    with closing(Llama(path, cache_tokens=8 * CONTEXT, sequences=8, batch_rows=64, threads=len(cores()))) as llama:
        tokenizer = read_tokenizer(llama)
        recorded = [target_replies(target, tokenizer, texts, temperature, max_tokens) for temperature in TEMPERATURES]
    counts = [str(sum(len(reply.tokens) - reply.prompt_length for reply in replies)) for replies in recorded]
    print(f"{' and '.join(counts)} tokens of {len(texts)} replies\n")
    pieces = list(tokenizer.vocabulary.ordinary)
    print_table(COLUMNS, (row for name in drafters for row in measure(name, pieces, recorded)))
