"""A model with a real chat template and a token for each byte, so that a prompt can be read back and loads at once."""

import json
from functools import cache

import numpy as np

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.grammar import Grammars
from edgespec.chat.template import ChatTemplate
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.reply_settings import make_request
from tests.tiny import template_path

END = 256
CLOSING_TAGS = [b"\n</parameter>", b"</parameter>", b"</arg_value>"]
PIECES = [bytes([byte]) for byte in range(256)] + [b"", *CLOSING_TAGS]
# A random reply prefers the tokens that close something, so that it comes to an end.
WEIGHTS = np.array([1.0 if piece.isascii() else 0.02 for piece in PIECES])
WEIGHTS[[END, *b'"]}']] = 30
WEIGHTS[[*b",0123456789ntf[{"]] = 5
WEIGHTS[END + 1 :] = 30


class LetterTokenizer:
    vocabulary = Vocabulary(PIECES, PIECES, frozenset([END]))
    bos = None

    def __init__(self):
        self.controls = {"<|im_end|>": END}
        self.encoded_characters = 0

    def encode(self, text):
        self.encoded_characters += len(text)
        return list(text.encode())

    def strips_after(self, token):
        return False

    def metadata(self, key):
        return None

    def template_variables(self):
        return {"bos_token": "", "eos_token": "<|im_end|>"}


class LetterModel:
    def __init__(self, source):
        self.tokenizer = LetterTokenizer()
        self.template = ChatTemplate(self.tokenizer, source)
        self.grammars = Grammars(self.template.vocabulary, self.tokenizer.encode)

    def request(self, messages="Hi", **settings):
        return self.template.encode(make_request(messages, settings))

    def prompt(self, messages="Hi", **settings):
        tokens = self.request(messages, **settings).prompt_token_ids
        return b"".join(b"<|im_end|>" if token == END else PIECES[token] for token in tokens).decode()

    def allows(self, request, text):
        """Whether the request's grammar allows `text` as a whole reply."""
        grammar = self.grammars(request)
        for token in text.encode():
            if not grammar.allowed()[token]:
                return False
            grammar.accept(token)
        return bool(grammar.allowed()[END])

    def random_reply(self, request, seed):
        rng = np.random.default_rng(seed)
        grammar = self.grammars(request)
        text = b""
        while True:
            weights = WEIGHTS * grammar.allowed()
            token = int(rng.choice(len(PIECES), p=weights / weights.sum()))
            if token == END:
                return text.decode()
            grammar.accept(token)
            text += PIECES[token]

    def parse(self, request, text, *, cut_short=False):
        """Returns the answer, the calls and the finish reason of a reply."""
        detokenizer = Detokenizer(request, self.template.vocabulary)
        *tokens, last = text.encode() if cut_short else [*text.encode(), END]
        deltas = [detokenizer.follow(token, last=False) for token in tokens] + [detokenizer.follow(last, last=True)]
        calls = [(call.name, json.loads(call.arguments)) for call in deltas[-1].tool_calls]
        return "".join(delta.text for delta in deltas), calls, deltas[-1].finish_reason


@cache
def letter_model(template_name):
    return LetterModel(template_path(template_name).read_text())


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}
