"""A drafter that is a running llama-server. It scores one path a request, and rolls back by its own prompt cache."""

import json
import os
import re
from dataclasses import replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from edgespec.chat import detect_format
from edgespec.chat.output_format import OutputFormat
from edgespec.chat.vocabulary import Vocabulary, common_length
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, TextPrompt
from edgespec.draft_models.backend import Backend

_TIMEOUT_S = 20
_MAX_ANSWER_BYTES = 64 << 20
_MAX_VOCABULARY = 1 << 20
_NEVER = -1e6


class _Server:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            parts = urlsplit(url)
            kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            self._connection = kind(parts.hostname or " ", parts.port, timeout=_TIMEOUT_S)
        except (ValueError, HTTPException):
            raise UsageError(f"cannot read the address {url!r}; write it as in http://127.0.0.1:8080") from None
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        key = os.environ.get("LLAMA_API_KEY", "").strip()
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def __call__(self, path: str, **body: Any) -> Any:
        try:
            try:
                status, data = self._request(path, body)
            except ConnectionError:  # It closes a connection that has been idle.
                status, data = self._request(path, body)
            answer = json.loads(data)
            if status == 200:
                return answer
            cause = f"HTTP {status}: {str(answer['error']['message'])[:200]}"
        except (OSError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error)
        except (ValueError, KeyError, TypeError):
            cause = "it does not answer like a llama-server"
        raise EdgespecError(f"{self._url} failed ({cause}); check that llama-server runs there, and LLAMA_API_KEY")

    def close(self) -> None:
        self._connection.close()

    def _request(self, path: str, body: dict[str, Any]) -> tuple[int, bytes]:
        try:
            data = json.dumps(body).encode() if body else None
            self._connection.request("POST" if body else "GET", self._root + path, data, self._headers)
            response = self._connection.getresponse()
            return response.status, response.read(_MAX_ANSWER_BYTES)
        except (OSError, HTTPException):
            self.close()
            raise


class _Drafter:
    def __init__(self, server: _Server, vocabulary: Vocabulary, context: int) -> None:
        self.context = context
        self._server = server
        self._size = len(vocabulary.pieces)
        self._padding = {token for token, piece in enumerate(vocabulary.pieces) if not piece} - vocabulary.ends
        # The server withholds the scores of a token that ends the text or a part of a character. So its own pick,
        # which is of no use here, is forced to be a plain one. The scores are from before that.
        plain = next(token for token, piece in enumerate(vocabulary.pieces) if piece.isalpha())
        self._settings = {"n_predict": 1, "temperature": 0, "logit_bias": [[plain, 1e4]], "samplers": ["temperature"]}
        self._read: tuple[int, ...] = ()

    def run(self, batch: DraftBatch) -> list[Candidates]:
        if (read := batch.prefilled_after(common_length(self._read, batch.prefix))) < len(batch.prefix):
            self._complete(batch.prefix[:read], 0)
            return []
        width = min(batch.width, batch.vocabulary_size, self._size)
        return [self._candidates(batch.prefix + path, width, batch.vocabulary_size) for path in batch.paths]

    def _candidates(self, tokens: tuple[int, ...], width: int, size: int) -> Candidates:
        top = self._complete(tokens, width)["completion_probabilities"][0]["top_logprobs"]
        known = (each for each in top if each["id"] < size and each["id"] not in self._padding)
        # JSON has null for minus infinity.
        scores = {each["id"]: _NEVER if each["logprob"] is None else max(_NEVER, each["logprob"]) for each in known}
        spare = (token for token in range(size) if token not in scores)
        scores |= {next(spare): _NEVER for _ in range(width - len(scores))}
        ids = sorted(scores)
        return Candidates(np.array(ids, np.uint32), np.array([scores[token] for token in ids]))

    def _complete(self, tokens: tuple[int, ...], width: int) -> Any:
        self._read, known = tokens, [token if token < self._size else 0 for token in tokens]
        fields = ["completion_probabilities"]
        return self._server("/completion", prompt=known, n_probs=width, response_fields=fields, **self._settings)


def load(url: str, context: int, threads: int) -> Backend:
    server = _Server(url)
    try:
        properties, size = server("/props"), server("/v1/models")["data"][0]["meta"]["n_vocab"]
        vocabulary, controls = _read_vocabulary(server, min(size, _MAX_VOCABULARY))
        vocabulary = replace(
            vocabulary, output_format=OutputFormat(detect_format.find_thinking(properties.get("chat_template", "")))
        )
        # A path goes beyond the prefix.
        context = min(context, properties["default_generation_settings"]["n_ctx"] - 80)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise EdgespecError(f"{url} does not answer like a llama-server with one model; start one with -m") from None
    control_start = re.compile(f"(?={'|'.join(map(re.escape, controls)) or '(?!)'}).", re.DOTALL)

    def encode(request: Open) -> Open:
        prompt = request.prompt
        text = prompt.text if isinstance(prompt, TextPrompt) else ""
        if isinstance(prompt, ChatPrompt):
            # A word joiner keeps a control token that a user spells out from being read as one.
            chat = [{"role": m.role, "content": control_start.sub("\\g<0>\u2060", m.text)} for m in prompt.messages]
            variables = json.loads(prompt.template_variables or "{}")
            text = server("/apply-template", messages=chat, chat_template_kwargs=variables)["prompt"]
        tokens = server("/tokenize", content=text, add_special=True, parse_special=isinstance(prompt, ChatPrompt))[
            "tokens"
        ]
        return request.with_token_ids(tuple(tokens))

    drafter = _Drafter(server, vocabulary, context)
    return Backend(drafter, vocabulary, "llama-server", server.close, trees=False, encode=encode)


def _read_vocabulary(server: _Server, size: int) -> tuple[Vocabulary, list[str]]:
    """Also spells the control tokens: those in brackets that their own text does not give. Any of them ends a reply."""
    pieces: list[bytes] = []
    for start in range(0, size, 1 << 13):
        entries = server("/tokenize", content=list(range(size)[start : start + (1 << 13)]), with_pieces=True)["tokens"]
        pieces += [e["piece"].encode() if isinstance(e["piece"], str) else bytes(e["piece"]) for e in entries]
    bracketed = {token: each.decode() for token, each in enumerate(pieces) if re.fullmatch(rb"[<\[].*\w.*[>\]]", each)}
    texts = ["", *bracketed.values()]
    controls = frozenset(bracketed.keys() - set(server("/tokenize", content=texts, parse_special=False)["tokens"]))
    pieces = [b"" if token in controls else piece for token, piece in enumerate(pieces)]
    return Vocabulary(pieces, pieces, controls), [bracketed[token] for token in controls]
