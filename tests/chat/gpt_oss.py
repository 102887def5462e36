"""A stand-in for gpt-oss: its real chat template and special tokens, in a tiny random model that llama.cpp loads."""

import json
import re
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import NamedTuple

import gguf

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.grammar import Grammars
from edgespec.chat.template import ChatTemplate
from edgespec.core.reply_settings import make_request
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.tiny import tiny_model

# Byte-level BPE spells each byte as a printable character.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = [chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256)]
# Each of these words is a token, and so is each of its beginnings. Ġ is a space.
_WORDS = ["analysis", "commentary", "final", "assistant", "Ġto", "=functions", ".weather", "Ġjson", '{"', '"}', "<|"]
_MERGES = {word[:end]: f"{word[: end - 1]} {word[end - 1]}" for word in _WORDS for end in range(2, len(word) + 1)}
_SPECIAL = [f"<|{name}|>" for name in ("return", "constrain", "channel", "start", "end", "message", "call")]
_TOKENS = [*_BYTES, *_MERGES, *_SPECIAL]
SPECIAL_IDS = {spelling: _TOKENS.index(spelling) for spelling in _SPECIAL}


class Output(NamedTuple):
    reasoning: str
    answer: str
    calls: list
    finish_reason: str


def write_model(folder):
    """As in gpt-oss's own files, every special token is a control token until llama.cpp changes its kind."""
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list(_TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if each in _SPECIAL else gguf.TokenType.NORMAL for each in _TOKENS])
    writer.add_token_merges(list(_MERGES.values()))
    writer.add_bos_token_id(SPECIAL_IDS["<|return|>"])
    writer.add_eos_token_id(SPECIAL_IDS["<|return|>"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tiny_model(folder / "model.gguf", vocabulary=folder / "vocabulary.gguf", template="openai-gpt-oss-120b")


@contextmanager
def loaded_model(folder):
    with closing(Llama(write_model(folder), cache_tokens=8, sequences=1, batch_rows=8, threads=1)) as llama:
        yield GptOss(read_tokenizer(llama))


class GptOss:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        self.grammars = Grammars(self.template.vocabulary, tokenizer.encode)

    def request(self, messages="Hi", **settings):
        return self.template.encode(make_request(messages, settings))

    def prompt(self, messages="Hi", **settings):
        return self.spell(self.request(messages, **settings).prompt_token_ids)

    def spell(self, tokens):
        special = {token: spelling.encode() for spelling, token in SPECIAL_IDS.items()}
        return b"".join(special.get(token, self.tokenizer.vocabulary.pieces[token]) for token in tokens).decode()

    def tokens(self, reply, rng=None):
        """Tokenizes a reply, in which the spelling of a special token is that token. `rng` cuts its text at random."""
        tokens = []
        for part in re.split(r"(<\|\w+\|>)", reply):
            if part in SPECIAL_IDS:
                tokens.append(SPECIAL_IDS[part])
                continue
            cuts = [index for index in range(1, len(part)) if rng and rng.random() < 0.3]
            for start, end in pairwise([0, *cuts, len(part)]):
                tokens += self.tokenizer.encode(part[start:end])
        return tokens

    def allows(self, request, reply):
        """Whether the request's grammar allows all of `reply`, which has its end token."""
        grammar = self.grammars(request)
        *tokens, end = self.tokens(reply)
        for token in tokens:
            if not grammar.allowed()[token]:
                return False
            grammar.accept(token)
        return bool(grammar.allowed()[end])

    def deltas(self, request, tokens):
        """Yields what each token releases. The length limit is at the last."""
        detokenizer = Detokenizer(request, self.template.vocabulary)
        for count, token in enumerate(tokens, 1):
            yield (delta := detokenizer.follow(token, last=count == len(tokens)))
            if delta.finish_reason:
                return

    def parse(self, request, tokens):
        deltas = list(self.deltas(request, tokens))
        return Output(
            reasoning="".join(delta.reasoning for delta in deltas),
            answer="".join(delta.text for delta in deltas),
            calls=[(call.name, json.loads(call.arguments)) for call in deltas[-1].tool_calls],
            finish_reason=deltas[-1].finish_reason,
        )
